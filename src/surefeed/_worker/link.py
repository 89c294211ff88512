"""A worker's side of its channels. Any of its threads may speak."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefeed._base import worker_context
from surefeed._shipping.arrival import Contents
from surefeed._shipping.descriptors import Received
from surefeed._transport.channel import Channel
from surefeed._transport.messages import Advice, Answer, Log, Message, Need
from surefeed._transport.slabs import Slabs
from surefeed._worker import process
from surefeed._worker.process import Ends


class NeedsChannel(BaseException):
    """Unpacking asked for more in a template. Each worker must unpack for itself."""


class Link:
    """The `WorkerContext`. It has no channel until `connect`, as in a template that workers are forked from."""

    def __init__(self) -> None:
        self.received = Received()
        self.slabs = Slabs(self.send)
        self._pid: int | None = None
        worker_context.enter(self)

    def connect(self, ends: Ends) -> None:
        self.channel, self._answers = Channel(ends.channel), Channel(ends.answers)
        self.slabs = Slabs(self.send)
        self._pid = os.getpid()
        self._sending, self._asking = threading.RLock(), threading.Lock()

    @property
    def is_ours(self) -> bool:
        """False in a process that the dataset has forked."""
        return self._pid == os.getpid()

    def allocate(self, size: int) -> np.ndarray | None:
        return self.slabs.allocate(size) if self._pid else None

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            self.channel.send(message, descriptors)

    def request(self, message: Message) -> tuple[Answer, list[int]]:
        """Send it, and wait for the answer and its descriptors."""
        with self._asking:
            self.send(message)
            answer = self._answers.receive_one()
            descriptors = list(self._answers.descriptors)
            self._answers.descriptors.clear()
        if answer is None:
            raise SystemExit(0)  # the training process has gone
        return answer, descriptors

    def ask(self, kind: str, subject: Any) -> Any:
        if self._pid is None:
            raise NeedsChannel
        if not self.is_ours:
            if kind == "libraries":
                return None
            raise RuntimeError(
                f"A process that the dataset started needs {subject!r:.200} of the training process, and can't ask "
                "for it. Use it once in the worker before starting the process."
            )
        answer, descriptors = self.request(Need(kind, subject))
        if answer.refusal:
            raise RuntimeError(
                f"A worker needs something that can't be shipped to it: {answer.refusal}. To inherit it "
                'instead, pass multiprocessing_context="fork".'
            )
        return Contents(descriptors).load(self.received)[1]

    def log(self, logger: str, fields: dict[str, Any]) -> None:
        if self.is_ours:
            self.send(Log(logger, fields))
        else:
            os.write(2, f"{fields['msg']}\n".encode(errors="replace"))

    def warn(self, text: str) -> None:
        if self.is_ours:
            self.send(Advice(text))

    def flush_files(self) -> None:
        process.flush_output(*reversed(self.received.open_for_writing))
