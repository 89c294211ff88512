"""The training process's handle on its clean server. There is one at a time, shared by all loaders."""

import atexit
import contextlib
import os
import re
import select
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from surefeed._base import memory, processes, system
from surefeed._batches import status
from surefeed._executors.local import LocalWorker
from surefeed._executors.protocol import Waiting
from surefeed._fresh.libraries import Baseline
from surefeed._transport.messages import Channel, Import, Imported, Launch
from surefeed._worker import process

# Each worker is single-threaded in these, as it is in torch, unless the user has set them.
SINGLE_THREADED = dict.fromkeys(
    (f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")), "1"
) | {"VECLIB_MAXIMUM_THREADS": "1"}
# Read at import by C code or by prefix, where the server can't see it happen.
_READ_AT_IMPORT = re.compile(
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|NPY|LD|DYLD|MALLOC|ATEN|HDF5|OPENCV|ARROW|TENSORSTORE|DASK|ZARR|FSSPEC|NUMBA|LC)_"
    r"|PYTHON(UTF8|IOENCODING|HOME)|LANG$"
)
_FIRST_IMPORTS = ["numpy", "numpy.random", "torch", "surefeed._worker.loop"]


class _Process:
    def __init__(self, hash_seed: str) -> None:
        self.environment = _environment()
        self.baseline = Baseline()
        self.requested: set[str] = set()
        self.awaited: list[list[str]] = []
        self.environment_read: set[str] = set()
        self.string_hash: int | None = None
        self.control, theirs = Channel.pair()
        lifeline, self._lifeline = memory.pipe()
        self.record = status.new_record()
        passed = theirs.fileno(), lifeline.fd, self.record.fd
        with process.signals_held():
            self.child = subprocess.Popen(
                process.command("serve", *passed),
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # the training process has shown what imports print
                stderr=self.record.fd,
                env=self.environment | {"PYTHONHASHSEED": hash_seed},
            )
        theirs.close()
        lifeline.close()

    def request(self, modules: Iterable[str]) -> None:
        new = [name for name in modules if name not in self.requested and name not in self.baseline.descriptions]
        if new:
            self.requested.update(new)
            self.awaited.append(new)
            self.environment = _environment()
            self.control.post(Import(new, [entry for entry in sys.path if isinstance(entry, str)], self.environment))

    def is_stale(self) -> bool:
        if self.child.poll() is not None:
            return True
        now = _environment()
        changed = {name for name, _ in now.items() ^ self.environment.items()}
        return any(name in self.environment_read or _READ_AT_IMPORT.match(name) for name in changed)

    def stack(self) -> str:
        return status.request_stack(self.child.pid, self.record.fd)

    def end(self) -> None:
        self.control.close()
        self.child.kill()
        self.child.wait()
        self._lifeline.close()
        self.record.close()


def _environment() -> dict[str, str]:
    return SINGLE_THREADED | {name: value for name, value in os.environ.items() if name != "SUREFEED_INSTALL"}


class Server:
    def __init__(self) -> None:
        self.abandon()
        processes.abandon_in_child(self)
        seed = os.environ.get("PYTHONHASHSEED", "")
        # Every worker shares one hash secret, replacements too.
        self.hash_seed = seed if seed.isdigit() else system.new_hash_seed()
        self._unsafe: set[str] = set()

    def abandon(self) -> None:
        for inherited in (getattr(self, "_current", None), *getattr(self, "_retired", ())):
            if inherited:
                inherited.child.returncode = 0  # it is not this process's child to wait for
        self._lock = threading.RLock()
        self._current: _Process | None = None
        self._retired: list[_Process] = []

    def _running(self) -> _Process:
        if self._current and self._current.is_stale():
            self._retire()
        for old in [old for old in self._retired if old.child.poll() is not None]:
            old.end()
            self._retired.remove(old)
        if self._current is None:
            self._current = _Process(self.hash_seed)
            self._current.request(_FIRST_IMPORTS)
        return self._current

    def _retire(self) -> None:
        """Stop using the current server. It exits by itself once its workers have ended."""
        assert self._current
        old, self._current = self._current, None
        old.control.close()
        self._retired.append(old)
        with contextlib.suppress(subprocess.TimeoutExpired):
            old.child.wait(0.2)

    def prepare(self, modules: Iterable[str] = ()) -> None:
        """Have the server start, and import these, in the background."""
        if self._lock.acquire(blocking=False):
            try:
                self._running().request(name for name in modules if name.partition(".")[0] not in self._unsafe)
            finally:
                self._lock.release()

    @property
    def baseline(self) -> Baseline:
        with self._lock:
            return self._running().baseline

    @property
    def string_hash(self) -> int | None:
        """What `system.string_hash()` gives in the server, once it has answered."""
        return self._current.string_hash if self._current else None

    def load(self, modules: Iterable[str], waiting: Waiting | None = None) -> None:
        """Returns once the server has these modules, but for those that start threads or crash it."""
        deaths = 0
        with self._lock:
            while True:
                self.prepare(sorted(modules))
                current = self._current
                assert current
                try:
                    fault = self._await_imports(current, waiting)
                except BaseException:  # passed on. A reply may be lost with it, which would be awaited for ever.
                    self._retire()
                    raise
                if fault is None:
                    return
                complaint = status.read_text(current.record.fd)
                self._retire()
                if fault and fault not in _FIRST_IMPORTS:
                    self._unsafe.add(fault.partition(".")[0])
                    continue
                deaths += 1
                if deaths == 2 and current.awaited[0] != _FIRST_IMPORTS:
                    self._unsafe.update(name.partition(".")[0] for name in current.awaited[0])
                elif deaths > 2:
                    cause = f"importing {fault} starts threads" if fault else f"it said:\n{complaint[-2000:]}"
                    raise ServerFailed(f"the server that starts workers can't run ({cause})")

    def _await_imports(self, current: _Process, waiting: Waiting | None) -> str | None:
        """Return None once all is imported, or the module that started threads, or "" if the server died."""
        control, poller = current.control, select.poll()
        snapshots_left = current.baseline.prepare(current.requested)
        while current.awaited:
            poller.register(control.fileno(), select.POLLIN | (select.POLLOUT if control.unsent else 0))
            while not poller.poll(0) and next(snapshots_left, False) is None:
                pass
            if not poller.poll(250) and waiting:
                waiting(current.stack)
            control.flush()
            reply: Imported
            for reply in control.receive(wait=False):
                if reply.left_threads:
                    return reply.left_threads
                current.awaited.pop(0)
                current.baseline.descriptions.update(reply.descriptions)
                current.environment_read.update(reply.environment_read)
                current.string_hash = reply.string_hash
            if control.closed:
                return ""
        return None

    def start(
        self, count: int, payload: Sequence[int], defaults: dict[str, str], modules: Any, waiting: Waiting | None
    ) -> list[LocalWorker]:
        """Start workers on a payload, once the server has these modules. They may not be running yet on return."""
        with self._lock, open(os.devnull, "w") as nowhere:
            self.load(modules, waiting)
            assert self._current
            others = [*(fd if _is_open(fd) else nowhere.fileno() for fd in (1, 2)), *payload]
            workers = [LocalWorker() for _ in range(count)]
            for worker in workers:
                self._current.control.send(Launch(len(others), defaults), [*worker.theirs, *others])
                worker.launched()
        return workers

    def close(self) -> None:
        for each in filter(None, (self._current, *self._retired)):
            each.end()
        self._current, self._retired = None, []


class ServerFailed(RuntimeError):
    pass


server = Server()
atexit.register(server.close)


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)  # one of ours may have taken the number of a closed stream
    except OSError:
        return False
