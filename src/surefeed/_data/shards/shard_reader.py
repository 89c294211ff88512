"""Read one piece of a shard, and notice if the shard gives other samples when it is read again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base.errors import add_note
from surefeed._batches import seeds
from surefeed._batches.digests import digest_of
from surefeed._data.shards.pieces import Piece

_PRIME = (1 << 61) - 1
_UNKNOWN = -1  # the checksum of a shard that was not read from its start


def _checksum(sample: Any, before: int) -> int:
    """An object of an unknown class counts only by that class, so that an address or a handle is no difference."""
    return (before * 1_000_003 + digest_of(sample, reads_objects=False)) % _PRIME


class ShardChanged(ValueError):
    """A shard gives other samples than it did before."""


class ShardReader:
    """It opens the shard at the first need, and again after a failure."""

    def __init__(
        self, piece: Piece, shard: Any, name: str, read: Callable[..., Any], seed: int, *, seeks: bool
    ) -> None:
        """If `read` `seeks`, it takes the number of the first sample that is wanted."""
        self.piece, self._shard, self.name, self._read, self._seed = piece, shard, name, read, seed
        self.taken = self.count = self.checksum = 0  # of the piece's samples; of the shard's, and their checksum
        self.has_ended, self.seeks = False, seeks
        self._known = [piece.known]
        self._iterator: Iterator[Any] | None = None
        self._found: list[Any] = []
        self._generators: Any = None

    def expect(self, count: int, checksum: int) -> None:
        """An earlier run has read this many samples of the shard."""
        self._known.append((count, checksum))

    def take(self, wanted: int) -> list[Any]:
        """Return the piece's next samples. Fewer than `wanted` mean that it has ended. It may be called again."""
        try:
            if self.piece.stride == 1:
                self._fill(wanted)
            else:
                with self._drawing_alike():
                    self._fill(wanted)
        except Exception as error:  # passed on, with the shard's name
            add_note(error, f"Raised by the shard {self.name}, after {self.count} of its samples.")
            self.expect(self.count, self.checksum)
            self._iterator = self._generators = None
            raise
        found, self._found = self._found, []
        return found

    def cut_off(self) -> list[Any]:
        """End the piece where `take` has failed, and return the samples that were read before that."""
        self.has_ended = True
        self.count, self.checksum = max(self._known)
        found, self._found = self._found, []
        return found

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Ranks that split a shard must all see it in one order, also if `read` shuffles it."""
        with seeds.preserved():
            if self._generators is None:
                seeds.seed_batch(self._seed, 0, self.piece.shard, b"shard")
            else:
                seeds.set_global_state(self._generators)
            yield
            self._generators = seeds.global_state()

    def _fill(self, wanted: int) -> None:
        if self._iterator is None:
            first = self.piece.number_of(self.taken)
            self.count = 0 if not self.seeks else first if first >= 0 else self._most_known()
            self.checksum = _UNKNOWN if self.count else 0
            self._iterator = iter(self._read(self._shard, start=self.count) if self.seeks else self._read(self._shard))
        while len(self._found) < wanted and not self.has_ended:
            number = self.piece.number_of(self.taken)
            sample = self._advance_to(number if number >= 0 else self._most_known() - 1)
            if number < 0:
                self.has_ended = True
            elif not self.has_ended:
                self._found.append(sample)
                self.taken += 1
        if self.has_ended:
            self.close()

    def _most_known(self) -> int:
        return max(self._known)[0]

    def _advance_to(self, number: int) -> Any:
        assert self._iterator is not None
        sample = None
        while self.count <= number:
            try:
                sample = next(self._iterator)
            except StopIteration:
                if self.count < self._most_known():
                    raise self.has_changed() from None
                self.has_ended = True
                break
            self.count += 1
            if self.checksum == _UNKNOWN:
                continue
            self.checksum = _checksum(sample, self.checksum)
            if any(count == self.count and 0 <= checksum != self.checksum for count, checksum in self._known):
                raise self.has_changed()
        return sample

    def has_changed(self) -> ShardChanged:
        return ShardChanged(
            f"The shard {self.name} gives other samples than when it was read before, so going on would repeat "
            "some and miss others. Put the shard back as it was, and have read() give the same samples each time. "
            "To start the epoch afresh, load {}."
        )

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not None and hasattr(iterator, "close"):
            iterator.close()
