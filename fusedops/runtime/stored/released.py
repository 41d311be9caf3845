"""Opens what earlier releases stored."""

import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from fusedops.meta import OpMeta

# A pickle names a class or a function by its module. For each module that is gone: where its names are now.
MOVED = {
    "fusedops.nn.patching": {"_new_patched": "fusedops.runtime.stored.released:new_patched_module"},
    "fusedops.runtime.operator": {"Ops": "fusedops.runtime.calling.operator:OpLibrary"},
    "fusedops.runtime.pickling": {"restore": "fusedops.runtime.loading.pickling:restore"},
}

# Stored programs name a built-in's ops by the digest of its manifest. A changed manifest may keep the released name if
# its ops have the same schemas, and the same result for every call that was valid before. Today's digest: released one.
WIDENED_MANIFESTS = {
    "546e9b5278b533d7": "779785bf7bd9d9c8",  # dropout
    "b63aa7dfa0b23ca7": "c284d41343d96a7a",  # feedforward
    "cd4758fec5bf83dd": "b7b936cca2108976",  # gated_feedforward
    "e0c9e05c35afdfb1": "574bd3753b38ec70",  # rnn
    "a238ef3646c68ba8": "c85d4ac28bb85edc",  # sdpa
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[self.__name__][name])


def new_patched_module(stock: type, *what_was_patched: Any) -> Any:
    """0.1.0 and 0.2.0 patched a module by a change of class, and pickled it as a call of this."""
    return pkgutil.resolve_name("fusedops.patching.entries:new_module")(stock, _patch_again)


def reopen_recurrent_layer(layer: Any, stock: type) -> None:
    """0.1.0 and 0.2.0 patched one of torch's recurrent layers by making it one of ours, with this mark."""
    if vars(layer).pop("_fusedops_was_torch_gru", False):
        layer.__class__ = stock
        _patch_again(layer)


def _patch_again(module: Any) -> None:
    head = vars(module).pop("_fusedops_drops_logits", None)
    pkgutil.resolve_name("fusedops:patch")(module, keep_logits=None if head is None else False)


def register_moved_modules() -> None:
    """Unpickling imports `fusedops` before it looks for one of these, and then finds it in `sys.modules`."""
    sys.modules.update({name: _MovedModule(name) for name in MOVED})


def format_mark(plugin_format: int) -> str:
    """A part of the `version` that an exported program holds. Formats up to 3 left none."""
    return f"-format{plugin_format}" if plugin_format > 3 else ""


def is_from_format_3(version: str) -> bool:
    return bool(version) and "-format" not in version


def with_format_3_dtypes(old: OpMeta, new: OpMeta, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op` as `old` declares it. Up to format 3, a Scan's final states and their derivatives had the shared dtype."""

    def run(*args: Any) -> Any:
        shared = next(
            arg.dtype for slot, arg in zip(old.inputs, args, strict=False) if slot.shares_dtype and arg is not None
        )
        widened = {"acc": torch.promote_types(shared, torch.float32), "float64": torch.float64}
        inputs = [
            arg.to(widened[now.dtype]) if arg is not None and then.shares_dtype and now.dtype in widened else arg
            for then, now, arg in zip(old.inputs, new.inputs, args, strict=False)
        ]
        result = op(*inputs, *args[len(inputs) :])
        outputs = [
            output.to(shared) if output is not None and slot.shares_dtype else output
            for slot, output in zip(old.outputs, result if len(old.outputs) > 1 else [result], strict=True)
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return run
