"""ArrayDataset: the first axis of one or more arrays, read a batch at a time."""

import bisect
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from surefeed._arrays import conversions
from surefeed._arrays.cache import ChunkCache, Pieces
from surefeed._arrays.joined import JoinedReader, join, join_along
from surefeed._arrays.readers import Grid, Reader, as_tensor, runs
from surefeed._arrays.sources import keys_of, leaves, map_tree, open_each, open_source
from surefeed._base import processes
from surefeed._base.errors import warn
from surefeed._base.options import byte_count, whole_number
from surefeed._batches import collate
from surefeed._objects import tensors

# Which rows make each sample.


class Windows:
    """Sample after sample takes `width` rows, `stride` rows on from the last, and begins anew in each file."""

    def __init__(self, lengths: list[int], width: int, stride: int) -> None:
        self.width, self._stride = width, stride
        self._is_plain = width == stride == 1
        self._counts = np.maximum((np.array(lengths, np.int64) - width) // stride + 1, 0)
        self._rows, self._samples = np.cumsum([0, *lengths]), np.cumsum([0, *self._counts])
        self.count = int(self._samples[-1])
        covered = np.where(self._counts, (self._counts - 1) * min(stride, width) + width, 0)
        self.unused_rows = int(self._rows[-1] - covered.sum())

    def first_rows(self, samples: np.ndarray) -> np.ndarray:
        if self._is_plain:
            return samples
        files = self._samples.searchsorted(samples, "right") - 1
        return np.asarray(self._rows[files] + (samples - self._samples[files]) * self._stride)

    def before(self, rows: np.ndarray) -> np.ndarray:
        """Return how many samples begin before each row."""
        if self._is_plain:
            return rows
        files = np.clip(self._rows.searchsorted(rows, "right") - 1, 0, len(self._counts) - 1)
        within = -((self._rows[files] - rows) // self._stride)
        return np.asarray(self._samples[files] + np.clip(within, 0, self._counts[files]))


# Arrays of one length, some rows of them, and how they share one budget of memory.

Need = tuple[Callable[[int], int], int]  # the slots that a number of units needs of an array, and the size of each
# Windows reach into chunks beyond their unit. With this many chunks in a unit for each of those, an epoch
# decodes a chunk 1.25 times.
_CHUNKS_PER_OVERHANG = 4


class Table:
    """`rows` are the source's samples that it shows. A position is a place in `rows`.

    The sampler shuffles its `units`: the chunks of the array with the largest rows, or runs of those chunks.
    A sample belongs to the unit in which it begins.
    """

    def __init__(self, tree: Any, rows: range | None, cache_bytes: int, window: int | None, stride: int) -> None:
        self.tree, self.cache_bytes, self.window, self.stride = tree, cache_bytes, window, stride
        self.readers: list[Reader] = leaves(tree)
        numbers = itertools.count()
        self._numbers = map_tree(lambda _: next(numbers), tree)
        if len({reader.length for reader in self.readers}) > 1:
            lengths = ", ".join(f"{reader.name} has {reader.length}" for reader in self.readers)
            raise ValueError(f"The arrays must have equal lengths, but {lengths}.")
        self._windows = self._lay_windows()
        self.unused_rows = self._windows.unused_rows
        self.rows = range(self._windows.count) if rows is None else rows
        self.sample_bytes = sum(reader.row_bytes for reader in self.readers) * self._windows.width
        self._rising = self.rows if self.rows.step > 0 else self.rows[::-1]
        chunked = {n: reader for n, reader in enumerate(self.readers) if reader.grid and reader.row_bytes}
        lead = max(chunked.values(), key=lambda reader: reader.row_bytes, default=None)
        chunks = lead.grid if lead and lead.grid else Grid(self.readers[0].length, self.readers[0].length)
        in_unit = max(1, _CHUNKS_PER_OVERHANG * (self._most_touched(chunks, chunks) - 1)) if lead else 1
        while True:
            bounds = np.append(chunks.bounds()[::in_unit], chunks.length) if in_unit > 1 else None
            self._grid = chunks if bounds is None else Grid(chunks.length, sizes=tuple(np.diff(bounds)))
            self._first_unit, self.units = self._chunks_within(self._grid, 1)
            needs = {n: self._need(reader) for n, reader in chunked.items()}
            size = functools.partial(_bytes_needed, needs.values())
            self.units_cached = bisect.bisect_right(range(1, self.units + 1), cache_bytes, key=size)
            if self.units_cached or in_unit == 1:
                break
            in_unit //= 2
        self.caches = {n: ChunkCache(chunked[n], slots(self.units_cached)) for n, (slots, _) in needs.items()}
        if lead and self.units and not self.units_cached:
            warn(
                f"One chunk of {lead.name} takes {size(1):,} bytes when decoded, {size(1) / max(cache_bytes, 1):.1f} "
                f"times cache_bytes, so each batch decodes up to {self._grid.most_rows} rows for each that it uses. "
                f"Raise cache_bytes to {32 * size(1):,}, or store the array in smaller chunks."
            )

    def _lay_windows(self) -> Windows:
        lengths = self.readers[0].file_lengths()
        if self.window is not None:
            if self.window > max(lengths):
                where = " in the longest file or run without a gap" if len(lengths) > 1 else ""
                raise ValueError(
                    f"window={self.window} is longer than {self.readers[0].name}, which has {max(lengths)} rows{where}"
                )
            for reader in self.readers:
                if reader.is_sparse:
                    raise TypeError(f"{reader.name} is sparse, and window= needs dense arrays.")
        return Windows(lengths, self.window or 1, self.stride)

    def _chunks_within(self, grid: Grid, width: int) -> tuple[int, int]:
        """Return the first chunk that holds any of the samples' first `width` rows, and the number from there."""
        if not self.rows:
            return 0, 0
        ends = self._windows.first_rows(np.array([self._rising[0], self._rising[-1]])) + np.array([0, width - 1])
        first, last = grid.chunks_of(ends).tolist()
        return first, last - first + 1

    def _most_touched(self, grid: Grid, units: Grid) -> int:
        """Return the most chunks of `grid` that the samples of one unit need."""
        if self._windows.width == 1:
            return 1 if grid is units else grid.touched_by_one_of(units)
        before = np.unique(self._windows.before(units.bounds()))
        first, last = self._windows.first_rows(before[:-1]), self._windows.first_rows(before[1:] - 1)
        return int((grid.chunks_of(last + self._windows.width - 1) - grid.chunks_of(first)).max(initial=0)) + 1

    def _need(self, reader: Reader) -> Need:
        assert reader.grid
        each = self._most_touched(reader.grid, self._grid)
        total = self._chunks_within(reader.grid, self._windows.width)[1]
        return lambda units: min(total, units * each), reader.grid.most_rows * reader.row_bytes

    def _shown_before(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of the samples that it shows begin before each row."""
        rising = self._rising
        return np.asarray(np.clip(-((rising.start - self._windows.before(rows)) // rising.step), 0, len(rising)))

    def spans(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first position of each unit, and how many it has."""
        low, high = (self._shown_before(self._grid.starts(units + self._first_unit + end)) for end in (0, 1))
        return low if self.rows.step > 0 else len(self.rows) - high, high - low

    def announce(self, starts: np.ndarray, counts: np.ndarray, *, afresh: bool) -> None:
        """Tell the caches that these runs of positions are the next to be taken."""
        low, width = starts if self.rows.step > 0 else len(self.rows) - starts - counts, self._windows.width
        ends = self._windows.first_rows(self._rising.start + self._rising.step * np.stack([low, low + counts - 1]))
        for number, cache in self.caches.items():
            grid = self.readers[number].grid
            assert grid
            first = grid.chunks_of(ends[0])
            each = grid.chunks_of(ends[1] + width - 1) - first + 1
            chunks = runs(first, each)
            begin = np.maximum(self._shown_before(grid.starts(chunks) - width + 1), np.repeat(low, each))
            end = np.minimum(self._shown_before(grid.starts(chunks + 1)), np.repeat(low + counts, each))
            needed, places = np.unique(chunks[begin < end], return_inverse=True)
            cache.announce(needed, np.bincount(places, (end - begin)[begin < end]).astype(np.int64), afresh=afresh)

    def take(self, positions: np.ndarray, *, final: bool) -> Any:
        """Return a batch. A `final` one goes to the training process as it is, and so is put in shared memory."""
        rows = self._windows.first_rows(self.rows.start + self.rows.step * positions)
        return map_tree(lambda number: self._column(number, rows, final), self._numbers)

    def _column(self, number: int, rows: np.ndarray, final: bool) -> torch.Tensor:
        reader, width = self.readers[number], self._windows.width
        if reader.is_static:
            return reader.take(rows)
        shape = (len(rows), *([width] if self.window else []), *reader.sample_shape)
        if reader.grid is None and not isinstance(reader, JoinedReader):
            if self.window is None:
                return reader.take(rows)
            return reader.take((rows[:, None] + np.arange(width)).reshape(-1)).reshape(shape)
        size = len(rows) * width * reader.row_bytes
        allocate = processes.batch_allocator()
        shared = allocate(size) if final and allocate and size >= collate.LARGE_BYTES else None
        out = np.ndarray((len(rows) * width, *reader.sample_shape), reader.dtype, shared)
        if size and reader.grid:
            self.caches[number].gather(Pieces(reader.grid, rows, width, out))
        elif size:
            for place, row in enumerate(rows.tolist()):
                reader.read(row, row + width, out[place * width : (place + 1) * width])
        return as_tensor(out.reshape(shape))


def _bytes_needed(needs: Iterable[Need], units: int) -> int:
    return sum(slots(units) * chunk_bytes for slots, chunk_bytes in needs)


# Have a batch transform's arithmetic write straight into shared memory, which saves copying its result.

WORTH_BYTES = 1 << 18
_ARITHMETIC: dict[Any, Any] = {
    getattr(owner, name): getattr(torch, name)
    for owner in (torch, torch.Tensor)
    for name in ("add", "sub", "mul", "div")
}
_CASTS: dict[Any, Any] = {torch.Tensor.float: torch.float32, torch.Tensor.half: torch.float16}


def _is_dense(operand: Any) -> bool:
    return collate.is_ordinary(operand) and operand.is_contiguous()


def _shared(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    allocate = processes.batch_allocator()
    memory = allocate(like.numel() * dtype.itemsize) if allocate else None
    return None if memory is None else tensors.from_bytes(memory, dtype, tuple(like.shape))


class InSlabs(TorchFunctionMode):
    """Each call that it takes over gives the same values, shape, dtype and strides as it would have."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        known = function in _ARITHMETIC or function in _CASTS
        if known and not keywords and _is_dense(first := arguments[0]) and first.nbytes >= WORTH_BYTES:
            if function in _CASTS:
                wanted = len(arguments) == 1 and first.dtype != _CASTS[function]
                if wanted and (out := _shared(first, _CASTS[function])) is not None:
                    return out.copy_(first)
            elif len(arguments) == 2 and _keeps_form(*arguments) and (out := _shared(first, first.dtype)) is not None:
                return _ARITHMETIC[function](*arguments, out=out)
        return function(*arguments, **keywords or {})


def _keeps_form(first: torch.Tensor, second: Any) -> bool:
    if type(second) in (int, float):
        return first.is_floating_point()
    if not (first.is_floating_point() and _is_dense(second) and second.dtype == first.dtype):
        return False
    sizes = zip(reversed(first.shape), reversed(second.shape))
    return second.dim() <= first.dim() and all(other in (1, size) for size, other in sizes)


# The public class.


class _Files(NamedTuple):
    sources: Any
    variables: str | Iterable[str] | None
    along: str | None
    step: Any


class ArrayDataset(torch.utils.data.Dataset[Any]):
    """Samples along one axis of an array. The array must not change while it is in use.

    `dataset[i]` is a sample, `dataset[[i, j]]` a batch, and `dataset[a:b]` an ArrayDataset with a cache
    of its own.

    Args:
        source: A path or URL to Zarr or `.npy`; a Zarr, TensorStore, h5py, Dask, xarray, NumPy, torch
            or SciPy sparse array; or a dict or tuple of these, which gives batches of the same form.
        transform: Gets each sample, as tensors.
        batch_transform: Gets each batch, as tensors, after `transform`. It keeps the batch's length.
        cache_bytes: Memory for decoded chunks, which all workers share.
        window: Sample `i` is then rows `i * stride` to `i * stride + window` of each array.
        stride: Rows from one window to the next.
        storage_options: For fsspec, as in Zarr and xarray: credentials, headers, an endpoint.
        dtype: All values but times are converted to it as they are decoded, so the cache holds them in it.
        axis: The number or the name of the samples' axis. The default is the first.
    """

    def __init__(
        self,
        source: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        cache_bytes: int = 1 << 30,
        window: int | None = None,
        stride: int = 1,
        storage_options: Mapping[str, Any] | None = None,
        dtype: Any = None,
        axis: int | str | None = None,
    ) -> None:
        for name, function in (("transform", transform), ("batch_transform", batch_transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function or None, not {function!r}")

        self.transform, self.batch_transform = transform, batch_transform
        cache_bytes = byte_count("cache_bytes", cache_bytes)
        window = None if window is None else whole_number("window", window, 1)
        stride = whole_number("stride", stride, 1)
        if window is None and stride != 1:
            raise ValueError(f"stride={stride} needs window=. For every nth row, slice: dataset[::{stride}].")
        if not isinstance(storage_options, (Mapping, type(None))):
            raise TypeError(f"storage_options must be a dict or None, not {type(storage_options).__name__}")
        wanted = None if dtype is None else conversions.numpy_dtype(dtype)

        axis = axis if isinstance(axis, (str, type(None))) else whole_number("axis", axis, None)

        def converted(tree: Any) -> Any:
            if not (isinstance(source, _Files) and source.along):
                tree = map_tree(lambda reader: conversions.along_axis(reader, axis, has_windows=bool(window)), tree)
            return tree if wanted is None else map_tree(lambda reader: conversions.as_dtype(reader, wanted), tree)

        if isinstance(source, _Files):
            keys = keys_of(source.variables)
            trees = converted(open_each(source.sources, keys, source.along, storage_options))
            if source.along is None:
                tree = join(trees, window or 1, cache_bytes)
            else:
                tree = join_along(trees, keys, source.along, source.step, window or 1, cache_bytes)
            tree = tree[source.variables] if isinstance(source.variables, str) else tree
        else:
            tree = converted(open_source(source, options=storage_options))
        self._table = Table(tree, None, cache_bytes, window, stride)

    @classmethod
    def concatenate(
        cls,
        sources: Any,
        *,
        variables: str | Iterable[str] | None = None,
        along: str | None = None,
        step: Any = None,
        transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        cache_bytes: int = 1 << 30,
        window: int | None = None,
        stride: int = 1,
        storage_options: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> "ArrayDataset":
        """Join many files along the first axis. Without `along`, a window never spans two of them.

        Args:
            sources: A glob pattern, whose matches are taken in natural order, or a list of Zarr, `.npy`, HDF5 or
                NetCDF files or of open arrays.
            variables: The arrays to take from each group. A list gives dicts, and one name gives tensors. The
                default is all that run along the samples. A static field that is named comes whole with each sample.
            along: A coordinate, such as "time", by which the files are put in order on one axis. Windows then cross
                from file to file, but never a gap.
            step: The longest step along that coordinate that is no gap, such as "3D" for business days. A number is
                in the coordinate's own units. The default is the commonest step.
        The other keywords are those of `ArrayDataset`.
        """
        if along is not None and not isinstance(along, str):
            raise TypeError(f'along must be the name of a coordinate, such as "time", not {along!r}')
        if step is not None and along is None:
            raise ValueError("step needs along=, the coordinate that it is a step of.")
        return cls(
            _Files(sources, variables, along, step),
            transform=transform,
            batch_transform=batch_transform,
            cache_bytes=cache_bytes,
            window=window,
            stride=stride,
            storage_options=storage_options,
            **({} if dtype is None else {"dtype": dtype}),  # a subclass's constructor may not know it
        )

    @property
    def cache_bytes(self) -> int:
        return self._table.cache_bytes

    def __repr__(self) -> str:
        table = self._table
        windows = f" of {table.window} rows; {table.unused_rows:,} rows fall in no window" if table.window else ""
        return f"<{type(self).__name__}: {len(self):,} samples{windows}>"

    def __len__(self) -> int:
        return len(self._table.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            part = copy.copy(self)
            table = self._table
            part._table = Table(table.tree, table.rows[index], self.cache_bytes, table.window, table.stride)
            return part
        if np.ndim(index):
            return collate.collate_samples(self._read(index), index)
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(self._read_samples(indices))

    def __surefeed_batch_reader__(self) -> Any:
        """Return the method that gives surefeed's loader a whole batch. torch's loader stacks samples again."""
        return self._read_samples if type(self).__getitems__ is ArrayDataset.__getitems__ else self.__getitems__

    def _read_samples(self, indices: Sequence[int]) -> Sequence[Any]:
        if type(self).__getitem__ is not ArrayDataset.__getitem__:  # a subclass has its say on each sample
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: Any) -> Sequence[Any]:
        positions = self._positions(indices)
        batch = self._table.take(positions, final=self.transform is None and self.batch_transform is None)
        if any(reader.is_sparse for reader in self._table.readers):
            collate.replace_torchs_stacking()  # torch's own loader stacks the samples again
        if self.transform is not None:
            samples = [self.transform(sample) for sample in collate.Collated(batch, len(positions))]
            if self.batch_transform is None:
                return samples
            batch = collate.collate_samples(samples, indices)
        if self.batch_transform is not None:
            size = len(positions) * self._table.sample_bytes
            with InSlabs() if processes.current_worker() and size >= WORTH_BYTES else contextlib.nullcontext():
                batch = self.batch_transform(batch)
        return collate.Collated(batch, len(positions))

    def _positions(self, indices: Any) -> np.ndarray:
        positions, length = np.asarray(indices), len(self)
        if positions.ndim != 1 or (positions.dtype.kind not in "iu" and len(positions)):
            raise TypeError(f"ArrayDataset takes an integer, a list of integers or a slice, not {indices!r:.80}")
        if len(positions) and (positions.min() < -length or positions.max() >= length):
            outside = positions[(positions < -length) | (positions >= length)][0]
            raise IndexError(f"index {outside} is out of range for an ArrayDataset of length {length}")
        positions = positions.astype(np.int64)
        return np.where(positions < 0, positions + length, positions)
