"""Registers the operators of a built plugin, or one that is defined in Python."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from fusedops._forking import no_fork
from fusedops._version import __version__
from fusedops.meta import DeclarationError, OpMeta
from fusedops.meta.errors import choices
from fusedops.meta.names import IDENTIFIER
from fusedops.meta.parse import parse_library, require_kernels
from fusedops.meta.statements import Statement
from fusedops.runtime.calling.operator import LoadedOperator, OpLibrary, published
from fusedops.runtime.calling.python_kernel import Functions, python_kernels
from fusedops.runtime.loading import aliases, public_op
from fusedops.runtime.loading.binding import add_short_cuts, bind_plugin
from fusedops.runtime.loading.registration import register_kernel_ops
from fusedops.runtime.stored.binary import Binary, digests_in_format_1, open_binary
from fusedops.runtime.stored.released import format_mark

_operators: dict[tuple[str, str, str], LoadedOperator] = {}  # by (library name, binary digest, op name)
_definitions: Counter[tuple[str, str]] = Counter()  # by (library name, op name)


def library_name(binary: Binary, path: Path) -> str:
    name = binary.name or path.name.partition(".")[0]
    if not re.fullmatch(IDENTIFIER, name):
        raise ValueError(f"{path} carries no library name, and {name!r} cannot be one: rename the file")
    return name


def read_declarations(binary: Binary, path: Path, only: Iterable[str] | None = None) -> dict[str, OpMeta]:
    declared = list(dict.fromkeys(statement.name for statement in binary.statements))
    if not declared:
        raise DeclarationError(f"{path} declares no op: add a FUSEDOPS_OP statement")
    picked = declared if only is None else [only] if isinstance(only, str) else list(only)
    if unknown := [name for name in picked if name not in declared]:
        raise ValueError(f"`only` names {choices(map(repr, unknown))}, but the library's ops are {choices(declared)}")
    statements = [statement for statement in binary.statements if statement.name in picked]
    declarations = parse_library(statements, binary.format)
    # Format 1 does not say whether its .cu sources were left out.
    if binary.format > 1 and not binary.cuda_left_out:
        require_kernels(statements)
    return declarations


def find_operator(name: str, op_name: str, digest: str) -> LoadedOperator | None:
    """That build's if it is loaded, or else the latest one's."""
    return _operators.get((name, digest, op_name)) or published.get(f"{name}::{op_name}")


def register_library(path: Path, only: Iterable[str] | None, earlier_builds: Iterable[Path] = ()) -> OpLibrary:
    """Programs that name one of `earlier_builds`, which were made from the same sources, run this one."""
    with no_fork:
        binary = open_binary(path)
        name = library_name(binary, path)
        # Everything that can fail comes before the first registration.
        declarations = read_declarations(binary, path, only)
        _check_free(name, declarations)
        format_1_digests = [binary.digest] if binary.format == 1 else digests_in_format_1(earlier_builds)

        operators = {}
        for op_name, meta in declarations.items():
            key = (name, binary.digest, op_name)
            if key not in _operators:
                _operators[key] = _register(name, binary, meta)
            operators[op_name] = _operators[key]
            operators[op_name].origin = path, binary.digest
        for operator in operators.values():
            public_op.publish(name, operator)
            aliases.publish(operator, binary, format_1_digests)
    for operator in operators.values():
        operator.drop_stale_graphs()
    return OpLibrary(name, path, operators)


def register_definition(name: str, statements: list[Statement], functions: Sequence[Functions]) -> LoadedOperator:
    """`functions` are the kernels of the op, of its grad op, and so on."""
    (meta,) = parse_library(statements).values()
    for statement, declared, by_device in zip(statements, meta.chain(), functions, strict=False):
        with statement.blamed():
            if not python_kernels(declared, by_device):
                raise DeclarationError("it has no kernel: give it a function as `cpu` or `cuda`")
    with no_fork:
        _check_free(name, [meta.name])
        # As with builds, a second definition leaves recorded graphs their kernels. The count is the same in each run
        # of a script, so that torch.compile's cache can be hit.
        _definitions[name, meta.name] += 1
        build = f"{aliases.declaration_digest(statements, meta.name)}_{_definitions[name, meta.name]}"
        kernel = register_kernel_ops(meta, f"_{name}_{meta.name}_python_{build}", None)
        bind_plugin(kernel, meta, None)
        operator = LoadedOperator(name, kernel, f"{__version__}-{build}")
        operator.definition = statements
        operator.add_python_kernels(functions)
        public_op.publish(name, operator)
        aliases.publish(operator, None)
    operator.drop_stale_graphs()
    return operator


def _check_free(name: str, op_names: Iterable[str]) -> None:
    if name == "fusedops":
        raise ValueError("the library name 'fusedops' belongs to the built-in operators; choose another")
    for op_name in op_names:
        public_op.check_free(name, op_name)


def _register(name: str, binary: Binary, meta: OpMeta) -> LoadedOperator:
    # Each build has a namespace of its own, so graphs recorded before a reload keep the code that they ran.
    kernel = register_kernel_ops(meta, f"_{name}_{meta.name}_build_{binary.digest}", None)
    bind_plugin(kernel, meta, binary)
    add_short_cuts(kernel, binary)
    return LoadedOperator(name, kernel, f"{__version__}-{binary.digest}{format_mark(binary.format)}")
