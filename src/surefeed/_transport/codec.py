"""A batch as a small payload and a list of large buffers.

The payload is a pickle, or, for a flat batch of small tensors, a tuple that needs no pickle of its own.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from surefeed._base import memory
from surefeed._batches import samples
from surefeed._batches.collate import LARGE_BYTES, is_ordinary
from surefeed._pickling import tensors, views
from surefeed._pickling.pickler import WirePickler
from surefeed._pickling.tensors import PickleBuffer
from surefeed._transport.slabs import Slabs

# A longer message could fill the socket, and hold the worker up while the model computes.
_MAX_PAYLOAD_BYTES = 64 * 1024
_FIELD_DEPTH, _MOST_FIELDS = 4, 4


def _flatten(batch: Any, may_have_views: bool) -> tuple[Any, list[Any]] | None:
    kind = type(batch)
    form: Any = kind is list
    if kind is dict:
        form, parts = tuple(batch), batch.values()
        if set(map(type, form)) != {str}:
            return None
    else:
        parts = batch if form else (batch,)
    if len(set(map(id, parts))) < len(parts):  # one tensor in two places must arrive as one
        return None
    if may_have_views and len(parts) > 1 and views.overlapping([p for p in parts if is_ordinary(p)]):
        return None
    flat, size = [], 0
    for part in parts:
        if type(part) is not torch.Tensor or part.__dict__:
            return None
        try:
            array = part.numpy()
        except (TypeError, RuntimeError):  # sparse, on a device, needs grad, or of a dtype that NumPy lacks
            return None
        size += array.nbytes
        if not 0 < array.nbytes < LARGE_BYTES or size > _MAX_PAYLOAD_BYTES or not array.flags.c_contiguous:
            return None
        if not tensors.has_usual_strides(part):
            return None
        flat.append((array.shape, array.dtype.char, PickleBuffer(array)))
    return form, flat


def _fields_of(part: Any, field: tuple[Any, ...] = ()) -> Iterator[tuple[int, Any]]:
    """Yield the address and the field of each array. The items of a long list are taken for one field's samples."""
    if type(part) is np.ndarray or is_ordinary(part):
        yield memory.address_of(part) if type(part) is np.ndarray else part.data_ptr(), field
    held = list(samples.children(part) or ()) if len(field) < _FIELD_DEPTH else []
    for step, child in held:
        yield from _fields_of(child, (*field, None if type(step) is int and len(held) > _MOST_FIELDS else step))


class Encoder:
    def __init__(self, slabs: Slabs, may_have_views: bool) -> None:
        """`may_have_views` is false where default collation has given each tensor memory of its own."""
        self._slabs, self._may_have_views = slabs, may_have_views
        self._large: list[np.ndarray] = []
        self._pickler = WirePickler(self._keep_inline)

    def _keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_BYTES:
            return True
        self._large.append(np.frombuffer(raw, np.uint8))
        return False

    def encode(self, batch: Any) -> tuple[Any, Any]:
        """The `payload` and `buffers` of a Result."""
        if flat := _flatten(batch, self._may_have_views):
            return flat, ()
        large = self._large
        try:
            payload = self._pickler.dumps(batch)
            if self._may_have_views and (shared := views.overlapping(self._pickler.tensors)):
                large.clear()
                payload = self._pickler.dumps(batch, shared)
            if len(payload) > _MAX_PAYLOAD_BYTES:
                large.append(np.frombuffer(payload, np.uint8))
                payload = b""
            places = self._slabs.lend(large, lambda: dict(_fields_of(batch))) if large else ()
            if places is None:  # no shared memory: the slow way, through the socket
                return WirePickler().dumps(batch), ()
            return payload, places
        finally:
            large.clear()
            self._pickler.tensors.clear()


def decode(payload: Any, buffers: Any, wrap: Any = torch.from_numpy, array: Any = np.ndarray) -> Any:
    if type(payload) is tuple:
        form, flat = payload
        parts = [wrap(array(*part)) for part in flat]
        return parts if form is True else parts[0] if form is False else dict(zip(form, parts))
    if payload:
        return pickle.loads(payload, buffers=buffers)
    return pickle.loads(buffers[-1], buffers=buffers[:-1])
