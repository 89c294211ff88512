"""Bytes by key, in memory that all workers share. Nothing is ever evicted or changed.

An entry is written where no one looks, and then linked into its bucket by one store. So a writer that is
killed leaves a hole, and never a torn entry.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefeed._data.locks import ByteLocks
from surefeed._data.shared_file import SharedFile

_USED, _HITS, _MISSES, _HEAD = range(4)
_ENTRY = struct.Struct("<16sqq")  # its key, the next entry in its bucket, its size
_BYTES_A_BUCKET, _MOST_BUCKETS = 4096, 1 << 22


class Usage(NamedTuple):
    hits: int
    misses: int
    bytes: int


class ValueStore:
    __surefeed_opaque__ = True

    def __init__(self, capacity: int, file: SharedFile | None = None) -> None:
        self._capacity, self._buckets = capacity, min(max(capacity // _BYTES_A_BUCKET, 1024), _MOST_BUCKETS)
        self._start = 8 * (_HEAD + self._buckets)
        self._file = file or SharedFile("surefeed-values", self._start + capacity, is_cache=True)
        self._locks, self._bytes = ByteLocks(self._file), self._file.bytes.data
        self._cells = self._bytes[: self._start].cast("q")

    def __reduce__(self) -> Any:
        return ValueStore, (self._capacity, self._file)

    def _bucket(self, key: bytes) -> int:
        return _HEAD + int.from_bytes(key[:8], "little") % self._buckets

    def _find(self, key: bytes) -> memoryview | None:
        at = self._cells[self._bucket(key)]
        while at:
            found, following, size = _ENTRY.unpack_from(self._bytes, at)
            if found == key:
                return self._bytes[at + _ENTRY.size : at + _ENTRY.size + size]
            at = following
        return None

    def get(self, key: bytes) -> memoryview | None:
        with self._locks.threads, self._locks:
            return self._find(key)

    def count(self, *, is_hit: bool) -> None:
        with self._locks.threads, self._locks:
            self._cells[_HITS if is_hit else _MISSES] += 1

    def put(self, key: bytes, parts: Sequence[bytes]) -> None:
        """Does nothing if there is no room."""
        size = sum(map(len, parts))
        with self._locks.threads, self._locks:
            at = self._start + self._cells[_USED]
            if self._cells[_USED] + _ENTRY.size + size > self._capacity or self._find(key) is not None:
                return
            self._cells[_USED] += _ENTRY.size + size
        if self._file.write(at, [bytes(_ENTRY.size), *parts]):
            with self._locks.threads, self._locks:
                bucket = self._bucket(key)
                _ENTRY.pack_into(self._bytes, at, key, self._cells[bucket], size)
                self._cells[bucket] = at

    def usage(self) -> Usage:
        return Usage(self._cells[_HITS], self._cells[_MISSES], self._cells[_USED])
