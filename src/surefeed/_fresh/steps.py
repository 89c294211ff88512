"""The pieces that a payload is built from, and the descriptors that travel with it."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from surefeed._base.memory import Descriptor

# Pieces that the reducers build a payload from.


class Call:
    """Unpickles as `function(*arguments)`, at its place in the stream."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Later:
    """Unpickles as a list that is worked out only when the pickler gets here."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return list, (self._make(),)


def ignore(*_: Any) -> None:
    """A state setter for state that does its work by being unpickled."""


class Unshippable(Exception):
    """`culprit` would not be the same thing in a fresh worker. The message ends "it is ..."."""

    def __init__(self, culprit: Any, reason: str, *, needs_this_process: bool = False) -> None:
        super().__init__(reason)
        self.culprit, self.needs_this_process = culprit, needs_this_process


class CannotShip(Exception):
    """The message says which attribute, and why."""

    def __init__(self, text: str, needs_this_process: bool = False) -> None:
        super().__init__(text)
        self.needs_this_process = needs_this_process  # as an attribute, it survives pickling


# The descriptors that travel with a payload, on both sides.


class Received:
    """In a worker: what came with its payloads, and what it must look after once they are unpacked."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []  # of the payload that is being unpacked
        self.open_for_writing: list[Any] = []  # flushed at each epoch's end
        self.synced_storages: list[tuple[int, Any]] = []  # refreshed at each epoch's start


def received() -> Received:
    """A placeholder in a dump. The unpickler puts the worker's `Received` in its place."""
    raise RuntimeError("only a worker's unpickler can open a payload")


RECEIVED = Call(received)


def descriptor(received: Received, number: int) -> int:
    return received.descriptors[number]


class Packing(Protocol):
    """The `Packer`, as far as the reducers of handles need it."""

    @property
    def sent(self) -> "SentDescriptors": ...


class SentDescriptors:
    """With `remote`, the payload goes to another machine, and nothing can be shared with it."""

    def __init__(self, remote: bool, imports: set[str]) -> None:
        """`imports` gathers the libraries that the server is to import ahead."""
        self.remote, self.imports = remote, imports
        self.descriptors: list[int] = []
        self.reopens = False  # something is opened on arrival, which forked workers must not share
        self._numbers: dict[int, int] = {}
        self._owners: list[Any] = []

    def note_reopening(self) -> None:
        self.reopens = True

    def share(self, culprit: Any, what: str) -> None:
        """Called for everything that is shared rather than copied. Raises if that can't be."""
        if self.remote:
            raise Unshippable(culprit, f"{what}, which can't cross machines")

    def borrow(self, fd: int, owner: Any, what: str) -> Call:
        """Send a descriptor that stays open for as long as `owner` lives."""
        self.share(owner, what)
        return self.send(fd, owner)

    def send(self, fd: int, owner: Any) -> Call:
        """As `borrow`, for memory through which the loop can't steer the dataset."""
        if fd not in self._numbers:
            self._numbers[fd] = len(self.descriptors)
            self.descriptors.append(fd)
            self._owners.append(owner)
        return Call(descriptor, RECEIVED, self._numbers[fd])

    def duplicate(self, fd: int, culprit: Any, what: str) -> Call:
        """Send a descriptor that the user may close meanwhile."""
        self.share(culprit, what)
        return Call(descriptor, RECEIVED, self.enclose(fd))

    def enclose(self, fd: int) -> int:
        """Send a copy of a descriptor, and give its place among the payload's."""
        if fd not in self._numbers:
            copy = Descriptor(os.dup(fd))
            self.send(copy.fd, copy)
            self._numbers[fd] = self._numbers[copy.fd]
        return self._numbers[fd]
