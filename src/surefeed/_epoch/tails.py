"""Join the short batches at the ends of the workers' shares of a stream. No I/O happens here."""

from collections.abc import Iterable
from typing import Literal

from surefeed._batches.spec import Cursor, JoinedTails, Tail


class Tails:
    """With a `length`, it makes the stream give `len(loader)` batches. Short batches are handed out as they are, as
    under torch, for as long as the count can still come out right.

    Without one, it only keeps an epoch from being empty because no worker's share fills a batch.
    """

    def __init__(self, length: int | None, batch_size: int, drop_last: bool) -> None:
        self.length, self._batch_size, self._drop_last = length, batch_size, drop_last
        # The places that len(loader) batches leave empty.
        self._spare = 0 if drop_last or not length else -length % batch_size
        self.wanted: Literal["", "first", "all"] = "all" if length else "first" if drop_last else ""
        self._held: dict[int, Tail] = {}
        self.cursors: dict[int, Cursor] = {}  # of the workers whose tails were held

    def holds_back(self, worker: int, tail: Tail, cursor: Cursor, handed_out: Iterable[Cursor | None]) -> bool:
        """Keep the tail for a later batch if it must be, and say so. `handed_out` has each worker's place."""
        empty = sum(-each.samples % self._batch_size for each in handed_out if each and each.ended)
        if empty + self._batch_size - tail.size <= self._spare:
            return False
        self._held[worker], self.cursors[worker] = tail, cursor
        return True

    def joined(self) -> list[JoinedTails]:
        """Return the keys of the batches that the held tails make, and forget those."""
        tails, size = tuple(tail for _, tail in sorted(self._held.items())), self._batch_size
        self._held.clear()
        total = sum(tail.size for tail in tails)
        starts = range(0, total - size + 1 if self._drop_last else total, size)
        return [JoinedTails(tails, start, min(start + size, total)) for start in starts]
