"""A worker's signals.

Those that a job scheduler or a terminal sends to every process are left to the training process, so
that it can save a checkpoint first. One that a worker sends to itself ends it: a library that does so
counts on not going on, and may return memory that it never wrote.
"""

import contextlib
import ctypes
import os
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base import memory, system
from surefeed._transport import record

LEFT_TO_TRAINING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


# With this, the training process has a worker raise KeyboardInterrupt, so that the dataset's `finally` blocks run.
INTERRUPT = getattr(signal, "SIGVTALRM", 0)


def obey_interrupts(is_loading: Callable[[], bool]) -> None:
    def interrupt(*_: Any) -> None:
        if is_loading():
            raise KeyboardInterrupt

    signal.signal(INTERRUPT, interrupt)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process started in here begins with the signals blocked, until `leave_signals`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_TRAINING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_signals() -> None:
    """A handler that does nothing, not SIG_IGN, which the dataset's subprocesses would inherit."""
    signal.set_wakeup_fd(-1)
    for number in LEFT_TO_TRAINING:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def obey_own_signals() -> None:
    """Python does not say who sent a signal. With SA_SIGINFO, the kernel writes that on the signal stack."""
    if not system.abilities().linux_calls:
        return
    for number in LEFT_TO_TRAINING:
        signal.signal(number, _ignore_unless_own)
        signal.siginterrupt(number, False)
        action = _Action()
        memory.libc().sigaction(number, None, ctypes.byref(action))
        action.flags |= 4  # SA_SIGINFO
        memory.libc().sigaction(number, ctypes.byref(action), None)


def _ignore(*_: Any) -> None:
    pass


def _ignore_unless_own(number: int, _: Any) -> None:
    stack, senders = record.signal_stack().raw, {}
    for each in LEFT_TO_TRAINING:
        for code in (0, -1, -6, 0x80):  # sent by kill, sigqueue, raise, the kernel
            head = struct.pack("iii", each, 0, code)
            at = stack.rfind(head)
            while at >= 0:
                pid, user = struct.unpack_from("iI", stack, at + 16)
                if not at % 8 and user in (0, os.getuid()) and (pid or code in (0, 0x80)):
                    senders[pid] = each
                at = stack.rfind(head, 0, at)
    # One that left no trace went to another thread, as only a signal that this thread raised would.
    if senders.get(os.getpid()) == number or (not senders and number == signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def restore_in_children() -> None:
    """A process that the dataset forks must obey `terminate()`, even one sent at once."""
    masks = threading.local()

    def before() -> None:
        masks.mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_TRAINING)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.mask)

    def in_child() -> None:
        for number in LEFT_TO_TRAINING:
            if signal.getsignal(number) in (_ignore, _ignore_unless_own):
                signal.signal(number, signal.SIG_DFL)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)
