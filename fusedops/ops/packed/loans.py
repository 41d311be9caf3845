"""The dense copy of a frozen weight that state dicts hold. The two stay equal, as if they shared their memory.

A loan lasts for as long as anything else can reach that copy's storage. torch keeps no record of a write through a
pointer, so until then each use of the weight compares the copy with the values that were last packed.
"""

import contextlib
import ctypes
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedops import _torch
from fusedops._forking import no_fork

if TYPE_CHECKING:
    from fusedops.ops.packed.weight import FrozenWeight

_REFUSALS = ValueError, RuntimeError  # from packing an infinity as int8; torch 2.16 raises the second
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)

# By the id of the packed bytes. It is nearly always empty.
active: dict[int, "Loan"] = {}


class Loan:
    def __init__(self, weight: "FrozenWeight") -> None:
        key = self._key = id(weight._bytes)
        self._bytes = weakref.ref(weight._bytes, lambda _: active.pop(key, None))
        self._packing = weight._packing
        self._dense = _torch.with_version_counter_of(weight, weight._packing.unpack(weight._bytes))
        self._storage = self._dense.untyped_storage()
        self._own_tensors, self._own_references = _torch.count_holders(self._storage)
        self._lent = 0  # how many tensors from `lend` are alive; one that was given new `data` has left the storage
        # The copy's values when it was last packed. They are unpacked from the bytes when first needed, but kept at
        # once if another process can write to those bytes.
        self._settled = self._dense.clone() if weight._bytes.is_shared() else None

    def lend(self, weight: "FrozenWeight") -> Tensor:
        lent = weight._within(self._dense).detach()
        self._lent += 1
        weakref.finalize(lent, self._take_back).atexit = False
        return lent

    def _is_over(self, dying_tensors: int = 0) -> bool:
        tensors, references = _torch.count_holders(self._storage)
        is_held = tensors - dying_tensors > self._own_tensors or references > self._own_references
        return not (is_held or self._storage.is_shared())

    def _take_back(self) -> None:
        """Runs as a lent tensor is freed, and ends the loan if that was the last holder.

        Under a mode or a transform, or if packing raises, the weight's next use ends it instead.
        """
        with no_fork, contextlib.suppress(*_REFUSALS):
            self._lent -= 1
            if not (self._lent or _torch.is_intercepted()) and self._is_over(dying_tensors=1):
                self._settle(is_over=True)

    def settle(self) -> None:
        """Packs what was written to the copy, and frees the copy once nobody else holds it."""
        with no_fork:
            try:
                self._settle(self._is_over())
            except _REFUSALS:
                if self._settled is not None:  # a refused write changes nothing
                    self._dense.data.copy_(self._settled)
                raise

    def _settle(self, is_over: bool) -> None:
        if (bytes := self._bytes()) is None or active.get(self._key) is not self:
            return
        is_freed = self._storage.nbytes() < self._dense.nbytes  # by `untyped_storage().resize_(0)`
        if not is_freed and (self._settled is None or _differ(self._dense, self._settled)):
            with _torch.without_dispatch_modes(), _torch.without_torch_function():
                self._pack_into(bytes)
        if is_over or is_freed:
            del active[self._key]

    def _pack_into(self, bytes: Tensor) -> None:
        if self._settled is None:
            self._settled = self._packing.unpack(bytes)
        if _differ(self._dense, self._settled):  # packing an unchanged int8 weight could round it again
            written = self._dense.detach().clone()  # another thread may still be writing
            with torch.inference_mode(bytes.is_inference()):
                bytes.copy_(self._packing.pack(written))
            self._settled = written

    def follow(self, bytes: Tensor) -> None:
        """Gives the copy the weight's values, if they have changed."""
        with no_fork:
            values = self._packing.unpack(bytes)
            if self._settled is None or _differ(values, self._settled):
                self._dense.data.copy_(values)
                self._settled = values


def _differ(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, for the sake of NaN. torch.equal on their bytes takes nine times as long."""
    return bool(_memcmp(one.data_ptr(), other.data_ptr(), one.nbytes))


def lend(weight: "FrozenWeight") -> Tensor:
    bytes = weight._current_bytes()
    with torch.inference_mode(False), _torch.without_dispatch_modes():
        if loan := active.get(id(bytes)):
            loan.follow(bytes)  # int8 may have rounded the weight, or another process written to it
        loan = loan or Loan(weight)  # outside the lock, since it may compile
        with no_fork:
            return active.setdefault(id(bytes), loan).lend(weight)
