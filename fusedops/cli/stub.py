"""`python -m fusedops stub`: the text of a .pyi file, since editors and type checkers cannot read a library."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from fusedops.meta import OpMeta
from fusedops.meta.describe import describe
from fusedops.runtime.calling.arguments import Binder
from fusedops.runtime.loading.library import read_declarations
from fusedops.runtime.stored.binary import open_binary

_HEADER = """# Written by `python -m fusedops stub`.
import collections.abc
import typing

import torch

import fusedops
"""
_OP = '''
class _{name}(fusedops.OpFunction):
    def __call__{signature}:
        """{description}"""

{name}: _{name}
'''
# A stub hides its module, so this stands for the names that it leaves out.
_THE_REST = "\ndef __getattr__(name: str) -> typing.Any: ...\n"


class _Verbatim(str):
    __repr__ = str.__str__


def run(target: str) -> None:
    if Path(target).is_file() or target.endswith(".so"):
        path = Path(target).resolve()
        ops, rest = read_declarations(open_binary(path), path), ""
    else:
        ops, rest = _ops_in(target.rstrip("/")), _THE_REST
    print(_HEADER, *(_stub(name, meta) for name, meta in ops.items()), rest, sep="", end="")


def _ops_in(module: str) -> dict[str, OpMeta]:
    try:
        members = vars(importlib.import_module(module))
    except (ImportError, TypeError) as error:
        raise ValueError(f"{module} is neither a file nor a module that can be imported: {error}") from None
    found = {name: getattr(value, "meta", None) for name, value in members.items() if inspect.ismethod(value)}
    if ops := {name: meta for name, meta in found.items() if isinstance(meta, OpMeta)}:
        return ops
    raise ValueError(f"the module {module} holds no op: give each a name there, as in `f = ops.f`")


def _stub(name: str, meta: OpMeta) -> str:
    signature = Binder(meta).signature()
    parameters = [inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)]
    for parameter in signature.parameters.values():
        # A call takes a tuple for a list.
        annotation = inspect.formatannotation(parameter.annotation).replace("list[", "collections.abc.Sequence[")
        parameters.append(parameter.replace(annotation=_Verbatim(annotation), default=_default(parameter.default)))
    description = textwrap.indent(describe(meta), " " * 8).strip().replace("\\", "\\\\").replace('"', '\\"')
    return _OP.format(name=name, signature=signature.replace(parameters=parameters), description=description)


def _default(value: Any) -> Any:
    """Python has no literal for infinity or NaN."""
    return _Verbatim("...") if re.search(r"\b(inf|nan)\b", repr(value)) else value
