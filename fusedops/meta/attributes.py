"""Parses attribute declarations: "name: type" or "name: type = default", with C++ types and literals."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.names import RESERVED_ARGUMENTS, check_name
from fusedops.meta.slots import DTYPE_CODES

_SCALAR_DEFAULTS = {"bool": False, "int": 1, "int64_t": 1, "float": 1.0, "double": 1.0, "std::string": ""}
_VECTOR_ITEMS = {f"std::vector<{item}>": item for item in _SCALAR_DEFAULTS if item != "bool"}
DTYPE = "ScalarType"
_DEFAULTS = _SCALAR_DEFAULTS | {DTYPE: "float32"}
_NOTHING = ("std::nullopt", "nullopt", "None")
INTEGER_BITS = {"int": 32, "int64_t": 64}

_BOOLEANS = {"true": True, "false": False, "True": True, "False": False}
_INTEGER = re.compile(r"([+-]?)\s*(0[xX][0-9a-fA-F]{1,32}|0|[1-9][0-9]{0,31})(?:[lL]{1,2})?")
_REAL = re.compile(r"([+-]?)\s*(?:((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[fF]?|(inf|nan))")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_LIST_ITEM = re.compile(rf"""((?:{_STRING.pattern}|[^,"'])+)(?:,|\Z)""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"', "'": "'"}


@dataclass(frozen=True)
class Attr:
    """A non-tensor argument. `type` is the C++ type, without spaces. A ScalarType's default is a dtype's name."""

    name: str
    type: str
    default: Any
    required: bool = False

    @property
    def optional(self) -> bool:
        return self.type.startswith("std::optional<")

    @property
    def held_type(self) -> str:
        return self.type.removeprefix("std::optional<")[:-1] if self.optional else self.type

    @property
    def is_list(self) -> bool:
        return self.held_type in _VECTOR_ITEMS

    @property
    def item_type(self) -> str:
        return _VECTOR_ITEMS.get(self.held_type, self.held_type)

    @property
    def schema_default(self) -> str | None:
        """The default in the syntax of torch's schemas, where that can spell it."""
        if self.default is None or self.held_type == "std::vector<std::string>":
            return None
        return str(DTYPE_CODES[self.default]) if self.item_type == DTYPE else _schema_literal(self.default)


def parse_attr(text: str) -> Attr:
    """Parse "name: type" or "name: type = default". Anything else raises DeclarationError."""
    head, has_default, literal = text.partition("=")
    name, has_type, spelled_type = head.partition(":")
    if not has_type:
        raise DeclarationError(f'the attribute {text!r} must be written "name: type" or "name: type = default"')
    name = name.strip()
    check_name(name, "attribute", RESERVED_ARGUMENTS)
    attr = Attr(name, re.sub(r"\b(fusedops|at|c10)::(?=ScalarType)", "", "".join(_spaced_tokens(spelled_type))), None)
    if attr.item_type not in _DEFAULTS or (attr.optional and not attr.type.endswith(">")):
        raise DeclarationError(
            f"the attribute `{name}` has the unknown type {spelled_type.strip()!r}; "
            f"the types are {choices([*_SCALAR_DEFAULTS, *_VECTOR_ITEMS, DTYPE])}, and std::optional of each"
        )
    literal = literal.strip()
    if attr.optional and (not has_default or literal in _NOTHING):
        return attr
    try:
        default = _parse_literal(literal, attr.held_type) if has_default else _DEFAULTS.get(attr.type, [])
        attr = replace(attr, default=default)
        # For other attributes, None in a schema stands for such a default.
        if attr.optional and attr.schema_default is None:
            raise ValueError("only what torch's schemas can spell: finite numbers, dtypes, or a text of plain words")
    except ValueError as error:
        raise DeclarationError(
            f"the attribute `{name}` has the bad default {literal!r}: {attr.type} takes {error}"
        ) from None
    return attr


def parse_marked_attr(field: str) -> Attr:
    """Parse "Required |name: type", which is how a library records an attribute."""
    markers, _, text = field.partition("|")
    attr = parse_attr(text)
    if "Required" not in markers.split():
        return attr
    if "=" in text or attr.optional:
        raise DeclarationError(f"`{attr.name}` is Required, so it can have no default, and cannot be std::optional")
    return replace(attr, default=None, required=True)


def _schema_literal(value: Any) -> str | None:
    if isinstance(value, list):
        items = [_schema_literal(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, str):
        return f'"{value}"' if re.fullmatch(r"[\w .-]*", value, re.ASCII) else None
    plain = math.isfinite(value) and (value == 0 or 1e-300 < abs(value) < 2**63)
    return repr(value) if plain else None


def _spaced_tokens(spelled_type: str) -> list[str]:
    """C++ tokens, with a space kept only where dropping it would merge two of them."""
    tokens: list[str] = []
    for token in re.findall(r"\w+|::|\S", spelled_type):
        if tokens and re.fullmatch(r"\w\w|::", tokens[-1][-1] + token[0]):
            tokens.append(" ")
        tokens.append(token)
    return tokens


def _parse_literal(text: str, type_name: str) -> Any:
    """The ValueError that this raises says what would have been accepted."""
    if type_name in _VECTOR_ITEMS:
        return [_parse_literal(item, _VECTOR_ITEMS[type_name]) for item in _split_list(text)]
    if type_name == "bool":
        if text not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text]
    if type_name == DTYPE:
        if text not in DTYPE_CODES:
            raise ValueError(f"one of {choices(DTYPE_CODES)}")
        return text
    if type_name == "std::string":
        if not _STRING.fullmatch(text):
            raise ValueError("quoted text, such as 'mean'")
        return re.sub(r"\\(.)", _unescape, text[1:-1], flags=re.DOTALL)
    if type_name in INTEGER_BITS:
        limit = 1 << (INTEGER_BITS[type_name] - 1)
        match = _INTEGER.fullmatch(text)
        if not match or not -limit <= (number := int(match[1] + match[2], 0)) < limit:
            raise ValueError(f"an integer from {-limit} to {limit - 1}, with no leading zero")
        return number
    if not (match := _REAL.fullmatch(text)):
        raise ValueError("a number, such as 1.5, 1e-5 or inf")
    return float(match[1] + (match[2] or match[3]))


def _unescape(match: re.Match[str]) -> str:
    if match[1] not in _ESCAPES:
        raise ValueError("only the escapes " + choices("\\" + letter for letter in _ESCAPES))
    return _ESCAPES[match[1]]


def _split_list(text: str) -> list[str]:
    expected = ValueError("a list, such as {} or {a, b}")
    if text[:1] + text[1:][-1:] not in ("{}", "[]"):
        raise expected
    rest = text[1:-1].strip()
    items = []
    while rest:
        if not (match := _LIST_ITEM.match(rest)):
            raise expected
        items.append(match[1].strip())
        rest = rest[match.end() :]
    return items
