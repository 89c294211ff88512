"""The one digest of samples. It has 64 bits, and is the same in every process and on every machine.

It serves to compare workers, to check a replay or a shard that is read again, and the doctor. A sample has one
digest as a whole, and one for each of its fields, so that an id can be recognised beside random noise.
"""

import contextlib
import itertools
import marshal
import struct
import types
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest as _hash

from surefeed._batches.collate import Placed
from surefeed._objects import origins, samples
from surefeed._objects.parts import attributes_of

# One column for the whole samples, and then one for each field if there are several. A column has 8 bytes a sample.
Columns = tuple[bytes, ...]
UNKNOWN = 0x9E3779B97F4A7C15  # stands for a part that can't be read, and so is never known to equal another
_MASK = (1 << 64) - 1
_MOST_FIELDS, _FIELD_DEPTH, _MOST_PARTS, _MAX_DEPTH = 16, 2, 5000, 12
_LEAVES = frozenset((int, float, bool, str, bytes, type(None), np.ndarray, torch.Tensor, Placed))
_WEIGHTS = np.array([_hash(b"%d" % place) | 1 for place in range((_MOST_FIELDS + 1) ** _FIELD_DEPTH)], np.uint64)


class _Unreadable(Exception):
    """A part of a sample holds a handle, or too many objects."""


def _of_array(values: np.ndarray) -> int:
    data = values.data if values.flags.c_contiguous and values.dtype.kind in "biufc" else values.tobytes()
    return _hash(data, hash(values.shape) & _MASK)


def _of_tensor(tensor: torch.Tensor) -> int:
    with contextlib.suppress(TypeError, RuntimeError):  # it needs grad, is on a device, or has a dtype that NumPy lacks
        return _of_array(tensor.numpy())
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        raise _Unreadable
    plain = tensor.detach().cpu()
    if plain.layout != torch.strided:
        sparse = plain.to_sparse_coo().coalesce()
        return _hash(b"%d" % _of_tensor(sparse.indices()), _of_tensor(sparse.values()))
    return _of_array(
        plain.as_subclass(torch.Tensor)
        .resolve_conj()
        .resolve_neg()
        .reshape(-1)
        .contiguous()
        .as_strided((plain.numel(),), (1,))  # a single element counts as contiguous with any stride
        .view(torch.uint8)
        .numpy()
    )


def _inside(thing: Any) -> Sequence[Any]:
    """Return what an object is made of. None of the user's code runs, and a picture is not decoded."""
    if isinstance(thing, (type, types.FunctionType, types.BuiltinFunctionType)):
        return [thing.__qualname__]
    if origins.is_own_class(type(thing)) and attributes_of(thing):
        return [attributes_of(thing)]
    if hasattr(type(thing), "getbands") and getattr(thing, "tile", None):
        return [thing.filename or getattr(thing.fp, "getvalue", object)()]
    try:
        reduced = thing.__reduce_ex__(2)
        return [reduced] if type(reduced) is str else [[*p] if isinstance(p, Iterator) else p for p in reduced[1:]]
    except Exception:  # whatever pickle would refuse with: the part is then unknown
        raise _Unreadable from None


def _digest(part: Any, budget: Iterator[int] | None, depth: int) -> int:
    kind = type(part)
    if kind is int and -(1 << 63) <= part < 1 << 63:
        return int(part & _MASK)
    if kind is float:
        return int(struct.unpack("Q", struct.pack("d", part))[0])
    if kind is str or kind is bytes:
        return _hash(part if kind is bytes else part.encode(errors="surrogatepass"))
    if kind is Placed:
        return _of_tensor(part.batch[part.place])
    if isinstance(part, torch.Tensor):
        return _of_tensor(part)
    if isinstance(part, (np.ndarray, np.generic)):
        return _digest(part.tolist(), budget, depth + 1) if part.dtype.hasobject else _of_array(np.asarray(part))
    if kind in (bool, int, complex, type(None), list, tuple, bytearray):
        with contextlib.suppress(ValueError):  # it holds more than plain data
            return _hash(marshal.dumps(part, 2))
    if depth > _MAX_DEPTH or kind is object or (budget and next(budget) > _MOST_PARTS):
        raise _Unreadable
    if isinstance(part, (set, frozenset)):
        return _hash(array("Q", sorted(_digest(each, budget, depth + 1) for each in part)))
    if isinstance(part, Mapping):
        held: Any = itertools.chain.from_iterable(part.items())
    elif (children := samples.children(part)) is not None:
        held = (child for _, child in children)
    else:
        held = _inside(part) if budget else [kind.__name__]
    return _hash(array("Q", [_digest(each, budget, depth + 1) for each in held]))


