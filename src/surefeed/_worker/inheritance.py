"""The threads that a fork does not copy, and the connections and pools that only the training process may use."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import stat
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from surefeed._base import memory, system
from surefeed._base.processes import collector_paused
from surefeed._batches.status import TOUCHED, Touch, WorkerStatus
from surefeed._objects import origins
from surefeed._objects.pickler import summarize

# The threads that a fork does not copy, and which faults their loss can explain.

# Packages and names of threads that serve no sample: progress bars, loggers, notebooks, collectives, servers.
_BYSTANDERS = frozenset(
    "tqdm rich tensorboard tensorboardx wandb mlflow logging ipykernel ipython zmq zmqbg debugpy pydevd execnet "
    "pytest surefeed socketserver queuefeederthread pt gloo nccl cuda jemalloc torch".split()
)
_SAYS_IT_WAS_FORKED = re.compile(
    r"(?<![/\\])\b(fork[- ]?(un)?safe\w*|forked|forking|(after|across|before|os\.)( an?| the)? ?forks?|fork\(\)"
    r"|(different|another|child|parent|original) (process|pid))(?![\w/\\])",
    re.I,
)
_NAMES_CUDA = re.compile(r"\b(cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nvjpeg|nvrtc)(?![/\\])", re.I)


def frames_of_other_threads() -> list[tuple[threading.Thread, list[types.FrameType]]]:
    """Return each other thread with its frames, innermost first."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    with collector_paused():
        tops = sys._current_frames()
        del tops[threading.get_ident()]  # this frame would refer to itself, and keep all its callers' values alive
        running = [(thread, tops[thread.ident]) for thread in others if thread.ident in tops]
        return [(thread, [frame for frame, _ in traceback.walk_stack(top)]) for thread, top in running]


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0].lower()


def _first_word(name: str) -> str:
    return re.split(r"[^a-z]", name.lower(), maxsplit=1)[0]


class LostThreads(NamedTuple):
    """What ran in the training process, beside the thread that forked."""

    libraries: frozenset[str] = frozenset()  # that had a thread, by their code on its stack or by its name
    named: int = 0  # threads that are no known bystanders
    unnamed: int = 0  # those of compiled code that say nothing about themselves, such as OpenMP's
    had_cuda: bool = False

    @classmethod
    def of_this_process(cls) -> "LostThreads":
        libraries: set[str] = set()
        named, known = 0, {threading.get_native_id()}
        for thread, frames in frames_of_other_threads():
            known.add(thread.native_id or 0)
            words = {_first_word(thread.name), *map(_package, frames)}
            if thread is not threading.main_thread() and words.isdisjoint(_BYSTANDERS):
                named += 1
                libraries |= {word for word in words if not origins.is_own_name(word)}
        names = system.threads()
        native = [name for number, name in names.items() if number not in known]
        unnamed = sum(name == names.get(os.getpid()) for name in native)
        words = {_first_word(name) for name in native if name != names.get(os.getpid())}
        torch = sys.modules["torch"]
        had_cuda = "cuda" in words or torch.cuda.is_initialized()
        libraries = (libraries | words) - _BYSTANDERS - sys.stdlib_module_names
        return cls(frozenset(libraries), named + len(words - _BYSTANDERS), unnamed, had_cuda)

    def may_have_caused(self, error: BaseException) -> bool:
        """Say whether the fork can be this error's cause. A wrong yes costs only time."""
        seen: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and not any(cause is each for each in seen):
            seen.append(cause)
            cause = cause.__cause__ or cause.__context__
        texts = [summarize(each) for each in seen if not isinstance(each, (KeyError, FileNotFoundError))]
        if any(_SAYS_IT_WAS_FORKED.search(text) or (self.had_cuda and _NAMES_CUDA.search(text)) for text in texts):
            return True
        packages = {_package(frame) for each in seen for frame, _ in traceback.walk_tb(each.__traceback__)}
        return not packages.isdisjoint(self.libraries)


# Keep a forked worker off what only the training process may use: its connections, pools and event loops.
#
# Each connection's descriptor is pointed at one socket, which holds one byte. Writing to it has the kernel send
# `SIGNAL`, and reading takes the byte, which `check` sees before a batch is sent. Closing it, as a pool does with a
# stale connection, is no touch. A pool or an event loop whose threads were not copied notices the first task.
#
# A touch is noted in the worker's status, and then ends the worker with an exception that the dataset is not meant to
# catch, so that it lets go of its locks on the way out.

SIGNAL = getattr(signal, "SIGIO", 0)


class Touched(SystemExit):
    """Ends a worker that has used what only the training process may."""


