"""Every private name of torch's that the runtime relies on. Check this file first against a new torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

_C: Any = torch._C

SingleLevelFunction: Any = _SingleLevelFunction
OpOverload = torch._ops.OpOverload

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_transform_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _C._functorch.unwrap_if_dead
check: Callable[[Any, Callable[[], str]], None] = torch._check

# Inside a kernel, a view must not be tracked as one: autograd would then forbid in-place use of the op's result.
below_autograd = _C._AutoDispatchBelowADInplaceOrView
AFTER_AUTOGRAD = _C._after_ADInplaceOrView_keyset


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def is_tracing_backward() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def apply_at_this_level(function: Any, *args: Any) -> Any:
    """Apply a SingleLevelFunction. An Autograd kernel sees one level of torch.func's transforms at a time."""
    if not transforms_active():
        return function.apply(*args)
    with enable_single_level_autograd_function():
        return function.apply(*args)


@contextmanager
def outer_levels_recording(grad_enabled: bool) -> Iterator[None]:
    """A Function's forward turns both grad modes off, which would also hide the op from outer transforms."""
    with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
        yield


def without_key(key: str) -> Callable[[], Any]:
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda: _C._ExcludeDispatchKeyGuard(keys)


def is_defined(qualified_name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(qualified_name))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def salt_compile_cache(qualified_name: str, version: str) -> None:
    """Put `version` into the key of torch.compile's disk cache, for graphs that do not spell it out."""
    config: Any = sys.modules.get("torch._inductor.config")
    if config:
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, qualified_name: version}
