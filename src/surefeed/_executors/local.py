"""The training process's handles on the workers of this machine, and on the template that forks them."""

import contextlib
import os
import select
import signal
import time
from typing import Any, NoReturn, cast

from surefeed._base import memory, processes, system
from surefeed._base.errors import CannotShip, ignoring, warn
from surefeed._batches import status
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import STOP, Activity, Stage
from surefeed._executors.protocol import Died, Heard, Report, Unwatch, Waiting, Worker
from surefeed._transport.messages import (
    Answer,
    BatchReady,
    Channel,
    Fork,
    Need,
    NewSlab,
    Place,
    RequestFields,
    Requests,
    Rest,
    SlabsDropped,
    Started,
    Stop,
    ToWorker,
    Unpacked,
)
from surefeed._transport.slabs import Leases
from surefeed._worker import process, template
from surefeed._worker.process import Ends
from surefeed._worker.template import Guard, Inheritance

_EXIT_NOTICE_SECONDS = 0.5
_CLEAN_UP_SECONDS = 0.5  # for a worker that is interrupted because its time to stop is up


class LocalWorker:
    """A worker on this machine. Whoever starts its process gets `theirs`, and then calls `launched`."""

    def __init__(self) -> None:
        self._channel, channel = Channel.pair()
        self._answers, answers = Channel.pair()
        self._notices, notices = Channel.pair()
        lifeline, self._lifeline = memory.pipe()
        self._record = status.new_record()
        self._status = status.status_of(self._record.fd)
        self._status.enter(Stage.STARTING)
        self._theirs: tuple[Any, ...] = channel, answers, lifeline, notices
        self.theirs = [notices.fileno(), *Ends(channel.fileno(), answers.fileno(), lifeline.fd, self._record.fd)]
        self._leases = Leases()

        self._pid: int | None = None
        self._code: int | None = None
        self._dumped = status.text_start(self._record.fd)
        self._channel_fd = self._channel.fileno()
        self._gone = False

    def launched(self) -> None:
        for owner in self._theirs:
            owner.close()

    @property
    def pid(self) -> int | None:
        """The worker's process id, or None until it has started."""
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
        return status.read_generators(self._record.fd)

    def descriptors(self) -> list[int]:
        return [self._channel_fd, self._notices.fileno()]

    def post(self, message: ToWorker) -> bool:
        self._channel.post(message)
        return bool(self._channel.unsent)

    def post_requests(self, requests: list[RequestFields]) -> bool:
        return self.post(Requests(requests, self._leases.take_released()))

    def release_early(self) -> bool:
        return self._leases.has_large_released() and self.post_requests([])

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
            remark = status.read_text(self._record.fd).strip() or "The process that starts workers has died."
        stack = status.read_stack(self._record.fd, self._dumped)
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
                stack = status.request_stack(self._pid, self._record.fd)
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
                os.kill(self.pid, process.INTERRUPT)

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


# Forked workers: forks of a template, which is itself one fork of the training process.

_SETTLE_SECONDS = 2.0  # a template that takes longer is stuck in a fork handler, which the guard will notice


class _TemplateHandle:
    def __init__(self, spec: DatasetSpec, guard: Guard | None) -> None:
        inheritance = Inheritance(spec, guard)
        self._connections: list[str] | None = None
        self.control, control = Channel.pair()
        lifeline, self._lifeline = memory.pipe()

        def be_template() -> NoReturn:
            own = memory.above_standard(os.dup(control.fileno()))
            control.close()
            template.serve(spec, inheritance, Channel(own), lifeline.fd)

        # Python warns that threads make a fork unsafe. The guard sees to that.
        with process.signals_held(), processes.keeping_in_child(control, lifeline), ignoring(".*fork"):
            self.pid = process.fork(be_template)
        control.close()
        lifeline.close()
        self._is_reaped = False

    def await_settled(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Wait until the template has noted the offsets of shared files, which the program must not move before."""
        poller = select.poll()
        if self._connections is None and not self.control.closed:
            poller.register(self.control.fileno(), select.POLLIN)
            if poller.poll(seconds * 1000) and (reply := self.control.receive_one()):
                self._connections = reply.value

    @property
    def connections(self) -> list[str]:
        self.await_settled(0)
        return self._connections or []

    def is_gone(self) -> bool:
        """Say whether the template has ended. A killed process closes its sockets before it can be reaped."""
        self.await_settled(0)
        if not self.control.closed and self._connections is not None:
            self.control.receive(wait=False)
        return self.control.closed or self.has_ended()

    def has_ended(self, flags: int = os.WNOHANG) -> bool:
        if not self._is_reaped:
            try:
                self._is_reaped = bool(os.waitpid(self.pid, flags)[0])
            except ChildProcessError:  # the program reaps its children itself
                self._is_reaped = True
        return self._is_reaped

    def close(self) -> None:
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            self.has_ended(0)
        self.control.close()
        self._lifeline.close()


class ForkLauncher:
    dataset_bytes = 0

    def __init__(self, spec: DatasetSpec, guard: Guard | None) -> None:
        self._spec, self.guard = spec, guard
        self.template = _TemplateHandle(spec, guard)

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        if self.template.is_gone():
            warn("The process from which workers are forked has ended, so new workers see the dataset as it is now.")
            self.template.close()
            self.template = _TemplateHandle(self._spec, self.guard)
        workers: list[Worker] = []
        with contextlib.ExitStack() as on_failure:
            for _ in range(count):
                workers.append(self.fork(Fork()))
                on_failure.callback(workers[-1].finish, 0)
            self.template.await_settled()
            on_failure.pop_all()
        return workers

    def fork(self, request: Fork) -> LocalWorker:
        worker = LocalWorker()
        self.template.control.send(request, worker.theirs)
        worker.launched()
        return worker

    def synced_values(self) -> list[bytes]:
        return []

    def supplement(self, need: Need) -> NoReturn:
        raise CannotShip("it was made after the worker was forked")

    def explain(self, unpacked: Unpacked) -> Exception:
        return RuntimeError(f"A forked worker could not start: {unpacked.failure and unpacked.failure.traceback}")

    def close(self) -> None:
        self.template.close()
