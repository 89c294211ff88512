"""A parcel: one nameless file with everything that a fresh worker needs, and some descriptors.

The file holds the dump, then the large buffers, which workers map copy-on-write, then the label
(a plain pickle of where those are and of the surroundings), then the label's size.
"""

import contextlib
import errno
import functools
import gc
import io
import os
import pickle
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from .. import _system
from .._batches.recipe import Recipe
from .._wire import memory, references, tensors
from .._wire.failures import summarize
from . import blame, libraries, origins, settings, unordered
from .changes import Change
from .packer import Packer
from .steps import CannotShip, Unshippable

TAIL = struct.Struct("<Q")
_ALIGNMENT = 64
# Unpickled objects take several times the room of their pickle.
_OBJECT_GROWTH = 5
# From here on, one unpickle that workers inherit beats one for each.
_TEMPLATE_BYTES = 1 << 20
_WORTH_CHECKING_BYTES = 16 << 20
_TRIES = 3  # at a dump that another thread disturbs


class Label(NamedTuple):
    dump_size: int
    buffers: list[tuple[int, int]]
    flags: bytes  # pickled steps that set libraries' flags
    settings: dict[str, Any] | None = None  # the rest is in a worker's first parcel only
    imports: list[str] = []
    own_modules: list[str] = []
    aliases: dict[str, str | None] = {}
    undescribed: list[str] = []  # libraries that the training process has and the server has not
    tracker: int | None = None  # the number of the descriptor of multiprocessing's resource tracker


class Importer(Protocol):
    @property
    def baseline(self) -> libraries.Baseline: ...

    def load(self, modules: set[str]) -> None:
        """Import these in a clean process, and add what is new there to the baseline."""


