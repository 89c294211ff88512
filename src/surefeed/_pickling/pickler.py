"""The pickler for what passes between running processes: batches, keys, states, exceptions."""

import collections
import copyreg
import functools
import io
import pickle
import types
from collections.abc import Callable, Hashable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from surefeed._base import torch_internals
from surefeed._introspection import origins
from surefeed._pickling import faithful, references, tensors


class WirePickler(cloudpickle.Pickler):
    """Reusable. With `lend`, the script's own classes get tokens for the other side to resolve."""

    # Connections, bound methods and the like travel as they would through a multiprocessing queue.
    dispatch_table = collections.ChainMap(
        *cloudpickle.Pickler.dispatch_table.maps,
        getattr(ForkingPickler, "_extra_reducers", {}),
        copyreg.dispatch_table,  # type: ignore[attr-defined]
    )

    def __init__(
        self,
        buffer_callback: Callable[[Any], bool] | None = None,
        *,
        lend: bool = False,
        file: io.BytesIO | None = None,
    ) -> None:
        self._file = io.BytesIO() if file is None else file
        self._lend = lend
        self.lent: dict[str, Any] = {}  # by token
        self.tensors: list[torch.Tensor] = []  # those of the latest dump
        self._views: dict[int, Any] = {}
        super().__init__(self._file, protocol=5, buffer_callback=buffer_callback)

    def dumps(self, thing: Any, views: dict[int, Any] | None = None) -> bytes:
        """`views` has a reduction for each tensor that shares memory with another, by its id."""
        self.tensors, self._views = [], views or {}
        try:
            pickle.Pickler.dump(self, thing)
            return self._file.getvalue()
        finally:
            self._views = {}
            self.clear_memo()
            self._file.seek(0)
            self._file.truncate()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            return self._views.get(id(thing)) or tensors.reduce_values(thing)
        if thing is tensors.from_code:
            return NotImplemented
        if isinstance(thing, (type, types.FunctionType)):
            token = references.token_of(thing) or references.token_if_inherited(thing)
            if self._lend and (thing.__module__ == "__main__" or "<" in thing.__qualname__):
                token = references.register(thing)
                self.lent[token] = thing
            return (references.resolve, (token,)) if token else super().reducer_override(thing)
        if isinstance(thing, torch.TypedStorage):
            return torch_internals.typed, (torch_internals.untyped(thing), thing.dtype)
        if isinstance(thing, torch.UntypedStorage) and thing.device.type == "cpu":
            return tensors.storage_over, (tensors.PickleBuffer(tensors.storage_bytes(thing)),)
        kind: Any = type(thing)
        reducer = _reducer_for(kind) if isinstance(kind, Hashable) else None
        return reducer(thing) if reducer else NotImplemented


@functools.lru_cache(maxsize=256)
def _reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return faithful.reducer_for(kind, origins.holds_own_code)


def dumps(thing: Any, *, lend: bool = False) -> bytes:
    return WirePickler(lend=lend).dumps(thing)


class ValueCodec:
    """Pickles values that are kept for other processes. Whoever gets a copy of it can unpickle them."""

    def __init__(self, lent: dict[str, Any] | None = None) -> None:
        self._lent = lent or {}
        for token, thing in self._lent.items():
            references.register(thing, token)
        self._pickler = WirePickler(lend=True)

    def dumps(self, value: Any) -> bytes:
        data = self._pickler.dumps(value)
        self._lent.update(self._pickler.lent)
        return data

    def __reduce__(self) -> Any:
        return ValueCodec, (self._lent,)
