"""Nested tuples and lists, as torch's arguments and a scan's carry are."""

from collections.abc import Callable
from typing import Any

import torch

from fusedops.fusing.numbers import OpenShape


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest, with `function(leaf)` for each leaf. None stays None, and a shape with `...` is one leaf."""
    if isinstance(tree, OpenShape) or not isinstance(tree, list | tuple):
        return None if tree is None else function(tree)
    items = [mapped(function, item) for item in tree]
    kind: Any = tuple if isinstance(tree, torch.Size) else type(tree)
    return kind(*items) if hasattr(kind, "_make") else kind(items)
