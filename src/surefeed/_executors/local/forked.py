"""Forked workers: forks of a template, which is itself one fork of the training process."""

import contextlib
import os
import select
import signal
import traceback
from typing import NoReturn

from surefeed._base import forking, memory
from surefeed._base.errors import ignoring, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._executors.handle import Waiting, Worker
from surefeed._executors.local.worker import LocalWorker
from surefeed._shipping.steps import CannotShip
from surefeed._transport.channel import Channel
from surefeed._transport.messages import Fork, Need, Unpacked
from surefeed._worker import signals
from surefeed._worker.inheritance import Guard, Inheritance
from surefeed._worker.template import Template

_SETTLE_SECONDS = 2.0  # a template that takes longer is stuck in a fork handler, which the guard will notice


class _TemplateHandle:
    def __init__(self, spec: DatasetSpec, guard: Guard | None) -> None:
        inheritance = Inheritance(spec, guard)
        self._connections: list[str] | None = None
        self.control, control = Channel.pair()
        lifeline, self._lifeline = memory.pipe()
        with signals.signals_held(), forking.keeping_in_child(control, lifeline):
            with ignoring(".*fork"):  # that threads make a fork unsafe: the guard sees to it
                self.pid = os.fork()
            if self.pid == 0:
                try:
                    own = memory.above_standard(os.dup(control.fileno()))
                    control.close()
                    Template(spec, inheritance, own).run(lifeline.fd)
                except BaseException:  # the top of a process: it is shown, and the exit code reports it
                    traceback.print_exc()
                finally:
                    os._exit(1)
        control.close()
        lifeline.close()
        self._is_reaped = False

    def await_settled(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Until the template has noted the offsets of the files that it shares, the program must not move them."""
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
        """A process that is being killed closes its sockets before it can be reaped."""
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
