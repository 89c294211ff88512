"""Make a process a worker: its ties to the training process, its signals, its allocator, its exit."""

import contextlib
import io
import json
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from surefeed._base import memory, system

# The training process decides what these mean, so that it can save a checkpoint first.
_LEFT_TO_TRAINING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


class Ends(NamedTuple):
    """A worker's descriptors."""

    channel: int
    answers: int
    lifeline: int
    record: int
    notices: int  # its parent's, to tell of its start and its end


def command(role: str, *arguments: Any) -> list[str]:
    flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode + ["-s"] * sys.flags.no_user_site
    boot = os.path.join(os.path.dirname(__file__), "boot.py")
    path = [entry for entry in sys.path if isinstance(entry, str)]
    return [sys.executable, *flags, f"-Xutf8={sys.flags.utf8_mode}", boot, json.dumps([role, arguments, path])]


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process started in here begins with the signals blocked, until `leave_signals`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_TRAINING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_signals() -> None:
    """A handler that does nothing, not SIG_IGN, which the dataset's subprocesses would inherit."""
    signal.set_wakeup_fd(-1)
    for number in _LEFT_TO_TRAINING:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _ignore(*_: Any) -> None:
    pass


def _restore_signals_in_children() -> None:
    """A process that the dataset forks must obey `terminate()`, even one sent at once."""
    masks = threading.local()

    def before() -> None:
        masks.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_TRAINING)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.mask)

    def in_child() -> None:
        for number in _LEFT_TO_TRAINING:
            if signal.getsignal(number) is _ignore:
                signal.signal(number, signal.SIG_DFL)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


def hold_lifeline(fd: int) -> None:
    """End this process and its children when the other end of the pipe closes, however it does.

    On Linux the kernel sends the SIGKILL, so it needs no thread, no GIL and no living parent.
    """
    import fcntl
    import select

    with contextlib.suppress(PermissionError):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still write to the terminal
    os.set_inheritable(fd, False)

    def end_when_cut(timeout: int | None) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        if poller.poll(timeout):
            os.killpg(os.getpid(), signal.SIGKILL)

    if system.platform() == "linux":
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)
        end_when_cut(0)
    else:
        threading.Thread(target=end_when_cut, args=(None,), name="surefeed-lifeline", daemon=True).start()


def write_to(stdout: int, stderr: int) -> None:
    flush_output()
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for name, fd in (("stdout", 1), ("stderr", 2)):  # by line, so that a kill loses nothing
        old = getattr(sys, name)
        new = open(fd, "w", 1, encoding=old.encoding, errors=old.errors, closefd=False)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def become_worker() -> None:
    leave_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _restore_signals_in_children()
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        # Keep freed samples' memory. Else each large sample is mapped, faulted in and unmapped anew.
        with contextlib.suppress(AttributeError):
            memory.libc().mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
            memory.libc().mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD


def read_offsets() -> dict[int, int]:
    """The offset of each regular file that is open for reading only."""
    import fcntl

    offsets = {}
    for fd in system.open_descriptors() if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def leave_training_process(offsets: dict[int, int]) -> None:
    """After a fork of the training process: own file offsets, and what multiprocessing does in a child."""
    import multiprocessing.process
    import multiprocessing.util

    for fd, offset in offsets.items():
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            os.close(own)
    process: Any = multiprocessing.process
    process._children = set()
    process.current_process()._config["daemon"] = False
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def flush_output(*files: Any) -> None:
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or is no file
            file.flush()


def finish(code: int, flush: Callable[[], None]) -> NoReturn:
    """Exit as a child of multiprocessing does: queues are flushed, and `atexit` does not run."""
    try:
        flush()
        if util := sys.modules.get("multiprocessing.util"):
            util._run_finalizers()
        memory.libc().fflush(None)
    finally:
        os._exit(code)
