"""Every private name of torch's that the runtime relies on. Check this file first against a new torch."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch._functorch import utils as functorch_utils
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

_C: Any = torch._C

SingleLevelFunction: Any = _SingleLevelFunction
enable_single_level_autograd_function = functorch_utils.enable_single_level_autograd_function
OpOverload = torch._ops.OpOverload

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_transform_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _C._functorch.unwrap_if_dead
check: Callable[[Any, Callable[[], str]], None] = torch._check

# Inside a kernel, a view must not be tracked as one: autograd would then forbid in-place use of the op's result.
below_autograd = _C._AutoDispatchBelowADInplaceOrView
AFTER_AUTOGRAD = _C._after_ADInplaceOrView_keyset
# These two stop short of the key at which an in-place op bumps version counters.
skipping_autograd = _C._AutoDispatchBelowAutograd
FROM_VERSION_BUMP = _C._after_autograd_keyset

_ORDINARY_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView).raw_repr()
_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)

autograd_is_skipped: Callable[[], bool] = partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
)


def nothing_precedes_autograd(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a call with these tensors would meet no tracer, mode, transform, subclass or autocast on its way."""
    if (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY_KEYS
        or _C._is_any_autocast_enabled()
        or _C._is_torch_function_mode_enabled()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _ORDINARY_TYPES or is_transform_wrapper(tensor)):
            return False
    return True


def boxed_caller(op: OpOverload) -> Callable[..., Any]:
    """Calls the dispatcher without the search for `__torch_function__`, which takes longer than a small kernel."""
    return partial(_C._dispatch_call_boxed, op._handle)


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def is_tracing_backward() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def seen_by_outer_levels(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Function's forward turns both grad modes off, which would also hide an op from outer transforms."""
    grad_enabled = torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
            return function(*args)

    return run


def without_key(key: str) -> Callable[[], Any]:
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda: _C._ExcludeDispatchKeyGuard(keys)


def is_defined(qualified_name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(qualified_name))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_tracing() -> bool:
    """Whether a compiler is at work. torch 2.11's `is_compiling` is false in kernels that Dynamo runs on fakes."""
    return torch._guards.TracingContext.try_get() is not None


def salt_compile_cache(qualified_name: str, version: str) -> None:
    """Put `version` into the key of torch.compile's disk cache, for graphs that do not spell it out."""
    config: Any = sys.modules.get("torch._inductor.config")
    if config:
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, qualified_name: version}
