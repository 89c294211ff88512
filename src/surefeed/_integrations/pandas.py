"""pandas: what the fast path knows of frames and series.

A frame is read anew for each batch, from the arrays that it keeps its columns in. A row has the common dtype of all
its columns, as it has in pandas.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from surefeed._base.integrations import Integration, is_instance
from surefeed._plans import graph, indexing
from surefeed._plans.graph import Batched, Node, Unbatched
from surefeed._plans.run import Run


class _Rows(NamedTuple):
    """The column of a node that gives a row of a frame, or some of that row's cells."""

    frame: Any
    positions: np.ndarray
    places: np.ndarray  # of the cells, among the frame's columns


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _layout(frame: Any) -> list[Any]:
    """Return what decides the dtypes of a row and its cells."""
    return [frame._mgr.blknos.tobytes(), *(block.dtype for block in frame._mgr.blocks)]


def _positions(pandas_object: Any, keys: Any, *, by_label: bool) -> np.ndarray:
    if not by_label:
        return indexing.within(keys, len(pandas_object))
    index, keys = pandas_object.index, np.asarray(keys)
    if is_instance(index, "pandas", "RangeIndex") and index.step == 1:
        found = keys.astype(np.int64) - index.start
    elif _is_numeric(index.dtype) and index.dtype.kind == "i" and index.is_unique:
        narrow = keys.astype(index.dtype)  # for keys of another dtype, pandas would convert the whole index
        found = np.where(narrow == keys, index.get_indexer(narrow), -1)
    else:
        raise Unbatched
    if found.min() < 0 or found.max() >= len(index):
        raise Unbatched
    return found


def _cells(array: Any, positions: np.ndarray, node: Node) -> Any:
    """Return the node's column from one column of a frame. Arrow's `take` would first join all of its chunks."""
    if _is_numeric(array.dtype) and node.form:
        return array[positions].astype(node.form[0], copy=False)
    if node.kind is not str and type(array) is not np.ndarray:
        raise Unbatched
    return [array[position] for position in positions.tolist()]


def _keeps_cell(dtype: Any, node: Node) -> bool:
    return (_is_numeric(dtype) and node.form is not None) or node.kind in (str, list, np.ndarray)


def _of_table(node: Node, source: Node, key: Any, *, by_label: bool) -> Batched | None:
    """Index a frame or a series that all samples share."""
    real, (row, *rest) = source.example, graph.items_of(key) or (key,)
    if not indexing.is_position(row) or not isinstance(row.example, (int, np.integer)) or real.index.nlevels > 1:
        return None
    if real.ndim == 1:

        def of_series(_: Run, series: Any, keys: Any) -> Any:
            if series.dtype != dtype:
                raise Unbatched
            return _cells(series._values, _positions(series, keys, by_label=by_label), node_form)

        dtype, node_form = real.dtype, _form_only(node)
        return Batched(of_series, (source, row)) if not rest and _keeps_cell(dtype, node) else None
    if not real.columns.is_unique or real.columns.nlevels > 1 or len(rest) > 1 or any(map(graph.is_computed, rest)):
        return None
    columns, layout = real.columns, _layout(real)
    numbered = sys.modules["pandas"].Series(np.arange(len(columns)), columns)
    places = np.asarray((numbered.loc if by_label else numbered.iloc)[rest[0]] if rest else numbered)
    if not places.ndim and not _keeps_cell(real._get_column_array(int(places)).dtype, node):
        return None
    finish = _finisher(node, places)

    def of_frame(_: Run, frame: Any, keys: Any) -> Any:
        if not frame.columns.is_(columns) or _layout(frame) != layout:
            raise Unbatched
        return finish(_Rows(frame, _positions(frame, keys, by_label=by_label), places))

    return Batched(of_frame, (source, row))


def _form_only(node: Node) -> Node:
    """Copy a node's form. A rule that held the node would keep the dataset alive until the next collection."""
    return Node(node.number, node.name, None, kind=node.kind, form=node.form)


def _finisher(node: Node, places: np.ndarray) -> Callable[[_Rows], Any]:
    """Return a function that gives the node's column: the cells at one place, or the rows as they are."""
    if places.ndim:
        return lambda rows: rows
    place, form = int(places), _form_only(node)
    return lambda rows: _cells(rows.frame._get_column_array(place), rows.positions, form)


