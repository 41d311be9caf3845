"""Tells torch's own functions from the wrappers that users put in their place."""

import functools
import gc
import sys
import types
from typing import Any

from torch import Tensor

from fusedops._torch import NATIVE_NAMESPACES, OPERATOR_TYPES, TensorBase

NATIVE_TYPES = frozenset(
    [types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType]
)


def is_torchs(function: Any) -> bool:
    """`functools.wraps` copies a function's name and module, but not its globals."""
    if type(function) is types.FunctionType:
        return bool(function.__globals__.get("__name__", "").partition(".")[0] == "torch")
    return type(function) in NATIVE_TYPES


def is_native_operator(function: Any) -> bool:
    """Whether it is one of the C++ functions that a function mode sees."""
    return type(function) is types.BuiltinFunctionType and any(
        getattr(namespace, function.__name__, None) is function for namespace in NATIVE_NAMESPACES
    )


def really_called(function: Any) -> Any:
    """For a function mode: the function that made this call.

    torch looks it up by its public name, and so hands the mode any wrapper that has taken that name. The wrapper is
    running already, and must not be called a second time.
    """
    if is_torchs(function) or isinstance(function, OPERATOR_TYPES):
        return function
    dispatcher = sys._getframe(2)
    if dispatcher.f_code.co_name == "handle_torch_function" and (caller := dispatcher.f_back):
        in_torch = caller.f_globals.get("__name__", "").startswith("torch.")
        if in_torch and caller.f_code.co_name != "wrapped":  # the decorator of a C++ method, which passes itself
            return _function_of(caller.f_code)
        return function
    name = next((name for name, method in vars(Tensor).items() if method is function), "")
    return getattr(TensorBase, name, function)


@functools.cache
def _function_of(code: types.CodeType) -> Any:
    """A frame holds only the code object, so search for the function that owns it."""
    return next(each for each in gc.get_referrers(code) if type(each) is types.FunctionType)
