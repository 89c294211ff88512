"""cached: keep the results of the deterministic part of loading, once for all workers."""

import enum
import functools
import hashlib
import itertools
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._base.arguments import byte_count
from surefeed._batches import seeds
from surefeed._data.value_store import Usage, ValueStore
from surefeed._introspection.objects import CONTAINERS, is_atom, is_python_class
from surefeed._pickling.pickler import WirePickler

F = TypeVar("F", bound=Callable[..., Any])
_COUNT = struct.Struct("<q")


def _key_bytes(value: Any) -> bytes:
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "iuU":
        return _key_bytes(value.item())
    if isinstance(value, (bytes, bytearray)):
        return b"b%d:" % len(value) + value
    if is_atom(value) or isinstance(value, (os.PathLike, enum.Enum, slice, range, np.generic)):
        return ascii(value if not isinstance(value, os.PathLike) else (os.fspath(value), ...)).encode() + b"\0"
    if isinstance(value, (tuple, list, dict)):
        return b"%s(%s)" % (
            kind.__name__.encode(),
            b"".join(map(_key_bytes, value.items() if isinstance(value, dict) else value)),
        )
    if kind is torch.Tensor:
        return b"t" + _key_bytes(value.detach().numpy())
    if kind is np.ndarray and not value.dtype.hasobject:
        return _key_bytes((value.shape, value.dtype.str, value.tobytes()))
    raise TypeError(
        f"A cached function can't tell one {kind.__name__} from another. Give it paths, numbers, strings, bytes, "
        "arrays, or containers of those. To cache a method, wrap the bound one: self.load = cached(self.load, ...)."
    )


class _Pickler(WirePickler):
    """A picture's pixels are read straight from the store. All else is copied out of it by pickle."""

    def __init__(self) -> None:
        self.apart: list[bytes] = []
        super().__init__(functools.partial(_keep_inline, self.apart), lend=True)

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is np.ndarray and not thing.flags.writeable:
            return thing.copy("K").__reduce_ex__(5)
        for library in integrations.loaded() if is_python_class(type(thing)) and not callable(thing) else ():
            if reduced := library.reduce_for_cache(thing):
                return reduced
        return super().reducer_override(thing)


def _keep_inline(apart: list[bytes], buffer: pickle.PickleBuffer) -> bool:
    owner = buffer.raw().obj
    if type(owner) is bytes:
        apart.append(owner)
    return type(owner) is not bytes


def _encode(value: Any) -> list[bytes]:
    pickler = _Pickler()
    parts = [pickler.dumps(value), *pickler.apart]
    return [struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts)), *parts]


def _decode(data: memoryview) -> Any:
    (count,) = _COUNT.unpack_from(data)
    ends = list(itertools.accumulate(struct.unpack_from(f"<{count}q", data, 8), initial=8 * (count + 1)))
    main, *apart = (data[start:end].toreadonly() for start, end in itertools.pairwise(ends))
    return pickle.loads(main, buffers=apart)


class _Cached:
    __surefeed_cache__ = True

    def __init__(self, function: Callable[..., Any], store: ValueStore) -> None:
        self.__wrapped__, self._store = function, store
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def usage(self) -> Usage:
        return self._store.usage()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        key = hashlib.blake2b(_key_bytes((arguments, sorted(keywords.items()))), digest_size=16).digest()
        if (found := self._store.get(key)) is not None:
            return _decode(found)
        before = seeds.fingerprint()
        value = self.__wrapped__(*arguments, **keywords)
        parts = _encode(value)
        if seeds.fingerprint() != before:
            # Where samples are loaded side by side, another may have drawn.
            is_alone = threading.current_thread() is threading.main_thread()
            if is_alone or _encode(self.__wrapped__(*arguments, **keywords)) != parts:
                raise RuntimeError(
                    f"The cached function {self.__name__} draws from a global random generator, so its first draw "
                    "would be frozen for all epochs. Cache only the decoding, and apply the augmentation to its result."
                )
        self._store.put(key, parts)
        is_callers_own = len(parts) == 3 and not isinstance(value, CONTAINERS) and sys.getrefcount(value) <= 2
        return value if is_callers_own else pickle.loads(parts[1], buffers=parts[2:])

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"


def cached(function: F, *, max_bytes: int) -> F:
    """Keep a function's results in memory that all workers share, across epochs.

    Wrap the deterministic part of loading, before the workers start:
    `ImageFolder(root, loader=cached(default_loader, max_bytes=8 << 30), transform=augment)`.
    Each call gives a value that the caller may change freely.

    Args:
        function: Takes paths, numbers, strings, bytes or arrays. It gives Pillow pictures, arrays, tensors,
            bytes, or containers of them. It raises `RuntimeError` if it draws from a global random generator.
        max_bytes: Memory is taken as it fills. When it is full, what it holds stays.
    """
    if not callable(function):
        raise TypeError(f"cached needs a function, not {function!r:.80}")
    return cast(F, _Cached(function, ValueStore(byte_count("max_bytes", max_bytes))))
