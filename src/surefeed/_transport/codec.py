"""A batch as a small pickle and a list of large buffers."""

import pickle
from typing import Any

import numpy as np

from .._batches.collate import LARGE_BYTES
from .._wire.pickler import WirePickler
from .slabs import Slabs

# A longer message could fill the socket, and hold the worker up while the model computes.
_MAX_PAYLOAD_BYTES = 64 * 1024


class Encoder:
    def __init__(self, slabs: Slabs) -> None:
        self._slabs = slabs
        self._large: list[np.ndarray] = []
        self._pickler = WirePickler(self._keep_inline)

    def _keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_BYTES:
            return True
        self._large.append(np.frombuffer(raw, np.uint8))
        return False

    def encode(self, batch: Any, digest: Any = None) -> tuple[bytes, Any]:
        """The `payload` and `buffers` of a Result. All of their bytes go to `digest.update`."""
        large = self._large
        try:
            payload = self._pickler.dumps(batch)
            if digest is not None:
                for part in (payload, *large):
                    digest.update(part)
            if len(payload) > _MAX_PAYLOAD_BYTES:
                large.append(np.frombuffer(payload, np.uint8))
                payload = b""
            places = self._slabs.lend(large) if large else ()
            if places is None:  # no shared memory: the slow way, through the socket
                return WirePickler().dumps(batch), ()
            return payload, places
        finally:
            large.clear()


def decode(payload: bytes, buffers: Any) -> Any:
    if payload:
        return pickle.loads(payload, buffers=buffers)
    return pickle.loads(buffers[-1], buffers=buffers[:-1])
