"""`torch.ops.<library>.<op>`: a stable name for whichever build of an operator was loaded last.

Exported programs store this name. It is composite, so everything else sees the kernel ops behind it.
"""

from typing import Any

import torch

from fusedops import _torch
from fusedops.runtime.calling import schema
from fusedops.runtime.calling.operator import LoadedOperator, published
from fusedops.runtime.stored.released import is_from_format_3

_by_name: dict[str, "TorchOpsEntry"] = {}


class TorchOpsEntry:
    def __init__(self, library_name: str, operator: LoadedOperator) -> None:
        self.operator = operator
        self.schema = schema.public_schema(operator.meta)
        self._library = torch.library.Library(library_name, "FRAGMENT")
        name = self._library.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(getattr(torch.ops, library_name), name).default
        # The second key comes before every torch.func transform, so none of them needs a rule for this op.
        for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
            self._library.impl(name, self._run, key)

    def _run(self, *args: Any) -> Any:
        operator = self.operator
        binder = operator.binder
        values = binder.with_defaults(args)
        version = args[-1] if len(args) > len(binder.names) else ""
        if _torch.is_tracing() and version != (current := operator.version()):
            _torch.salt_compile_cache(self.op.name(), current)
        outputs = operator.run(values, bool(version), operator.in_format_3 if is_from_format_3(version) else None)
        if _torch.has_dispatch_modes():
            operator.count_flops(values, outputs)
        return operator.public_result(outputs)


def check_free(library_name: str, op_name: str) -> None:
    qualified = f"{library_name}::{op_name}"
    if not isinstance(getattr(torch.ops, library_name), type(torch.ops.aten)) or library_name in ("aten", "prim"):
        raise ValueError(f"the library name {library_name!r} is torch's own; choose another")
    if qualified not in _by_name and _torch.is_defined(qualified):
        raise ValueError(f"torch.ops.{library_name}.{op_name} is already defined outside fusedops; choose another name")


def publish(library_name: str, operator: LoadedOperator) -> None:
    qualified = operator.qualified_name
    public = _by_name.get(qualified)
    if public:
        public.operator.public_op = None
        if public.schema != schema.public_schema(operator.meta):
            _torch.unregister(public._library)
            public = None
    if public is None:
        public = _by_name[qualified] = TorchOpsEntry(library_name, operator)
    public.operator = published[qualified] = operator
    operator.public_op = public.op
