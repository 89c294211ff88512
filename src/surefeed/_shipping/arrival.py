"""In a worker: open parcels, and stand between its imports and the training process's modules."""

import contextlib
import importlib
import importlib.machinery
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._batches.recipe import Recipe
from .._wire import references
from .._wire.memory import Mapping
from . import cargo, rebuild, settings, snapshots
from .parcel import TAIL, Label, collector_paused

_unpacking = threading.RLock()


class Arrived(NamedTuple):
    recipe: Recipe
    generators: list[Any]  # random generators of the dataset's own


class Contents:
    def __init__(self, descriptors: Sequence[int]) -> None:
        """Takes the descriptors. All but the first stay open, for the objects that use them."""
        file, *self._descriptors = descriptors
        self._bytes = Mapping(file, os.fstat(file).st_size, shared=False).array().data
        os.close(file)
        (size,) = TAIL.unpack(self._bytes[-TAIL.size :])
        self.label: Label = pickle.loads(self._bytes[-TAIL.size - size : -TAIL.size])

    def load(self) -> list[Any]:
        buffers = [self._bytes[start : start + size] for start, size in self.label.buffers]
        with _unpacking, collector_paused():
            outer, cargo.arrived = cargo.arrived, self._descriptors
            try:
                pickle.loads(self.label.flags)
                return pickle.loads(self._bytes[: self.label.dump_size], buffers=buffers)  # type: ignore[no-any-return]
            finally:
                cargo.arrived = outer

    def settle(self, defaults: dict[str, str], forward_log: Callable[[str, Any], None]) -> Arrived:
        """Take on the surroundings of the training process, and unpack the dataset in them."""
        label = self.label
        assert label.settings
        for name in label.own_modules:
            if name not in ("__main__", "sitecustomize", "usercustomize"):
                sys.modules.pop(name, None)
        for name, real in label.aliases.items():
            if real is None:
                sys.modules[name] = None  # type: ignore[assignment]
            elif "." not in name and sys.modules.get(name) is not sys.modules.get(real):
                sys.modules.pop(name, None)
        if label.settings.get("machine"):
            sys.path[:] = label.settings["path"]
        for name in label.imports:  # nothing to do in a fork of the server
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        settings.apply(label.settings, defaults, forward_log)
        if label.tracker is not None:
            importlib.import_module("multiprocessing.resource_tracker")._resource_tracker._fd = self._descriptors[
                label.tracker
            ]
        references.on_missing = lambda token: rebuild.ask("token", token)
        sys.meta_path.insert(0, _Finder(label))  # type: ignore[arg-type]
        _, recipe, _, generators = self.load()
        settings.limit_dask()
        return Arrived(recipe, generators)


class _Finder:
    """The user's modules come from the training process, not from disk. A library that only this
    worker has imported gets the changes that the script made to it."""

    def __init__(self, label: Label) -> None:
        self._own = set(label.own_modules)
        self._aliases = label.aliases
        self._undescribed = set(label.undescribed)
        self._inside = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._own:
            return _spec_for(name, lambda: rebuild.ask("module", name))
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
            rebuild.ask("libraries", snapshots.describe(sorted(new, key=lambda each: each != name)))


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
