"""pandas: rows and cells of a `DataFrame`, for the fast path.

The frame is read anew for each batch. A row has the common dtype of all its columns, as it has in pandas.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from surefeed._base.integrations import Integration
from surefeed._fastpath import functions, gather
from surefeed._fastpath.plan import Node, Run, Unfit
from surefeed._fastpath.symbols import Method, Symbol, symbol_of
from surefeed._fastpath.values import Value


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


class _Indexer(Symbol):
    def __init__(self, trace: Any, item: Callable[[Any], Any]) -> None:
        super().__init__(trace)
        self._item = item

    def item(self, key: Any) -> Any:
        return self._item(key)


def _is_view(frame: Any) -> bool:
    """Say whether all of a frame or a series is one array, which `to_numpy` then gives with no copy."""
    head = frame.iloc[:2]
    return bool(np.may_share_memory(head.to_numpy(), head.to_numpy()))


class _Table(Symbol):
    """A frame or a series that all samples share."""

    def __init__(self, value: Value) -> None:
        super().__init__(value.trace)
        self._value, self._real = value, value.example
        self._is_frame = self._real.ndim == 2
        if self._is_frame and not (self._real.columns.is_unique and self._real.columns.nlevels == 1):
            self.give_up("has repeated or nested column names in")

    @property
    def title(self) -> str:
        return f"a {type(self._real).__name__}"

    def kind(self) -> type:
        return type(self._real)

    def length(self) -> int:
        return int(self._value.fact(len))

    def attribute(self, name: str) -> Any:
        if name in ("iloc", "iat"):
            return _Indexer(self.trace, lambda key: self._at(key, by_label=False))
        if name in ("loc", "at"):
            return _Indexer(self.trace, lambda key: self._at(key, by_label=True))
        if name == "values" and _is_view(self._real) and type(self._real.values) is np.ndarray:
            return self._value.constant(operator.attrgetter("values"))
        if self._is_frame and name in self._real.columns and not hasattr(type(self._real), name):
            return self.item(name)
        return super().attribute(name)

    def item(self, key: Any) -> Any:
        if not self._is_frame:
            return self._at(key, by_label=True)
        if type(key) not in (str, int):
            return super().item(key)
        return _Table(self._value.constant(operator.itemgetter(key)))

    def _positions(self, key: Any, *, by_label: bool) -> Value:
        index = symbol_of(key)
        if not isinstance(index, Value) or index.is_tensor:
            self.give_up("takes a fixed part or a range of")
        index = index.positions()
        self.trace.parts["rows of a frame"] = None
        self.trace.fewest_samples = max(self.trace.fewest_samples, 8)
        if not by_label:
            return index

        def find(_: Any, table: Any, labels: np.ndarray) -> Any:
            if table.index.dtype.kind != "i" or (found := table.index.get_indexer(labels)).min() < 0:
                raise Unfit("a label is not in the frame's index")
            return found

        return self._value.then(find, np.intp(find(None, self._real, np.array([index.example]))[0]), index)

    def _at(self, key: Any, *, by_label: bool) -> Any:
        if type(key) is tuple and self._is_frame and len(key) == 2:
            row, column = key[0], functions.plain(key[1])
            if by_label and type(column) in (str, int):
                return self.item(column)._at(row, by_label=True)
            if type(column) is int:
                return _Table(self._value.constant(lambda frame: frame.iloc[:, column]))._at(row, by_label=False)
            whole = self._at(row, by_label=by_label)
            part = whole.part(column, by_label=by_label)
            real = (self._real.loc if by_label else self._real.iloc)[symbol_of(row).example, column]
            return part if real.dtype == whole.real.dtype else self.give_up("takes columns of other dtypes from")
        index = self._positions(key, by_label=by_label)
        real = self._real.iloc[index.example]
        if self._is_frame:
            return self._row(index, real)
        if _is_numeric(self._real.dtype):
            return self._value.then(lambda run, series, at: gather.rows(run, series.to_numpy(), at), real, index)
        if type(real) is not str:
            self.give_up("takes something that is no number or text from")
        return self._value.each(lambda _, series, at: series.take(at).tolist(), real, index)

    def _row(self, index: Value, real: Any) -> "_Row":
        columns, dtypes, is_view = self._real.columns, list(self._real.dtypes), _is_view(self._real)
        is_numeric = _is_numeric(real.dtype) and all(map(_is_numeric, dtypes))
        if not is_numeric and real.dtype != object:
            self.give_up("takes a row of extension types from")

        def compute(run: Run, frame: Any, indices: np.ndarray) -> Any:
            if frame.columns is not columns or (not is_numeric and list(frame.dtypes) != dtypes):
                raise Unfit("the frame's columns have changed")
            if is_view and is_numeric:
                return gather.rows(run, frame.to_numpy(), indices)
            return frame.take(indices).to_numpy(None if is_numeric else object)

        self.trace.guards.same(getattr, self._real, "columns")
        return _Row(self._value.then(compute, real.to_numpy(), index), real, dtypes, np.arange(len(real)))


class _Row(Symbol):
    """One row of a frame, or some of its columns."""

    def __init__(self, whole: Value, real: Any, dtypes: list[Any], places: np.ndarray) -> None:
        super().__init__(whole.trace)
        self._whole, self.real, self._dtypes, self._places = whole, real, dtypes, places

    @property
    def title(self) -> str:
        return "a row of a frame"

    def attribute(self, name: str) -> Any:
        if name in ("iloc", "loc"):
            return _Indexer(self.trace, lambda key: self.part(functions.plain(key), by_label=name == "loc"))
        if name == "values":
            return self._values()
        if name == "to_numpy":
            return Method(self.trace, self._to_numpy)
        if name in self.real.index and not hasattr(type(self.real), name):
            return self.part(name, by_label=True)
        return super().attribute(name)

    def _to_numpy(self, dtype: Any = None) -> Value:
        wanted = functions.plain(dtype)
        return self._values() if wanted is None else functions.cast(self._values(), lambda array: array.astype(wanted))

    def _values(self) -> Value:
        places = self._places
        if not all(_is_numeric(self._dtypes[place]) for place in places):
            self.give_up("takes the texts or objects of")
        if np.array_equal(places, np.arange(len(self._dtypes))):
            return self._whole
        return self._whole.then(lambda _, rows: rows[:, places], self.real.to_numpy())

    def item(self, key: Any) -> Any:
        key = functions.plain(key)
        is_by_place = type(key) is slice and not any(isinstance(end, str) for end in (key.start, key.stop))
        if not all(isinstance(name, str) for name in self.real.index) or not (is_by_place or type(key) in (str, list)):
            self.give_up("has a key that may be a label or a place in")
        return self.part(key, by_label=not is_by_place)

    def part(self, key: Any, *, by_label: bool) -> Any:
        numbered = type(self.real)(self._places, self.real.index)
        real, places = ((each.loc if by_label else each.iloc)[key] for each in (self.real, numbered))
        if isinstance(places, type(self.real)):
            return _Row(self._whole, real, self._dtypes, places.to_numpy())
        if _is_numeric(self._dtypes[places]) and isinstance(real, np.generic):
            return self._whole.then(lambda _, rows: rows[:, places].astype(real.dtype, copy=False), real)
        if type(real) is not str:
            self.give_up("takes something that is no number or text from")
        return self._whole.each(lambda _, rows: rows[:, places].tolist(), real)


class Support(Integration):
    def symbol_for(self, trace: Any, thing: Any) -> Any:
        pandas = sys.modules["pandas"]
        if type(thing) not in (pandas.DataFrame, pandas.Series):
            return None
        return _Table(Value(trace, trace.add(Node(lambda _: thing, ())), thing, is_constant=True))
