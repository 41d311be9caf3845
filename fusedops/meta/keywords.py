"""A statement from the keywords of `fusedops.define`, with the fields that detail/declare.h would record."""

import re
from collections.abc import Mapping
from typing import Any

from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.statements import DEVICES, Statement

_SLOT_MARKERS = ("Grad", "Host", "Optional", "Saved", "Vec")
_ATTR_MARKERS = ("Required",)
_MARKED = re.compile(r"\s*(\w+)\s*\((.*)\)\s*", re.DOTALL)
_KEYWORDS = ("inputs", "outputs", "attrs", "inplace", "strided", "keep_channels_last", "batched", "autocast", *DEVICES)


def statement_of(kind: str, name: str, keywords: Mapping[str, Any], file: str, line: int) -> Statement:
    """Without its kernels."""
    statement = Statement(kind, name, file, line)
    with statement.blamed():
        if unknown := [key for key in keywords if key not in _KEYWORDS]:
            raise DeclarationError(f"unknown keyword {unknown[0]!r}; the keywords are {choices(_KEYWORDS)}")
        inplace, strided, batched, autocast = map(keywords.get, ("inplace", "strided", "batched", "autocast"))
        if not isinstance(inplace or {}, Mapping):
            raise DeclarationError(
                f'`inplace` takes a dict from inputs to outputs, such as {{"x": "out"}}: {inplace!r}'
            )
        fields = {
            "input": _fields("inputs", keywords.get("inputs")),
            "output": _fields("outputs", keywords.get("outputs")),
            "attr": _fields("attrs", keywords.get("attrs"), _ATTR_MARKERS),
            "inplace": _fields("inplace", [text for pair in (inplace or {}).items() for text in pair]),
            "strided": _fields("strided", ["*"] if strided is True else strided),
            "channels_last": _fields("keep_channels_last", ["*"] if keywords.get("keep_channels_last") else None),
            "batched": _fields("batched", ["*"] if batched else None),
            "unbatched_by": _fields("batched", None if batched is True else batched),
            "autocast": _fields("autocast", [autocast] if autocast else None),
        }
        if not (fields["input"] and fields["output"]):
            raise DeclarationError("it needs `inputs` and `outputs`, each with at least one slot")
    statement.fields = {key: values for key, values in fields.items() if values}
    return statement


def _fields(keyword: str, texts: Any, known_markers: tuple[str, ...] = _SLOT_MARKERS) -> list[str]:
    """From "Optional(Vec(xs: [N]))" to "Vec Optional |xs: [N]", for each."""
    if texts and not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise DeclarationError(f"`{keyword}` takes a list of strings, got {texts!r}")
    fields = []
    for text in texts or ():
        markers = ""
        while marked := _MARKED.fullmatch(text):
            marker, text = marked.groups()
            if marker not in known_markers:
                raise DeclarationError(f"unknown marker `{marker}` in `{keyword}`; they are {choices(known_markers)}")
            markers = f"{marker} {markers}"
        fields.append(f"{markers}|{text}")
    return fields
