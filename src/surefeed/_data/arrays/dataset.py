"""ArrayDataset: the first axis of one or more arrays, read a batch at a time."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import worker_context
from surefeed._base.arguments import byte_count, whole_number
from surefeed._batches import collate
from surefeed._data.arrays import conversions
from surefeed._data.arrays.files import keys_of, open_each
from surefeed._data.arrays.in_slabs import WORTH_BYTES, InSlabs
from surefeed._data.arrays.joined import join, join_along
from surefeed._data.arrays.sources import map_tree, open_source
from surefeed._data.arrays.table import Table


class _Files(NamedTuple):
    sources: Any
    variables: str | Iterable[str] | None
    along: str | None
    step: Any


class ArrayDataset(torch.utils.data.Dataset[Any]):
    """Samples along one axis of an array. The array must not change while it is in use.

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
    `dataset[i]` is a sample, `dataset[[i, j]]` a batch, and `dataset[a:b]` an ArrayDataset with a cache
    of its own.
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
        """Many files, joined along the first axis. Without `along`, a window never spans two of them.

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
        """surefeed's loader takes the batch whole, where torch's would stack its samples again."""
        return self._read_samples if type(self).__getitems__ is ArrayDataset.__getitems__ else self.__getitems__

    def _read_samples(self, indices: Sequence[int]) -> Sequence[Any]:
        if type(self).__getitem__ is not ArrayDataset.__getitem__:  # a subclass has its say on each sample
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: Any) -> Sequence[Any]:
        positions = self._positions(indices)
        batch = self._table.take(positions, final=self.transform is None and self.batch_transform is None)
        if any(reader.is_sparse for reader in self._table.readers):
            collate.teach_torch_sparse()  # torch's own loader stacks the samples again
        if self.transform is not None:
            samples = [self.transform(sample) for sample in collate.Collated(batch, len(positions))]
            if self.batch_transform is None:
                return samples
            batch = collate.collate_samples(samples, indices)
        if self.batch_transform is not None:
            size = len(positions) * self._table.sample_bytes
            with InSlabs() if worker_context.current() and size >= WORTH_BYTES else contextlib.nullcontext():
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
