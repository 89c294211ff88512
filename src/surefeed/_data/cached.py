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
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from surefeed._base import integrations, worker_context
from surefeed._base.arguments import byte_count
from surefeed._base.generator_states import state_check
from surefeed._batches import generators, seeds
from surefeed._data import sources
from surefeed._data.value_store import Usage, ValueStore
from surefeed._introspection import reach
from surefeed._introspection.objects import CONTAINERS, is_atom, is_python_class
from surefeed._pickling.pickler import WirePickler

F = TypeVar("F", bound=Callable[..., Any])
_COUNT = struct.Struct("<q")
_generators: "weakref.WeakKeyDictionary[_Cached, tuple[int, list[Any]]]" = weakref.WeakKeyDictionary()


def _key_bytes(value: Any) -> bytes:
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "iuU":
        return _key_bytes(value.item())
    if isinstance(value, np.generic):
        return b"s" + _key_bytes(np.asarray(value))
    if isinstance(value, (bytes, bytearray)):
        return b"b%d:" % len(value) + value
    if isinstance(value, os.PathLike):
        return b"p" + _key_bytes(os.fspath(value))
    if isinstance(value, enum.Enum):
        return b"e" + _key_bytes((kind.__module__, kind.__qualname__, value.name))
    if kind is slice or kind is range:
        return kind.__name__.encode() + _key_bytes((value.start, value.stop, value.step))
    if is_atom(value):
        return ascii(value).encode() + b"\0"
    if isinstance(value, (tuple, list, dict)):
        return b"%s(%s)" % (
            kind.__name__.encode(),
            b"".join(map(_key_bytes, value.items() if isinstance(value, dict) else value)),
        )
    if kind is torch.Tensor:
        return b"t" + _key_bytes(value.detach().numpy())
    if kind is np.ndarray and not value.dtype.hasobject:
        return _key_bytes((value.shape, str(value.dtype.descr), value.tobytes()))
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

    def _look_up(self, key: bytes) -> tuple[bytes, memoryview | None]:
        """Return the key under which today's result belongs, and that result if it is there.

        Entries are never changed. One whose files have been rewritten leads to another key, made of their new stamps.
        """
        while (entry := self._store.get(key)) is not None:
            changed, result = sources.changed_since(entry)
            if not changed:
                self._store.count(is_hit=True)
                return key, result
            key = hashlib.blake2b(key + changed, digest_size=16).digest()
        self._store.count(is_hit=False)
        return key, None

    def _draws(self) -> tuple[Any, ...]:
        """Return a value that changes with each draw from a global generator, or from one that the function reaches."""
        pid, held = _generators.get(self, (0, []))
        if pid != os.getpid():  # worker_init_fn may have made new ones
            held = [thing for _, thing in reach.near({"": self.__wrapped__}) if generators.is_held(thing)]
            _generators[self] = os.getpid(), held
        return seeds.fingerprint(), *map(state_check, held)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if worker_context.is_checking.get():
            return self.__wrapped__(*arguments, **keywords)
        key = hashlib.blake2b(_key_bytes((arguments, sorted(keywords.items()))), digest_size=16).digest()
        key, found = self._look_up(key)
        if found is not None:
            return _decode(found)
        before = self._draws()
        with sources.noted([*arguments, *keywords.values()]) as files:
            value = self.__wrapped__(*arguments, **keywords)
            parts = _encode(value)
        if self._draws() != before:
            # Where samples are loaded side by side, another may have drawn.
            is_alone = threading.current_thread() is threading.main_thread()
            if is_alone or _encode(self.__wrapped__(*arguments, **keywords)) != parts:
                raise RuntimeError(
                    f"The cached function {self.__name__} draws from a random generator, so its first draw "
                    "would be frozen for all epochs. Cache only the decoding, and apply the augmentation to its result."
                )
        self._store.put(key, [sources.encode(files), *parts])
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
            bytes, or containers of them. It raises `RuntimeError` if it draws from a random generator.
        max_bytes: Memory is taken as it fills. When it is full, what it holds stays.
    """
    if not callable(function):
        raise TypeError(f"cached needs a function, not {function!r:.80}")
    return cast(F, _Cached(function, ValueStore(byte_count("max_bytes", max_bytes))))
