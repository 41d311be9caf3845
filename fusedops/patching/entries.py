"""An entry is the wrapper that `patch` puts on a module instance, under the name of `forward` or of another method.

It runs that method as a fused block, or else calls the class's own method inside our function mode (see scope.py).

An entry holds its module weakly, so a patched model is freed as promptly as a stock one. Entries in a copied `__dict__`
would still point at the first module, so every way of copying a module gives the copy new ones.

Pickles name `Handle`, `Patch`, `_new_copy`, the functions in `_instance_methods`, and the classes of the blocks.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from fusedops._torch import count_function_modes, dynamo_frame_hook, is_jit_tracing, saved_tensor_hooks
from fusedops.ops.packed.weight import UNCHANGED
from fusedops.patching import graphs, scope
from fusedops.policy import outcomes
from fusedops.policy.guards import PATCH, is_frozen, is_replaced
from fusedops.policy.limits import NEVER_WATCHED, TOO_SMALL, has_few_steps, is_unwatched_inference
from fusedops.policy.tools import refuse_script

_MODULE_GLOBALS = vars(torch.nn.modules.module)


class Handle:
    """A weak reference to a module. Entries are bound to this and not to the module, which would make a cycle."""

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    def module(self) -> Any:
        if (module := self.reference()) is None:
            raise ReferenceError("fusedops: a method of a patched module outlived it; keep a reference to the module")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.module(),)

    def __getattr__(self, name: str) -> Any:
        """Unpickling a method asks for it by name."""
        if name.startswith("__") or name == "reference":
            raise AttributeError(name)
        is_method = type(getattr(type(self.module()), name, None)) is FunctionType
        return _entry_for(self, name) if is_method else getattr(self.module(), name)


@dataclass
class Patch:
    """All that `patch` knows of one module. It is kept on the instance, and so in pickles."""

    handle: Handle
    role: str
    displaced: dict[str, Any] = field(default_factory=dict)  # what the instance had under an entry's name
    blocks: dict[str, Any] = field(default_factory=dict)  # by the name of the method
    head: str | None = None  # under keep_logits=False, the path of the layer that makes the logits
    # The names of the entries that go straight to their method on a small input: in inference, and in training.
    idle_when_small: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    witnesses: tuple[str, ...] = ()  # one patched descendant of each class, by path, for `_restore_lost_entries`
    is_on: bool = True  # False once unpatched, if someone's wrapper still holds an entry


@functools.lru_cache(maxsize=1024)
def _make_entry(cls: type, name: str, function: Any) -> Any:
    """`function` is what the class now has under this name."""

    def entry(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        module: Any  # accelerate binds this function to the module itself
        bound: tuple[Any, ...]
        module, is_compiled = self.reference() if type(self) is Handle else self, is_dynamo_compiling()
        if not is_compiled and (caller := sys._getframe(1)).f_globals is _MODULE_GLOBALS:
            called = caller.f_locals.get("self")
            module = module if called is module else _copy_or_same(self, module, called)
        patch = (self.module() if module is None else module).__dict__.get(PATCH)
        if patch is not None and name in patch.displaced:
            method, bound = patch.displaced[name], ()
        else:
            method, bound = getattr(type(module), name, None), (module,)
            if not is_compiled and method is not function:
                return _after_class_edit(module, name, function)(*args, **kwargs)
        if patch is None or not patch.is_on:
            return method(*bound, *args, **kwargs)
        if not is_compiled and not dynamo_frame_hook():
            if patch.role == scope.LINEAR and len(args) == 1 and not (kwargs or patch.displaced):
                if (out := scope.frozen_linear(module, method, args[0])) is not None:
                    return out
            elif patch.witnesses:
                _restore_lost_entries(module, patch)
            # On a small input, Python's overhead outweighs the arithmetic, so add as little to it as possible.
            if name in patch.idle_when_small[is_grad_enabled()] and not (count_function_modes() or is_jit_tracing()):
                x = args[0] if args else kwargs.get("hidden_states")
                if type(x) is not Tensor:
                    is_small = False
                elif patch.role == scope.RECURRENT:
                    is_small = has_few_steps(module.mode, x, module.batch_first, module.hidden_size)
                else:
                    is_small = x.numel() < NEVER_WATCHED[x.is_floating_point()] or (
                        patch.role == scope.GENERAL and name not in patch.blocks and is_unwatched_inference(x)
                    )
                if is_small and not (is_grad_enabled() and saved_tensor_hooks()):
                    if patch.role == scope.RECURRENT or name in patch.blocks:
                        outcomes.note_block(module, TOO_SMALL)
                    return method(*bound, *args, **kwargs)
            return scope.run(module, patch, name, functools.partial(method, *bound), args, kwargs)
        if patch.role == scope.RECURRENT:  # which Dynamo does not trace
            return torch.compiler.disable(_run_eagerly)(module, name, args, kwargs)
        # The method is called from here, since Dynamo counts recompilations by code object, and each class has its own.
        if is_compiled and (out := graphs.run_block(module, patch, name, args, kwargs)) is not NotImplemented:
            return out
        with graphs.scope_for(module, patch) if is_compiled else contextlib.nullcontext():
            return method(*bound, *args, **kwargs)

    entry.__code__ = entry.__code__.replace()  # a copy, for this class alone
    _describe_as(entry, name, function)
    return entry


def _describe_as(entry: Any, name: str, function: Any) -> None:
    """Private attributes are left out: torch's marks, such as the one for Dynamo, would make it skip the entry."""
    functools.update_wrapper(entry, function, updated=())
    vars(entry).update({key: value for key, value in vars(function).items() if not key.startswith("_")})
    entry.__name__, entry._fusedops_function = name, function
    if name != "forward" and torch.__version__ < "2.13":
        # BERT calls `inspect.signature` on its helper. There this Dynamo can read neither a Signature nor real globals.
        inner = inspect.unwrap(function)
        entry.__wrapped__ = FunctionType(inner.__code__, {}, name, inner.__defaults__, inner.__closure__)
    else:
        with contextlib.suppress(ValueError):
            entry.__signature__ = inspect.signature(function)


