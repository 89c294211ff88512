"""Fork children, and report each one's start and end."""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base import memory
from surefeed._transport.channel import Channel
from surefeed._transport.messages import Exited, Started


class Children:
    """Watches child processes, and calls each one's `on_exit`."""

    def __init__(self) -> None:
        self.running: dict[int, Callable[[int], None]] = {}
        self.woken, self._wake = memory.pipe()
        os.set_blocking(self._wake.fd, False)
        signal.set_wakeup_fd(self._wake.fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def fork(self, run: Callable[[], Any]) -> int:
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                run()
            except BaseException:  # the top of a process: it is shown, and the exit code reports it
                traceback.print_exc()
            finally:
                os._exit(1)
        return pid

    def watch_worker(self, pid: int, notices: Channel) -> None:
        def on_exit(code: int) -> None:
            notices.send(Exited(code))
            notices.close()

        notices.send(Started(pid))
        self.running[pid] = on_exit

    @contextlib.contextmanager
    def reaping_meanwhile(self) -> Iterator[None]:
        """For long work, during which the end of a child must still be reported."""
        handler = signal.signal(signal.SIGCHLD, lambda *_: self._collect())
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, handler)

    def reap(self) -> None:
        os.read(self.woken.fd, 1 << 12)
        self._collect()

    def _collect(self) -> None:
        for pid in list(self.running):
            try:
                found, status = os.waitpid(pid, os.WNOHANG)
            except ChildProcessError:  # a handler that interrupted this loop has taken it
                continue
            if found:
                self.running.pop(pid)(os.waitstatus_to_exitcode(status))
