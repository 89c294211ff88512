"""A worker's part in sharing a stream: it reports what the stream gives and does, and decides nothing.

The stream runs as under torch. Only after the training process has found proof of a fault does a worker start with
its global generators like those of the other workers.
"""

import contextlib
import gc
import itertools
import opcode
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from surefeed._base import seeds
from surefeed._base.integrations import is_instance
from surefeed._base.seeds import GENERATORS, global_generators, state_check
from surefeed._batches import digests, generators, stream
from surefeed._batches.generators import Held
from surefeed._batches.spec import BatchResult, Conduct, DatasetSpec, EpochConfig
from surefeed._batches.stream_fetcher import identity_of
from surefeed._objects import reach
from surefeed._objects.reach import Reached
from surefeed._objects.snapshot import Snapshot

# The locks and queues that a dataset shares between processes, and what a lost worker takes with it.

_LOCKS = "multiprocessing.synchronize"
_TAKING_METHODS = ("get_nowait", "pop", "popitem", "popleft", "__next__", "send")
_LOCK_SECONDS = 2.0  # within which a living holder is expected to let go


def _of_multiprocessing(reached: Reached) -> list[tuple[str, Any]]:
    return reached.where(lambda kind: any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__))


def any_in(reached: Reached) -> bool:
    """Say whether the dataset holds an object through which the workers could agree on their shares."""
    return bool(_of_multiprocessing(reached))


