"""Advances one of torch's generators by a draw of our own, so that no other thread can get the same random numbers.

Python cannot take the generator's lock, and torch draws without the GIL. But a thread needs the GIL to enter torch. So
it is safe to compare and store the state while we hold the GIL, provided that no other thread is inside torch already.
"""

import ctypes
import sys
from collections.abc import Callable
from itertools import chain, starmap, tee
from threading import get_ident
from types import FrameType

from torch import Generator, Tensor

from fusedops import _torch

# Where idle threads wait: those of progress bars, data loaders, thread pools, notebooks, torch.compile and pytest.
# None of these functions calls torch, or a callable of the user's, directly.
_WAITING_PLACES = (
    "threading.wait",
    "threading.join",
    "threading._wait_for_tstate_lock",
    "concurrent.futures.thread._worker",
    "multiprocessing.connection.",
    "selectors.",
    "socket.",
    "ssl.",
    "ipykernel.heartbeat.",
    "ipykernel.iostream._watch_pipe_fd",
    "ipykernel.parentpoller.",
    "zmq.sugar.",
    "torch._inductor.compile_worker.",
    "execnet.gateway_base.read",
)
_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)
# `ctypes.string_at`, without the Python function around it.
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def advance(generator: Generator, draw: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor | None:
    """`draw` maps a state to a result and the next state. None, and no change, if another thread might draw too."""
    frames = sys._current_frames()
    try:
        if not all(thread == get_ident() or _is_waiting(frame) for thread, frame in frames.items()):
            return None
        before = generator.get_state()
        result, after = draw(before)
        with _torch.without_torch_function():
            # These iterators are lazy, and `all` runs them with no bytecode between, where Python could switch threads.
            now, _kept_alive = tee(starmap(generator.get_state, [()]))
            now_bytes = map(_bytes_at, map(Tensor.data_ptr, now), [len(before)])
            same_state = map(_bytes_at(before.data_ptr(), len(before)).__eq__, now_bytes)
            same_frames = map(frames.__eq__, starmap(sys._current_frames, [()]))
            return result if all(chain(same_state, same_frames, map(generator.set_state, [after]))) else None
    finally:
        frames.clear()  # it holds this frame, and so itself


def _is_waiting(frame: FrameType) -> bool:
    """A thread inside a C function shows as the Python function that called it."""
    return _has_gil() and f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_WAITING_PLACES)
