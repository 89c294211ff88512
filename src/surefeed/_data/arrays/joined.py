"""Arrays of many files, end to end."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.readers import Reader
from surefeed._data.arrays.sources import leaves, map_tree

_WORTH_A_CALL_BYTES = 1 << 16  # a sample of this size is read as fast from its own file as from the cache


class JoinedReader(Reader):
    """With no `grid`, each sample is read straight from its file."""

    def __init__(self, parts: Sequence[Reader], *, cached: bool) -> None:
        first = parts[0]
        self._parts, self._starts = parts, [0, *itertools.accumulate(part.length for part in parts)]
        name = first.name + f" and {len(parts) - 1:,} more" * (len(parts) > 1)
        super().__init__(name, (self._starts[-1], *first.sample_shape), first.dtype)
        if cached:
            grids = [part.grid or part.virtual_grid() for part in parts]
            self.grid = Grid(self.length, sizes=tuple(np.concatenate([np.diff(grid.bounds()) for grid in grids])))

    def file_lengths(self) -> list[int]:
        return [part.length for part in self._parts]

    def _part_at(self, row: int) -> tuple[Reader, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._parts[number], self._starts[number]

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        part, first = self._part_at(start)
        part.read(start - first, stop - first, out)

    def describe(self, chunk: int) -> str:
        assert self.grid
        start, stop = self.grid.span(chunk)
        part, first = self._part_at(start)
        return f"rows {start - first} to {stop - first - 1} of {part.name}"


def _check(first: Reader, part: Reader) -> None:
    if part.is_sparse:
        raise TypeError(f"{part.name} is sparse. Stack sparse arrays with their own library.")
    axes = [reader.attributes.get("_ARRAY_DIMENSIONS") for reader in (part, first)]
    for what, here, there in (
        ("rows of shape", part.sample_shape, first.sample_shape),
        ("dtype", part.dtype, first.dtype),
        ("the axes", axes[0] or axes[1], axes[1] or axes[0]),
    ):
        if here != there:
            raise ValueError(
                f"{part.name} has {what} {here}, but {first.name} has {what} {there}. Convert it, or leave it out."
            )


def join(trees: Sequence[Any], window: int, cache_bytes: int) -> Any:
    """One tree of readers, from one for each file."""
    columns = [[reader] for reader in leaves(trees[0])]
    form = map_tree(lambda _: None, trees[0])
    for number, tree in enumerate(trees):
        if map_tree(lambda _: None, tree) != form:
            raise ValueError(
                f"{leaves(tree)[0].name} is in a source with other variables than that of {columns[0][0].name}. "
                "Choose some that all have, with variables=."
            )
        row = leaves({key: tree[key] for key in form} if isinstance(form, dict) else tree)
        if len({reader.length for reader in row}) > 1:
            lengths = ", ".join(f"{reader.name} has {reader.length}" for reader in row[:20])
            raise ValueError(f"The arrays must have equal lengths, but {lengths}. Choose some with variables=.")
        for column, reader in zip(columns, row if number else ()):
            _check(column[0], reader)
            column.append(reader)
    fits = sum(part.length * part.row_bytes for column in columns for part in column) <= cache_bytes // 2

    def joined(column: list[Reader]) -> Reader:
        _check(column[0], column[0])
        is_small = column[0].row_bytes * window < _WORTH_A_CALL_BYTES
        return JoinedReader(column, cached=any(part.grid for part in column) or (fits and is_small))

    readers = map(joined, columns)
    return map_tree(lambda _: next(readers), form)
