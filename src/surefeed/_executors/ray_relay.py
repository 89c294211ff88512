"""The Ray actor. It starts an ordinary worker on its node, and passes messages both ways.

The actor never imports torch or runs the user's code, so it outlives a worker's crash and can
report on one that is stuck. Ray keeps no order among calls here, so both sides number them.
"""

import asyncio
import os
import time
from typing import Any

from surefeed._base import memory
from surefeed._batches.status import Activity
from surefeed._executors.local import LocalWorker
from surefeed._executors.protocol import Died, Report, Unwatch
from surefeed._executors.server import server
from surefeed._transport.messages import Requests


class _Contents:
    """A payload that came by value, as `LocalWorker` takes one."""

    def __init__(self, data: Any) -> None:
        self._file = memory.shared_file("surefeed-payload")
        memory.write_at(self._file.fd, data, 0)
        self.descriptors = [self._file.fd]


class _Session:
    """One worker's life."""

    def __init__(self) -> None:
        self.worker: LocalWorker | None = None
        self.changed = asyncio.Event()
        self.outbox: list[Any] = []
        self.early: dict[int, Any] = {}
        self.taken = self.given = 0
        self.ended = False

    def attach(self, worker: LocalWorker) -> None:
        self.worker, self._descriptors = worker, worker.descriptors()
        for fd in self._descriptors:
            asyncio.get_running_loop().add_reader(fd, self._read, fd)
        self.deliver()

    def _read(self, fd: int) -> None:
        assert self.worker
        for message in self.worker.read(fd):
            if type(message) is Unwatch:
                asyncio.get_running_loop().remove_reader(message.fd)
                continue
            self.outbox.append(message)
            if type(message) is Died:
                self.end(0)
        self.changed.set()

    def deliver(self) -> None:
        while self.worker and self.taken in self.early and not self.ended:
            message = self.early.pop(self.taken)
            self.taken += 1
            if type(message) is Requests:
                self.worker.post_requests(message.requests)
            elif message == "rest":
                self.worker.rest()
            elif message is not None:
                self.worker.post(message)
            self._flush()

    def _flush(self) -> None:
        assert self.worker
        loop = asyncio.get_running_loop()
        if self.worker.flush():
            loop.add_writer(self._descriptors[0], self._flush)
        else:
            loop.remove_writer(self._descriptors[0])

    def end(self, grace: float) -> list[Any]:
        was_running, self.ended = self.worker and not self.ended, True
        self.changed.set()
        if not (was_running and self.worker):
            return []
        for fd in self._descriptors:
            asyncio.get_running_loop().remove_reader(fd)
            asyncio.get_running_loop().remove_writer(fd)
        self.worker.ask_to_stop()
        return self.worker.finish(grace and time.monotonic() + grace)


class Relay:
    def __init__(self, hash_seed: str) -> None:
        server.hash_seed = hash_seed
        server.prepare()
        self._number, self._session = -1, _Session()

    def _find(self, number: int) -> _Session | None:
        """Return the session with this number, or None if it is over."""
        if number > self._number:
            self._session.end(0)
            self._number, self._session = number, _Session()
        return self._session if number == self._number else None

    async def locate(self) -> tuple[str, int]:
        import ray

        return ray.get_runtime_context().get_node_id(), os.getpid()

    async def start(self, number: int, contents: Any, defaults: dict[str, str], modules: set[str]) -> None:
        if (session := self._find(number)) and not session.ended:
            payload = _Contents(contents)
            session.attach(server.start(1, payload.descriptors, defaults, modules, None)[0])

    async def exchange(self, number: int, turn: int, message: Any, wants_reply: bool) -> tuple[int, list[Any]] | None:
        """Pass a message on. The reply is a number, and whatever the worker says next."""
        if not (session := self._find(number)):
            return None
        session.early[turn] = message
        session.deliver()
        while wants_reply and not session.outbox and not session.ended:
            session.changed.clear()
            await session.changed.wait()
        if not (wants_reply and session.outbox):
            return None
        messages, session.outbox = session.outbox, []
        session.given += 1
        return session.given - 1, messages

    async def answer(self, number: int, contents: Any, refusal: str | None) -> None:
        if (session := self._find(number)) and session.worker and not session.ended:
            session.worker.answer(None if contents is None else _Contents(contents), refusal)

    async def report(self, number: int) -> Report | None:
        return worker.report() if (worker := self._worker(number)) else None

    def _worker(self, number: int) -> LocalWorker | None:
        session = self._find(number)
        return session.worker if session and not session.ended else None

    async def activity(self, number: int) -> Activity | None:
        return worker.activity() if (worker := self._worker(number)) else None

    async def generators(self, number: int) -> bytes | None:
        return worker.generators() if (worker := self._worker(number)) else None

    async def stop(self, number: int, grace: float) -> list[Any]:
        """Return the worker's last messages, less its batches."""
        session = self._find(number)
        last = [*session.outbox, *session.end(grace)] if session else []
        return [message for message in last if not hasattr(message, "buffers")]
