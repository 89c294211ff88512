"""What speaks against a fork beforehand. It only saves a failed try: the guard is what makes a fork safe."""

import io
import sys
import threading
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from surefeed._base import integrations
from surefeed._batches.spec import DatasetSpec
from surefeed._introspection import origins, reach
from surefeed._introspection.objects import CONTAINERS


class Evidence(NamedTuple):
    """Each text names an attribute and what it is."""

    for_fresh: str | None = None  # it breaks in a fork, and a fresh worker can make it anew
    for_none: str | None = None  # workers would each get a part or a copy of what it gives, in silence
    fragile: str | None = None  # it can't be shipped, and fails in a fork if it is used
    shares_memory: bool = False  # the loop may steer the dataset while workers run
    is_consumed: bool = False  # what one process reads from it, no other gets


def _is(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and base in kind.__mro__


def _wants_fresh(thing: Any, kind: type) -> bool:
    if issubclass(kind, types.ModuleType):
        return integrations.library_of(origins.namespace_of(thing).get("__name__", "")).breaks_under_fork
    if _is(kind, "concurrent.futures.thread", "ThreadPoolExecutor"):
        return bool(thing._threads) and not thing._shutdown
    if _is(kind, "concurrent.futures.process", "ProcessPoolExecutor"):
        return bool(thing._processes)
    if _is(kind, "multiprocessing.pool", "Pool"):
        return True
    module = thing.__module__ if kind is types.FunctionType else kind.__module__
    return integrations.library_of(str(module)).breaks_under_fork


def _is_fragile(thing: Any, kind: type) -> bool:
    if issubclass(kind, torch.Tensor):
        return not (thing.is_cpu or thing.is_meta)
    held = ("threading", "Thread"), ("socket", "socket"), ("subprocess", "Popen"), ("asyncio", "AbstractEventLoop")
    return _is_thread_queue(kind) or any(_is(kind, module, name) for module, name in held)


def _is_thread_queue(kind: type) -> bool:
    return _is(kind, "queue", "Queue") or _is(kind, "queue", "SimpleQueue")


def _is_read_once(thing: Any, kind: type, is_stream: bool) -> bool:
    if kind in (io.FileIO, io.BufferedReader, io.TextIOWrapper) and not thing.closed and thing.readable():
        return not thing.seekable() and (is_stream or thing not in (sys.stdin, sys.__stdin__))
    return is_stream and _is_thread_queue(kind) and threading.active_count() > 1


def _is_shared(thing: Any, kind: type) -> bool:
    if issubclass(kind, torch.Tensor):
        return bool(thing.layout == torch.strided and not thing.is_nested and thing.is_cpu and thing.is_shared())
    if issubclass(kind, np.ndarray):
        root = thing
        while isinstance(root, np.ndarray):
            root = root.base
        return root is not None and thing.flags.writeable and (not isinstance(root, torch.Tensor) or root.is_shared())
    modules = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    return not {"multiprocessing", "mmap", "_ctypes"}.isdisjoint(modules)


def gather(spec: DatasetSpec) -> Evidence:
    found: dict[str, Any] = {}
    is_stream = isinstance(spec.dataset, IterableDataset)
    for path, thing in reach.near(spec.roots()):
        kind = type(thing)
        if kind in CONTAINERS or issubclass(kind, type):
            continue
        name = getattr(thing, "__name__", "") if issubclass(kind, types.ModuleType) else reach.describe(thing)
        if _wants_fresh(thing, kind):
            found.setdefault("for_fresh", f"{path} ({name})")
        elif _is_read_once(thing, kind, is_stream):
            found.setdefault("for_none", f"{path} ({name})")
        elif _is_fragile(thing, kind):
            found.setdefault("fragile", f"{path} ({name})")
        elif _is_shared(thing, kind):
            found["shares_memory"] = True
            found["is_consumed"] = found.get("is_consumed") or str(kind.__module__).startswith("multiprocessing")
    return Evidence(**found)
