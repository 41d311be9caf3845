"""From a function and its declared shapes to a plugin's source, with no build."""

import hashlib
import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusedops.fusing.plugin import plugin_source
from fusedops.fusing.signature import Signature, parse_signature
from fusedops.fusing.sizes import shape_text
from fusedops.fusing.traces import Trace, traces_of

# Graphs are walked recursively, and the longest that tracing.MAX_CALLS allows is about this deep.
_RECURSION_LIMIT = 30_000
_recursion_lock = threading.RLock()


@contextmanager
def _deep_recursion() -> Iterator[None]:
    with _recursion_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


@dataclass
class Compiled:
    signature: Signature
    traces: list[Trace]

    @cached_property
    def digest(self) -> str:
        """Of the declaration and the calls of torch. Stored programs hold it, so how it is made may never change."""
        meta, shapes = self.signature.meta, self.signature.shapes
        slots = [[slot.name, slot.dtype, shape_text(shapes[slot.name])] for slot in (*meta.inputs, *meta.outputs)]
        parts = [meta.name, slots, self.signature.attribute_texts, [trace.context.calls for trace in self.traces]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def library(self) -> str:
        """Other maths is another library, so two closures of one name never stand in for each other."""
        return f"fused_{self.digest}"

    def is_of(self, function: Callable[..., Any]) -> bool:
        """Whether tracing the function now gives the same calls of torch."""
        return _traced(self.signature, function).digest == self.digest

    @cached_property
    def source(self) -> str:
        with _deep_recursion():
            return plugin_source(self.signature, self.traces)


def compile_function(shapes: str, function: Callable[..., Any]) -> Compiled:
    """Raises DeclarationError."""
    return _traced(parse_signature(shapes, function, *_place_of(function)), function)


def _traced(signature: Signature, function: Callable[..., Any]) -> Compiled:
    with _deep_recursion():
        return Compiled(signature, list(traces_of(function, signature, *_place_of(function))))


def _place_of(function: Callable[..., Any]) -> tuple[str, int]:
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<function>", 0)
