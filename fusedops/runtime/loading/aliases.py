"""The kernel ops that traces, decomposed programs and AOTInductor packages name.

A build's own namespace changes with every byte of it. So each operator is registered once more, in a namespace named
after its declarations alone, and those ops run whichever build was loaded last.
"""

import hashlib
import json
from collections.abc import Callable, Iterable

from fusedops.meta.statements import Statement, merge_statements
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.operator import LoadedOperator
from fusedops.runtime.loading.binding import bind_plugin
from fusedops.runtime.loading.registration import register_kernel_ops
from fusedops.runtime.stored.binary import Binary

_by_namespace: dict[str, "_Alias"] = {}


class _Alias:
    def __init__(self, namespace: str, operator: LoadedOperator, binary: Binary | None) -> None:
        self.kernel = register_kernel_ops(operator.meta, namespace, None)
        self._bind(operator, binary)

    def point_at(self, operator: LoadedOperator, binary: Binary | None) -> None:
        if operator is not self._operator:
            self._unbind()
            self._operator.drop_alias(self.kernel)
            self._bind(operator, binary)

    def _bind(self, operator: LoadedOperator, binary: Binary | None) -> None:
        self._operator = operator
        self._unbind: Callable[[], None] = bind_plugin(self.kernel, operator.meta, binary)
        operator.add_alias(self.kernel)


def publish(operator: LoadedOperator, binary: Binary | None, format_1_digests: Iterable[str] = ()) -> None:
    """Programs made with a build of format 1 name that build, so its digest gets an alias too."""
    statements = binary.statements if binary else operator.definition
    stable, *_ = [
        _alias(f"_{operator.library_name}_{operator.meta.name}_{digest}", operator, binary)
        for digest in (declaration_digest(statements, operator.meta.name), *format_1_digests)
    ]
    operator.kernel.stable = stable


def _alias(namespace: str, operator: LoadedOperator, binary: Binary | None) -> KernelOp:
    if namespace not in _by_namespace:
        _by_namespace[namespace] = _Alias(namespace, operator, binary)
    _by_namespace[namespace].point_at(operator, binary)
    return _by_namespace[namespace].kernel


def declaration_digest(statements: list[Statement], op_name: str) -> str:
    """Stored programs hold this, so how it is made may never change."""
    merged = merge_statements([statement for statement in statements if statement.name == op_name])
    fields = {kind: statement.fields for (kind, _), statement in merged.items()}
    return hashlib.sha256(json.dumps([op_name, fields], sort_keys=True).encode()).hexdigest()[:16]
