"""A worker's side of its channels. Any of its threads may speak."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from .._shipping.arrival import Contents
from .._transport.channel import Channel
from .._transport.messages import Advice, Log, Need
from .process import Ends

# None in a template, which has no channel yet.
current: "Link | None" = None


class Link:
    def __init__(self, ends: Ends) -> None:
        self.channel, self._answers = Channel(ends.channel), Channel(ends.answers)
        self._pid = os.getpid()
        self._sending, self._asking = threading.RLock(), threading.Lock()

    @property
    def is_ours(self) -> bool:
        """False in a process that the dataset has forked."""
        return self._pid == os.getpid()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            self.channel.send(message, descriptors)

    def ask(self, kind: str, subject: Any) -> Any:
        with self._asking:
            self.send(Need(kind, subject))
            answer = self._answers.receive_one()
            descriptors = list(self._answers.descriptors)
            self._answers.descriptors.clear()
        if answer is None:
            raise SystemExit(0)  # the training process has gone
        if answer.refusal:
            raise RuntimeError(
                f"A worker needs something that can't be shipped to it: {answer.refusal}. To inherit it "
                'instead, pass multiprocessing_context="fork".'
            )
        return Contents(descriptors).load()[1]


class NeedsChannel(BaseException):
    """Unpacking asked for more in a template. Each worker must unpack for itself."""


def ask(kind: str, subject: Any) -> Any:
    if current is None:
        raise NeedsChannel
    if current.is_ours:
        return current.ask(kind, subject)
    if kind == "libraries":
        return None
    raise RuntimeError(
        f"A process that the dataset started needs {subject!r:.200} of the training process, and can't ask for "
        "it. Use it once in the worker before starting the process."
    )


def forward_log(logger: str, fields: dict[str, Any]) -> None:
    if current and current.is_ours:
        current.send(Log(logger, fields))
    else:
        os.write(2, f"{fields['msg']}\n".encode(errors="replace"))


def forward_warning(text: str) -> None:
    if current and current.is_ours:
        current.send(Advice(text))
