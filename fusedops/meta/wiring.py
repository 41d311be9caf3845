"""Resolves a grad op's names against the op that it differentiates."""

from dataclasses import replace

from fusedops.meta.attributes import Attr
from fusedops.meta.declaration import OpMeta
from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.slots import Slot


def wire_inputs(slots: list[Slot], parent: OpMeta) -> tuple[Slot, ...]:
    gradients = [_gradient_of(slot) for slot in parent.outputs if not slot.saved and not slot.is_discrete]
    wired = _resolve(slots, [*parent.inputs, *parent.outputs, *gradients], "input")
    if parent.order == 1 and (saved := [slot.name for slot in parent.inputs if slot.saved]):
        raise DeclarationError(
            f"the grad op reads the Saved output {choices(saved)}, so a double-grad op would miss the term that flows "
            "through it; recompute it in the grad op, or give higher derivatives with set_grad"
        )
    if not any(slot.name == gradient.name for slot in wired for gradient in gradients):
        raise DeclarationError(f"it reads no upstream gradient; name one of {choices(slot.name for slot in gradients)}")
    return wired


def wire_outputs(slots: list[Slot], parent: OpMeta) -> tuple[Slot, ...]:
    return _resolve(slots, [_gradient_of(slot) for slot in parent.inputs if not slot.is_discrete], "output")


def wire_attrs(attrs: list[Attr], parent: OpMeta) -> tuple[Attr, ...]:
    known = {attr.name: attr for attr in parent.attrs}
    for attr in attrs:
        if attr.name not in known:
            raise DeclarationError(f"unknown attribute `{attr.name}`; {parent.title} has {choices(known)}")
        if attr.type != known[attr.name].type:
            raise DeclarationError(f"`{attr.name}` is {attr.type} here but {known[attr.name].type} in {parent.title}")
    return tuple(known[attr.name] for attr in attrs)


def _gradient_of(slot: Slot) -> Slot:
    return replace(slot, grad_depth=slot.grad_depth + 1)


def _resolve(slots: list[Slot], candidates: list[Slot], role: str) -> tuple[Slot, ...]:
    """Each slot as its candidate describes it, so markers need not be repeated, though they may not contradict."""
    known = {candidate.name: candidate for candidate in candidates}
    resolved = []
    for slot in slots:
        if slot.name not in known:
            raise DeclarationError(f"unknown {role} `{slot.name}`; the valid {role}s are {choices(known)}")
        origin = known[slot.name]
        for marker, here, there in (
            ("Vec", slot.is_list, origin.is_list),
            ("Host", slot.host, origin.host),
            ("Saved", slot.saved, origin.saved),
            # A gradient may be Optional on its own: the kernel then returns nullopt where it is not needed.
            ("Optional", slot.optional and role == "input", origin.optional),
        ):
            if here and not there:
                raise DeclarationError(f"`{slot.name}` is marked {marker}, but `{slot.base}` was declared without it")
        if slot.dtype not in (None, origin.dtype) or (slot.shape and not _same_shape(slot, origin)):
            raise DeclarationError(f"`{slot.name}` takes its dtype and shape from the forward op; declare them there")
        resolved.append(replace(origin, optional=origin.optional or slot.optional))
    return tuple(resolved)


def _same_shape(a: Slot, b: Slot) -> bool:
    return bool(a.shape and b.shape and (a.shape.dims, a.shape.ellipsis_at) == (b.shape.dims, b.shape.ellipsis_at))
