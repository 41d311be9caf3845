"""An operator's parsed declaration."""

from dataclasses import dataclass, field

from fusedops.meta.attributes import Attr
from fusedops.meta.nest import Nest
from fusedops.meta.slots import Slot
from fusedops.meta.statements import Kernel

ORDER_SUFFIXES = ("", "_grad", "_double_grad")


@dataclass(frozen=True)
class OpMeta:
    """A forward op (`order` 0), its grad op (1) or its double-grad op (2).

    A grad op's slots carry the dtypes and shapes of the slots that they refer to.
    """

    name: str
    order: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attrs: tuple[Attr, ...]
    inplace: dict[str, str] = field(default_factory=dict)  # input name -> output name
    strided: frozenset[str] = frozenset()
    batched: bool = False
    unbatched_by: frozenset[str] = frozenset()
    autocast: str | None = None
    kernels: tuple[Kernel, ...] = ()
    grad: "OpMeta | None" = None
    keeps_channels_last: bool = False
    # A Map's or a Scan's, which derived.py explains.
    nest: Nest | None = None
    tangent: "OpMeta | None" = None
    mapped: "OpMeta | None" = None

    @property
    def title(self) -> str:
        return self.name + ORDER_SUFFIXES[self.order]

    @property
    def authors_name(self) -> str:
        """Without the suffixes of the ops that come with a Map or a Scan."""
        return self.name.partition("__")[0]

    @property
    def returned_outputs(self) -> tuple[Slot, ...]:
        """The outputs that the kernel returns: all but the in-place ones."""
        return tuple(slot for slot in self.outputs if slot.name not in self.inplace.values())

    def input_index(self, name: str) -> int | None:
        return next((index for index, slot in enumerate(self.inputs) if slot.name == name), None)

    def mirrored_input(self, output: Slot) -> int | None:
        """The input whose shape and dtype `output` has, where the declaration alone says so."""
        for input_name, output_name in self.inplace.items():
            if output_name == output.name and self.order == 0:
                return self.input_index(input_name)
        if self.order > 0:
            return self.input_index(primal_name(output.name))
        return 0 if output.shape is None and not output.broadcasts else None

    def chain(self) -> list["OpMeta"]:
        """This op, then its grad op and that one's, as far as they are declared."""
        return [self, *(self.grad.chain() if self.grad else [])]

    def family(self) -> list["OpMeta"]:
        """The chain, and the other ops that come with a Map or a Scan."""
        return [self, *(op for each in (self.grad, self.tangent, self.mapped) if each for op in each.family())]


def grad_name(name: str) -> str:
    return f"Grad({name})"


def primal_name(name: str) -> str:
    return name.removeprefix("Grad(").removesuffix(")")
