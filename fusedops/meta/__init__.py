"""Operator declarations as plain data. Nothing here imports torch."""

from fusedops.meta.attributes import Attr, parse_attr
from fusedops.meta.declaration import OpMeta
from fusedops.meta.errors import DeclarationError
from fusedops.meta.shapes import Shape, parse_shape
from fusedops.meta.slots import Slot

__all__ = ["Attr", "DeclarationError", "OpMeta", "Shape", "Slot", "parse_attr", "parse_shape"]
