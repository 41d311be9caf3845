"""torch's recurrent layers are patched by becoming ours, since torch.compile refuses them and their subclasses."""

from torch import nn

from fusedops.nn import GRU, LSTM, RNN
from fusedops.nn._recurrent import WAS_TORCH_LAYER, RecurrentLayer
from fusedops.patching.classes import change_class, rebased

_OURS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}
LAYERS: tuple[type[nn.Module], ...] = (*_OURS, RecurrentLayer)


def patch_layer(module: nn.Module) -> tuple[str | None, str | None]:
    """For one of LAYERS. Returns why it runs torch's code, if it does, and a note for the report, if there is one."""
    if type(module) in _OURS:
        change_class(module, _OURS[type(module)])
        vars(module)[WAS_TORCH_LAYER] = True
    stock = _stock_of(module).__name__
    if not isinstance(module, RecurrentLayer):
        return f"{type(module).__name__} is a subclass of nn.{stock}", None
    note = (
        f"no longer an nn.{stock}, so whatever looks for that class passes it by, such as quantize_dynamic, an "
        "initialiser or Opacus's validator: call fusedops.unpatch before those"
    )
    return module._obstacle(), note if module._is_patched() else None


def unpatch_layer(module: nn.Module) -> None:
    if vars(module).pop(WAS_TORCH_LAYER, False):
        stock = _stock_of(module)
        change_class(module, rebased(type(module), _OURS[stock], stock))


def _stock_of(module: nn.Module) -> type:
    return next(stock for stock, ours in _OURS.items() if isinstance(module, (stock, ours)))
