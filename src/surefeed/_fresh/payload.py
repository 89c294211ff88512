"""A payload: one nameless file with everything that a fresh worker needs, and some descriptors.

The file holds the dump, then the large buffers, which workers map copy-on-write, then the manifest
(a plain pickle of where those are and of the surroundings), then the manifest's size.
"""

import contextlib
import errno
import functools
import importlib
import importlib.machinery
import io
import os
import pickle
import struct
import sys
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from surefeed._base import integrations, memory, processes, system
from surefeed._base.errors import CannotShip, Unshippable
from surefeed._base.integrations import Setting
from surefeed._base.memory import Mapping
from surefeed._base.processes import Received, collector_paused
from surefeed._batches.spec import DatasetSpec
from surefeed._fresh import code, libraries, settings
from surefeed._fresh.code import FrozenGlobals, order_warning
from surefeed._fresh.libraries import step_of
from surefeed._fresh.packer import Packer
from surefeed._fresh.rebuild import received
from surefeed._objects import origins, pickler, reach, tensors
from surefeed._objects.parts import attributes_of
from surefeed._objects.pickler import summarize
from surefeed._transport.messages import Need, Unpacked

TAIL = struct.Struct("<Q")
_ALIGNMENT = 64
# Unpickled objects take several times the room of their pickle.
_OBJECT_GROWTH = 5
_WORTH_CHECKING_BYTES = 16 << 20
_TRIES = 3  # at a dump that another thread disturbs


class Manifest(NamedTuple):
    dump_size: int
    buffers: list[tuple[int, int]]
    flags: bytes  # pickled steps that set libraries' flags
    settings: dict[str, Any] | None = None  # the rest is in a worker's first payload only
    imports: list[str] = []
    own_modules: list[str] = []
    aliases: dict[str, str | None] = {}
    undescribed: list[str] = []  # libraries that the training process has and the server has not
    tracker: int | None = None  # the number of the descriptor of multiprocessing's resource tracker


class Importer(Protocol):
    @property
    def baseline(self) -> libraries.Baseline: ...

    @property
    def string_hash(self) -> int | None:
        """Return what `system.string_hash()` gives in fresh workers."""

    def load(self, modules: set[str]) -> None:
        """Import these in a clean process, and add what is new there to the baseline."""


