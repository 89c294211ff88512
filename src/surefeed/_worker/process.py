"""Make a process a worker: its signals, its ties to the training process, its children and its exit."""

import atexit
import contextlib
import ctypes
import functools
import json
import mmap
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from surefeed._base import memory, system
from surefeed._transport.messages import Channel, Exited, Started

# A worker's signals.
#
# Those that a job scheduler or a terminal sends to every process are left to the training process, so that it can
# save a checkpoint first. A SIGTERM that reaches only the worker ends it, as under torch: a library that ends its own
# process counts on not going on, and may return memory that it never wrote. The worker tells the two apart by whether
# its parent has had the signal too.

LEFT_TO_TRAINING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


# With this, the training process has a worker raise KeyboardInterrupt, so that the dataset's `finally` blocks run.
INTERRUPT = getattr(signal, "SIGVTALRM", 0)
_PARENT_SECONDS = 1.0  # within which a signal to every process has reached the parent too


def obey_interrupts(is_loading: Callable[[], bool]) -> None:
    def interrupt(*_: Any) -> None:
        if is_loading():
            raise KeyboardInterrupt

    signal.signal(INTERRUPT, interrupt)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Block the signals, so that a process started in this block has them blocked until `leave_signals`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_TRAINING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def _parents_sigterm() -> ctypes.c_double:
    """Return when the process that forks workers last had a SIGTERM. Its forks share this memory."""
    return ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))


def leave_signals(*, is_worker: bool = False) -> None:
    """Install handlers, and not SIG_IGN, which the dataset's subprocesses would inherit."""
    _parents_sigterm()
    signal.set_wakeup_fd(-1)
    handler = _Handler(is_worker=is_worker and system.abilities().safe_fork)
    for number in LEFT_TO_TRAINING:
        signal.signal(number, handler)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


class _Handler:
    """It may run long after the signal, if compiled code was busy."""

    def __init__(self, *, is_worker: bool) -> None:
        self._is_worker, self._last_handled = is_worker, time.monotonic()

    def __call__(self, number: int, _: Any) -> None:
        if number == signal.SIGTERM and self._is_worker:
            self._end_unless_parent_has_it()
        elif number == signal.SIGTERM:
            _parents_sigterm().value = time.monotonic()

    def _end_unless_parent_has_it(self) -> None:
        deadline = time.monotonic() + _PARENT_SECONDS
        while _parents_sigterm().value < self._last_handled - _PARENT_SECONDS:
            if time.monotonic() > deadline:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.01)
        self._last_handled = time.monotonic()


def restore_in_children() -> None:
    """Restore the signals in a process that the dataset forks, so that it obeys even an early `terminate()`."""
    masks = threading.local()

    def before() -> None:
        masks.mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_TRAINING)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.mask)

    def in_child() -> None:
        for number in LEFT_TO_TRAINING:
            if isinstance(signal.getsignal(number), _Handler):
                signal.signal(number, signal.SIG_DFL)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


# Make a process a worker: its ties to the training process, its signals, its allocator, its exit.


class Ends(NamedTuple):
    """A worker's descriptors."""

    channel: int
    answers: int
    lifeline: int
    record: int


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
    """Let the programs that this process has started finish their work after its orderly end, as under torch."""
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
    leave_signals(is_worker=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    restore_in_children()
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


# Fork children, and report each one's start and end.


def fork(run: Callable[[], Any]) -> int:
    """Fork a child that calls `run` and exits. Returns its process id."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.set_wakeup_fd(-1)
            run()
        except BaseException:  # the top of a process: it is shown, and the exit code reports it
            traceback.print_exc()
        finally:
            os._exit(1)
    return pid


class Children:
    """The workers of the server or of a template. Each has a channel on which its start and its end are reported."""

    def __init__(self, control: Channel) -> None:
        self._control = control
        self._notices: dict[int, Channel] = {}  # by process id
        self._woken, self._wake = memory.pipe()
        os.set_blocking(self._wake.fd, False)
        signal.set_wakeup_fd(self._wake.fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def requests(self) -> Iterator[Any]:
        """Yield the training process's messages, until it has closed the channel and the last child has ended."""
        poller = select.poll()
        poller.register(self._control.fileno(), select.POLLIN)
        poller.register(self._woken.fd, select.POLLIN)
        while self._notices or not self._control.closed:
            for fd, _ in poller.poll():
                if fd == self._woken.fd:
                    os.read(fd, 1 << 12)
                    self._collect()
                    continue
                yield from self._control.receive()
                if self._control.closed:
                    poller.unregister(fd)

    def start(self, start: Callable[[Ends, list[int]], int], others: int = 0) -> None:
        """Take a request's descriptors, and give them to `start`, which returns the new child's process id."""
        notices, count = Channel(self._control.descriptors.popleft()), len(Ends._fields)
        owners = [memory.Descriptor(self._control.descriptors.popleft(), inherited=True) for _ in range(count + others)]
        numbers = [owner.fd for owner in owners]
        ends = Ends(*numbers[:count])
        try:
            pid = start(ends, numbers[count:])
        except OSError as error:
            os.write(ends.record, f"Could not start a process: {error}\n".encode())
        else:
            notices.send(Started(pid))
            self._notices[pid] = notices

    @contextlib.contextmanager
    def reaping_meanwhile(self) -> Iterator[None]:
        """Go on reporting the ends of children during long work in this block."""
        handler = signal.signal(signal.SIGCHLD, lambda *_: self._collect())
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, handler)

    def _collect(self) -> None:
        for pid in list(self._notices):
            try:
                found, status = os.waitpid(pid, os.WNOHANG)
            except ChildProcessError:  # a handler that interrupted this loop has taken it
                continue
            if found:
                with contextlib.closing(self._notices.pop(pid)) as notices:
                    notices.send(Exited(os.waitstatus_to_exitcode(status)))