def _entry_for(handle: Handle, name: str) -> MethodType:
    cls: type = type(handle.module())
    return MethodType(_make_entry(cls, name, getattr(cls, name)), handle)


def _after_class_edit(module: Any, name: str, function: Any) -> Any:
    """What an entry that was made for `function` must call, once the module's class has something else."""
    state = vars(module)
    if not _has_entry(state, name) or state[name]._fusedops_function is not function:
        return MethodType(function, module)  # someone kept the entry, as one keeps a bound method to wrap it
    now = inspect.getattr_static(type(module), name)
    if type(now) is FunctionType:
        state[name] = _entry_for(state[PATCH].handle, name)
        return state[name]
    return now.__get__(module, type(module)) if hasattr(type(now), "__get__") else now


def _run_eagerly(module: Any, name: str, args: Any, kwargs: Any) -> Any:
    return _entry_for(Handle(module), name)(*args, **kwargs)


def _copy_or_same(handle: Any, module: Any, called: Any) -> Any:
    """`called`, with new entries, if it was made by copying the `__dict__` of `module`. Otherwise `module`."""
    patch = None if called is None else called.__dict__.get(PATCH)
    return _rebound(called) if patch is not None and patch.handle is handle else module


def _restore_lost_entries(module: nn.Module, patch: Patch) -> None:
    """transformers' `train` and `eval` delete `forward` from every instance of some classes, such as its norms."""
    for path in patch.witnesses:
        witness: Any = module
        for name in path.split("."):
            witness = None if witness is None else witness._modules.get(name)
        if witness is not None and PATCH in vars(witness) and "forward" not in vars(witness):
            for each in module.modules():
                if PATCH in vars(each) and vars(each)[PATCH].is_on:
                    attach(each, vars(each)[PATCH].role, ["forward"])


def can_have_entries(module: nn.Module) -> bool:
    """False for a class with its own way of copying, such as a scripted or compiled module: copies get no entries."""
    cls: Any = type(module)
    copies_itself = cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
    copies_itself |= any(hasattr(cls, name) for name in ("__copy__", "__getnewargs__", "__getnewargs_ex__"))
    if copies_itself or isinstance(module, torch.jit.ScriptModule):
        return False
    return type(inspect.getattr_static(cls, "forward")) is FunctionType and cls.forward is not nn.Module.forward


def attach(module: Any, role: str, names: Iterable[str]) -> Patch:
    state = vars(module)
    if is_new := PATCH not in state:
        state[PATCH] = Patch(Handle(module), role)
    patch: Patch = (state if state[PATCH].handle.reference() is module else vars(_rebound(module)))[PATCH]
    patch.is_on = True
    state.update({name: method for name, method in _instance_methods(patch.handle).items() if name != "_apply"})
    for name in names:
        # On a module that was patched before, anything else under this name is a wrapper around our entry.
        if is_new or name not in state:
            if is_replaced(module, name):
                patch.displaced[name] = state[name]
            state[name] = _entry_for(patch.handle, name)
    return patch


