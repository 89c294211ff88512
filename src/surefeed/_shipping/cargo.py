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

    def refuse_if_remote(self, culprit: Any, what: str) -> None:
        """Called for everything that is shared rather than copied."""
        self.shares = self.shares or bool(what)
        if self.remote:
            raise Unshippable(culprit, f"{what}, which can't cross machines")

    def borrow(self, fd: int, owner: Any, what: str) -> Call:
        """Send a descriptor that stays open for as long as `owner` lives."""
        self.refuse_if_remote(owner, what)
        if fd not in self._numbers:
            self._numbers[fd] = len(self.descriptors)
            self.descriptors.append(fd)
            self._owners.append(owner)
        return Call(descriptor, self._numbers[fd])

    def duplicate(self, fd: int, culprit: Any, what: str) -> Call:
        """Send a descriptor that the user may close meanwhile."""
        self.refuse_if_remote(culprit, what)
        if fd not in self._numbers:
            copy = Descriptor(os.dup(fd))
            self.borrow(copy.fd, copy, what)
            self._numbers[fd] = self._numbers[copy.fd]
        return Call(descriptor, self._numbers[fd])