def _row_places(source: Node) -> np.ndarray | None:
    """Return the frame's columns that the node's rows have, if it gives rows of a frame by a rule."""
    if source.is_constant or not source.rule or not is_instance(source.example, "pandas", "Series"):
        return None
    table_node = source
    while not table_node.is_constant:
        table_node = table_node.rule.inputs[0]  # type: ignore[union-attr]
    places: np.ndarray = table_node.example.columns.get_indexer(source.example.index)
    return places


def _of_row(node: Node, source: Node, select: Callable[[Any], Any] | None) -> Batched | None:
    """Return the rule for taking cells from a row. The call is tried on a row of the cells' numbers."""
    own = _row_places(source)
    if own is None or select is None or not source.example.index.is_unique:
        return None
    found = select(type(source.example)(own, source.example.index))
    places = np.asarray(found)
    if places.ndim and (not found.index.is_unique or node.example.dtype != source.example.dtype):
        return None
    if not places.ndim and not (node.form or node.kind in (str, list)):
        return None
    finish = _finisher(node, places)

    def compute(_: Run, rows: Any) -> Any:
        if type(rows) is not _Rows:
            raise Unbatched
        return finish(_Rows(rows.frame, rows.positions, places))

    return Batched(compute, (source,), takes_any=True)


def _indexing(node: Node) -> Batched | None:
    source = node.arguments[0]
    if not source.is_constant:
        return _of_row(node, source, node.unary())
    return _of_table(node, source, node.arguments[1], by_label=True) if source.example.ndim == 1 else None


def _by_indexer(node: Node) -> Batched | None:
    indexer, key = node.arguments
    if indexer.function is not getattr:
        return None
    source, name = indexer.arguments
    if source.is_constant:
        return _of_table(node, source, key, by_label=name in ("loc", "at"))
    return None if graph.is_computed(key) else _of_row(node, source, lambda row: getattr(row, name)[key])


def _values(node: Node) -> Batched | None:
    """`values` or `to_numpy` of a row's numbers."""
    source = node.arguments[0]
    if _row_places(source) is None or not node.form or not node.unary() or not node.keywords.keys() <= {"dtype"}:
        return None
    common, dtype = source.example.dtype, node.form[0]
    if not isinstance(common, np.dtype) or (dtype != common and dtype.char not in "fd"):
        return None

    def compute(run: Run, rows: Any) -> Any:
        if type(rows) is not _Rows:
            raise Unbatched
        manager, found = rows.frame._mgr, np.empty((run.count, len(rows.places)), common)
        numbers, places = manager.blknos[rows.places], manager.blklocs[rows.places]
        for number in set(numbers.tolist()):
            values, chosen = manager.blocks[number].values, np.flatnonzero(numbers == number)
            if not _is_numeric(values.dtype):
                raise Unbatched
            if len(chosen) == len(values) == len(numbers) and (places == chosen).all():
                found[:] = values.T[rows.positions]
            else:
                found[:, chosen] = values[places[chosen], rows.positions[:, None]]
        with np.errstate(all="raise"):
            return found.astype(dtype, copy=False)

    return Batched(compute, (source,), takes_any=True)


_BOTH, _INDEXERS = "DataFrame Series", "_LocIndexer _iLocIndexer _AtIndexer _iAtIndexer"
graph.list_methods("pandas", _BOTH, "__getitem__ __getattr__", _indexing)
graph.list_methods("pandas", "Series", "drop", _indexing)
graph.list_methods("pandas.core.indexing", _INDEXERS, "__getitem__", _by_indexer)
graph.list_methods("pandas", _BOTH, "loc iloc at iat shape index name columns", is_attribute=True)
graph.list_methods("pandas", _BOTH, "values", _values, is_attribute=True)
graph.list_methods("pandas", _BOTH, "to_numpy", _values)
graph.list_methods("pandas", "DataFrame", "drop")
graph.list_methods(
    "pandas",
    _BOTH,
    "__len__ astype between copy fillna get head isin item max mean min reset_index sort_values std sum tail to_dict "
    "to_list tolist unique",
)
graph.list_methods("pandas", "Index RangeIndex", "__getitem__ __len__ tolist")
graph.list_methods(
    "pandas.arrays", "ArrowStringArray StringArray ArrowExtensionArray Categorical", "__getitem__ __len__"
)


class PandasSupport(Integration):
    """Importing this module has put pandas' calls in the table of batching rules."""

    whole_tables = ("pandas._config.config:_global_config",)
