"""The dense copy of a frozen weight that state dicts hold. The two stay equal, as if they shared their memory.

A loan lasts for as long as any tensor of the user's has that copy's storage. Two of torch's records tell whether it may
have been written to. The version counter, which it shares with the weight, moves after a write that autograd sees. The
copy-on-write flag is cleared before any write, also through `.data`.
"""

import contextlib
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedops import _torch
from fusedops._forking import no_fork

if TYPE_CHECKING:
    from fusedops.ops.packed.weight import FrozenWeight

_REFUSALS = ValueError, RuntimeError  # from packing an infinity as int8; torch 2.16 raises the second

# By the id of the packed bytes. It is nearly always empty.
active: dict[int, "Loan"] = {}


class Loan:
    def __init__(self, weight: "FrozenWeight") -> None:
        key = self._key = id(weight._bytes)
        self._bytes = weakref.ref(weight._bytes, lambda _: active.pop(key, None))
        self._packing = weight._packing
        self._dense = _torch.with_version_counter_of(weight, weight._packing.unpack(weight._bytes))
        self._own_holders = _torch.count_storage_holders(self._dense)
        self._lent = 0  # how many tensors from `lend` are alive
        self._watch()

    def _watch(self) -> None:
        _torch.watch_for_writes(self._dense)
        self._version: int | None = _torch.version_of(self._dense)

    def lend(self, weight: "FrozenWeight") -> Tensor:
        lent = self._dense.as_strided(weight.shape, weight.stride(), weight.storage_offset()).detach()
        self._lent += 1
        weakref.finalize(lent, self._take_back).atexit = False
        return lent

    def _take_back(self) -> None:
        """Under a mode or a transform, or where there is an error to raise, this is left to the weight's next use."""
        with no_fork, contextlib.suppress(*_REFUSALS):
            self._lent -= 1
            if not (self._lent or _torch.is_intercepted()):
                self._settle(dying_holders=1)

    def settle(self, bytes: Tensor) -> None:
        """Packs what was written to the copy, and frees the copy once nobody else holds it."""
        try:
            self._settle(dying_holders=0)
        except _REFUSALS:  # a refused write changes nothing
            self.follow(bytes)
            raise

    def _settle(self, dying_holders: int) -> None:
        """`dying_holders` counts tensors that are being freed, and hold the storage still."""
        with no_fork:
            if (bytes := self._bytes()) is None or active.get(self._key) is not self:
                return
            is_over = _torch.count_storage_holders(self._dense) - dying_holders <= self._own_holders
            # Saving the copy clears the flag too. That must not undo another process's write to shared bytes.
            if self._version != _torch.version_of(self._dense) or (
                _torch.may_be_written(self._dense) and not bytes.is_shared()
            ):
                with _torch.without_dispatch_modes(), _torch.without_torch_function():
                    self._pack_into(bytes)
            if is_over:
                del active[self._key]

    def _pack_into(self, bytes: Tensor) -> None:
        self._watch()
        version, self._version = self._version, None  # so that the write is not forgotten if packing raises
        # Packing an unchanged int8 weight could round it again.
        if self._differs_from(self._packing.unpack(bytes)):
            with torch.inference_mode(bytes.is_inference()):
                bytes.copy_(self._packing.pack(self._dense.clone()))  # packing the copy itself would clear its flag
        self._version = version

    def _differs_from(self, values: Tensor) -> bool:
        """Bit for bit, for the sake of NaN."""
        return not torch.equal(self._dense.view(torch.uint8), values.view(torch.uint8))

    def follow(self, bytes: Tensor) -> None:
        """Gives the copy the weight's values."""
        with no_fork:
            values = self._packing.unpack(bytes)
            if self._differs_from(values):
                self._dense.data.copy_(values)
                self._watch()


def lend(weight: "FrozenWeight") -> Tensor:
    bytes = weight._current_bytes()
    with torch.inference_mode(False), _torch.without_dispatch_modes():
        if loan := active.get(id(bytes)):
            loan.follow(bytes)  # int8 may have rounded the weight, or another process written to it
        loan = loan or Loan(weight)  # outside the lock, since it may compile
        with no_fork:
            return active.setdefault(id(bytes), loan).lend(weight)