def locks(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield each lock with its path, also those within a Value, a queue, a Condition or an Event."""
    for path, thing in _of_multiprocessing(reached):
        if is_instance(thing, _LOCKS, "SemLock") or is_instance(thing, "multiprocessing.managers", "AcquirerProxy"):
            yield path, thing
            continue
        inner = vars(vars(thing).get("_cond", thing)) if hasattr(thing, "__dict__") else {}
        within = (inner.get(name) for name in ("_lock", "_rlock", "_wlock"))
        yield from ((path, lock) for lock in within if is_instance(lock, _LOCKS, "SemLock"))


def held_lock(reached: Reached) -> str | None:
    """Return the path of a lock that nobody lets go of."""
    for path, lock in locks(reached):
        if not lock.acquire(True, _LOCK_SECONDS):
            return path
        lock.release()
    return None


def queues(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield, with its path, each connection or proxy through which one process can take what no other then gets."""
    for path, thing in _of_multiprocessing(reached):
        reader = getattr(thing, "__dict__", {}).get("_reader", thing)
        if is_instance(reader, "multiprocessing.connection", "Connection"):
            yield path, reader
        elif is_instance(thing, "multiprocessing.managers", "BaseProxy"):
            yield path, thing


def note_taking(reached: Reached, on_taking: Callable[[], None]) -> None:
    """Have a worker call `on_taking` whenever the dataset is about to take something from one of its queues."""

    def wrap(owner: Any, name: str, takes: Callable[..., bool]) -> None:
        stock = getattr(owner, name)

        def noting(*arguments: Any, **keywords: Any) -> Any:
            if takes(*arguments):
                on_taking()
            return stock(*arguments, **keywords)

        vars(owner)[name] = noting

    for _, thing in queues(reached):
        if not hasattr(type(thing), "_callmethod"):
            wrap(thing, "_recv_bytes", lambda *_: True)
        elif hasattr(type(thing), "put"):
            wrap(thing, "_callmethod", lambda method, *_: method.startswith("get"))
        else:
            wrap(thing, "_callmethod", lambda method, *_: method in _TAKING_METHODS)


# What the worker observes of its stream.

_RETURNS = frozenset(code for name, code in opcode.opmap.items() if name in ("RETURN_VALUE", "RETURN_CONST"))
_MOST_ITERATORS = 32


def _can_return(code: types.CodeType) -> bool:
    return not _RETURNS.isdisjoint(code.co_code[::2])


def _live_iterators(iterator: Any) -> list[Any]:
    """Return an iterator that has begun, and those that it is going through."""
    found = [iterator]
    for outer in itertools.islice(found, _MOST_ITERATORS):
        parts = gc.get_referents(outer)
        parts += gc.get_referents(*(part for part in parts if type(part) in (tuple, dict, types.FrameType)))
        found += [part for part in parts if hasattr(type(part), "__next__") and id(part) not in map(id, found)]
    return found


def _ending_of(iterators: list[Any]) -> Literal["possible", "unknown", "never"]:
    """Say whether a stream can end. A generator with no return can't, and what goes through one may not."""

    def is_endless(iterator: Any) -> bool:
        code = getattr(iterator, "gi_code", None) or getattr(iterator, "ag_code", None)
        if isinstance(code, types.CodeType):
            return not _can_return(code)
        step = getattr(getattr(type(iterator), "__next__", None), "__code__", None)
        has_no_stop = step is not None and {"StopIteration", "next"}.isdisjoint(step.co_names)
        return has_no_stop or type(iterator) in (itertools.count, itertools.cycle, itertools.repeat)

    if type(iterators[0]) in (types.GeneratorType, types.AsyncGeneratorType) and is_endless(iterators[0]):
        return "never"
    return "unknown" if any(map(is_endless, iterators)) else "possible"


def _global_checks() -> list[int]:
    return [state_check(generator) for generator in global_generators().values()]


class StreamReader:
    """Lives as long as its worker. It is the stream fetcher's `Observer`."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._read: set[str] = set()  # the attributes of `get_worker_info()` that the stream has read
        self._has_share_from_init = False
        self._own: Any = None  # the states of the global generators, while those are like the other workers'
        self.digest_every = 0

    def note_read(self, name: str) -> None:
        self._read.add(name)

    @contextlib.contextmanager
    def initializing(self, config: EpochConfig) -> Iterator[None]:
        """Note whether `worker_init_fn` changes more of the dataset in this block than its generators."""
        before = Snapshot(self._spec.roots(), 0) if config.digest_every and config.num_workers > 1 else None
        yield
        if before:
            after = Snapshot(self._spec.roots(), 0)
            values = [after.variable(path).value for path in after.changes_since(before) if path in after]
            self._has_share_from_init = not all(issubclass(type(value), GENERATORS) for value in values)
        if not self._has_share_from_init:
            self._read.clear()

    def open(self, config: EpochConfig, held: Held) -> None:
        """Prepare for the opening of the stream, while the global generators are as at the epoch's start."""
        self._config, self.digest_every, self._own = config, config.digest_every, None
        self._held = {path: each for path, each in held.every.items() if path not in held.augmenting}
        self._is_alike = config.reading.kind in ("alike", "always alike")
        if config.reading.kind == "format 3" and config.worker_id:
            self._start_as_saved(config)
        if self._is_alike and config.options.seed is None:
            self._make_alike(-1)
        self._conduct: Conduct | None = None
        self._iterators: list[Any] = []
        self._drew_first, self._awaits_first_sample = False, bool(self.digest_every)
        if self.digest_every:
            self._globals_before = _global_checks()
            self._held_before = {path: state_check(each) for path, each in held.every.items()}
            self._all_held = held.every
            self._counters = self._whole_numbers() if not config.worker_id and not config.is_persistent else {}

    def _start_as_saved(self, config: EpochConfig) -> None:
        is_checked = config.cursor is not None and config.cursor.check is not None
        self._is_alike, is_apart = stream.STARTS[config.old_start] if is_checked else (True, False)
        if is_apart:
            names = stream.names_of(self._held, with_states=True)
            own = [(names[path], each) for path, each in self._held.items()]
            seeds.seed_held(own, config.base_seed + config.worker_id, config.epoch, 0, b"stream")

    # The global generators.

    def _make_alike(self, position: int) -> None:
        config, self._own = self._config, seeds.global_state()
        if config.options.seed is not None:
            seeds.seed_batch(config.options.seed, config.epoch, position, identity_of(config, 0), config.rank_seeds)
        elif config.reading.kind == "format 3":
            seeds.seed_worker(config.base_seed, 0)
        else:
            seeds.seed_batch(config.base_seed, config.epoch, position, b"alike")

    def after_seeding(self, position: int) -> None:
        if self._is_alike:
            self._make_alike(min(position, 0))
        if self._awaits_first_sample:
            self._globals_before = _global_checks()

    def after_opening(self) -> None:
        """Note whether `__iter__` has drawn. `seed` would hide that later, as it seeds again for the first batch."""
        if self._awaits_first_sample:
            self._drew_first = _global_checks() != self._globals_before

    @contextlib.contextmanager
    def own_generators(self) -> Iterator[None]:
        """Make the global generators this worker's own in this block."""
        common = self._own and seeds.global_state()
        if common:
            seeds.set_global_state(self._own)
        yield
        if common:
            self._own = seeds.global_state()
            seeds.set_global_state(common)
        if self._awaits_first_sample:
            self._globals_before = _global_checks()

    def after_first_sample(self, iterator: Any) -> None:
        if self._awaits_first_sample:
            self._awaits_first_sample = False
            self._drew_first = self._drew_first or _global_checks() != self._globals_before
            self._iterators = _live_iterators(iterator)
        if self._own and self._config.reading.kind != "always alike":
            seeds.set_global_state(self._own)
            self._own, self._is_alike = None, False

    # What is reported.

    def before_collation(self, result: BatchResult, samples: Sequence[Any]) -> None:
        assert result.cursor
        if not self._config.digest_every:
            return
        if samples and self.digest_every and not (result.cursor.batches - 1) % self.digest_every:
            result.digests = digests.columns_of(samples)
        if self._conduct is None:
            self._conduct = self._first_conduct()
        elif result.cursor.ended:
            self._conduct = self._conduct._replace(moved=self._moved())
        if result.digests or result.cursor.ended:
            has_asked = self._conduct.has_asked or not self._read.isdisjoint(("id", "num_workers", "seed"))
            result.conduct = self._conduct._replace(has_asked=has_asked, knows_count="num_workers" in self._read)

    def _first_conduct(self) -> Conduct:
        iterators, self._iterators = self._iterators, []  # the stream must be free to end
        inside = reach.near({str(place): each for place, each in enumerate(iterators)})
        known = set(map(id, self._all_held.values()))
        own = [state_check(each) for _, each in inside if generators.is_held(each) and id(each) not in known]
        drawn = [now for path, each in self._all_held.items() if (now := state_check(each)) != self._held_before[path]]
        drawn += [now for now, before in zip(_global_checks(), self._globals_before) if now != before]
        drawn += [self._config.worker_id] if "seed" in self._read or (self._drew_first and not drawn) else []
        shares_objects = any_in(self._spec.reached)
        return Conduct(
            has_asked=self._has_share_from_init or shares_objects,
            shares_objects=shares_objects,
            drew_first=self._drew_first,
            draws=hash((*own, *drawn)) if own or drawn else 0,
            has_own_draws=bool(own),
            ending=_ending_of(iterators) if iterators else "possible",
            moved=self._moved(),
        )

    def _whole_numbers(self) -> dict[str, int]:
        found = reach.variables({"dataset": self._spec.dataset}).values()
        return {each.path: each.value for each in found if type(each.value) is int}

    def _moved(self) -> str:
        """Return the path of a generator that has been drawn from, or of a number that has risen by one."""
        if self._config.worker_id or self._config.is_persistent:
            return ""
        for path, generator in self._held.items():
            if state_check(generator) != self._held_before[path]:
                return path
        of_classes = {path.rpartition(".")[2]: value for path, value in self._counters.items()}
        for path, value in self._whole_numbers().items():
            if value - 1 == self._counters.get(path, of_classes.get(path.rpartition(".")[2])):
                return path
        return ""
