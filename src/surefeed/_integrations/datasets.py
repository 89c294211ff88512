"""Hugging Face's `datasets`: its tables for the fast path, and the state and epoch of its streams."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from surefeed._base import torch_internals
from surefeed._base.integrations import Handle, Integration
from surefeed._plans import graph, indexing
from surefeed._plans.graph import Batched, Node, Ragged, Unfit
from surefeed._plans.run import Run
from surefeed._plans.symbols import GaveUp, Symbol, proxy_of, symbol_of

if TYPE_CHECKING:
    from surefeed._fresh.packer import Packer
    from surefeed._plans.tracer import Trace

# Hugging Face's `Dataset`, for the fast path: rows straight from Arrow's buffers, which stay where they are.

_FORMATS = (None, "python", "torch", "numpy")


def _is_number(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    is_exact_integer = types.is_integer(kind) and not types.is_uint64(kind)
    return bool(is_exact_integer or types.is_float32(kind) or types.is_float64(kind) or types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


class _Places(NamedTuple):
    """For each row, the number of its chunk and its place in that."""

    chunks: list[int]
    rows: list[int]


class _Column:
    """One column of an Arrow table. Each of its chunks is looked at when a row first needs it."""

    def __init__(self, column: Any) -> None:
        self._column, self.is_list = column, _is_list(column.type)
        self.sizes = tuple(map(len, column.iterchunks()))
        self._ends = np.cumsum(self.sizes)
        self._starts = self._ends - self.sizes
        self._views: list[Any] = [None] * len(self.sizes)
        self._missing: set[tuple[int, int]] = set()
        kind = column.type.value_type if self.is_list else column.type
        self.dtype = np.dtype(kind.to_pandas_dtype()) if _is_number(kind) else None

    def find(self, positions: np.ndarray) -> _Places:
        chunks = self._ends.searchsorted(positions, "right")
        return _Places(chunks.tolist(), (positions - self._starts[chunks]).tolist())

    def _view(self, number: int) -> Any:
        """Return the values of a chunk, and where each of its rows begins among them."""
        chunk = self._column.chunk(number)
        values = chunk.values if self.is_list else chunk
        if self.is_list and (chunk.null_count or values.null_count):
            raise Unfit("a value is missing")
        if chunk.null_count:
            rows = np.flatnonzero(chunk.is_null().to_numpy(zero_copy_only=False))
            self._missing.update((number, row) for row in rows.tolist())
            values = values.fill_null(self.dtype.type(0).item()) if self.dtype else values
        if size := getattr(chunk.type, "list_size", 0):
            offsets: Any = range(chunk.offset * size, (chunk.offset + len(chunk) + 1) * size, size)
        else:
            offsets = memoryview(chunk.offsets.to_numpy()) if self.is_list else None
        self._views[number] = (memoryview(values.to_numpy(zero_copy_only=False)) if self.dtype else values), offsets
        return self._views[number]

    def read(self, places: _Places) -> Any:
        """Return the rows as a list of texts, an array of numbers, or a `Ragged`."""
        views = list(map(self._views.__getitem__, places.chunks))
        rows = zip(views if all(views) else [self._views[n] or self._view(n) for n in places.chunks], places.rows)
        if self._missing and not self._missing.isdisjoint(zip(*places)):
            raise Unfit("a value is missing")
        if self.dtype is None:
            return [values[row].as_py() for (values, _), row in rows]
        if not self.is_list:
            return np.array([values[row] for (values, _), row in rows], self.dtype)
        pieces = [values[offsets[row] : offsets[row + 1]] for (values, offsets), row in rows]
        return Ragged(np.frombuffer(bytearray().join(pieces), self.dtype), list(map(len, pieces)))


def _rule(column: _Column, example: Any, positions: Node) -> Batched | None:
    if column.dtype is None:
        kind = type(example)
        return Batched(lambda _, found: [*map(kind, column.read(found))], (positions,), takes_any=True)
    if type(example) is list:
        dtype = graph.NUMBERS[{"b": bool, "f": float}.get(column.dtype.kind, int)]
    elif form := graph.form_of(example):
        dtype = example.numpy().dtype if isinstance(example, torch.Tensor) else form[0]
    else:
        return None

    def compute(_: Run, found: _Places) -> Any:
        rows = column.read(found)
        if column.is_list:
            return graph.regular(Ragged(rows.values.astype(dtype, copy=False), rows.lengths), example)
        rows = rows.astype(dtype, copy=False)
        return torch.from_numpy(rows) if isinstance(example, torch.Tensor) else rows

    return Batched(compute, (positions,), takes_any=True)


class Table(Symbol):
    def __init__(self, trace: "Trace", dataset: Any) -> None:
        super().__init__(trace)
        self._dataset = dataset

    @property
    def title(self) -> str:
        return "a Hugging Face dataset"

    def _setting(self, name: str) -> Any:
        return self.trace.guards.same(getattr, self._dataset, name)

    def length(self) -> int:
        self._setting("_data"), self._setting("_indices")
        return len(self._dataset)

    def item(self, key: Any) -> Any:
        return self._row(symbol_of(key), lambda index: self._dataset[index])

    def item_of_batch(self, key: Any) -> Any:
        """Return a row as `__getitems__` gives it. A number may have another dtype there than in a single row."""
        return self._row(symbol_of(key), lambda index: self._dataset.__getitems__([index])[0])

    def _row(self, key: Any, read: Any) -> dict[str, Any]:
        dataset, trace = self._dataset, self.trace
        for name in ("__getitem__", "__getitems__", "_getitem"):
            method = trace.guards.same(getattr, type(dataset), name, None)
            if getattr(method, "__module__", "") != type(dataset).__module__ or name in vars(dataset):
                self.give_up(f"uses a patched {name} of")
        if self._setting("_format_type") not in _FORMATS or self._setting("_format_kwargs"):
            self.give_up("has a transform or a rare format on")
        if not indexing.is_position(getattr(key, "node", None)) or not isinstance(key.example, (int, np.integer)):
            self.give_up("takes something other than one row of")
        self._setting("_output_all_columns"), trace.guards.equal(lambda: list(dataset._format_columns or ()))
        data, indices, length = self._setting("_data").table, self._setting("_indices"), len(dataset)
        order = None if indices is None else _Column(indices.table.column(0).cast("int64"))

        def places_in(column: _Column) -> Node:
            def find(_: Run, keys: np.ndarray) -> _Places:
                positions = indexing.within(keys, length)
                return column.find(order.read(order.find(positions)) if order else positions)

            return trace.by_rule("rows of an Arrow table", Batched(find, (key.node,)), ())

        places: dict[tuple[int, ...], Node] = {}  # columns with equal chunks share them
        trace.facts.maps_files = True
        sample = {}
        for name, example in read(int(key.example)).items():
            kind = data.schema.field(name).type
            is_text = str(kind) in ("string", "large_string")
            is_plain = is_text or _is_number(kind.value_type if _is_list(kind) else kind)
            column = _Column(data.column(name)) if is_plain else None
            if column and column.sizes not in places:
                places[column.sizes] = places_in(column)
            if not column or example is None or not (rule := _rule(column, example, places[column.sizes])):
                raise GaveUp(f"the column {name!r} of a Hugging Face dataset holds {kind}")
            sample[name] = proxy_of(trace.value(trace.by_rule("", rule, example)))
        return sample


# Hugging Face's streams: their state, and their epoch on other machines.


class DatasetsSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("datasets.iterable_dataset", "IterableDataset", _sync_epoch)]

    def symbol_for(self, trace: Any, thing: Any) -> Any:
        is_table = type(thing) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)
        return Table(trace, thing) if is_table else None

    def streams_in(self, dataset: Any) -> bool:
        return any(True for _ in _streams(dataset))

    def follow_epoch(self, dataset: Any, epoch: int) -> None:
        """`set_epoch` writes to a tensor, whose count of writes shows whether the program has called it."""
        for stream in _streams(dataset):
            is_tensor = isinstance(stream._epoch, torch.Tensor)
            if not is_tensor or not _has_buffer(stream._ex_iterable):
                continue
            writes = torch_internals.writes_to(stream._epoch) or 0
            if (writes, stream.epoch) == vars(stream).get("_followed", (0, 0)):
                with torch.inference_mode(stream._epoch.is_inference()):
                    stream.set_epoch(epoch)
                stream._followed = torch_internals.writes_to(stream._epoch) or 0, epoch

    def state_loses_rows(self, dataset: Any) -> bool:
        """Say whether a stream has a shuffle buffer, since its state leaves out the rows that wait there."""
        return any(_has_buffer(getattr(stream, "_ex_iterable", None)) for stream in _streams(dataset))

    def forget_loaded_state(self, dataset: Any) -> None:
        """Clear the loaded state, from which the stream would otherwise start every later pass."""
        for stream in _streams(dataset):
            stream._starting_state_dict = None


def _streams(dataset: Any, depth: int = 3) -> Iterator[Any]:
    """Yield the Hugging Face streams that a dataset is or wraps."""
    library = sys.modules.get("datasets.iterable_dataset")
    if library is None:
        return
    if isinstance(dataset, library.IterableDataset):
        yield dataset
    elif depth:
        parts = dataset if isinstance(dataset, (list, tuple)) else getattr(dataset, "__dict__", {}).values()
        for part in list(itertools.islice(parts, 100)):
            yield from _streams(part, depth - 1)


def _has_buffer(step: Any) -> bool:
    if isinstance(step, (list, tuple)):
        return any(map(_has_buffer, step))
    inner = (getattr(step, name, None) for name in ("ex_iterable", "ex_iterables"))
    return "BufferShuffled" in type(step).__name__ or any(_has_buffer(s) for s in inner if s is not None)


def _sync_epoch(stream: Any, packer: "Packer") -> Any:
    if packer.sent.remote and isinstance(stream._epoch, torch.Tensor):
        packer.buffers.sync_each_epoch(stream._epoch)
    return NotImplemented
