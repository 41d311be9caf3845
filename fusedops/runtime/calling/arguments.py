"""Binds a call's arguments to a declaration, and checks their types. Dynamo traces this."""

import inspect
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import is_tensor_like

from fusedops.meta import Attr, OpMeta, Slot
from fusedops.runtime.calling.schema import first_defaulted_input

_REQUIRED = inspect.Parameter.empty
_PYTHON_TYPES: dict[str, type] = {
    "bool": bool,
    "int": int,
    "int64_t": int,
    "float": float,
    "double": float,
    "std::string": str,
    "ScalarType": torch.dtype,
}


class Binder:
    def __init__(self, meta: OpMeta) -> None:
        self.meta = meta
        self.names = [*(slot.name for slot in meta.inputs), *(attr.name for attr in meta.attrs)]
        self._required = list(range(first_defaulted_input(meta)))
        self._required += [index for index, attr in enumerate(meta.attrs, len(meta.inputs)) if attr.required]
        self._fewest_by_position = max(self._required, default=-1) + 1
        self.defaults = [None] * len(meta.inputs) + [_default(attr) for attr in meta.attrs]
        self.tensors = [(index, slot.optional) for index, slot in enumerate(meta.inputs) if not slot.is_list]
        self.lists = [index for index, slot in enumerate(meta.inputs) if slot.is_list]
        # (position, the type that needs no further look, attribute)
        self.attrs = [
            (len(meta.inputs) + index, None if attr.is_list else _PYTHON_TYPES[attr.item_type], attr)
            for index, attr in enumerate(meta.attrs)
        ]
        # For each count of positional arguments, the others by name, with their defaults.
        pairs = [(name, _REQUIRED if i in self._required else self.defaults[i]) for i, name in enumerate(self.names)]
        self._remaining = [dict(pairs[given:]) for given in range(len(pairs) + 1)]

    def arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments in declared order, unchecked. A wrong call gives too many, or one of no valid type."""
        if len(args) > len(self.names):
            return args
        return (*args, *(self._remaining[len(args)] | kwargs).values())

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The inputs, then the attributes, in declared order."""
        values = [*args, *self.defaults[len(args) :]]
        if kwargs or not self._fewest_by_position <= len(args) <= len(self.names):
            self._bind_keywords(values, len(args), kwargs)
        for index, optional in self.tensors:
            value = values[index]
            if not (isinstance(value, torch.Tensor) or (optional and value is None) or is_tensor_like(value)):
                got = "None" if value is None else type(value).__name__
                raise TypeError(f"{self.meta.name}: `{self.names[index]}` must be a tensor, got {got}")
        for index in self.lists:
            values[index] = self._tensor_list(self.meta.inputs[index], values[index])
        for index, exact_type, attr in self.attrs:
            if exact_type is int or type(values[index]) is not exact_type:
                values[index] = self._attribute(attr, values[index])
        return values

    def with_defaults(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out trailing defaults, and passes None for one that the schema cannot spell."""
        values = [*args[: len(self.names)], *self.defaults[len(args) :]]
        for index, _, attr in self.attrs:
            if values[index] is None and not attr.optional:
                if attr.required:
                    raise TypeError(f"{self.meta.name}() is missing the argument `{attr.name}`")
                values[index] = self.defaults[index]
        return values

    def signature(self) -> inspect.Signature:
        # Python can show a required argument after one with a default only as a keyword.
        by_name_from = next((index for nth, index in enumerate(self._required) if nth != index), len(self.names))
        annotations = [*map(_slot_annotation, self.meta.inputs), *map(_attr_annotation, self.meta.attrs)]
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD if index < by_name_from else inspect.Parameter.KEYWORD_ONLY,
                default=_REQUIRED if index in self._required else self.defaults[index],
                annotation=annotations[index],
            )
            for index, name in enumerate(self.names)
        ]
        results = tuple(_slot_annotation(slot) for slot in self.meta.outputs if not slot.saved)
        returned = results[0] if len(results) == 1 else tuple.__class_getitem__(results)
        return inspect.Signature(parameters, return_annotation=returned)

    def _bind_keywords(self, values: list[Any], positional: int, kwargs: dict[str, Any]) -> None:
        op = self.meta.name
        if positional > len(self.names):
            raise TypeError(f"{op}() takes at most {len(self.names)} arguments, got {positional}")
        for name, value in kwargs.items():
            if name not in self.names:
                raise TypeError(f"{op}() has no argument `{name}`; its arguments are {', '.join(self.names)}")
            index = self.names.index(name)
            if index < positional:
                raise TypeError(f"{op}() got `{name}` both by position and by name")
            values[index] = value
        for index in self._required:
            if index >= positional and self.names[index] not in kwargs:
                raise TypeError(f"{op}() is missing the argument `{self.names[index]}`")

    def _tensor_list(self, slot: Slot, value: Any) -> list[torch.Tensor] | None:
        if value is None and slot.optional:
            return None
        if not isinstance(value, (list, tuple, torch.nn.ParameterList)):
            raise TypeError(f"{self.meta.name}: `{slot.name}` must be a list of tensors, got {type(value).__name__}")
        for item in value:
            if not isinstance(item, torch.Tensor):
                raise TypeError(f"{self.meta.name}: `{slot.name}` must hold tensors, got {type(item).__name__}")
        return list(value)

    def _attribute(self, attr: Attr, value: Any) -> Any:
        if value is None and attr.optional:
            return None
        if not attr.is_list:
            return self._scalar(attr, value)
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{self.meta.name}: `{attr.name}` must be a list ({attr.type}), got {value!r}")
        return [self._scalar(attr, item) for item in value]

    def _scalar(self, attr: Attr, value: Any) -> Any:
        wanted = _PYTHON_TYPES[attr.item_type]
        if isinstance(value, bool):
            if wanted is bool:
                return value
        elif wanted is int and isinstance(value, (int, torch.SymInt, numbers.Integral)):
            # A traced integer may have no value yet. The kernel's wrapper checks it when it has one.
            if isinstance(value, torch.SymInt) or torch.compiler.is_dynamo_compiling():
                return value
            if not -integer_limit(attr) <= int(value) < integer_limit(attr):
                raise OverflowError(f"{self.meta.name}: `{attr.name}` must fit in {attr.item_type}, got {value}")
            return int(value)
        elif wanted is float and isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
            return float(value)
        elif (wanted is str or wanted is torch.dtype) and isinstance(value, wanted):
            return value
        elif isinstance(value, torch.Tensor) and value.dim() == 0 and torch.jit.is_tracing():
            return self._scalar(attr, value.item())  # there, a size is a tensor
        raise TypeError(f"{self.meta.name}: `{attr.name}` must be {attr.type}, got {type(value).__name__} {value!r}")


def _default(attr: Attr) -> Any:
    return getattr(torch, attr.default) if attr.default and attr.item_type == "ScalarType" else attr.default


def integer_limit(attr: Attr) -> int:
    return 1 << (31 if attr.item_type == "int" else 63)


def _slot_annotation(slot: Slot) -> Any:
    held: Any = list[torch.Tensor] if slot.is_list else torch.Tensor
    return held | None if slot.optional else held


def _attr_annotation(attr: Attr) -> Any:
    item = _PYTHON_TYPES[attr.item_type]
    held: Any = list.__class_getitem__(item) if attr.is_list else item
    return held | None if attr.optional else held
