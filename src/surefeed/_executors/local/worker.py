"""The training process's handle on one worker. `Worker` is all that the pool knows of it."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Sequence
from typing import Any, cast

from surefeed._base import memory, system
from surefeed._batches.status import STOP, Activity, Stage
from surefeed._executors.handle import Died, Heard, Report, Unwatch, Waiting
from surefeed._executors.server import server
from surefeed._transport import record
from surefeed._transport.channel import Channel
from surefeed._transport.leases import Leases
from surefeed._transport.messages import (
    Answer,
    BatchReady,
    Launch,
    NewSlab,
    Place,
    RequestFields,
    Requests,
    Rest,
    SlabsDropped,
    Started,
    Stop,
    ToWorker,
)
from surefeed._worker import signals
from surefeed._worker.process import Ends

_EXIT_NOTICE_SECONDS = 0.5
_CLEAN_UP_SECONDS = 0.5  # for a worker that is interrupted because its time to stop is up


class LocalWorker:
    """A worker on this machine. Whoever starts its process gets `theirs`, and then calls `launched`."""

    def __init__(self) -> None:
        self._channel, channel = Channel.pair()
        self._answers, answers = Channel.pair()
        self._notices, notices = Channel.pair()
        lifeline, self._lifeline = memory.pipe()
        self._record = record.new_record()
        self._status = record.status_of(self._record.fd)
        self._status.enter(Stage.STARTING)
        self._theirs: tuple[Any, ...] = channel, answers, lifeline, notices
        self.theirs = Ends(channel.fileno(), answers.fileno(), lifeline.fd, self._record.fd, notices.fileno())
        self._leases = Leases()

        self._pid: int | None = None
        self._code: int | None = None
        self._dumped = record.text_start(self._record.fd)
        self._channel_fd = self._channel.fileno()
        self._gone = False

    def launched(self) -> None:
        for owner in self._theirs:
            owner.close()

    @property
    def pid(self) -> int | None:
        """None until it has started."""
        if self._pid is None and not self._notices.closed:
            self._read_notices()
        return self._pid

    @property
    def channel(self) -> Channel:
        return self._channel

    def has_unread(self) -> bool:
        poller = select.poll()
        poller.register(self._channel_fd, select.POLLIN)
        return bool(poller.poll(0))

    def activity(self) -> Activity:
        return self._status.read()

    def generators(self) -> bytes | None:
        return record.read_generators(self._record.fd)

    def descriptors(self) -> list[int]:
        return [self._channel_fd, self._notices.fileno()]

    def post(self, message: ToWorker) -> bool:
        self._channel.post(message)
        return bool(self._channel.unsent)

    def post_requests(self, requests: list[RequestFields]) -> bool:
        return self.post(Requests(requests, self._leases.take_released()))

    def flush(self) -> bool:
        self._channel.flush()
        return bool(self._channel.unsent)

    def rest(self) -> bool:
        released = self._leases.take_released()
        self._leases.forget_lent()
        return self.post(Rest(released))

    def answer(self, payload: Any, refusal: str | None) -> None:
        if not self._answers.closed:  # else it has been asked to stop, and needs no answer
            self._answers.send(Answer(refusal), payload.descriptors if payload else ())

    def read(self, fd: int) -> list[Heard]:
        if fd == self._channel_fd:
            messages = self._receive()
            if not self._channel.closed:
                return messages
        else:
            messages = []
            self._read_notices()
            if self._code is None:
                # If its parent has died, the channel alone will tell of the worker's end.
                return [Unwatch(fd)] if self._notices.closed else []
        self._await_exit(time.monotonic() + _EXIT_NOTICE_SECONDS, messages)
        remark = ""
        if self._code == -signal.SIGKILL:
            free, total = system.memory_bytes()
            remark = f"Memory in use: {system.megabytes(total - free)} of {system.megabytes(total)}."
        elif self._pid is None:
            remark = record.read_text(self._record.fd).strip() or "The process that starts workers has died."
        stack = record.read_stack(self._record.fd, self._dumped)
        return [
            *messages,
            Died(Report(self._pid, self._status.read(), stack, self._code, remark, "", self._pid is None)),
        ]

    def _receive(self) -> list[Heard]:
        messages: list[Heard] = []
        for message in self._channel.receive(False):
            if type(message) is BatchReady:
                if message.buffers:
                    message = message._replace(buffers=self._leases.views(cast("list[Place]", message.buffers)))
            elif type(message) is NewSlab:
                self._leases.add(message.slab, message.size, self._channel.descriptors.popleft())
                continue
            elif type(message) is SlabsDropped:
                self._leases.drop(message.slabs)
                continue
            messages.append(message)
        return messages

    def _read_notices(self) -> None:
        for notice in self._notices.receive(False):
            if type(notice) is Started:
                self._pid = notice.pid
            else:
                self._code, self._gone = notice.code, True

    def _await_exit(self, deadline: float, messages: list[Heard]) -> None:
        """Read all that it has sent, until it has ended or the deadline has come."""
        while True:
            poller = select.poll()
            for channel in (self._channel, self._notices):
                if not channel.closed:
                    poller.register(channel.fileno(), select.POLLIN)
            if self._channel.closed and self._notices.closed:
                break
            if not poller.poll(0 if self._gone else max(0, deadline - time.monotonic()) * 1000):
                return
            self._read_notices()
            messages += [] if self._channel.closed else self._receive()
            if time.monotonic() > deadline and not self._gone:
                return
        self._gone = True

    def report(self) -> Report:
        import psutil

        self._read_notices()
        activity, stack, remark = self._status.read(), "", ""
        with contextlib.suppress(psutil.Error):
            if self._pid and psutil.Process(self._pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                remark = "It has been stopped by a signal or a debugger; SIGCONT lets it go on."
            elif self._pid and (activity.stage != Stage.IDLE or activity.samples):
                stack = record.request_stack(self._pid, self._record.fd)
                self._dumped = os.fstat(self._record.fd).st_size
        return Report(self._pid, activity, stack, None, remark)

    def shared_bytes(self) -> int:
        return self._leases.shared_bytes()

    def ask_to_stop(self) -> None:
        self._status.cells[STOP] = 1  # it overtakes the tasks that wait in the channel
        self.post(Stop())
        self._answers.close()

    def interrupt(self) -> None:
        if self.pid and not self._gone:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signals.INTERRUPT)

    def kill(self, *, with_children: bool = False) -> None:
        if self._pid and not self._gone:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        if self._pid and with_children:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)

    def finish(self, deadline: float) -> list[Heard]:
        messages: list[Heard] = []
        if self._record.fd < 0:
            return messages
        try:
            with contextlib.suppress(RuntimeError, MemoryError, IndexError, KeyError):  # what ended it may recur
                self._await_exit(deadline, messages)
                if deadline and not self._gone:
                    self.interrupt()
                    self._await_exit(time.monotonic() + _CLEAN_UP_SECONDS, messages)
        finally:
            self.kill()
            if self._pid is None:  # while the worker lives, this ends the programs that it has started too
                self._lifeline.close()
            self._channel.close()
            if not self._gone:
                self._await_exit(time.monotonic() + 2 * _EXIT_NOTICE_SECONDS, messages)
            for owner in self._theirs + (self._lifeline, self._answers, self._notices, self._record):  # noqa: RUF005
                owner.close()
            self._leases.clear()
        return messages


def start_fresh(
    count: int, payload: Sequence[int], template: bool, defaults: dict[str, str], modules: Any, waiting: Waiting | None
) -> list[LocalWorker]:
    """Have the server start workers on a payload. They may not be running yet on return."""
    server.load(modules, waiting)
    workers = [LocalWorker() for _ in range(count)]
    with open(os.devnull, "w") as nowhere:
        output = [fd if _is_open(fd) else nowhere.fileno() for fd in (1, 2)]
        descriptors = [*output, *(fd for worker in workers for fd in worker.theirs), *payload]
        server.launch(Launch(count, len(payload), template, defaults), descriptors, modules, waiting)
    for worker in workers:
        worker.launched()
    return workers


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)  # one of ours may have taken the number of a closed stream
    except OSError:
        return False
