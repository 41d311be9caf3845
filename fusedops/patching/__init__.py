"""Fuses an existing model in place. It changes no class, no code and no global."""

from typing import Any

import torch
from torch import nn

from fusedops.ops.packed.weight import INT8
from fusedops.patching import entries, evoformer, freezing, logits, scope
from fusedops.patching.blocks import Proof, ProvedBlock, unary_methods
from fusedops.patching.originals import is_torchs
from fusedops.patching.registering import RegisteredBlock, registration_of
from fusedops.patching.report import PatchReport, report_on
from fusedops.policy import outcomes
from fusedops.policy.guards import PATCH, is_frozen
from fusedops.policy.limits import NARROW_WEIGHT, NARROWEST_LINEAR, fuses_small

# torch's own layers that make a call which we answer, or that may be checkpointed around some.
_TORCH_LAYERS = (
    *(nn.Sequential, nn.Linear, nn.Dropout, nn.RMSNorm, nn.CrossEntropyLoss, nn.RNNBase, nn.MultiheadAttention),
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)


def patch(model: nn.Module, *, keep_logits: bool | None = None) -> PatchReport:
    """Makes `model` run on the fused operators, in place, wherever they compute what its own code does.

    The model's own code still runs. Its calls of attention, dropout, cross-entropy, RMS norm, recurrences and matrix
    products go to our kernels where those are faster, and a method that is proved to be a feed-forward or an RMS norm
    runs as one operator. Classes, parameters, `state_dict` keys and hooks stay as they are.

    Args:
        model: any `nn.Module`.
        keep_logits: with False, a language model that trains with labels fuses its head with its loss, and returns None
            for its logits. True undoes that, and None leaves the setting as it is. At first, logits are kept.

    Returns:
        A report of what is fused. Patching twice changes nothing, so call `patch` again for a current one.
    """
    _check_module("patch", model)
    if not (keep_logits is None or isinstance(keep_logits, bool)):
        raise TypeError(f"patch: keep_logits must be True, False or None, got {keep_logits!r}")
    proofs: dict[tuple[type, str], tuple[Proof, ...]] = {}  # shared by the layers of the model
    for module in reversed(list(model.modules())):  # children first
        if _gains_from_entries(module):
            blocks = _find_blocks(module, proofs)
            state = entries.attach(module, scope.role_of(module), ["forward", *blocks.keys() - {"forward"}])
            state.blocks |= blocks
            if type(module).train is not nn.Module.train:
                below = ((path, each) for path, each in module.named_modules() if path and "forward" in vars(each))
                patched = {type(each): path for path, each in below if PATCH in vars(each)}
                state.witnesses = tuple(patched.values())
    if keep_logits is not None:
        _set_heads(model, [] if keep_logits else logits.find_heads(model))
    _set_idle_entries(model)
    return report_on(model, wants_head=keep_logits is False)


def freeze(model: nn.Module, weights: str | None = None) -> PatchReport:
    """Patches `model` for inference on the CPU, and packs its weights in place, in the kernels' own layout.

    The weights of linear, feed-forward, attention and recurrent layers are packed, and their dense memory is freed.
    They stay the same parameters, and can be read, written, saved and loaded, but not trained. The kernels that
    inference needs are built at once. The model's mode stays as it is, so call `model.eval()` too.

    Args:
        model: any `nn.Module`.
        weights: None keeps each weight's values and dtype. "int8" rounds them to 8 bits, with a scale for each output.

    Returns:
        `patch`'s report, with the frozen weights in `frozen`, and in `notes` why any other layer stays dense.
    """
    _check_module("freeze", model)
    if not (weights is None or (isinstance(weights, str) and weights == INT8)):
        raise ValueError(f"freeze: weights must be None or {INT8!r}, got {weights!r}")
    reasons = freezing.pack_weights(model, weights)
    report = patch(model)
    freezing.watch_owners(model)
    freezing.build_kernels(model)
    report.notes.update({path: f"stays dense, because {reason}" for path, reason in reasons.items()})
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch` and `freeze`. Layers that were built from `fusedops.nn` stay."""
    _check_module("unpatch", model)
    for module in model.modules():
        outcomes.forget(module)
        entries.detach(module)
        freezing.unpack_weights(module)


def _check_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _gains_from_entries(module: nn.Module) -> bool:
    if not entries.can_have_entries(module) or isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return False
    package = str(type(module).forward.__module__).partition(".")[0]
    if package == "torch" and isinstance(module, nn.Linear):
        is_wide = min(module.in_features, module.out_features) >= NARROWEST_LINEAR
        return is_wide or is_frozen(module._parameters.get("weight"))
    is_registered = registration_of(type(module)) is not None
    return is_registered or (isinstance(module, _TORCH_LAYERS) if package == "torch" else package != "fusedops")


def _find_blocks(module: nn.Module, proofs: dict[tuple[type, str], tuple[Proof, ...]]) -> dict[str, Any]:
    """The methods that are blocks, and those that resemble one, which may become one when an adapter is merged."""
    cls = type(module)
    evoformer.register_if_known(cls)
    if registration_of(cls):
        return {"forward": RegisteredBlock()}
    known = vars(module)[PATCH].blocks if PATCH in vars(module) else {}
    blocks, resembling = dict(known), {}
    for name in unary_methods(cls) if scope.role_of(module) in (scope.GENERAL, scope.FAST_PATH) else ():
        block = known.get(name) or ProvedBlock(name, proofs.get((cls, name), ()))
        proof = block.prepare(module)
        proofs[cls, name] = block.proofs
        if proof and proof.pattern is not None:
            blocks[name] = block
        elif proof and proof.resembles_block:
            resembling = {name: block}  # a helper comes after the `forward` that calls it
    is_around_one = any(PATCH in vars(each) and vars(each)[PATCH].blocks for each in module.modules())
    return blocks or ({} if is_around_one and "forward" in resembling else resembling)


def _set_heads(model: nn.Module, heads: list[str]) -> None:
    """Tells every module above a head where it is, since any of them may be the one that the user calls."""
    for path, module in model.named_modules():
        if PATCH in vars(module):
            prefix = f"{path}." if path else ""
            below = (head.removeprefix(prefix) for head in heads if head.startswith(prefix))
            vars(module)[PATCH].head = next(below, None)


def _set_idle_entries(model: nn.Module) -> None:
    """Picks the entries that skip fusedops on a small input.

    With narrow weights, all do. With wide ones, a small input still gains in training, and in a feed-forward.
    """
    patches = {module: vars(module)[PATCH] for module in model.modules() if PATCH in vars(module)}
    trains_without_logits = any(each.head is not None for each in patches.values())
    for module, each in patches.items():
        can_idle = each.role in (scope.GENERAL, scope.FAST_PATH, scope.RECURRENT) and not fuses_small()
        names = tuple({"forward", *each.blocks}) if can_idle else ()
        weights = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))
        if each.role != scope.GENERAL and any(map(is_frozen, module.parameters())):  # which torch would unpack
            each.idle_when_small = (), ()
        elif each.role == scope.RECURRENT:  # only torch's own `forward` is known to read its input as steps
            each.idle_when_small = (names, names) if is_torchs(type(module).forward) else ((), ())
        elif all(weight.numel() < NARROW_WEIGHT for weight in weights):
            each.idle_when_small = names, () if trains_without_logits else names
        else:
            busy = {name for name, block in each.blocks.items() if block.gains_when_small}
            each.idle_when_small = tuple(name for name in names if name not in busy), ()
