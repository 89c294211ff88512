"""Who reads what in an epoch. No I/O happens here, and the order is frozen, as checkpoints depend on it."""

import collections
import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from surefeed._order.permutation import Permutation

_UNEVEN = 0.02  # by which two ranks' shares may differ


class Piece(NamedTuple):
    """Some of one shard's samples, by their numbers in it: those in `pending`, and then every `stride`-th."""

    shard: int
    start: int = 0  # the first that is taken by stride, or -1 if the shard has no more
    stride: int = 1
    pending: tuple[int, ...] = ()
    known: tuple[int, int] = (0, 0)  # how many of the shard's samples an earlier run has read, and their checksum

    def number_of(self, ordinal: int) -> int:
        """Return the number in the shard of the piece's n-th sample, or -1 if it has no such."""
        beyond = ordinal - len(self.pending)
        return self.pending[ordinal] if beyond < 0 else -1 if self.start < 0 else self.start + beyond * self.stride

    def part(self, which: int, parts: int) -> "Piece":
        start = self.start if self.start < 0 else self.start + which * self.stride
        return self._replace(start=start, stride=self.stride * parts, pending=self.pending[which::parts])

    def size_left(self, sizes: Sequence[float]) -> float:
        """It is too large where `sizes` are in bytes, and the piece has been begun."""
        return len(self.pending) + (0 if self.start < 0 else max(sizes[self.shard] - self.start, 0) / self.stride)

    def plain(self) -> Any:
        return self.shard if self == Piece(self.shard) else [*self[:3], list(self.pending), list(self.known)]


def piece_from(plain: Any) -> Piece:
    if isinstance(plain, int):
        return Piece(plain)
    return Piece(plain[0], plain[1], plain[2], tuple(plain[3]), (plain[4][0], plain[4][1]))


def permutation(size: int, seed: int, epoch: int, salt: int) -> list[int]:
    blocks = Permutation(size, seed, epoch, salt).blocks() if size > 1 else [np.arange(size)]
    return [place for block in blocks for place in block.tolist()]


def share(pieces: Sequence[Any], rank: int, replicas: int) -> list[Any]:
    """Return one rank's pieces. Those that are left over after an equal deal are each split among several ranks."""
    whole = len(pieces) - len(pieces) % replicas
    own, left = list(pieces[rank:whole:replicas]), pieces[whole:]
    if left:
        place, which = rank % len(left), rank // len(left)
        own.append(piece_from(left[place]).part(which, len(range(place, replicas, len(left)))).plain())
    return own


def _dealt(sizes: Sequence[float], order: Sequence[int], replicas: int) -> tuple[dict[int, int], list[float]]:
    """Give each shard in turn to the rank that has least. Returns each one's rank, and the ranks' totals."""
    ranks, totals = {}, [(0.0, rank) for rank in range(replicas)]
    for shard in order:
        total, ranks[shard] = totals[0]
        heapq.heapreplace(totals, (total + sizes[shard], ranks[shard]))
    return ranks, [total for total, _ in totals]


def share_by_size(pieces: Sequence[Any], sizes: Sequence[float], rank: int, replicas: int) -> list[Any]:
    """Return one rank's pieces, in this order. The largest are split until the shares are even."""
    own_sizes = [sizes[piece] if isinstance(piece, int) else piece_from(piece).size_left(sizes) for piece in pieces]
    # Large pieces go first, though not in the same order in each epoch.
    weights = [size * (1 + place / len(pieces)) for place, size in enumerate(own_sizes)]
    turns, split = sorted(range(len(pieces)), key=weights.__getitem__, reverse=True), 0
    while True:
        ranks, totals = _dealt(own_sizes, turns[split:], replicas)
        if max(totals) - min(totals) <= _UNEVEN * sum(own_sizes) / replicas:
            break
        split += 1 + split // 2
    own = []
    for place, plain in enumerate(pieces):
        if place not in ranks:
            piece = piece_from(plain)
            own.append(piece.part((rank + piece.shard) % replicas, replicas).plain())
        elif ranks[place] == rank:
            own.append(plain)
    return own


def in_buffer(state: dict[str, Any]) -> list[tuple[int, int]]:
    """Return the piece's place and the ordinal of each sample in a reader's buffer, in the order of their turns."""
    block = [(place, ordinal) for place, first, count in state["runs"] for ordinal in range(first, first + count)]
    return [block[at] for at in permutation(len(block), *state["shuffle"])[state["given"] :]]


def unseen(pieces: Sequence[Any], state: dict[str, Any] | None) -> list[Any]:
    """Return what is left of a reader's pieces, given its state. Those that it had begun come first."""
    if state is None:
        return list(pieces)
    waiting = collections.defaultdict(list)
    for place, ordinal in in_buffer(state):
        waiting[place].append(ordinal)
    rest = []
    for place, taken, count, checksum, has_ended in state["read"]:
        piece = piece_from(pieces[place])
        pending = (*map(piece.number_of, sorted(waiting[place])), *piece.pending[taken:])
        start = -1 if has_ended else piece.number_of(max(taken, len(piece.pending)))
        if pending or start >= 0:
            rest.append(Piece(piece.shard, start, piece.stride, pending, max((count, checksum), piece.known)).plain())
    return [*rest, *pieces[state["begun"] :]]
