"""Make a process a worker: its ties to the training process, its signals, its allocator, its exit."""

import atexit
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from surefeed._base import memory, system
from surefeed._worker import signals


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
    return [
        sys.executable,
        *flags,
        f"-Xutf8={sys.flags.utf8_mode}",
        boot,
        json.dumps([role, arguments, system.name(), path]),
    ]


def hold_lifeline(fd: int) -> None:
    """End this process and its children when the other end of the pipe closes, however it does.

    On Linux the kernel sends the SIGKILL, so it needs no thread, no GIL and no living parent.
    """
    import fcntl
    import select

    with contextlib.suppress(PermissionError):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still write to the terminal
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # a read from it fails, where it would stop the process for ever
    os.set_inheritable(fd, False)

    def end_when_cut(timeout: int | None) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        if poller.poll(timeout):
            os.killpg(os.getpid(), signal.SIGKILL)

    if system.abilities().linux_calls:
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)
        end_when_cut(0)
    else:
        threading.Thread(target=end_when_cut, args=(None,), name="surefeed-lifeline", daemon=True).start()


def release_lifeline(fd: int) -> None:
    """This process ends in order, so the programs that it has started may finish their work, as under torch."""
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_ASYNC)


def open_standard_streams() -> None:
    """Fill the numbers of closed standard streams. A terminal is left to its foreground group, which alone may read."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    if os.isatty(0):
        os.dup2(fd, 0)
    os.close(fd)


def write_to(stdout: int, stderr: int) -> None:
    flush_output()
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for name, fd in (("stdout", 1), ("stderr", 2)):  # by line, so that a kill loses nothing
        old = getattr(sys, name)
        new = open(fd, "w", 1, encoding=old and old.encoding, errors=old and old.errors, closefd=False)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def become_worker() -> None:
    atexit._clear()  # those functions are the parent's
    signals.leave_signals()
    signals.obey_own_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signals.restore_in_children()
    if system.abilities().linux_calls and not any(name.startswith("MALLOC_") for name in os.environ):
        # Keep freed samples' memory. Else each large sample is mapped, faulted in and unmapped anew.
        with contextlib.suppress(AttributeError):
            memory.libc().mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
            memory.libc().mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD


def flush_output(*files: Any) -> None:
    flush_files([*files, sys.stdout, sys.stderr])


def flush_files(files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):  # closed, no file, or in use
            file.flush()


def finish(code: int, lifeline: int, flush: Callable[[], None]) -> NoReturn:
    """Exit as a child of multiprocessing does: threads and children are joined, and its own `atexit` functions run."""
    try:
        flush()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if util := sys.modules.get("multiprocessing.util"):
            util._exit_function()
        flush()
        memory.libc().fflush(None)
        release_lifeline(lifeline)
    finally:
        os._exit(code)
