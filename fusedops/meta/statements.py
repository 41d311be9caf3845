"""A library's FUSEDOPS_*OP statements, read from its fields and merged into one for each op."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusedops.meta.errors import DeclarationError, choices

# By derivative order.
KINDS = ("op", "grad_op", "double_grad_op")
DEVICES = ("cpu", "cuda")
# What .Map or .Scan attaches for one device, as in include/fusedops/detail/elementwise/host.h.
ELEMENTWISE_KERNELS = 12
# 2: the wrapper checks storage, and the library says whether its .cu sources were left out, and which
# instructions it needs.
# 3: required, optional and ScalarType attributes, outputs that keep channels_last, and Map and Scan.
# 4: Map and Scan keep integers exact, and a final state keeps its precision.
PLUGIN_FORMAT = 4


@dataclass(frozen=True)
class Kernel:
    """`index` is its place in the library. `signature` reads "Tensor&;float;->Tensor;"."""

    device: str
    index: int
    signature: str
    file: str
    line: int
    is_elementwise: bool = False


@dataclass
class Statement:
    kind: str
    name: str
    file: str = ""
    line: int = 0
    fields: dict[str, list[str]] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"FUSEDOPS_{self.kind.upper()}({self.name})"

    def values(self, key: str) -> list[str]:
        """The fields under `key`, each "markers|text"."""
        return self.fields.get(key, [])

    def texts(self, key: str) -> list[str]:
        return [value.partition("|")[2] for value in self.values(key)]

    @contextmanager
    def blamed(self, kernel: Kernel | None = None) -> Iterator[None]:
        """Give a DeclarationError the place of this statement, or of the one that attached `kernel`."""
        try:
            yield
        except DeclarationError as error:
            if error.file is not None:
                raise
            place = kernel or self
            raise DeclarationError(f"{self.title}: {error}", place.file, place.line) from None


def read_statements(fields: Iterable[tuple[str, str]]) -> list[Statement]:
    statements: list[Statement] = []
    kernel_count = 0
    for key, value in fields:
        if key in KINDS:
            statements.append(Statement(key, value))
            continue
        statement = statements[-1]
        if key == "file":
            statement.file = value
        elif key == "line":
            statement.line = int(value)
        elif (device := key.removesuffix("_function")) in DEVICES:
            is_elementwise = device != key
            statement.kernels.append(
                Kernel(device, kernel_count, value, statement.file, statement.line, is_elementwise)
            )
            kernel_count += ELEMENTWISE_KERNELS if is_elementwise else 1
        else:
            statement.fields.setdefault(key, []).append(value)
    return statements


def merge_statements(statements: list[Statement]) -> dict[tuple[str, str], Statement]:
    """One statement for each (kind, name), holding the kernels that other statements attach to it."""
    merged: dict[tuple[str, str], Statement] = {}
    for statement in statements:
        if statement.fields:
            with statement.blamed():
                if first := merged.get((statement.kind, statement.name)):
                    raise DeclarationError(f"duplicate declaration; the first is at {first.file}:{first.line}")
            merged[statement.kind, statement.name] = Statement(
                statement.kind, statement.name, statement.file, statement.line, statement.fields
            )
    for statement in statements:
        with statement.blamed():
            if not (declaration := merged.get((statement.kind, statement.name))):
                declared = choices(name for kind, name in merged if kind == statement.kind)
                raise DeclarationError(f"no statement gives its Inputs and Outputs; those declared are {declared}")
            for kernel in statement.kernels:
                for first_kernel in declaration.kernels:
                    if first_kernel.device == kernel.device:
                        place = f"{first_kernel.file}:{first_kernel.line}"
                        raise DeclarationError(f"duplicate {kernel.device} kernel; the first is at {place}")
                declaration.kernels.append(kernel)
    return merged
