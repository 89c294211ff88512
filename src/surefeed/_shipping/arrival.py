"""In a worker: open payloads, and stand between its imports and the training process's modules."""

import contextlib
import importlib
import importlib.machinery
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from surefeed._base import integrations, worker_context
from surefeed._base.collector import collector_paused
from surefeed._base.memory import Mapping
from surefeed._batches.spec import DatasetSpec
from surefeed._shipping.descriptors import Received, received
from surefeed._shipping.payload import TAIL, Manifest
from surefeed._shipping.process import settings, snapshots
from surefeed._shipping.process.describe import describe

_unpacking = threading.RLock()


class _Unpickler(pickle.Unpickler):
    received: Received

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda: self.received) if found is received else found


class _Reader:
    """A file over bytes that copies no more than is asked for."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def read(self, size: int) -> bytes:
        part, self._rest = self._rest[:size], self._rest[size:]
        return part.tobytes()

    def readline(self) -> bytes:
        return self.read(self._rest[:4096].tobytes().index(b"\n") + 1)


class Contents:
    def __init__(self, descriptors: Sequence[int]) -> None:
        """Takes the descriptors. All but the first stay open, for the objects that use them."""
        file, *self._descriptors = descriptors
        self._bytes = Mapping(file, os.fstat(file).st_size, shared=False).array().data
        os.close(file)
        (size,) = TAIL.unpack(self._bytes[-TAIL.size :])
        self.manifest: Manifest = pickle.loads(self._bytes[-TAIL.size - size : -TAIL.size])

    def load(self, received: Received) -> list[Any]:
        buffers = [self._bytes[start : start + size] for start, size in self.manifest.buffers]
        unpickler = _Unpickler(_Reader(self._bytes[: self.manifest.dump_size]), buffers=buffers)
        unpickler.received = received
        with _unpacking, collector_paused():
            outer, received.descriptors = received.descriptors, self._descriptors
            try:
                pickle.loads(self.manifest.flags)
                return list(unpickler.load())
            finally:
                received.descriptors = outer

    def settle(
        self, defaults: dict[str, str], received: Received, forward_log: Callable[[str, Any], None]
    ) -> DatasetSpec:
        """Take on the surroundings of the training process, and unpack the dataset in them."""
        manifest = self.manifest
        assert manifest.settings
        for name in manifest.own_modules:
            if name not in ("__main__", "sitecustomize", "usercustomize"):
                sys.modules.pop(name, None)
        for name, real in manifest.aliases.items():
            if real is None:
                sys.modules[name] = None  # type: ignore[assignment]
            elif "." not in name and sys.modules.get(name) is not sys.modules.get(real):
                sys.modules.pop(name, None)
        if manifest.settings.get("machine"):
            sys.path[:] = manifest.settings["path"]
        for name in manifest.imports:  # nothing to do in a fork of the server
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        settings.apply(manifest.settings, defaults, forward_log)
        if manifest.tracker is not None:
            tracker = importlib.import_module("multiprocessing.resource_tracker")._resource_tracker
            tracker._fd = self._descriptors[manifest.tracker]
        sys.meta_path.insert(0, _Finder(manifest))  # type: ignore[arg-type]
        spec: DatasetSpec = self.load(received)[1]
        for library in integrations.loaded():
            library.after_arrival()
        return spec


class _Finder:
    """The user's modules come from the training process, not from disk. A library that only this
    worker has imported gets the changes that the script made to it."""

    def __init__(self, manifest: Manifest) -> None:
        self._own = set(manifest.own_modules)
        self._aliases = manifest.aliases
        self._undescribed = set(manifest.undescribed)
        self._inside = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._own:
            return _spec_for(name, lambda: worker_context.ask("module", name))
        if real := self._aliases.get(name):  # within a package, the library's own file may make the alias
            usual = "." in name and _usual_spec(name, path, target)
            return usual or _spec_for(name, lambda: importlib.import_module(real))
        if name not in self._undescribed or getattr(self._inside, "importing", False):
            return None
        spec = _usual_spec(name, path, target)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _LibraryLoader(spec.loader, self)
        return spec

    def run_import(self, name: str, execute: Callable[[], None]) -> None:
        self._inside.importing = True
        try:
            execute()
        finally:
            self._inside.importing = False
        new = self._undescribed & sys.modules.keys()
        self._undescribed -= new
        if any(map(snapshots.is_watched, new)):
            worker_context.ask("libraries", describe(sorted(new, key=lambda each: each != name)))


def _usual_spec(name: str, path: Any, target: Any) -> Any:
    finders = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)


def _spec_for(name: str, obtain: Callable[[], Any]) -> Any:
    class Loader:
        def create_module(self, spec: Any) -> None:
            return None

        def exec_module(self, module: types.ModuleType) -> None:
            sys.modules[name] = obtain()

    return importlib.machinery.ModuleSpec(name, Loader())  # type: ignore[arg-type]


class _LibraryLoader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._finder.run_import(name, lambda: self._loader.exec_module(module))


def suspects_of(error: BaseException) -> tuple[str, ...]:
    """The classes of `self` in an error's frames, innermost first."""
    names, trace = [], error.__traceback__
    while trace:
        owner = trace.tb_frame.f_locals.get("self")
        if owner is not None and not type(owner).__module__.startswith("surefeed"):
            names.append(type(owner).__name__)
        trace = trace.tb_next
    return tuple(reversed(names))
