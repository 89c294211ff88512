"""The descriptors that travel with a parcel, on both sides."""

import os
from typing import Any

from .._wire.memory import Descriptor
from .steps import Call, Unshippable

# In a worker, while a parcel is unpacked: its descriptors.
arrived: list[int] = []
# In a worker: files to flush before it exits, and tensors that each epoch's start refreshes.
open_for_writing: list[Any] = []
synced_storages: list[Any] = []


def descriptor(number: int) -> int:
    return arrived[number]


class Cargo:
    """With `remote`, the parcel goes to another machine, and nothing can be shared with it."""

    def __init__(self, remote: bool) -> None:
        self.remote = remote
        self.descriptors: list[int] = []
        self.reopens = False  # something is opened on arrival, which forked workers must not share
        self.shares = False  # some of it is the same thing in both processes, not a copy
        self.imports: set[str] = set()  # libraries for the server to import ahead
        self._numbers: dict[int, int] = {}
        self._owners: list[Any] = []

    def share(self, culprit: Any, what: str) -> None:
        """Called for everything that is shared rather than copied. Raises if that can't be."""
        self.shares = True
        if self.remote:
            raise Unshippable(culprit, f"{what}, which can't cross machines")

    def borrow(self, fd: int, owner: Any, what: str) -> Call:
        """Send a descriptor that stays open for as long as `owner` lives."""
        self.share(owner, what)
        return self._send(fd, owner)

    def _send(self, fd: int, owner: Any) -> Call:
        if fd not in self._numbers:
            self._numbers[fd] = len(self.descriptors)
            self.descriptors.append(fd)
            self._owners.append(owner)
        return Call(descriptor, self._numbers[fd])

    def duplicate(self, fd: int, culprit: Any, what: str) -> Call:
        """Send a descriptor that the user may close meanwhile."""
        self.share(culprit, what)
        return Call(descriptor, self.enclose(fd))

    def enclose(self, fd: int) -> int:
        """Send a copy of a descriptor, and give its place among the parcel's."""
        if fd not in self._numbers:
            copy = Descriptor(os.dup(fd))
            self._send(copy.fd, copy)
            self._numbers[fd] = self._numbers[copy.fd]
        return self._numbers[fd]