def connections(statuses: dict[int, os.stat_result]) -> dict[int, str]:
    """In the template, return the connected sockets and the pipes of helper programs, with a name for each.

    Standard streams are left out, and so are datagram sockets and pairs of sockets or pipes, which workers may
    rightly share for writing. `evidence` adds those that the dataset reads from.
    """
    standard = {statuses[fd].st_ino for fd in (0, 1, 2) if fd in statuses}
    found, pipes = {}, {}
    for fd, status in statuses.items():
        if stat.S_ISSOCK(status.st_mode) and status.st_ino not in standard and (peer := _peer(fd)):
            found[fd] = peer
        elif stat.S_ISFIFO(status.st_mode) and status.st_ino not in standard:
            pipes[f"pipe:[{status.st_ino}]"] = fd
    for child in _siblings() if pipes else ():
        with contextlib.suppress(OSError):  # it has ended
            ends = [pipes.get(os.readlink(f"/proc/{child}/fd/{number}")) for number in (0, 1)]
            if ends[1] is not None:  # it answers
                found |= {fd: f"process {child}" for fd in ends if fd is not None}
    return found


def _siblings() -> set[int]:
    """Return the training process's other children. Linux lists them under the thread that has started each."""
    lists = system.read_for_each_thread(os.getppid(), "children").values()
    return {int(child) for text in lists for child in text.split()} - {os.getpid()}


def _peer(fd: int) -> str | None:
    """Return a socket's peer. It asks the C library, as a `socket.socket` could change the blocking mode."""
    kind, address = ctypes.c_int(), ctypes.create_string_buffer(128)
    sizes = ctypes.c_uint(4), ctypes.c_uint(128)
    memory.libc().getsockopt(fd, socket.SOL_SOCKET, socket.SO_TYPE, ctypes.byref(kind), ctypes.byref(sizes[0]))
    if kind.value == socket.SOCK_DGRAM or memory.libc().getpeername(fd, address, ctypes.byref(sizes[1])):
        return None
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")  # type: ignore[arg-type]
    if family in (socket.AF_INET, socket.AF_INET6):
        return f"{socket.inet_ntop(family, address.raw[4:8] if family == socket.AF_INET else address.raw[8:24])}:{port}"
    return os.fsdecode(address.raw[2 : sizes[1].value].strip(b"\0")) if family == socket.AF_UNIX else None


class _LostQueue:
    """Stands for the queue of a pool whose threads were not copied."""

    def __init__(self, touch: Callable[..., NoReturn]) -> None:
        self.put = self.put_nowait = touch


class Tripwire:
    def __init__(self, descriptors: list[int], pools: list[Any], status: WorkerStatus) -> None:
        self._cells = status.cells
        self._has_descriptors = bool(descriptors)
        for pool in pools:
            self._watch_pool(pool)
        if descriptors:
            self._watch_descriptors(descriptors)

    def _watch_pool(self, pool: Any) -> None:
        def touch(*_: Any, **__: Any) -> NoReturn:
            self._touch(Touch.POOL)

        if hasattr(pool, "call_soon_threadsafe"):
            vars(pool)["call_soon_threadsafe"] = touch
        for name in vars(pool).keys() & {"_work_queue", "_work_ids", "_taskqueue"}:
            vars(pool)[name] = _LostQueue(touch)

    def _watch_descriptors(self, descriptors: list[int]) -> None:
        import fcntl

        near, far = socket.socketpair()
        far.send(b"\0")
        far.shutdown(socket.SHUT_WR)  # so that no later read waits
        self._near, self._far = (memory.Descriptor(end.detach(), inherited=True) for end in (near, far))
        signal.signal(SIGNAL, self._on_signal)
        fcntl.fcntl(self._far.fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._far.fd, fcntl.F_SETFL, os.O_ASYNC)
        for fd in descriptors:
            with contextlib.suppress(OSError):  # a library's fork handler has closed it
                os.dup2(self._near.fd, fd, inheritable=False)

    def _on_signal(self, *_: Any) -> None:
        if not self._cells[TOUCHED]:
            self._touch(Touch.CONNECTION)

    def _touch(self, what: Touch) -> NoReturn:
        self._cells[TOUCHED] = what
        raise Touched(1)

    def check(self) -> None:
        """Raise if there has been a touch, even one whose exception the dataset has swallowed."""
        if self._cells[TOUCHED]:
            raise Touched(1)
        if self._has_descriptors and not _unread_bytes(self._near.fd):
            self._touch(Touch.CONNECTION)


def _unread_bytes(fd: int) -> int:
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
