"""A built plugin: opens it, reads its statements, and binds its kernels."""

import ctypes
import hashlib
import itertools
import re
import struct
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fusedops import _instruction_sets
from fusedops._linking import link
from fusedops.meta.statements import PLUGIN_FORMAT, read_statements

_by_digest: dict[str, "Binary"] = {}
_opened_paths: set[Path] = set()
# Filled by the first library that uses the toolkit's scratch memory: each thread then has one stack for them all.
_scratch = ctypes.c_void_p()


@dataclass
class CheckPlan:
    """A declaration, as loading/check_plan.py encodes it for the C++ wrapper."""

    numbers: list[int] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)


class Binary:
    def __init__(self, library: ctypes.CDLL, digest: str) -> None:
        self.digest = digest
        self._library = library
        # The C++ side borrows each plan's strings for good.
        self._plan_strings: dict[int, ctypes.Array[ctypes.c_char_p]] = {}
        library.fusedops_plugin_format.restype = ctypes.c_char_p
        library.fusedops_plugin_name.restype = ctypes.c_char_p
        library.fusedops_plugin_field.restype = ctypes.c_char_p
        library.fusedops_plugin_bind.restype = ctypes.c_void_p
        self.format = int(library.fusedops_plugin_format().partition(b"=")[2].rstrip(b";"))
        self.cuda_left_out = hasattr(library, "fusedops_plugin_cuda_left_out")
        if hasattr(library, "fusedops_plugin_share_scratch"):
            library.fusedops_plugin_share_scratch(ctypes.byref(_scratch))
        self.name: str = library.fusedops_plugin_name().decode()
        raw = (library.fusedops_plugin_field(ctypes.c_int64(index)) for index in itertools.count())
        texts = [text.decode(errors="replace") for text in itertools.takewhile(lambda text: text is not None, raw)]
        self.statements = read_statements(zip(texts[::2], texts[1::2], strict=True))

    def bind(self, kernel_index: int, qualified_name: str, dispatch_key: str, plan: CheckPlan) -> int:
        """Register a kernel with the dispatcher, and return a handle for `unbind`."""
        strings = (ctypes.c_char_p * len(plan.strings))(*(text.encode() for text in plan.strings))
        handle: int | None = self._library.fusedops_plugin_bind(
            ctypes.c_int64(kernel_index),
            *(part.encode() for part in (*qualified_name.split("::"), dispatch_key)),
            (ctypes.c_int64 * len(plan.numbers))(*plan.numbers),
            self._plan_strings.setdefault(kernel_index, strings),
        )
        if handle is None:
            raise RuntimeError(f"torch refused the {dispatch_key} kernel of {qualified_name}")
        return handle

    def unbind(self, handle: int) -> None:
        self._library.fusedops_plugin_unbind(ctypes.c_void_p(handle))


def open_binary(path: Path) -> Binary:
    """Raises OSError if the file cannot be read or linked, and ValueError if it is no plugin for this process."""
    with path.open("rb") as file:
        # Opening a library runs its code, so it is judged by its bytes first.
        content = file.read(4)
        if content not in (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"):
            raise ValueError(f"{path} is not a fusedops plugin: it is not a shared library")
        content += file.read()
    if b"fusedops-plugin-has-wider-builds;" in content and (wider := _wider_build(path)):
        return open_binary(wider)
    digest = _digest(content)
    if digest not in _by_digest:
        _check_content(path, content)
        _by_digest[digest] = Binary(_link(path, content), digest)
    return _by_digest[digest]


def digests_in_format_1(paths: Iterable[Path]) -> list[str]:
    return [_digest(content) for content in map(Path.read_bytes, paths) if b"fusedops-plugin-format=1;" in content]


def _wider_build(path: Path) -> Path | None:
    """The best build that lies beside a wheel's baseline library."""
    sets = _instruction_sets.runnable()
    for name in sets[sets.index(_instruction_sets.chosen()) : -1]:
        wider = path.with_name(_instruction_sets.named_for(path.name, name))
        if wider.is_file():
            return wider
        warnings.warn(f"{wider} is missing, so a slower build of {path.name} runs in its place", stacklevel=1)
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _check_content(path: Path, content: bytes) -> None:
    if content.startswith(b"\x7fELF"):
        # The section table ends the file. The linker would crash the process on a file that is cut short.
        table_at, entry_size, entries = struct.unpack_from("=40xQ10xHH", content.ljust(64, b"\xff"))
        if table_at + entry_size * entries > len(content):
            raise ValueError(f"{path} is cut short: copy or build it again")
    if not (marker := re.search(rb"fusedops-plugin-format=(\d+);", content)):
        raise ValueError(f"{path} is not a fusedops plugin: it was not built with <fusedops/extension.h>")
    if int(marker[1]) > PLUGIN_FORMAT:
        raise ValueError(
            f"{path} was built by a newer fusedops: it has plugin format {int(marker[1])}, and this one reads up to "
            f"{PLUGIN_FORMAT}. Upgrade fusedops, or build the plugin again."
        )
    needed = re.search(rb"fusedops-plugin-instructions=(\w+);", content)
    if needed and needed[1].decode() not in _instruction_sets.runnable():
        raise ValueError(
            f"{path} was built for {needed[1].decode()}, but torch uses only {', '.join(_instruction_sets.runnable())} "
            "on this machine. Build it again here, or with fusedops.build.extension for every machine."
        )
    tied = re.search(rb"fusedops-plugin-torch=([\d.]+);", content)
    if tied and not re.match(re.escape(tied[1].decode()) + r"(\D|$)", torch.__version__):
        raise ValueError(
            f"{path} includes <fusedops/aten.h>, which ties it to torch {tied[1].decode()}, but this is torch "
            f"{torch.__version__}. Build it again."
        )


def _link(path: Path, content: bytes) -> ctypes.CDLL:
    if path not in _opened_paths:
        library = link(path)
        _opened_paths.add(path)
        return library
    # The file has been rebuilt, and the dynamic linker would answer to its path with the old code.
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        copy.write(content)
        copy.flush()
        return link(copy.name)
