"""Arrays of many files, end to end. Axes and coordinates are aligned with those of the first file."""

import bisect
import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from surefeed._arrays import conversions
from surefeed._arrays.conversions import Converted
from surefeed._arrays.readers import Coordinate, Grid, Reader, Static, as_tensor
from surefeed._arrays.sources import leaves, map_tree
from surefeed._data.remote import require

_WORTH_A_CALL_BYTES = 1 << 16  # a sample of this size is read as fast from its own file as from the cache
_GAP = 1.5  # times the usual step, which leaves room for months


class JoinedReader(Reader):
    """With no `grid`, each sample is read straight from its files."""

    def __init__(self, parts: Sequence[Reader], stretches: list[int], *, cached: bool) -> None:
        first, self._stretches = parts[0], stretches
        self._parts, self._starts = parts, [0, *itertools.accumulate(part.length for part in parts)]
        name = f"{first.name} and {len(parts) - 1:,} more" if len(parts) > 1 else first.name
        super().__init__(name, (self._starts[-1], *first.sample_shape), first.dtype)
        if cached:
            grids = [part.grid or part.virtual_grid() for part in parts]
            self.grid = Grid(self.length, sizes=tuple(np.concatenate([np.diff(grid.bounds()) for grid in grids])))

    def file_lengths(self) -> list[int]:
        return self._stretches

    def _part_at(self, row: int) -> tuple[Reader, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._parts[number], self._starts[number]

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        while start < stop:
            part, first = self._part_at(start)
            count = min(stop, first + part.length) - start
            part.read(start - first, start - first + count, out[:count])
            start, out = start + count, out[count:]

    def describe(self, chunk: int) -> str:
        assert self.grid
        start, stop = self.grid.span(chunk)
        part, first = self._part_at(start)
        return f"rows {start - first} to {stop - first - 1} of {part.name}"


class JoinedStatic(Reader):
    """Each sample gets the whole field of the file in which it begins."""

    is_static = True

    def __init__(self, parts: Sequence[Reader], lengths: list[int], stretches: list[int]) -> None:
        self._ends, self._stretches = np.cumsum(lengths), stretches
        self._fields: list[np.ndarray] = []
        for part in parts:
            field = part.take(np.arange(1)).numpy()[0, ...]
            is_same = self._fields and field.tobytes() == self._fields[-1].tobytes()
            self._fields.append(self._fields[-1] if is_same else field)
        super().__init__(parts[0].name, (sum(lengths), *parts[0].sample_shape), parts[0].dtype)

    def file_lengths(self) -> list[int]:
        return self._stretches

    def take(self, rows: np.ndarray) -> torch.Tensor:
        fields = [self._fields[file] for file in self._ends.searchsorted(rows, "right")]
        return as_tensor(np.array(fields, self.dtype).reshape(len(rows), *self.sample_shape))


def _refuse(part: Reader, what: str, here: Any, first: Reader, there: Any) -> ValueError:
    return ValueError(
        f"{part.name} has {what} {here}, but {first.name} has {what} {there}. Convert it, or leave it out."
    )


def _in_units_of(name: str, own: Coordinate, wanted: Coordinate) -> np.ndarray:
    if own.units == wanted.units:
        return own.values
    return conversions.rescale(conversions.time_scale(name, own.units, wanted.units), np.float64, own.values)


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    """Say whether two coordinates agree. One file may have in single precision what another has in double."""
    if one.dtype.kind == other.dtype.kind == "f" and one.shape == other.shape:
        return bool(np.allclose(one, other, 0 if one.dtype == other.dtype else 2e-7, 0, equal_nan=True))
    return bool(np.array_equal(one, other))


def _aligned(part: Reader, first: Reader) -> Reader:
    """Return the part with its axes, and the coordinates along each, in the first one's order."""
    own, wanted = part.labels, first.labels
    if not own or not wanted:
        return part
    if sorted(own.axes) != sorted(wanted.axes) or own.axes[:1] != wanted.axes[:1]:
        raise _refuse(part, "the axes", own.axes, first, wanted.axes)
    places = {}
    for place, axis in enumerate(wanted.axes):
        here, there = own.coordinates.get(axis), wanted.coordinates.get(axis)
        if not place or not here or not there or (here.values is there.values and here.units == there.units):
            continue
        values = _in_units_of(part.name, here, there)
        if _are_close(values, there.values):
            continue
        order = np.argsort(values)[np.argsort(np.argsort(there.values))] if len(values) == len(there.values) else None
        if order is None or not _are_close(values[order], there.values):
            shown = [np.array2string(each, threshold=4, edgeitems=2) for each in (values, there.values)]
            raise _refuse(part, f"the coordinate {axis} =", shown[0], first, shown[1])
        places[place] = order
    if not places and own.axes == wanted.axes:
        return part
    return Converted(part, functools.partial(conversions.rearrange, tuple(map(own.axes.index, wanted.axes)), places))


def _in_common_units(column: list[Reader]) -> list[Reader]:
    """Return readers whose times are numbers in the first file's units. They are whole if every file's are."""
    units = [part.labels and part.labels.units for part in column]
    if len(set(units)) == 1 or not all(part.labels for part in column):
        return column
    scales = [conversions.time_scale(part.name, own, units[0]) for part, own in zip(column, units)]  # type: ignore[arg-type]
    are_whole = all(part.dtype.kind in "iu" for part in column) and all(n.denominator == 1 for s in scales for n in s)
    dtype = np.int64 if are_whole else np.float64
    return [
        Converted(part, functools.partial(conversions.rescale, scale, dtype)) for part, scale in zip(column, scales)
    ]


def _uniform(column: list[Reader]) -> list[Reader]:
    column = _in_common_units([_aligned(part, column[0]) for part in column])
    if all(part.labels for part in column) and len(dtypes := {part.dtype for part in column}) > 1:  # as xarray does
        column = [Converted(part, functools.partial(conversions.cast, np.result_type(*dtypes))) for part in column]
    for part in column:
        if part.is_sparse:
            raise TypeError(f"{part.name} is sparse. Stack sparse arrays with their own library.")
        if part.sample_shape != column[0].sample_shape:
            raise _refuse(part, "rows of shape", part.sample_shape, column[0], column[0].sample_shape)
        if part.dtype != column[0].dtype:
            raise _refuse(part, "dtype", part.dtype, column[0], column[0].dtype)
    return column


def _joined(
    form: Any, columns: list[list[Reader]], lengths: list[int], stretches: list[int], window: int, cache_bytes: int
) -> Any:
    """`lengths` are those of the files of the static columns, and `stretches` what no window may leave."""
    fits = sum(part.length * part.row_bytes for column in columns for part in column) <= cache_bytes // 2

    def joined(column: list[Reader]) -> Reader:
        is_static, column = column[0].is_static, _uniform(column)
        if is_static:
            return JoinedStatic(column, lengths, stretches)
        is_small = column[0].row_bytes * window < _WORTH_A_CALL_BYTES
        return JoinedReader(column, stretches, cached=any(part.grid for part in column) or (fits and is_small))

    readers = iter([joined(column) for column in columns])
    return map_tree(lambda _: next(readers), form)


def join(trees: Sequence[Any], window: int, cache_bytes: int) -> Any:
    """Return one tree of readers, from one for each file. The files stay separate."""
    form, lengths = map_tree(lambda _: None, trees[0]), []
    columns: list[list[Reader]] = [[] for _ in leaves(trees[0])]
    for tree in trees:
        if map_tree(lambda _: None, tree) != form:
            raise ValueError(
                f"{leaves(tree)[0].name} is in a source with other variables than that of {columns[0][0].name}. "
                "Choose some that all have, with variables=, or join files of one variable each with along=."
            )
        row = leaves({key: tree[key] for key in form} if isinstance(form, dict) else tree)
        if len(found := {reader.length for reader in row if not reader.is_static}) != 1:
            shown = ", ".join(f"{reader.name} has {reader.length}" for reader in row[:20])
            raise ValueError(f"The arrays must have equal lengths, but {shown}. Choose some with variables=.")
        lengths.append(found.pop())
        for column, reader in zip(columns, row):
            column.append(reader)
    return _joined(form, columns, lengths, lengths, window, cache_bytes)


def _coordinate_of(reader: Reader, along: str) -> Coordinate:
    found = reader.labels and reader.labels.axes[:1] == (along,) and reader.labels.coordinates.get(along)
    if not found or found.values.dtype.kind not in "iuf":
        raise ValueError(f"{reader.name} has no coordinate {along!r} of numbers or times as its first axis.")
    return found


def _instants(reader: Reader, along: str, origin: Coordinate) -> np.ndarray:
    """Return a file's times. Larger units are rounded to milliseconds, so that all files agree on an instant."""
    values = _in_units_of(reader.name, _coordinate_of(reader, along), origin)
    unit = conversions.milliseconds_in(origin.units) if origin.units else 0
    return np.round(values.astype(np.float64) * unit) if unit > 1 else values


def _ordered(parts: list[tuple[Reader, Any]], along: str, origin: Coordinate) -> tuple[list[Reader], np.ndarray]:
    """Return one variable's files in the order of the coordinate, and all its values.

    Each reader comes with the names of its file's variables.
    """
    timed = [(_instants(part, along, origin), part, keys) for part, keys in parts]
    kept: list[tuple[np.ndarray, Reader, Any]] = []
    for times, part, keys in sorted((each for each in timed if len(each[0])), key=lambda each: each[0][0]):
        if not (times[1:] > times[:-1]).all():
            raise ValueError(f"The coordinate {along} of {part.name} does not rise from row to row. Sort the file.")
        if kept and times[0] <= kept[-1][0][-1]:
            if part.labels and part.labels.units and keys != kept[-1][2] and _are_same_times(times, kept[-1][0]):
                continue  # files of one variable each all have the times
            raise ValueError(f"{kept[-1][1].name} and {part.name} overlap in {along}. Leave one out, or cut it.")
        kept.append((times, part, keys))
    if not kept:
        raise ValueError(f"{parts[0][0].name} has no rows.")
    return [part for _, part, _ in kept], np.concatenate([times for times, *_ in kept])


def _are_same_times(one: np.ndarray, other: np.ndarray) -> bool:
    slack = np.diff(one).min() / 1000 if len(one) > 1 else 0
    return one.shape == other.shape and bool((abs(one - other) <= slack).all())


def _as_instants(step: Any, origin: Coordinate) -> float:
    """Return a duration, or a number in the coordinate's units, in the units of `_instants`."""
    unit = conversions.milliseconds_in(origin.units) if origin.units else 0
    if isinstance(step, numbers.Real) and not isinstance(step, np.timedelta64):
        span = float(step) * max(unit, 1)
    elif unit:
        span = require("pandas", f"step={step!r}").Timedelta(step).total_seconds() * 1000 / min(unit, 1)
    else:
        raise ValueError(
            f"The coordinate has no unit of time with a fixed length, so step must be a number, not {step!r}."
        )
    if not span > 0:
        raise ValueError(f"step must be above zero, not {step!r}")
    return span


def _commonest(steps: np.ndarray) -> Any:
    """Return the commonest step. Steps of floats count as equal if they differ only in their last bits."""
    _, first, counts = np.unique(np.round(np.log(steps.astype(np.float64)), 3), return_index=True, return_counts=True)
    return steps[first[counts.argmax()]]


def _gaps(parts: list[Reader], times: np.ndarray, along: str, step: float | None) -> list[int]:
    """Return the rows that no window may reach from the row before, as the step there is not the usual one."""
    if len(times) < 2:
        return []
    steps = np.diff(times)
    if step:
        return (np.flatnonzero(steps > _GAP * step) + 1).tolist()  # type: ignore[no-any-return]
    usual = _commonest(steps)
    is_odd = (steps > _GAP * usual) | (steps * _GAP < usual)
    ends = list(itertools.accumulate(part.length for part in parts))
    own = [(part, is_odd[end - part.length : end - 1]) for part, end in zip(parts, ends) if part.length > 2]
    regular = next((part for part, odd in own if not odd.all()), None)
    for part, odd in own:
        if regular and odd.all():
            raise ValueError(
                f"{part.name} has another step in {along} than {regular.name}, so their windows would not be alike. "
                "Give each step a dataset of its own, or pass the longer one as step= if that is meant."
            )
    return (np.flatnonzero(is_odd) + 1).tolist()  # type: ignore[no-any-return]


def join_along(
    trees: Sequence[Any], keys: Sequence[str] | None, along: str, step: Any, window: int, cache_bytes: int
) -> Any:
    """Return a dict of readers that lie on one axis. A window may cross from file to file, but no gap."""
    found: dict[Any, list[tuple[Reader, Any]]] = {key: [] for key in keys or ()}
    for tree in trees:
        for key, reader in (tree if isinstance(tree, dict) else {None: tree}).items():
            found.setdefault(key, []).append((reader, set(tree) if isinstance(tree, dict) else None))
    if missing := [key for key, parts in found.items() if not parts]:
        raise ValueError(f"No file has the variable {missing[0]!r}.")
    moving = {key: parts for key, parts in found.items() if not parts[0][0].is_static}
    if not moving:
        raise ValueError(f"None of the variables {[*found]} runs along {along!r}.")
    origin = _coordinate_of(next(iter(moving.values()))[0][0], along)
    ordered = {key: _ordered(parts, along, origin) for key, parts in moving.items()}
    (lead, *_), times = next(iter(ordered.values()))
    for column, own in ordered.values():
        if not _are_same_times(own, times):
            raise ValueError(f"{column[0].name} and {lead.name} are not there for the same {along}. Is a file missing?")
    span = None if step is None else _as_instants(step, origin)
    gaps = _gaps(next(iter(ordered.values()))[0], times, along, span) if window > 1 else []
    columns = [ordered[key][0] if key in ordered else [_one_field(parts)] for key, parts in found.items()]
    stretches = np.diff([0, *gaps, len(times)]).tolist()
    tree = _joined(dict.fromkeys(found), columns, [len(times)], stretches, window, cache_bytes)
    return tree.get(None, tree)


def _one_field(parts: list[tuple[Reader, Any]]) -> Reader:
    first, *others = _uniform([part for part, _ in parts])
    field = first.take(np.arange(1)).numpy()
    for other in others:
        if not np.array_equal(other.take(np.arange(1)).numpy(), field, equal_nan=field.dtype.kind == "f"):
            raise ValueError(f"{other.name} differs from {first.name}, and a window across both would have two.")
    return Static(first.name, field[0, ...], first.labels)
