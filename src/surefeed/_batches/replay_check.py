"""Checksums by which a stream that is read again is known to give the same samples."""

import itertools
import zlib
from typing import Any

import numpy as np

from surefeed._batches import collate, samples
from surefeed._introspection.objects import is_atom

_FIRST_SAMPLES, _THEN_EVERY, _MAX_PARTS, _MAX_NUMBERS = 8, 61, 16, 32


def _text_of(part: Any) -> bytes:
    """Return the same text in any process. Floats are rounded, as sums depend on the number of threads."""
    if collate.is_ordinary(part) or (type(part) is np.ndarray and part.dtype.kind in "biuf"):
        flat = part.reshape(-1)
        numbers = flat[:: len(flat) // _MAX_NUMBERS + 1].tolist()
        return " ".join(f"{number:.3g}" if type(number) is float else str(number) for number in numbers).encode()
    if type(part) is bytes:
        return part
    return ascii(part).encode() if is_atom(part) or isinstance(part, np.generic) else b""


class ReplayCheck:
    """It keeps one checksum for each part of a sample, so that a new augmentation is not taken for another order."""

    def __init__(self) -> None:
        self.sums: tuple[int, ...] = ()
        self._first: list[int] = []
        self._varied: set[int] = set()

    @staticmethod
    def wants(number: int) -> bool:
        return number < _FIRST_SAMPLES or not number % _THEN_EVERY

    def add(self, sample: Any) -> None:
        parts = [zlib.crc32(_text_of(part)) for _, part in itertools.islice(samples.leaves_of(sample), _MAX_PARTS)]
        self._first = self._first or parts
        self._varied.update(place for place, (part, first) in enumerate(zip(parts, self._first)) if part != first)
        pairs = itertools.zip_longest(self.sums, parts, fillvalue=0)
        self.sums = tuple(zlib.crc32(part.to_bytes(4, "little"), before) for before, part in pairs)

    def agrees_with(self, saved: tuple[int, ...]) -> bool:
        """Say whether all parts are the same, or one is that differs from sample to sample."""
        same = {place for place, (own, other) in enumerate(zip(self.sums, saved)) if own == other}
        return self.sums == saved or bool(same & self._varied)