def digest_of(part: Any, *, reads_objects: bool = True) -> int:
    """Return a digest. Without `reads_objects`, an object that is no data or container counts by its class."""
    try:
        return _digest(part, itertools.count() if reads_objects else None, 0)
    except _Unreadable:
        return UNKNOWN


def _column(parts: Sequence[Any]) -> bytes:
    kinds = set(map(type, parts))
    with contextlib.suppress(OverflowError, UnicodeError):  # these short cuts give the same as `digest_of`
        if kinds == {int} or kinds == {float}:
            return array("q" if kinds == {int} else "d", parts).tobytes()
        if kinds == {str}:
            return array("Q", map(_hash, map(str.encode, parts))).tobytes()
        if kinds == {torch.Tensor}:
            with contextlib.suppress(_Unreadable):
                return array("Q", map(_of_tensor, parts)).tobytes()
    return array("Q", map(digest_of, parts)).tobytes()


def _row_of(part: Any) -> Sequence[Any]:
    """Return the fields of a small container, or nothing. A mapping's keys are its last field."""
    if type(part) in (tuple, list):
        return part if len(part) <= _MOST_FIELDS else ()
    if isinstance(part, Mapping):
        return [*part.values(), " ".join(map(str, part))] if len(part) <= _MOST_FIELDS else ()
    row = [child for _, child in itertools.islice(samples.children(part) or (), _MOST_FIELDS + 1)]
    return row if len(row) <= _MOST_FIELDS else ()


def _fields(parts: Sequence[Any], depth: int) -> list[Sequence[Any]] | None:
    """Return each field's values. None means that the samples have different forms."""
    if not depth or _LEAVES.issuperset(map(type, parts)):
        return [parts]
    rows = list(map(_row_of, parts))
    if len(set(map(len, rows))) > 1:
        return None
    found: list[Sequence[Any]] = []
    for values in zip(*rows):
        if (inner := _fields(values, depth - 1)) is None:
            return None
        found += inner
    return found or [parts]


def columns_of(batch: Sequence[Any]) -> Columns:
    """Return the digests of some samples. Those of a sample do not depend on the others."""
    fields = _fields(batch, _FIELD_DEPTH)
    if fields is None:
        rows = [columns_of([sample]) for sample in batch]
        return tuple(b"".join(column_of(row, at) for row in rows) for at in range(max(map(len, rows))))
    columns = list(map(_column, fields))
    if len(columns) == 1:
        return (columns[0],)
    table = np.frombuffer(b"".join(columns), np.uint64).reshape(len(columns), -1)
    whole = _WEIGHTS[: len(columns)] @ (table ^ (table >> np.uint64(29)))
    whole[(table == np.uint64(UNKNOWN)).any(axis=0)] = UNKNOWN
    return whole.tobytes(), *columns


def column_of(columns: Columns, field: int) -> bytes:
    """Return the digests of one field. Samples that lack the field count as a whole."""
    return columns[field if field < len(columns) else 0]


def numbers(column: bytes) -> list[int]:
    return memoryview(column).cast("Q").tolist()


class ReplayCheck:
    """Sums up some of a stream's samples, field by field, so that new noise is not taken for another order."""

    def __init__(self, start: int = 0) -> None:
        """`start` is the number of the first sample that counts."""
        self._start = start
        self.sums: tuple[int, ...] = ()
        self._first: Sequence[Any] = ()
        self._varied: set[int] = set()

    def wants(self, number: int) -> bool:
        return number - self._start < 8 or not number % 61

    def add(self, sample: Any) -> None:
        fields = self._fields_of(sample)
        self._first = self._first or fields
        self._varied.update(place for place, (field, first) in enumerate(zip(fields, self._first)) if field != first)
        self.sums = tuple(itertools.starmap(self._added, itertools.zip_longest(self.sums, fields, fillvalue=0)))

    def _fields_of(self, sample: Any) -> list[int]:
        return [digest_of(values[0], reads_objects=False) for values in _fields([sample], _FIELD_DEPTH) or ()]

    def _added(self, before: int, field: int) -> int:
        return _hash(field.to_bytes(8, "little"), before) >> 1

    def agrees_with(self, saved: tuple[int, ...]) -> bool:
        """Say whether all fields are the same, or one is that differs from sample to sample."""
        same = {place for place, (own, other) in enumerate(zip(self.sums, saved)) if own == other}
        return self.sums == saved or bool(same & self._varied)
