"""Which names an operator, a slot or an attribute may have."""

import keyword
import re

from fusedops.meta.errors import DeclarationError, choices

IDENTIFIER = r"[A-Za-z][A-Za-z0-9_]*"

# Keywords of torch's schema language, beside Python's.
_SCHEMA_KEYWORDS = ("Ellipsis", "NoneType")
# A rule's `needs` parameter, and the last argument of every torch.ops schema.
RESERVED_ARGUMENTS = ("needs", "version")
# Attributes of the object that `load` returns, and of a torch.ops namespace.
RESERVED_OPS = ("name", "path")


def check_name(name: str, role: str, reserved: tuple[str, ...] = ()) -> None:
    # A double underscore is kept for the arguments that the runtime adds.
    if not re.fullmatch(IDENTIFIER, name) or "__" in name:
        raise DeclarationError(
            f"{name!r} is not a valid {role} name: use ASCII letters, digits and single underscores, "
            "starting with a letter"
        )
    if keyword.iskeyword(name) or name in _SCHEMA_KEYWORDS or name in reserved:
        taken = choices(("Python's keywords", *_SCHEMA_KEYWORDS, *reserved))
        raise DeclarationError(f"the {role} name {name!r} is reserved; the reserved names are {taken}")
