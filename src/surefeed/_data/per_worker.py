"""PerWorker: a handle that each process and thread opens for itself."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from surefeed._base.processes import collector_paused

H = TypeVar("H")


class PerWorker(Generic[H]):
    """Stands in for `open(*args, **kwargs)`, and calls that on first use in each process and thread.

    Use it for a reader that can be neither forked nor pickled:
    `self.video = PerWorker(decord.VideoReader, path)`. Attributes, indexing, `len`, `in`, iteration
    and calls go to the real handle. No two threads share one, so it is safe under `concurrency`.
    """

    __slots__ = ("__weakref__", "_surefeed_handles", "_surefeed_open")
    __surefeed_opaque__ = True  # the training process's own handle is no evidence against a fork
    _surefeed_handles: dict[tuple[int, int], H]
    _surefeed_open: "functools.partial[H]"

    def __init__(self, open: Callable[..., H], /, *args: Any, **kwargs: Any) -> None:
        if not callable(open):
            raise TypeError(
                f"PerWorker needs what opens the handle, and its arguments, as in PerWorker(h5py.File, path), not "
                f"{open!r:.80}"
            )
        object.__setattr__(self, "_surefeed_open", functools.partial(open, *args, **kwargs))
        # Those of other processes stay here, unused: closing one in a fork could wait for a thread that is gone.
        object.__setattr__(self, "_surefeed_handles", {})

    def get(self, *args: Any, **kwargs: Any) -> Any:
        """Return this thread's real handle. With arguments, return the result of the handle's own `get`."""
        handles, key = self._surefeed_handles, (os.getpid(), threading.get_ident())
        if key not in handles:
            with collector_paused():
                living = set(sys._current_frames())
            for ended in [each for each in list(handles) if each[0] == key[0] and each[1] not in living]:
                handles.pop(ended, None)
            handles[key] = self._surefeed_open()
        handle: Any = handles[key]
        return handle.get(*args, **kwargs) if args or kwargs else handle

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_surefeed_")):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "__orig_class__":
            raise AttributeError(
                f"Setting {name!r} would reach one worker's handle only. Set it in the function that PerWorker is "
                f"given."
            )

    def __getitem__(self, key: Any) -> Any:
        return self.get()[key]

    def __len__(self) -> int:
        return len(self.get())

    def __bool__(self) -> bool:
        return bool(self.get())

    def __contains__(self, item: Any) -> bool:
        return item in self.get()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.get())

    def __next__(self) -> Any:
        return next(self.get())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(self), (self._surefeed_open,)

    def __repr__(self) -> str:
        return f"PerWorker({repr(self._surefeed_open).partition('(')[2]}"
