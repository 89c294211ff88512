"""What the core asks about outside libraries, without naming one. `surefeed._integrations` has the answers."""

import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple


class Library(NamedTuple):
    """What the core knows about one outside library."""

    support: "Callable[[], Integration] | None" = None  # called only once the library has been imported
    storage: "Callable[[], Integration] | None" = None  # likewise, but only for fresh workers and for ArrayDataset
    crashes_in_fork: bool = False  # a dataset that holds one of its objects gets fresh workers at once
    never_own: bool = False  # imported by name even from an editable install: that does more than define names


class Setting(NamedTuple):
    """A value that a fresh worker puts in a library.

    A name that ends in "()" is called with the value, or, with `merge`, with its items as keywords.
    One that ends in "=" is assigned.
    """

    module: str
    owner: str  # a class or settings object in the module, or "" for the module itself
    name: str
    value: Any
    merge: bool = False  # the value is entries to add to a table
    holds_code: bool = False  # it must travel in the dataset's own dump
    needs: str | type | None = None  # it travels only with code that uses this name, or with this class


# (module, class, reducer). A reducer gets the object and the `Packer`, and returns what `__reduce__` would.
Handle = tuple[str, str, Callable[[Any, Any], Any]]


class Integration:
    """Each method's default means "nothing special". It is made only once its library has been imported."""

    # Shipping to fresh workers.

    whole_tables: tuple[str, ...] = ()  # "module:name" of registries that work only with all of their entries

    def handles(self) -> Iterable[Handle]:
        return ()

    def faithful_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        """Return a reducer for a class whose own pickle loses something, in a dataset or in a batch."""
        return None

    def settings(self) -> Iterable[Setting]:
        """Return the settings that a comparison of the library's globals can't see."""
        return ()

    def singletons(self) -> dict[int, Any]:
        """Return reductions, by id, of objects that every process has one of."""
        return {}

    def travels_with(self, module: types.ModuleType) -> list[Any]:
        """Return what to ship along with a module that code names. May raise `Unshippable`."""
        return []

    def check_copy(self, thing: Any, names: Collection[str]) -> None:
        """Raise `Unshippable` if code that uses these names would miss what the object's pickle drops."""

    def stays_behind(self, kind: type) -> bool:
        """Say whether instances belong to training, so that a dataset which points at one does not hold it."""
        return False

    def is_training_method(self, kind: type, name: str) -> bool:
        """Say whether workers seldom call this method, so that its globals should not travel unasked."""
        return False

    def after_arrival(self) -> None:
        """Prepare the library in a fresh worker, once the dataset is there."""

    # Batches and streams.

    def collate_functions(self) -> dict[Any, Callable[..., Any]]:
        """Return entries for torch's table of collate functions."""
        return {}

    def seed(self, number: int) -> None:
        """Seed a generator that lives in the library's compiled code. The number has 31 bits."""

    def augmenting_generators(self, things: list[Any]) -> Iterable[Any]:
        """Return the generators of those of these objects that are the library's random transforms."""
        return ()

    def follow_epoch(self, dataset: Any, epoch: int) -> None:
        """Tell a shuffled stream its epoch, unless the program does so itself."""

    def reduce_for_cache(self, thing: Any) -> Any:
        """Return a faster reduction for `cached`, or None. A `PickleBuffer` comes back as a read-only view."""
        return None

    def streams_in(self, dataset: Any) -> bool:
        """Say whether the dataset is or wraps a stream whose state is of no use in another epoch."""
        return False

    def state_loses_rows(self, dataset: Any) -> bool:
        return False

    def forget_loaded_state(self, dataset: Any) -> None:
        """Make the stream's next pass start from its beginning."""

    def array_reader(self, source: Any, name: str) -> Any:
        """Return a `Reader` for one of the library's arrays, a dict of arrays for a collection, or None."""
        return None

    # The fast path.

    def symbol_for(self, trace: Any, thing: Any) -> Any:
        """Return the `Symbol` that stands for one of the library's objects in traced code, or None."""
        return None

    def step_for(self, transform: Any) -> Any:
        """Return the `Step` that describes one of the library's transforms, or None."""
        return None

    def sequences(self) -> Iterable[tuple[type, str]]:
        """Return each class that calls its `transforms` in turn, with the name of the method that does so."""
        return ()

    # Training frameworks.
    def epoch_being_started(self) -> int | None:
        """Return the framework's epoch, if it is the caller and asks for that epoch's first batch."""
        return None

    def read_ahead(self) -> Callable[[], bool] | None:
        """If the caller takes a batch ahead of its loop, return a function that says whether it holds one."""
        return None

    def needs_exact_length(self) -> bool:
        """Say whether the caller goes wrong if a stream ends before `len(loader)` batches."""
        return False

    def current_run(self) -> Any:
        """Return the object that stands for the training run which is calling, if the framework has one."""
        return None

    def is_before_training(self) -> bool:
        """Say whether the caller only tries a loader out, and will come to the training one by itself."""
        return False

    def saves_one_rank(self) -> bool:
        """Say whether the caller asks every rank for its state, and writes only rank 0's."""
        return False

    def is_cycling(self) -> bool:
        """Say whether the caller starts a loader again within one of its own epochs."""
        return False

    def is_restoring(self) -> bool:
        """Say whether the caller loads a state that it has saved unasked, which must never stop the program."""
        return False

    def data_parallel_place(self) -> tuple[int, int] | None:
        """Return the rank and the number of ranks that get different data, if the framework knows them."""
        return None

    def shares_out_later(self) -> bool:
        """Say whether a loader that is iterated here may give all ranks' samples, for the framework to share."""
        return False

    def on_stream_built(self) -> None:
        """Take note that a stream has been built which shares itself among the ranks."""

    def batches_left_out(self, sampler: Any) -> int:
        """Return how many of an epoch's first batches this sampler leaves out, to resume."""
        return 0

    def on_arguments_read(self, loader: Any) -> None:
        """Take note that a loader's arguments are being read, perhaps to build another loader from them."""

    def on_install(self, installed: Any) -> None:
        """Reach loaders that `install` would miss. Called whenever a loader is built from then on."""

    def refuse_second_sharding(self) -> None:
        """Raise if the caller is about to shard a sampler that has sharded already."""


