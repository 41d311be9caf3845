"""Opens a shared library."""

import ctypes
import os
import re

from fusedops._torch import demangle


def link(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """Raises OSError, with any C++ symbol in it spelled as its author wrote it."""
    try:
        return ctypes.CDLL(os.fspath(path))
    except (OSError, UnicodeDecodeError) as error:
        # ctypes decodes the linker's message, which holds the path, as UTF-8.
        message = os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
        raise OSError(re.sub(r"(?<=symbol: )_Z\w+", lambda symbol: demangle(symbol[0]), message)) from None
