"""Parses attribute declarations: "name: type" or "name: type = default", with C++ types and literals."""

import re
from dataclasses import dataclass
from typing import Any

from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.names import RESERVED_ARGUMENTS, check_name

_SCALAR_DEFAULTS = {"bool": False, "int": 1, "int64_t": 1, "float": 1.0, "double": 1.0, "std::string": ""}
_VECTOR_ITEMS = {f"std::vector<{item}>": item for item in _SCALAR_DEFAULTS if item != "bool"}
INTEGER_BITS = {"int": 32, "int64_t": 64}

_BOOLEANS = {"true": True, "false": False, "True": True, "False": False}
_INTEGER = re.compile(r"([+-]?)\s*(0[xX][0-9a-fA-F]{1,32}|0|[1-9][0-9]{0,31})(?:[lL]{1,2})?")
_REAL = re.compile(r"([+-]?)\s*(?:((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[fF]?|(inf|nan))")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_LIST_ITEM = re.compile(rf"""((?:{_STRING.pattern}|[^,"'])+)(?:,|\Z)""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"', "'": "'"}


@dataclass(frozen=True)
class Attr:
    """A non-tensor argument. `type` is the C++ type, without spaces."""

    name: str
    type: str
    default: Any

    @property
    def is_list(self) -> bool:
        return self.type in _VECTOR_ITEMS

    @property
    def item_type(self) -> str:
        return _VECTOR_ITEMS.get(self.type, self.type)


def parse_attr(text: str) -> Attr:
    """Parse "name: type" or "name: type = default". Anything else raises DeclarationError."""
    head, has_default, literal = text.partition("=")
    name, has_type, spelled_type = head.partition(":")
    if not has_type:
        raise DeclarationError(f'the attribute {text!r} must be written "name: type" or "name: type = default"')
    name = name.strip()
    check_name(name, "attribute", RESERVED_ARGUMENTS)
    type_name = "".join(_spaced_tokens(spelled_type))
    if type_name not in _SCALAR_DEFAULTS and type_name not in _VECTOR_ITEMS:
        raise DeclarationError(
            f"the attribute `{name}` has the unknown type {spelled_type.strip()!r}; "
            f"the types are {choices([*_SCALAR_DEFAULTS, *_VECTOR_ITEMS])}"
        )
    if not has_default:
        return Attr(name, type_name, _SCALAR_DEFAULTS.get(type_name, []))
    try:
        return Attr(name, type_name, _parse_literal(literal.strip(), type_name))
    except ValueError as error:
        raise DeclarationError(
            f"the attribute `{name}` has the bad default {literal.strip()!r}: {type_name} takes {error}"
        ) from None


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