def guard_conversions(module: nn.Module) -> None:
    """For a module with frozen weights. Only torch's own `_apply` is known to assign what it converts to `data`."""
    if getattr(type(module), "_apply", None) not in (nn.Module._apply, nn.RNNBase._apply):
        return
    if PATCH not in vars(module) and can_have_entries(module):
        attach(module, scope.role_of(module), [])
    if PATCH in vars(module):
        vars(module).setdefault("_apply", _instance_methods(vars(module)[PATCH].handle)["_apply"])


def detach(module: nn.Module) -> None:
    state = vars(module)
    if PATCH not in state:
        return
    if "forward" not in state or _has_entry(state, "forward"):
        stock = without_entries(module)
        for name in state.keys() - stock.keys():
            del state[name]
        state.update(stock)
    else:
        state[PATCH] = replace(state[PATCH], head=None, is_on=False)
        state.pop("__prepare_scriptable__", None)


def without_entries(module: nn.Module) -> dict[str, Any]:
    """The instance's dictionary as it was before `attach`."""
    state = dict(vars(module))
    if patch := state.pop(PATCH, None):
        for name in _instance_methods(patch.handle):
            state.pop(name, None)
        for name in {"forward", *patch.blocks}:
            if _has_entry(vars(module), name):
                del state[name]
                state |= {name: patch.displaced[name]} if name in patch.displaced else {}
    return state


def _has_entry(state: dict[str, Any], name: str) -> bool:
    """Whether an instance's dictionary has its own entry for `name`. The user may have put any other entry there."""
    value, patch = state.get(name), state.get(PATCH)
    return type(value) is MethodType and patch is not None and value.__self__ is patch.handle and value.__name__ == name


def _rebound(copy: nn.Module) -> nn.Module:
    """Gives a shallow copy entries of its own."""
    state, handle = vars(copy), Handle(copy)
    old = state[PATCH]
    for name in {"forward", *old.blocks}:
        if _has_entry(state, name):
            state[name] = MethodType(state[name].__func__, handle)
    state[PATCH] = replace(old, handle=handle, displaced=dict(old.displaced), blocks=dict(old.blocks))
    state.update({name: method for name, method in _instance_methods(handle).items() if name in state})
    return copy


def _instance_methods(handle: Handle) -> dict[str, Any]:
    """`copy`, pickle, `nn.DataParallel`, TorchScript and `.to` look for these on the instance."""
    methods: dict[str, Any] = {
        "__reduce_ex__": _reduce,
        "_replicate_for_data_parallel": _replicate,
        "__prepare_scriptable__": _refuse,
        "_apply": _convert,
    }
    return {name: functools.partial(method, handle) for name, method in methods.items()}


def _replicate(handle: Handle) -> nn.Module:
    return _rebound(type(handle.module())._replicate_for_data_parallel(handle.module()))


def _convert(handle: Handle, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """The instance's `_apply`, which leaves a frozen weight alone when `.to` would not change it.

    torch's own swaps every tensor subclass for a new one, and fails if a graph or a view holds the old one.
    """

    def convert(tensor: Tensor) -> Tensor:
        converted = function(tensor)
        is_own = any(tensor is each for each in handle.module()._parameters.values())
        return UNCHANGED if converted is tensor and is_own and is_frozen(tensor) else converted

    future = torch.__future__
    assigns = not (future.get_swap_module_params_on_conversion() or future.get_overwrite_module_params_on_conversion())
    return type(handle.module())._apply(handle.module(), convert if assigns else function, *args, **kwargs)


def _refuse(handle: Handle) -> None:
    refuse_script(handle.module(), patched=True)


def _reduce(handle: Handle, protocol: int) -> tuple[Any, ...]:
    return _new_copy, (type(handle.module()),), *object.__reduce_ex__(handle.module(), 2)[2:]


def _new_copy(cls: type) -> nn.Module:
    return new_module(cls, _reopen)


def _reopen(module: nn.Module) -> None:
    if PATCH in vars(module):
        if vars(module)[PATCH].handle.reference() is not module:
            _rebound(module)
        for block in vars(module)[PATCH].blocks.values() if _is_whole(module) else ():
            block.prepare(module)


def _is_whole(module: nn.Module) -> bool:
    """Whether unpickling has filled every child. With a cycle it may not have, and proofs wait for the first call."""
    return "_modules" in vars(module) and all(each is None or _is_whole(each) for each in module._modules.values())


def new_module(cls: Any, finish: Callable[[nn.Module], Any]) -> nn.Module:
    """An empty module for `copy` or pickle to fill. `finish` is called once they have."""
    module: nn.Module = cls.__new__(cls)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        cls.__setstate__(module, state)
        finish(module)

    vars(module)["__setstate__"] = set_state
    return module
