"""The kernel ops that traces, decomposed programs and AOTInductor packages name.

A build's own namespace changes with every byte of it. So each operator is registered once more, in a namespace named
after its declarations alone, and those ops run whichever build was loaded last.
"""

import hashlib
import json
from collections.abc import Callable, Iterable

from fusedops.meta import OpMeta
from fusedops.meta.parse import parse_library
from fusedops.meta.statements import Statement, merge_statements
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.operator import LoadedOperator
from fusedops.runtime.loading.binding import bind_as_format_3, bind_plugin
from fusedops.runtime.loading.registration import register_kernel_ops
from fusedops.runtime.stored.binary import Binary

_by_namespace: dict[str, "_Alias"] = {}


class _Alias:
    def __init__(self, namespace: str, meta: OpMeta, operator: LoadedOperator, binary: Binary | None) -> None:
        self.kernel = register_kernel_ops(meta, namespace, None)
        self._bind(operator, binary)

    def point_at(self, operator: LoadedOperator, binary: Binary | None) -> None:
        if operator is not self._operator:
            self._unbind()
            self._operator.drop_alias(self.kernel)
            self._bind(operator, binary)

    def _bind(self, operator: LoadedOperator, binary: Binary | None) -> None:
        self._operator = operator
        self._unbind: Callable[[], None] = (
            bind_plugin(self.kernel, operator.meta, binary)
            if _has_same_slots(self.kernel.meta, operator.meta)
            else bind_as_format_3(self.kernel, operator.kernel)
        )
        operator.add_alias(self.kernel)


def publish(operator: LoadedOperator, binary: Binary | None, format_1_digests: Iterable[str] = ()) -> None:
    """Programs made with a build of format 1 name that build, so its digest gets an alias too."""
    statements = binary.statements if binary else operator.definition
    meta = operator.meta
    digest = declaration_digest(statements, meta.name)
    if meta.nest and meta.nest.states:
        (old,) = parse_library([each for each in statements if each.name == meta.name], plugin_format=3).values()
        if not _has_same_slots(old, meta):
            operator.in_format_3 = _alias(digest, old, operator, binary)
            digest += "_format4"
    operator.kernel.stable, *_ = [_alias(each, meta, operator, binary) for each in (digest, *format_1_digests)]


def _has_same_slots(one: OpMeta, other: OpMeta) -> bool:
    """The same declarations differ only in a Scan's first and last states, between format 3 and later ones."""
    return not one.nest or (one.inputs, one.outputs) == (other.inputs, other.outputs)


def _alias(digest: str, meta: OpMeta, operator: LoadedOperator, binary: Binary | None) -> KernelOp:
    namespace = f"_{operator.library_name}_{meta.name}_{digest}"
    if namespace not in _by_namespace:
        _by_namespace[namespace] = _Alias(namespace, meta, operator, binary)
    _by_namespace[namespace].point_at(operator, binary)
    return _by_namespace[namespace].kernel


def declaration_digest(statements: list[Statement], op_name: str) -> str:
    """Stored programs hold this, so how it is made may never change."""
    merged = merge_statements([statement for statement in statements if statement.name == op_name])
    fields = {kind: statement.fields for (kind, _), statement in merged.items()}
    return hashlib.sha256(json.dumps([op_name, fields], sort_keys=True).encode()).hexdigest()[:16]
