"""Chooses the weights that `freeze` packs, packs them in place, and builds the kernels that inference will call.

Pickles name `_unpack_state`.
"""

import ctypes
import itertools
import mmap
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import has_address
from fusedops.nn import FeedForward, GateAttention, GatedFeedForward
from fusedops.ops.packed.weight import FORMATS, INT8, PANEL_OUTPUTS, FrozenWeight, become, pack
from fusedops.patching import entries
from fusedops.patching.blocks import ProvedBlock
from fusedops.patching.registering import registration_of
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import CONV1D, PATCH, definer, is_frozen
from fusedops.runtime.calling.overlap import AddressRanges, address_range

# Any code but torch's layers may make these calls, from any helper.
_ANSWERED_IN_INFERENCE = ("sdpa", "linear", "matmul", "rms_norm", "cross_entropy")
_OPERATORS = {nn.MultiheadAttention: "sdpa", nn.RMSNorm: "rms_norm", nn.CrossEntropyLoss: "cross_entropy"}
_OPERATORS_IF_DENSE: dict[Any, str] = {
    nn.Module: "linear",
    nn.LSTM: "lstm",
    nn.GRU: "gru",
    nn.RNN: "rnn",
    (FeedForward, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer): "feedforward",
    GatedFeedForward: "gated_feedforward",
    GateAttention: "gate_attention",
}

_LIBC = ctypes.CDLL(None)
_MADV_PAGEOUT = 21


def pack_weights(model: nn.Module, format: str | None) -> dict[str, str]:
    """Returns why each weight that stays dense does, by the path of its module."""
    memory, reasons, chosen = _memory_of(model), {}, []
    kept = {each for module in model.modules() if _reads_dense_weights(module) for each in module.modules()}
    for path, module in model.named_modules():
        weights, is_out_by_in = _matrices(module), definer(module) != CONV1D
        obstacles = (_obstacle(module, weight, is_out_by_in, memory) for weight in weights)
        if weights and module in kept:
            reasons[path] = "its block's operator takes dense weights"
        elif obstacle := next(filter(None, obstacles), None):
            reasons[path] = obstacle
        else:
            if format == INT8 and not all(end.isfinite() for weight in weights for end in weight.detach().aminmax()):
                raise ValueError(f"freeze: int8 cannot hold the infinity or NaN in `{path or 'the model'}`")
            chosen += [(weight, is_out_by_in) for weight in weights]
    for weight, is_out_by_in in chosen:
        _pack(weight, format or FORMATS[weight.dtype], is_out_by_in)
    if hasattr(_LIBC, "malloc_trim"):  # glibc would keep much of the freed memory
        _LIBC.malloc_trim(ctypes.c_size_t(0))
    return reasons


def _pack(weight: Tensor, format: str, is_out_by_in: bool) -> None:
    if type(weight) is FrozenWeight and weight._packing.format == format:
        return
    with torch.inference_mode(False):
        packed = pack(weight.dense() if type(weight) is FrozenWeight else weight, format, is_out_by_in)
    if not is_frozen(weight) and weight.is_contiguous() and not weight.untyped_storage().resizable():
        _page_out(weight.data_ptr(), weight.nbytes)
    become(weight, packed)


def _page_out(address: int, size: int) -> None:
    """Frees a weight's pages of a memory-mapped checkpoint, which other tensors keep mapped. Their content is kept."""
    skipped = address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(address - skipped), ctypes.c_size_t(size + skipped), _MADV_PAGEOUT)


def _matrices(module: Any) -> list[Tensor]:
    """Those of a layer's own parameters that it multiplies its input by."""
    names: Any = ()
    if isinstance(module, nn.RNNBase):
        names = [name for name in module._flat_weights_names if name.startswith("weight")]
    elif isinstance(module, nn.MultiheadAttention):
        names = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
    elif isinstance(module, nn.Linear) or definer(module) == CONV1D:
        names = ("weight",)
    return [weight for name in names if (weight := module._parameters.get(name)) is not None]