class Payload:
    def __init__(
        self, content: Any, roots: dict[str, Any], changes: list[Any], remote: bool, known: Any = None
    ) -> None:
        """Raises CannotShip. `seal` must follow."""
        self.remote = remote
        self.cautions: list[str] = []  # of ways in which a worker's copy differs
        patches = [change for change in changes if change.holds_code and change.needs is None]
        self._offers = [change for change in changes if change.needs is not None]
        self.roots = roots | _by_path(patches)
        for tries_left in reversed(range(_TRIES)):
            self._dump = io.BytesIO()
            self.packer = Packer(self._dump, remote=remote, known=known, offers=self._offers)
            # `__main__` is always there, for pickles that the dataset reads to find their classes in.
            main = self.packer.code.namespace(origins.namespace_of(sys.modules["__main__"]))
            parts = [main, *(step_of(change) for change in patches)], content
            try:
                with collector_paused():
                    self.packer.pack(*parts)
                break
            except Exception as error:  # passed on, with the path of the object at fault
                if not (tries_left and _changed_meanwhile(error)):
                    raise self._blame(error, parts) from None
        names = self.packer.code.descriptor_names
        if names and (path := code.raw_descriptor(self.roots, names)):
            raise CannotShip(f"{path} is a raw file descriptor; keep a file object, and use its fileno()")
        if self.packer.code.calls_id and (path := code.keyed_by_id(self.roots)):
            raise CannotShip(f"{path} is keyed by id(), and a copy of an object has another; key it by position")
        if function := self.packer.code.nan_tester:
            raise CannotShip(f"{function} tests for NaN by identity, which a copy of one fails; use isnan or isna")
        self.dump_size = self._dump.tell()
        self.size = self.dump_size + sum(buffer.nbytes for buffer in self.packer.large)
        self.libraries = self.packer.code.libraries

    def _blame(self, error: Exception, parts: Any) -> CannotShip:
        if _changed_meanwhile(error):
            return CannotShip(
                f"something that it holds keeps changing while it is copied ({error}); let the thread that "
                "writes to it finish before the epoch starts"
            )
        trail: list[Any] = []
        tracer = Packer(io.BytesIO(), remote=self.remote, offers=self._offers, trail=trail)
        roots = self.roots | _by_path(filter(self.packer.code.uses, self._offers))
        with contextlib.suppress(Exception):  # it fails again on purpose, to leave its trail
            tracer.pack(*parts)
        if isinstance(error, Unshippable):
            path = reach.path_of(roots, [*trail, error.culprit]) or reach.describe(error.culprit)
            return CannotShip(f"{path} is {error}", error.needs_this_process)
        path = reach.path_of(roots, trail) or next(iter(roots), "it")
        return CannotShip(f"{path} can't be pickled ({summarize(error):.300}); {_cure(roots, path)}")

    def check_fit(self, workers: int) -> None:
        needed = self.size + self.dump_size * _OBJECT_GROWTH * workers
        if needed >= _WORTH_CHECKING_BYTES and not self.remote:
            share = system.memory_bytes()[0] / system.ranks_on_machine()
            if needed > 0.9 * share:
                raise CannotShip(
                    f"a copy of {self._largest()} would take {system.megabytes(needed)} in all, and this rank's "
                    f"share of free memory is {system.megabytes(share)}; keep it in a memory map (numpy.load "
                    'with mmap_mode="r") or in a tensor with share_memory_()'
                )

    def _largest(self) -> str:
        sizes = [
            (thing.nbytes, path)
            for path, thing in reach.walk(self.roots)
            if type(thing) is np.ndarray or (type(thing) is torch.Tensor and thing.layout == torch.strided)
        ]
        return max(sizes)[1] if sizes and max(sizes)[0] > self.size / 10 else "the dataset"

    def seal(self, changes: list[Setting], **surroundings: Any) -> None:
        flags = pickle.dumps([step_of(change) for change in changes if not change.holds_code])
        places, end = [], self.dump_size
        try:
            self._file = memory.shared_file("surefeed-payload")
            memory.write_at(self._file.fd, self._dump.getbuffer(), 0)
            for buffer in self.packer.large:
                start = -(-end // _ALIGNMENT) * _ALIGNMENT
                memory.write_at(self._file.fd, buffer, start)
                places.append((start, buffer.nbytes))
                end = start + buffer.nbytes
            manifest = pickle.dumps(Manifest(self.dump_size, places, flags, **surroundings))
            memory.write_at(self._file.fd, manifest + TAIL.pack(len(manifest)), end)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            raise CannotShip(f"there is no shared memory for a copy of the dataset ({error.strerror})") from None
        finally:
            self.packer.large.clear()
            self._dump = io.BytesIO()

    @property
    def descriptors(self) -> list[int]:
        return [self._file.fd, *self.packer.sent.descriptors]

    def contents(self) -> Any:
        return memory.Mapping(self._file.fd, os.fstat(self._file.fd).st_size, shared=False).array()

    def synced_values(self) -> list[bytes]:
        return [tensors.storage_bytes(storage).tobytes() for storage in self.packer.buffers.synced]

    def explain(self, unpacked: Unpacked) -> CannotShip:
        """Say why a worker could not unpack the payload, from the classes whose code was running then."""
        summary = unpacked.failure.summary if unpacked.failure else ""
        for suspect in unpacked.suspects:
            if found := reach.first(self.roots, lambda thing: type(thing).__name__ == suspect):  # noqa: B023
                break
        else:
            found = reach.first(self.roots, lambda thing: _file_name(thing) in summary)
        path = found[0] if found else "dataset"
        return CannotShip(f"{path} can't be unpickled in a worker ({summary:.300}); create it on first use instead")

    def supplement(self, need: Need) -> "Payload":
        """Return a further payload, for a worker that needs what this one lacks. Raises CannotShip."""
        changes, kind, subject = self.packer.offers, need.kind, need.subject
        code, name = self.packer.code, str(subject)
        content: Any = None
        if kind == "libraries":
            baseline = libraries.Baseline()
            baseline.descriptions = subject
            changes = baseline.changes()
        elif kind == "module":
            content = sys.modules[subject]
        elif kind == "token":
            content = pickler.find_by_name(subject)
        elif kind == "attribute":
            owner, name = self.packer.lent[subject[0]], f"trainer.{subject[1]}"
            content = [getattr(owner, subject[1])] if hasattr(owner, subject[1]) else []
        else:
            values = self._namespaces[subject[0]]
            values = code.frozen.of(values) if code.frozen else values
            content, name = values[subject[1]], f"{values.get('__name__')}.{subject[1]}"
        extra = Payload(content, {name[:200]: content}, changes, self.remote, code)
        if kind == "global" and code.frozen and code.frozen.may_have_changed(content):
            extra.cautions.append(
                f"A worker has fetched the global {name} by a computed name, and so as it is now: what the training "
                "process has changed in it since the epoch's start shows. Name it in the dataset's code."
            )
        extra.seal(changes)
        self._namespaces.update(extra._namespaces)
        self.packer.lent.update(extra.packer.lent)
        return extra

    def close(self) -> None:
        """Do nothing, as the file goes with the last reference to the payload."""

    @functools.cached_property
    def _namespaces(self) -> dict[int, dict[str, Any]]:
        return {token: space.values for token, space in self.packer.code.namespaces.items()}


def _cure(roots: dict[str, Any], path: str) -> str:
    """Return advice for the outermost object of a library on the way to the one that can't be pickled."""
    for where, thing in reach.near(roots):
        kind, package = type(thing), str(type(thing).__module__).partition(".")[0]
        on_the_way = path == where or path.startswith((f"{where}.", f"{where}["))
        if on_the_way and package not in (*sys.stdlib_module_names, "torch") and origins.is_importable(kind):
            home = package if origins.lookup(package, kind.__name__) is kind else kind.__module__
            is_connection = "connect" in kind.__name__.lower() and callable(origins.lookup(package, "connect"))
            maker = f"{package}.connect" if is_connection else f"{home}.{kind.__name__}"
            return f"to have workers, set {where} to surefeed.PerWorker({maker}, ...), with the arguments that made it"
    return "create it with surefeed.PerWorker, on first use, or in worker_init_fn"


def _by_path(changes: Iterable[Setting]) -> dict[str, Any]:
    return {".".join(filter(None, change[:3])): change.value for change in changes}


def _changed_meanwhile(error: Exception) -> bool:
    return type(error) is RuntimeError and str(error).endswith("during iteration")


def _file_name(thing: Any) -> str:
    attributes = attributes_of(thing)
    name = getattr(thing, "name", None) if isinstance(thing, io.FileIO | io.BufferedReader | io.TextIOWrapper) else None
    name = name or attributes.get("filename")
    if name is None and isinstance(getattr(type(thing), "file", None), property):  # a part of a file, as in HDF5
        with contextlib.suppress(AttributeError, ValueError, OSError):
            name = thing.file.filename
    return (os.path.basename(name) if isinstance(name, str) else "") or "\0"


def pack(spec: DatasetSpec, importer: Importer, workers: int, remote: bool = False, may_change: bool = True) -> Payload:
    """Pack the dataset and its surroundings. `may_change` says that this process goes on. Raises CannotShip."""

    def patched(changes: list[Setting]) -> list[Any]:
        wanted = [change for change in changes if change.holds_code and payload.packer.code.uses(change)]
        return [(*change[:3], len(change.value) if change.merge else 0) for change in wanted]

    changes = importer.baseline.changes()
    while True:  # the dump shows which libraries matter, and their patches must go in the dump
        payload = Payload(spec, spec.roots(), changes, remote)
        payload.check_fit(workers)
        baseline, described = importer.baseline, len(importer.baseline.descriptions)
        importer.load(payload.packer.code.libraries)
        if importer.baseline is baseline and len(baseline.descriptions) == described:
            break
        dumped, changes = changes, importer.baseline.changes()
        if patched(changes) == patched(dumped):
            break
    code = payload.packer.code
    if may_change:
        code.frozen = FrozenGlobals(code.namespaces)
    payload.packer.offer(changes)
    if caution := order_warning(payload.roots, code, importer.string_hash == system.string_hash()):
        payload.cautions.append(caution)
    found = settings.capture(code.strings if remote else None)
    tracker = found.get("machine", {}).get("tracker")
    if tracker is not None:  # with its own, a worker would unlink the shared memory that it attaches to
        tracker = payload.packer.sent.enclose(tracker)
    loaded = origins.loaded_modules()
    described_names = importer.baseline.descriptions
    payload.seal(
        changes,
        settings=found,
        imports=sorted(code.libraries & described_names.keys()),
        own_modules=loaded.own,
        aliases=loaded.aliases,
        undescribed=[name for name in loaded.libraries if name not in described_names],
        tracker=tracker,
    )
    return payload


# Describe freshly imported modules, for the training process to compare its own with.


def describe(names: Iterable[str]) -> dict[str, bytes]:
    """Return the pickled fingerprints of the loaded modules among `names`."""
    found = {}
    for name in names:
        try:
            owners = libraries.take_snapshot(sys.modules.get(name)) if libraries.is_watched(name) else {}
            description: dict[str, Any] = {owner: snapshot.fingerprints for owner, snapshot in owners.items()}
            found[name] = pickle.dumps(description)
        except Exception:  # the training process meets the same fault in its own copy, and reports it
            found[name] = pickle.dumps({})
    return found


# In a worker: open payloads, and stand between its imports and the training process's modules.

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
        """Take over the descriptors. All but the first stay open, for the objects that use them."""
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
        for library in integrations.loaded_with_storage():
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
            return _spec_for(name, lambda: processes.ask_trainer("module", name))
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
        if any(map(libraries.is_watched, new)):
            processes.ask_trainer("libraries", describe(sorted(new, key=lambda each: each != name)))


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
    """Return the classes of `self` in an error's frames, innermost first."""
    names, trace = [], error.__traceback__
    while trace:
        owner = trace.tb_frame.f_locals.get("self")
        if owner is not None and not type(owner).__module__.startswith("surefeed"):
            names.append(type(owner).__name__)
        trace = trace.tb_next
    return tuple(reversed(names))
