"""The attribute and shape parsers."""

import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedops.meta
from fusedops.meta import DeclarationError, parse_attr, parse_shape
from fusedops.meta.shapes import linear_form

SCALARS = {"bool": False, "int": 1, "int64_t": 1, "float": 1.0, "double": 1.0, "std::string": ""}
TYPES = SCALARS | {f"std::vector<{item}>": [] for item in SCALARS if item != "bool"}


@pytest.mark.parametrize("type_name", TYPES)
def test_each_type_has_its_default_in_any_spacing(type_name):
    spaced = re.sub(r"(::|<|>)", r" \1\t", type_name)
    for text in (f"a:{type_name}", f"  a :\n {spaced} "):
        attr = parse_attr(text)
        assert (attr.name, attr.type, attr.default) == ("a", type_name, TYPES[type_name])
        assert type(attr.default) is type(TYPES[type_name])


@pytest.mark.parametrize(
    ("text", "default"),
    [
        ("bool = true", True),
        ("int=-2147483648", -(2**31)),
        ("int64_t = 0x7fffffffffffffffLL", 2**63 - 1),
        ("float = 1.5f", 1.5),
        ("double = 2", 2.0),
        ("double = -inf", -math.inf),
        ('std::string = "a = b: \\"c\\"\\n"', 'a = b: "c"\n'),
        ("std::vector<int> = {1, -2,}", [1, -2]),
        ("std::vector<double> = {}", []),
        ("fusedops::ScalarType = bfloat16", "bfloat16"),
        ("ScalarType", "float32"),
        ("std::optional < std::vector<int> >", None),
        ("std::optional<ScalarType> = std::nullopt", None),
        ("std::optional<int> = -1", -1),
        ("std::vector<std::string> = {'a, b', \"}\"}", ["a, b", "}"]),
    ],
)
def test_defaults(text, default):
    assert parse_attr(f"a: {text}").default == default


@pytest.mark.parametrize(
    "text",
    [
        *("", "a", ": int", "a b: int", "1a: int", "a: in t", "a: std: :string", "a: std::vector<bool>", "a: int ="),
        *("a: int = 2147483648", "a: int = 1.5", "a: int = 010", "a: float = 1 + 1", "a: std::string = bare"),
        *("a: std::vector<int> = 1", "a: std::vector<int> = {1,,2}", "a: int = __import__('os').getpid()"),
        *("a: std::optional<int", "a: std::optional<int)", "a: std::optional<std::optional<int>>", "a: int = None"),
    ],
)
def test_bad_attributes(text):
    with pytest.raises(DeclarationError):
        parse_attr(text)


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(DeclarationError, match=", ".join(TYPES)):
        parse_attr("a: long")


@pytest.mark.parametrize(
    "text", ["", "N", "[N", "[N]]", "[,]", "[..., ...]", "[2 N]", "[N // 0]", "[-1]", "[N ** 2]", "[" + "(" * 5000]
)
def test_bad_shapes(text):
    with pytest.raises(DeclarationError):
        parse_shape(text)


def texts_of(*pieces):
    return st.text() | st.lists(st.sampled_from(pieces) | st.characters(), max_size=12).map("".join)


@settings(max_examples=300)
@given(st.sampled_from(["", *(f"a: {name} = " for name in TYPES)]), texts_of(*"a:={},'\"\\-.e019 ", "0x", *TYPES))
def test_any_attribute_parses_or_is_refused(head, tail):
    try:
        attr = parse_attr(head + tail)
    except DeclarationError:
        return
    assert type(attr.default) is type(TYPES[attr.type])


@settings(max_examples=300)
@given(texts_of(*"[](),+-*N20 ", "//", "..."), st.booleans())
def test_any_shape_parses_or_is_refused(text, bracketed):
    try:
        shape = parse_shape(f"[{text}]" if bracketed else text)
    except DeclarationError:
        return
    assert parse_shape(shape.text) == shape


def _combined(operands):
    def join(left, sign, right):
        value = {"+": left[1] + right[1], "-": left[1] - right[1], "*": left[1] * right[1]}
        return f"({left[0]} {sign}{right[0]})", value[sign]

    halved = operands.map(lambda operand: (f"({operand[0]}//2)", operand[1] // 2))
    return st.builds(join, operands, st.sampled_from("+-*"), operands) | halved


@given(st.recursive(st.sampled_from([("N", 7), ("K", 3), ("2", 2), ("10", 10)]), _combined, max_leaves=8))
def test_dimensions_follow_integer_arithmetic(expression):
    (dim,) = parse_shape(f"[{expression[0]}]").dims
    assert linear_form(dim, {"N": 7, "K": 3}) == (expression[1], 0, None)


def test_precedence():
    dims = parse_shape("[1 + 2*N, 10 - 3 - 2, N // 2 * 3]").dims
    assert [linear_form(dim, {"N": 7})[0] for dim in dims] == [15, 5, 9]


def test_meta_uses_neither_eval_nor_torch():
    for path in Path(fusedops.meta.__file__).parent.glob("*.py"):
        assert not re.search(r"\b(eval|exec)\(|^\s*(import|from) torch", path.read_text(), re.MULTILINE), path