def roots_of(recipe: Recipe) -> dict[str, Any]:
    return {"dataset": recipe.dataset, "collate_fn": recipe.collate_fn, "worker_init_fn": recipe.worker_init_fn}


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A million new objects would set off collection after collection."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Parcel:
    def __init__(
        self, payload: Any, roots: dict[str, Any], changes: list[Any], remote: bool, known: Any = None
    ) -> None:
        """Raises CannotShip. `seal` must follow."""
        self.remote = remote
        patches = [change for change in changes if change.holds_code and change.needs is None]
        self._offers = [change for change in changes if change.needs is not None]
        self._roots = roots | _by_path(patches)
        for tries_left in reversed(range(_TRIES)):
            self._dump = io.BytesIO()
            self.packer = Packer(self._dump, remote=remote, known=known)
            self.packer.offers = self._offers
            # `__main__` is always there, for pickles that the dataset reads to find their classes in.
            main = self.packer.code.namespace(origins.namespace_of(sys.modules["__main__"]))
            parts = [main, *(change.step() for change in patches)], payload
            try:
                with collector_paused():
                    self.packer.pack(*parts)
                break
            except Exception as error:
                if not (tries_left and _changed_meanwhile(error)):
                    raise self._blame(error, parts) from None
        names = self.packer.code.descriptor_names
        if names and (path := blame.raw_descriptor(self._roots, names)):
            raise CannotShip(f"{path} is a raw file descriptor; keep a file object, and use its fileno()")
        if self.packer.code.calls_id and (path := unordered.keyed_by_id(self._roots)):
            raise CannotShip(f"{path} is keyed by id(), and a copy of an object has another; key it by position")
        if function := self.packer.code.nan_tester:
            raise CannotShip(f"{function} tests for NaN by identity, which a copy of one fails; use isnan or isna")
        self.dump_size = self._dump.tell()
        self.size = self.dump_size + sum(buffer.nbytes for buffer in self.packer.large)
        self.wants_template = self.dump_size >= _TEMPLATE_BYTES and not self.packer.cargo.reopens

    def _blame(self, error: Exception, parts: Any) -> CannotShip:
        if _changed_meanwhile(error):
            return CannotShip(
                f"something that it holds keeps changing while it is copied ({error}); let the thread that "
                "writes to it finish before the epoch starts"
            )
        tracer = Packer(io.BytesIO(), remote=self.remote)
        trail: list[Any] = []
        tracer.trail, tracer.offers = trail, self._offers
        roots = self._roots | _by_path(filter(self.packer.code.uses, self._offers))
        with contextlib.suppress(Exception):
            tracer.pack(*parts)
        if isinstance(error, Unshippable):
            path = blame.path_of(roots, [*trail, error.culprit]) or blame.describe(error.culprit)
            return CannotShip(f"{path} is {error}", error.needs_this_process)
        path = blame.path_of(roots, trail) or next(iter(roots), "it")
        return CannotShip(
            f"{path} can't be pickled ({summarize(error):.300}); create it on first use, or in worker_init_fn"
        )

    def check_fit(self, workers: int) -> None:
        copies = 1 if self.wants_template else workers
        needed = self.size + self.dump_size * _OBJECT_GROWTH * copies
        if needed >= _WORTH_CHECKING_BYTES and not self.remote:
            share = _system.memory_bytes()[0] / _system.ranks_on_machine()
            if needed > 0.9 * share:
                raise CannotShip(
                    f"a copy of {self._largest()} would take {_system.megabytes(needed)} in all, and this rank's "
                    f"share of free memory is {_system.megabytes(share)}; keep it in a memory map (numpy.load "
                    'with mmap_mode="r") or in a tensor with share_memory_()'
                )

    def _largest(self) -> str:
        sizes = [
            (thing.nbytes, path)
            for path, thing in blame.walk(self._roots)
            if type(thing) is np.ndarray or (type(thing) is torch.Tensor and thing.layout == torch.strided)
        ]
        return max(sizes)[1] if sizes and max(sizes)[0] > self.size / 10 else "the dataset"

    def seal(self, changes: list[Change], **surroundings: Any) -> None:
        flags = pickle.dumps([change.step() for change in changes if not change.holds_code])
        places, end = [], self.dump_size
        try:
            self._file = memory.shared_file("surefeed-parcel")
            memory.write_at(self._file.fd, self._dump.getbuffer(), 0)
            for buffer in self.packer.large:
                start = -(-end // _ALIGNMENT) * _ALIGNMENT
                memory.write_at(self._file.fd, buffer, start)
                places.append((start, buffer.nbytes))
                end = start + buffer.nbytes
            label = pickle.dumps(Label(self.dump_size, places, flags, **surroundings))
            memory.write_at(self._file.fd, label + TAIL.pack(len(label)), end)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            raise CannotShip(f"there is no shared memory for a copy of the dataset ({error.strerror})") from None
        finally:
            self.packer.large.clear()
            self._dump = io.BytesIO()

    @property
    def descriptors(self) -> list[int]:
        return [self._file.fd, *self.packer.cargo.descriptors]

    def contents(self) -> Any:
        return memory.Mapping(self._file.fd, os.fstat(self._file.fd).st_size, shared=False).array()

    def order_warning(self, shares_secret: bool) -> str | None:
        """`shares_secret`: workers hash strings as this process does."""
        return unordered.order_warning(self._roots, self.packer.code, shares_secret)

    def synced_values(self) -> list[bytes]:
        return [tensors.storage_bytes(storage).tobytes() for storage in self.packer.buffers.synced]

    def explain(self, summary: str, suspects: tuple[str, ...]) -> CannotShip:
        """Why a worker could not unpack it, from the classes whose code was running then."""
        for suspect in suspects:
            if found := blame.first(self._roots, lambda thing: type(thing).__name__ == suspect):  # noqa: B023
                break
        else:
            found = blame.first(self._roots, lambda thing: _file_name(thing) in summary)
        path = found[0] if found else "dataset"
        return CannotShip(f"{path} can't be unpickled in a worker ({summary:.300}); create it on first use instead")

    def supplement(self, kind: str, subject: Any) -> "Parcel":
        """A further parcel, for a worker that needs what this one lacks. Raises CannotShip."""
        changes = self.packer.offers
        code, name = self.packer.code, str(subject)
        payload: Any = None
        if kind == "libraries":
            baseline = libraries.Baseline()
            baseline.descriptions = subject
            changes = baseline.changes()
        elif kind == "module":
            payload = sys.modules[subject]
        elif kind == "token":
            payload = references.find(subject)
        elif kind == "attribute":
            owner, name = self.packer.lent[subject[0]], f"trainer.{subject[1]}"
            payload = [getattr(owner, subject[1])] if hasattr(owner, subject[1]) else []
        else:
            values = self._namespaces[subject[0]]
            payload, name = values[subject[1]], f"{values.get('__name__')}.{subject[1]}"
        extra = Parcel(payload, {name[:200]: payload}, changes, self.remote, code)
        extra.seal(changes)
        self._namespaces.update(extra._namespaces)
        self.packer.lent.update(extra.packer.lent)
        return extra

    @functools.cached_property
    def _namespaces(self) -> dict[int, dict[str, Any]]:
        return {token: space.values for token, space in self.packer.code.namespaces.items()}


def _by_path(changes: Iterable[Change]) -> dict[str, Any]:
    return {".".join(filter(None, change[:3])): change.value for change in changes}


def _changed_meanwhile(error: Exception) -> bool:
    return type(error) is RuntimeError and str(error).endswith("during iteration")


def _file_name(thing: Any) -> str:
    with contextlib.suppress(Exception):
        if isinstance(thing, io.IOBase) or type(thing).__module__.startswith(("numpy", "h5py")):
            handle = getattr(thing, "file", thing)
            return os.path.basename(getattr(handle, "filename", None) or handle.name) or "\0"  # type: ignore[union-attr]
    return "\0"


def pack(recipe: Recipe, importer: Importer, workers: int, remote: bool = False) -> Parcel:
    """The recipe and its surroundings, as they are now. Raises CannotShip."""

    def patched(changes: list[Change]) -> list[Any]:
        wanted = [change for change in changes if change.holds_code and parcel.packer.code.uses(change)]
        return [(*change[:3], len(change.value) if change.merge else 0) for change in wanted]

    changes = importer.baseline.changes()
    while True:  # the dump shows which libraries matter, and their patches must go in the dump
        parcel = Parcel(recipe, roots_of(recipe), changes, remote)
        parcel.check_fit(workers)
        baseline, described = importer.baseline, len(importer.baseline.descriptions)
        importer.load(parcel.packer.code.libraries)
        if importer.baseline is baseline and len(baseline.descriptions) == described:
            break
        dumped, changes = changes, importer.baseline.changes()
        if patched(changes) == patched(dumped):
            break
    code = parcel.packer.code
    parcel.packer.offers = [change for change in changes if not code.uses(change)]  # for later parcels
    found = settings.capture(code.strings if remote else None)
    tracker = found.get("machine", {}).get("tracker")
    if tracker is not None:  # with its own, a worker would unlink the shared memory that it attaches to
        tracker = parcel.packer.cargo.enclose(tracker)
    loaded = origins.loaded_modules()
    described_names = importer.baseline.descriptions
    parcel.seal(
        changes,
        settings=found,
        imports=sorted(code.libraries & described_names.keys()),
        own_modules=loaded.own,
        aliases=loaded.aliases,
        undescribed=[name for name in loaded.libraries if name not in described_names],
        tracker=tracker,
    )
    return parcel
