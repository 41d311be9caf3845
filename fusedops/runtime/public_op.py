"""`torch.ops.<library>.<op>`: a stable name for whichever build of an operator was loaded last.

Exported programs store this name. It is composite, so everything else sees the kernel ops behind it.
"""

from typing import TYPE_CHECKING, Any

import torch

from fusedops.runtime import schema, torch_private
from fusedops.runtime.values import as_result

if TYPE_CHECKING:
    from fusedops.runtime.operator import Operator

_by_name: dict[str, "PublicOp"] = {}


class PublicOp:
    def __init__(self, library_name: str, operator: "Operator") -> None:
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
        meta, binder = operator.meta, operator.binder
        values = binder.with_defaults(args)
        version = args[-1] if len(args) > len(binder.names) else ""
        if torch_private.is_tracing() and version != (current := operator.version()):
            torch_private.salt_compile_cache(self.op.name(), current)
        outputs = operator.run(values, traced=bool(version))
        result = as_result([outputs[index] for index in schema.public_outputs(meta)])
        # A FlopCounterMode sees only the kernel op, and its formula is under this one's name.
        for count in torch_private.flop_counters(self.op) if torch_private.has_dispatch_modes() else ():
            count(result, values, {})
        return result


def published(library_name: str, op_name: str) -> "Operator | None":
    public = _by_name.get(f"{library_name}::{op_name}")
    return public.operator if public else None


def named_by(names: set[str]) -> list["Operator"]:
    """The operators that code which uses these names could reach through `torch.ops`."""
    return [_by_name[name].operator for name in sorted(_by_name) if names.issuperset(["ops", *name.split("::")])]


def check_free(library_name: str, op_name: str) -> None:
    qualified = f"{library_name}::{op_name}"
    if not isinstance(getattr(torch.ops, library_name), type(torch.ops.aten)) or library_name in ("aten", "prim"):
        raise ValueError(f"the library name {library_name!r} is torch's own; choose another")
    if qualified not in _by_name and torch_private.is_defined(qualified):
        raise ValueError(f"torch.ops.{library_name}.{op_name} is already defined outside fusedops; choose another name")


def publish(library_name: str, operator: "Operator") -> None:
    qualified = f"{library_name}::{operator.meta.name}"
    public = _by_name.get(qualified)
    if public:
        public.operator.public_op = None
        if public.schema != schema.public_schema(operator.meta):
            torch_private.unregister(public._library)
            public = None
    if public is None:
        public = _by_name[qualified] = PublicOp(library_name, operator)
    public.operator = operator
    operator.public_op = public.op