_libraries: dict[str, Library] = {}
_supports: list[tuple[str, Callable[[], Integration]]] = []


def register(libraries: dict[str, Library]) -> None:
    """Make libraries known to the core. Each key is the name of a package."""
    _libraries.update(libraries)
    _supports[:] = [(name, library.support) for name, library in _libraries.items() if library.support]


def library_of(module: str) -> Library:
    return _libraries.get(module.partition(".")[0], Library())


def loaded(among: Collection[str] | None = None) -> list[Integration]:
    """Return the integrations of the libraries that this process has imported, or of those `among` them."""
    names = sys.modules if among is None else among
    return list(dict.fromkeys(support() for name, support in _supports if name in names and sys.modules.get(name)))


def loaded_with_storage() -> list[Integration]:
    """Return what `loaded` does, and also the integrations that an ordinary job never needs to import."""
    stores = (library.storage() for name, library in _libraries.items() if library.storage and sys.modules.get(name))
    return [*loaded(), *dict.fromkeys(stores)]


def is_instance(thing: Any, module: str, name: str) -> bool:
    """Say whether an object is of a library's class, without importing the library."""
    return issubclass(type(thing), getattr(sys.modules.get(module), name, ()))


# Who is calling, for the frameworks that tell a loader or a sampler too little.


def frames_in(*modules: str) -> Iterator[FrameType]:
    """Return this thread's frames that run code of these modules, innermost first."""
    frame = sys._getframe(1) if any(name in sys.modules for name in modules) else None
    while frame:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