def _reads_dense_weights(module: Any) -> bool:
    is_other_cell = isinstance(module, nn.GRU) and not getattr(module, "reset_after", True)
    return is_other_cell or isinstance(module, GateAttention) or registration_of(type(module)) is not None


def _obstacle(module: nn.Module, weight: Tensor, is_out_by_in: bool, memory: AddressRanges) -> str | None:
    if is_frozen(weight):
        return None
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.dim() != 2:
        return f"its weight is no ordinary matrix, but a {type(weight).__name__}"
    if not weight.is_cpu or weight.dtype not in FORMATS:
        return f"its weight is {weight.dtype} on {weight.device}"
    if memory.meeting(address_range(weight)) > 1:
        return "its weight shares memory with another tensor"
    outputs, inputs = weight.shape if is_out_by_in else weight.shape[::-1]
    if outputs < PANEL_OUTPUTS or inputs < (1 if isinstance(module, nn.RNNBase) else PANEL_OUTPUTS):
        return f"its weight is narrower than {PANEL_OUTPUTS}"
    return device_obstacle(None, weight, weight.dtype, patched=True, load=False)


def _memory_of(model: nn.Module) -> AddressRanges:
    """One range for each of the model's tensors. Packing a weight that overlaps another tensor would part the two."""
    values = [value for module in model.modules() for value in vars(module).values()]
    inner = (
        each.values() if isinstance(each, dict) else each for each in values if isinstance(each, (dict, list, tuple))
    )
    held = itertools.chain(model.parameters(), model.buffers(), values, *inner)
    tensors = {id(each): each for each in held if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)}
    return AddressRanges(address_range(each) for each in tensors.values() if each.is_cpu and has_address(each))


def watch_owners(model: nn.Module) -> None:
    """Keeps `state_dict` plain, and `.to` from touching a weight that it leaves as it is."""
    for module in model.modules():
        if is_owner := any(map(is_frozen, module._parameters.values())):
            entries.guard_conversions(module)
        if (is_owner or module is model) and _unpack_state not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_unpack_state)


def _unpack_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Puts plain tensors into a state dict, unless `keep_vars` asked for the parameters themselves."""
    for name, value in state.items():
        if type(value) is FrozenWeight and not isinstance(value, nn.Parameter):
            state[name] = value.lend()


def unpack_weights(module: nn.Module) -> None:
    for weight in (*module._parameters.values(), *module._buffers.values()):
        if type(weight) is FrozenWeight:
            with torch.inference_mode(False):
                become(weight, weight.dense())
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is _unpack_state]:
        del module._state_dict_hooks[key]


def build_kernels(model: nn.Module) -> None:
    """Builds each operator that inference may call. One that fails to build is left to torch, as under `patch`."""
    if not any(parameter.is_cpu for parameter in model.parameters()):
        return
    for operator in dict.fromkeys(name for module in model.modules() for name in _operators(module)):
        device_obstacle(operator, torch.empty(0, device="cpu"), torch.float32, patched=True, load=True)


def _operators(module: Any) -> Iterator[str]:
    """The operators that the module may call without gradients, apart from the packed ones and its children's."""
    if str(type(module).forward.__module__).partition(".")[0] not in ("torch", "fusedops"):
        yield from _ANSWERED_IN_INFERENCE
    yield from (operator for kind, operator in _OPERATORS.items() if isinstance(module, kind))
    if module.training and isinstance(module, (nn.Dropout, nn.RNNBase, nn.MultiheadAttention)):
        yield "dropout"
    blocks = vars(module)[PATCH].blocks.values() if PATCH in vars(module) else ()
    operators = [block.operator if isinstance(block, ProvedBlock) else "gate_attention" for block in blocks]
    yield from (operator for operator in operators if operator == "rms_norm")
    if not all(is_frozen(weight) for each in module.modules() for weight in _matrices(each)):
        yield from filter(None, operators)
        yield from (operator for kind, operator in _OPERATORS_IF_DENSE.items() if isinstance(module, kind))
        yield "matmul"
