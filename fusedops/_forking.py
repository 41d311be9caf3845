"""What keeps a forked child, such as a DataLoader's worker, clear of the work of its parent's other threads."""

import os
import threading
import weakref
from typing import IO

# A fork waits for this lock, so no child inherits it held, or sees half of what it guards. Never compile under it.
no_fork = threading.RLock()

_parent_only: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def close_in_children(file: IO[bytes]) -> None:
    """For an unbuffered file whose closing tells another process something. Hold `no_fork` from before it is opened."""
    _parent_only.add(file)


def _start_child() -> None:
    no_fork.release()
    for file in _parent_only:
        file.close()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_start_child)
