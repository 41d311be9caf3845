"""While a function is traced, `type(eps)` must say float and `type(x)` Tensor, as they do when it really runs.

isinstance asks the object, but `type` does not. So each of the user's modules that calls it gets a global of that name,
for as long as the trace lasts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fusedops.fusing.context import is_users, names_in


class _Type:
    """The built-in `type`, except that `true_type(value)` answers `type(value)`."""

    def __init__(self, true_type: Callable[[Any], type]) -> None:
        self._true_type = true_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        found = self._true_type(args[0])
        return self if found is type else found

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, type)

    def __getattr__(self, name: str) -> Any:
        return getattr(type, name)


@contextmanager
def answering_type(function: Any, true_type: Callable[[Any], type]) -> Iterator[None]:
    """In the function's own module, and in that of any helper which is handed a traced value."""
    stand_in, namespaces = _Type(true_type), []

    def shadow(namespace: dict[str, Any]) -> None:
        if "type" not in namespace:
            namespace["type"] = stand_in
            namespaces.append(namespace)

    def holds_traced(value: Any) -> bool:
        items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
        return any(true_type(item) is not type(item) for item in items)

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        calls_type = event == "call" and is_users(frame) and "type" in names_in(frame.f_code)
        if calls_type and any(map(holds_traced, frame.f_locals.values())):
            shadow(frame.f_globals)

    # A profiler's hook could not be put back, so beside one only the function's own module is covered.
    if is_hooked := sys.getprofile() is None:
        sys.setprofile(on_event)
    else:
        shadow(getattr(function, "__globals__", {}))
    try:
        yield
    finally:
        if is_hooked:
            sys.setprofile(None)
        for namespace in namespaces:
            del namespace["type"]
