"""`uneven_ranks="stop"`: before each batch, the ranks agree on whether all of them have one.

Each rank casts exactly one vote for each step, and one for the epoch's end or for leaving it early.
"""

import contextlib
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from surefeed._base import processes, system, torch_internals
from surefeed._config import LoaderConfig
from surefeed._executors.watch import StallTimer, Wait

# How ranks exchange one number each, and learn the least. No vote ever mixes with the model's collectives.

# Gives the seconds to wait: first when it is called with False, then each time that those have passed.
WaitLimit = Callable[[bool], float | None]
_VOTE = struct.Struct("i")
_MOST_MESHED = 16


class Votes(Protocol):
    def cast(self, vote: int) -> None:
        """Cast a vote without waiting for the other ranks."""

    def least(self, vote: int, wait_limit: WaitLimit) -> int:
        """Raises ConnectionError if a rank has gone."""


class _ThroughGloo:
    def __init__(self, group: Any) -> None:
        self._group = group

    def _begin(self, vote: int) -> tuple[torch.Tensor, Any]:
        votes = torch.tensor([vote], device="cpu")
        return votes, dist.all_reduce(votes, dist.ReduceOp.MIN, self._group, async_op=True)

    def cast(self, vote: int) -> None:
        self._begin(vote)

    def least(self, vote: int, wait_limit: WaitLimit) -> int:
        votes, work = self._begin(vote)
        done, seconds = threading.Event(), wait_limit(False)
        work.get_future().add_done_callback(lambda _: done.set())
        while not done.wait(seconds):
            seconds = wait_limit(True)
        try:
            work.wait()
        except RuntimeError as error:
            raise ConnectionError(str(error)) from None
        return int(votes)


class _ThroughSockets:
    """A Unix socket between every two ranks of one machine. A vote wakes one thread, where gloo's wakes several."""

    def __init__(self, peers: list[socket.socket]) -> None:
        self._unread = dict.fromkeys(peers, 0)
        processes.abandon_in_child(self)

    def abandon(self) -> None:
        for peer in self._unread:
            peer.close()

    __del__ = abandon

    def cast(self, vote: int) -> None:
        for peer in self._unread:
            self._unread[peer] += 1
            with contextlib.suppress(ConnectionError):  # reading tells whether it voted before it went
                peer.sendall(_VOTE.pack(vote), socket.MSG_NOSIGNAL)

    def least(self, vote: int, wait_limit: WaitLimit) -> int:
        self.cast(vote)
        seconds = wait_limit(False)
        for peer in self._unread:
            while self._unread[peer]:
                peer.settimeout(seconds and max(seconds, 0.001))
                try:
                    data = peer.recv(_VOTE.size)
                except (TimeoutError, BlockingIOError):
                    seconds = wait_limit(True)
                    continue
                if not data:
                    raise ConnectionError("it has closed its connection")
                self._unread[peer] -= 1
            vote = min(vote, *_VOTE.unpack(data))
        return vote


def _gather(value: Any, group: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value, group)
    return found


def open_votes() -> Votes:
    """Connect the ranks for voting. Every rank must call this at the same point of its program."""
    group, rank, world = dist.new_group(backend="gloo"), dist.get_rank(), dist.get_world_size()
    if world > _MOST_MESHED or not system.abilities().linux_calls:
        return _ThroughGloo(group)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as unless_meshed:
        listener.bind(name := f"\0surefeed-{os.urandom(12).hex()}")  # known within one network namespace only
        listener.listen(world)
        names = _gather(name, group)[:rank]
        peers = [unless_meshed.enter_context(socket.socket(socket.AF_UNIX)) for _ in names]
        if not all(_gather(not any(map(socket.socket.connect_ex, peers, names)), group)):
            return _ThroughGloo(group)
        peers += [listener.accept()[0] for _ in range(rank + 1, world)]
        unless_meshed.pop_all()
    return _ThroughSockets(peers)


# The agreement before each batch.

_GO, _END = 1, 0  # a rank that leaves votes -1 less its number, and the least vote decides


class Agreement:
    """Lives as long as its loader. Every rank must make one, at the same point of its program."""

    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self._votes = open_votes()
        self._epoch: int | None = None  # the one that has votes still to cast
        self._epochs = itertools.count()

    def begin(self) -> int:
        """Returns what this epoch gives the other methods."""
        self.leave(self._epoch)
        self._epoch = next(self._epochs)
        return self._epoch

    def leave(self, epoch: int | None) -> None:
        if epoch is not None and epoch == self._epoch:
            self._epoch = None
            if torch_internals.is_distributed() and dist.group.WORLD is self.world:
                self._votes.cast(-1 - dist.get_rank())

    def all_go_on(self, epoch: int, has_batch: bool, timer: StallTimer) -> bool:
        if epoch != self._epoch:
            raise RuntimeError('With uneven_ranks="stop", a later iter() ends the earlier iterator.')
        self._epoch = None
        wait = Wait(timer)

        def wait_limit(has_waited: bool) -> float:
            if has_waited:
                wait.check(lambda: _WAITING)
            return timer.interval

        try:
            vote = self._votes.least(_GO if has_batch else _END, wait_limit)
        except ConnectionError as error:
            raise RuntimeError(
                f'uneven_ranks="stop" has lost contact with another rank, which may have died: {error}'
            ) from None
        if vote < _END:
            raise RuntimeError(
                f"Rank {-1 - vote} has left its loop over this loader early, and this rank has not. With "
                'uneven_ranks="stop", every rank must take batches until the epoch ends, or all must stop at one step.'
            )
        self._epoch = epoch if vote == _GO else None
        return vote == _GO


_WAITING = 'With uneven_ranks="stop", this rank waits for another, which has not asked for its next batch.'


def agreement_for(config: LoaderConfig, known: Agreement | None) -> Agreement | None:
    if config.options.uneven_ranks is None or config.world_size == 1:
        return None
    return known if known and known.world is dist.group.WORLD else Agreement()
