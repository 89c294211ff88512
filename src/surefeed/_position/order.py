"""What an epoch needs to know about its kind of dataset. `MapOrder` and `StreamOrder` answer."""

import abc
import contextlib
import copy
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from surefeed._base import seeds
from surefeed._base.errors import warn
from surefeed._base.seeds import GENERATORS, generator_state, global_generators, set_generator_state
from surefeed._batches import failures, stream
from surefeed._batches.spec import Cursor, Key, Kind, State, name_index
from surefeed._batches.status import WHOLE_BATCH
from surefeed._batches.stream_fetcher import OtherOrder
from surefeed._config import LoaderConfig
from surefeed._objects import reach
from surefeed._objects.parts import is_atom, length_of
from surefeed._position import samplers
from surefeed._position.samplers import (
    RankSeeds,
    SamplerDraws,
    Stretch,
    begin_pass,
    check_of,
    counts_its_passes,
    epoch_of,
    is_stock,
    nested,
    put_epoch,
)
from surefeed._position.shuffle import Clock, iterate, permuted

END: Key = object()
_AT_FIRST_DRAW = " at the first draw"  # after a generator's name in an `Origin`, if the sampler was started earlier


class Origin(NamedTuple):
    """What an epoch's order follows from. The first two have an entry for each of the nested samplers."""

    epochs: list[int | None]
    states: list[State]
    generators: dict[str, Any]


class SavedOrder(NamedTuple):
    origin: Origin | None
    state: State  # the sampler's own, after the last batch handed out
    exhausted: bool
    check: int | None  # of that batch's key
    same_rank: bool  # it was saved by the rank that loads it
    is_seeded: bool  # `seed` has reached the sampler, which it did not in format 1
    keys: list[Key]  # that the sampler had given beyond that batch, when its state was taken
    earlier: tuple[Stretch, ...]  # parts of the epoch that ran on other ranks


class Order(abc.ABC):
    """The keys of one epoch. The methods about a sampler do nothing by default, as a stream has none."""

    origin: Origin | None = None
    earlier: tuple[Stretch, ...] = ()
    state: State = None  # the sampler's own, after the last draw
    exhausted = False
    keeps_keys = False  # the sampler's state is costly, so `state_before` must be asked instead
    is_shared: ClassVar[bool]  # there is one order for all workers, so a batch has a position in it

    def __init__(
        self, config: LoaderConfig, epoch: int, rank_seeds: RankSeeds | None = None, may_be_spent: bool = False
    ) -> None:
        """`may_be_spent`: a loaded state may have left the sampler at its end."""
        self._config, self._epoch, self._may_be_spent = config, epoch, may_be_spent
        self.rank_seeds = rank_seeds  # None where the sampler draws from the program's generators

    def check(self, saved: SavedOrder, started: bool) -> str | None:
        """Return the name of a field that is damaged."""
        return None

    def rewind(self, saved: SavedOrder | None) -> None:
        """Forget later epochs, because an empty state or one from between two epochs has been loaded."""
        return

    @staticmethod
    def length(config: LoaderConfig) -> int | None:
        """Return the dataset's length, if a checkpoint depends on it."""
        return None

    def open_early(self) -> None:
        """Start the sampler anew, if torch would have started it before the first draw."""
        return

    @abc.abstractmethod
    def draw(self) -> Key:
        """Return the next key, or END."""

    def forget_keys_before(self, position: int) -> None:
        return

    def state_before(self, position: int) -> tuple[State, list[Key], bool]:
        """Return the sampler's state now, its keys from this position on, and whether it has ended."""
        return None, [], False

    def close(self) -> None:
        """Drop the sampler's iterator, so that a generator's `finally` runs before the next epoch, as under torch."""
        return

    def peek(self) -> Key:
        """Return what `draw` will give next."""
        return self.draw()

    def capture(self, with_global: bool = True) -> Origin | None:
        """Return what the order would follow from if the epoch began now."""
        return None

    def follow(self, saved: SavedOrder) -> None:
        """Be the epoch that comes after a state from between two."""
        return

    @abc.abstractmethod
    def resume(self, saved: SavedOrder, batches: int, cursors: Sequence[Cursor | None]) -> None:
        """Go on within the epoch."""

    def start_over(self) -> None:
        """`resume` has raised `OtherOrder`. Give all that the sampler gives."""
        return

    @abc.abstractmethod
    def seed_on_resume(self, base_seed: int, batches: int) -> int:
        """Return the workers' seed for the rest of an epoch that has no `seed`."""

    @abc.abstractmethod
    def name(self, key: Key, place: int, worker: int, taken: Callable[[], int]) -> str:
        """Name the sample at a place in a batch, or the batch. `taken()` samples came before it in its worker."""

    @abc.abstractmethod
    def can_take_over(self, cursor: Cursor | None) -> bool:
        """Say whether another worker would give exactly the rest of what one that has begun would have given."""


# An IterableDataset has no sampler: each worker is asked for the next samples of its own stream.


class StreamOrder(Order):
    is_shared = False

    def draw(self) -> Key:
        return self._config.spec.batch_size or 1

    def resume(self, saved: SavedOrder, batches: int, cursors: Sequence[Cursor | None]) -> None:
        if not all(map(self.can_take_over, cursors)):
            replayed = [cursor for cursor in cursors if cursor and not self.can_take_over(cursor)]
            is_checked = all(cursor.check is not None for cursor in replayed)
            caveat = "" if is_checked else "That is right only if it gives the same order each time. "
            warn(
                f"This stream has no exact state of its own, so its first {batches} batches are loaded again and "
                f"dropped. {caveat}Give it state_dict() and load_state_dict() to go on at once."
            )

    def seed_on_resume(self, base_seed: int, batches: int) -> int:
        return base_seed  # it is replayed from there

    def name(self, key: Key, place: int, worker: int, taken: Callable[[], int]) -> str:
        what = f"the batch from sample {taken()}" if place == WHOLE_BATCH else f"sample {taken() + place}"
        return f"{what} of stream {worker}"

    def can_take_over(self, cursor: Cursor | None) -> bool:
        return cursor is None or stream.is_exact(cursor.state) or cursor.anchor is not None or cursor.ended


# The keys of one epoch, drawn from the sampler as torch draws them, and drawn again on resume.


class MapOrder(Order):
    is_shared = True

    def __init__(
        self, config: LoaderConfig, epoch: int, rank_seeds: RankSeeds | None = None, may_be_spent: bool = False
    ) -> None:
        super().__init__(config, epoch, rank_seeds, may_be_spent)
        outer = config.index_sampler
        # Under a plain `BatchSampler`, the inner sampler is started here, because its iterator may have a state.
        self._batch_size = outer.batch_size if type(outer) is BatchSampler else None
        self._sampler = outer if self._batch_size is None else outer.sampler
        self._iterator: Any = None
        self._batches: Iterator[Key] | None = None  # the iterator's indices, as the `BatchSampler` groups them
        self._state_at_close: State = None
        self._peeked: list[Any] = []  # the last is the next
        self._skipped: list[Any] = []  # by a resume, until the order is known to be the saved one
        self._stateful = False
        self._is_open_early = False  # it has been started, and others may use its generators before its first draw
        self._first_states: list[State] = []  # the sampler's, before and after the epoch's first draw
        self._has_moved_on = False  # starting the sampler has changed more in it than its generators
        self._draws: SamplerDraws | None = None
        self._cheap = stream.CheapStates()
        self._recent: dict[int, Key] = {}  # by position, while `keeps_keys`
        self._drawn: int | None = 0  # keys that the sampler has given; None while it gives one

    def _may_draw(self) -> bool:
        """Say whether the sampler may draw from the global generators."""
        kind = type(self._sampler)
        is_known = kind in (SequentialSampler, DistributedSampler, list, range) or counts_its_passes(self._sampler)
        return not self._config.keyed and not is_known

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        return self._draws.in_place() if self._draws else contextlib.nullcontext()

    def _start_draws(self) -> None:
        seed = self._config.options.seed
        if seed is not None and self.rank_seeds and self._may_draw():
            self._draws = SamplerDraws(seed, self._epoch, self.rank_seeds)

    def check(self, saved: SavedOrder, started: bool) -> str | None:
        if saved.origin is None:
            return "order.origin"
        for name, generator in self._generators(started and not saved.is_seeded).items():
            if name not in saved.origin.generators:
                if name == "torch" and self._may_draw():
                    return "order.origin.generators"
                continue
            try:
                spare = torch.Generator() if isinstance(generator, torch.Generator) else copy.deepcopy(generator)
                set_generator_state(spare, saved.origin.generators[name])
            except (ValueError, TypeError, RuntimeError, LookupError):
                return f"order.origin.generators.{name}"
        for state in (saved.state, *saved.origin.states) if counts_its_passes(self._sampler) else ():
            if stream.is_exact(state):  # the sampler raises a ValueError of its own if that does not fit
                stream.resume_from_state(copy.copy(self._sampler), state, lambda _: None)
        return None

    def rewind(self, saved: SavedOrder | None) -> None:
        samplers = nested(self._config.index_sampler)
        for sampler, epoch in zip(samplers, saved.origin.epochs if saved and saved.origin else [0] * len(samplers)):
            if counts_its_passes(sampler):
                sampler.load_state_dict(sampler.state_dict() | {"epoch": epoch or 0, "position": 0})
            elif saved and epoch is not None and stream.is_stateful(sampler) and epoch_of(sampler) not in (None, epoch):
                sampler.set_epoch(epoch)
            else:
                begin_pass(sampler, epoch or 0)

    @staticmethod
    def length(config: LoaderConfig) -> int | None:
        return length_of(config.spec.dataset)

    def open_early(self) -> None:
        outer = self._config.index_sampler
        if self._batch_size is not None or inspect.isgeneratorfunction(getattr(outer, "__iter__", None)):
            return
        first, has_moved_on = (self._iterator, self.origin, self._draws), self._has_moved_on
        hint = operator.length_hint(self._iterator, -1) if has_moved_on else 0
        if has_moved_on and hint < 0:
            return
        before = {} if is_stock(outer) else _plain_values(outer)
        self.origin = None
        self._open()
        self._is_open_early = not is_stock(outer)
        self._has_moved_on = not is_stock(outer) and _plain_values(outer) != before
        # Torch drops the first iterator. A sampler that skips on its first pass would lose that skip.
        if has_moved_on and operator.length_hint(self._iterator, -1) != hint:
            self._iterator, self.origin, self._draws = first

    def seed_on_resume(self, base_seed: int, batches: int) -> int:
        """Return a seed that repeats no draw. Ranks draw alike if the program has seeded them alike."""
        world = self._config.world_size
        return seeds.derive(b"resume", base_seed, batches, samplers.torch_seed(world) if world > 1 else 0)

    def name(self, key: Key, place: int, worker: int, taken: Callable[[], int]) -> str:
        if not self._config.spec.batched:
            return f"sample {failures.locate(self._config.spec.dataset, key)}"
        if place == WHOLE_BATCH:
            return f"samples {name_index(key)}"
        return f"sample {failures.locate(self._config.spec.dataset, list(key)[place])}"

    def can_take_over(self, cursor: Cursor | None) -> bool:
        return True

    def _generators(self, with_global: bool) -> dict[str, Any]:
        found = {} if self._config.generator is None else {"loader": self._config.generator}
        for depth, sampler in enumerate(nested(self._config.index_sampler)):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, GENERATORS) and type(value).__name__ != "SystemRandom":
                    found[f"{depth}.{name}"] = value
        found = {name: g for name, g in found.items() if getattr(getattr(g, "device", None), "type", "cpu") == "cpu"}
        kind = type(self._sampler)
        if with_global and self._may_draw():
            everything = global_generators()
            found |= {"torch": everything["torch"]} if kind.__module__.startswith("torch.") else everything
        return found

    def capture(self, with_global: bool = True) -> Origin:
        samplers = nested(self._config.index_sampler)
        states = [stream.take_state(sampler, None) for sampler in samplers]
        return Origin([epoch_of(sampler) for sampler in samplers], states, self._generator_states(with_global))

    def _generator_states(self, with_global: bool, suffix: str = "") -> dict[str, Any]:
        generators = self._generators(with_global and not self.rank_seeds)
        return {name + suffix: generator_state(generator) for name, generator in generators.items()}

    def _set_generators(self, origin: Origin, suffix: str = "") -> None:
        for name, generator in self._generators(True).items():
            if name + suffix in origin.generators:
                set_generator_state(generator, origin.generators[name + suffix])

    def follow(self, saved: SavedOrder) -> None:
        if saved.origin:
            self._restore(saved.origin, same_rank=saved.same_rank, epochs=False)

    def _restore(self, origin: Origin, *, same_rank: bool, epochs: bool = True, own_states: bool = True) -> None:
        for sampler, epoch, state in zip(nested(self._config.index_sampler), origin.epochs, origin.states):
            if own_states and stream.is_exact(state) and stream.is_stateful(sampler):
                told = epoch_of(sampler)
                stream.resume_from_state(sampler, state, lambda _: None)
                if not epochs and told not in (None, epoch_of(sampler)):  # the program has said which epoch comes next
                    sampler.set_epoch(told)
            if epochs and epoch is not None and epoch_of(sampler) not in (None, epoch):
                put_epoch(sampler, epoch)
        if same_rank:
            self._set_generators(origin)

    def _open(self, skip: int = 0) -> None:
        """Start the sampler's iterator, `skip` keys in."""
        if shuffle := self._config.wrapped_shuffle:  # the wrapper may go through it any number of times
            shuffle.clock = Clock()
            shuffle.clock.set(self._epoch << 32)
        self.origin = self.origin or self.capture()
        start, sampler = skip * (self._batch_size or 1), self._sampler
        self._drawn, self._batches = skip, None
        self._start_draws()
        if self.earlier:
            epoch = self.origin.epochs[self._batch_size is not None] or 0
            self._iterator = iter(samplers.own_share(sampler, epoch, self.earlier)[start:].tolist())
            put_epoch(sampler, epoch + counts_its_passes(sampler))
            return
        if self._config.keyed:
            assert self._config.options.seed is not None
            self._iterator = permuted(len(sampler), self._config.options.seed, self._epoch, start)
        elif type(sampler) is SequentialSampler:
            self._iterator = iter(range(start, len(sampler)))
        else:
            with self._drawing():
                self._iterator = iterate(sampler)
                if start:  # `islice` calls `__iter__` again, which restarts a sampler that is its own iterator
                    next(itertools.islice(self._iterator, start, start), None)
        self._stateful = stream.is_stateful(sampler) or stream.is_stateful(self._iterator)

    def resume(self, saved: SavedOrder, batches: int, cursors: Sequence[Cursor | None]) -> None:
        self.origin, same_rank = saved.origin, saved.same_rank
        self._may_be_spent = False
        self.earlier, self.rank_seeds = saved.earlier, self.rank_seeds if saved.is_seeded else None
        assert self.origin
        with seeds.preserved():  # the training process's own draws go on from where the program put them
            self._restore(self.origin, same_rank=same_rank, own_states=saved.state is None)
            if stream.is_exact(saved.state):
                self._start_draws()
                with self._drawing():
                    self._iterator, self._stateful = stream.resume_from_state(self._sampler, saved.state, iter), True
                self.state, self.exhausted = saved.state, saved.exhausted
                self._drawn = batches + len(saved.keys)
                if saved.keys:
                    self._peeked, self._recent = saved.keys[::-1], dict(enumerate(saved.keys, batches))
                    self.state, self.keeps_keys = None, True
                return
            if self.earlier or is_stock(self._config.index_sampler):
                self._open(max(batches - 1, 0))
            else:
                self._open()
                if same_rank:
                    self._set_generators(self.origin, _AT_FIRST_DRAW)
                self._skipped = [self.draw() for _ in range(batches - 1)]
            last = self.draw() if batches else None
            self._peeked = [self.draw()]  # a lazy sampler shuffles at its first draw
            self._skipped += [key for key in (last, *self._peeked) if key is not None]
        samplers, rank = list(nested(self._config.index_sampler)), self._config.rank
        is_ranks_own = all(getattr(sampler, "rank", rank) == rank for sampler in samplers)  # else the state can't tell
        if same_rank and is_ranks_own and batches and saved.check not in (None, check_of(last)):
            raise OtherOrder(
                "The sampler gives another order than when the checkpoint was saved, so going on would repeat some "
                "samples and miss others. Use seed= with shuffle=True, or give the sampler a seed of its own. To start "
                "the epoch afresh, load {}."
            )
        if (
            not same_rank
            and self.origin.generators
            and not saved.is_seeded
            and not any(hasattr(each, "set_epoch") for each in samplers)
        ):
            warn("The checkpoint is another rank's, so this rank's random order can't be restored. Use seed=.")
        self._skipped = []

    def start_over(self) -> None:
        self._peeked, self._skipped = self._skipped[::-1], []

    def _next_key(self) -> Key:
        if self._batch_size is None:
            return _own_copy(next(self._iterator, END))
        outer = self._config.index_sampler
        if self._batches is None:
            self._batches = iter(_Batching(outer, _Started(self._iterator)))
        key = next(self._batches, END)
        self.exhausted = key is END or (len(key) < outer.batch_size and not outer.drop_last)
        return key

    def peek(self) -> Key:
        self._peeked = self._peeked or [self.draw()]
        return self._peeked[-1]

    def draw(self) -> Any:
        """Return the next key, or END."""
        if self._peeked:
            return self._peeked.pop()
        if self.exhausted:
            return END
        if self._iterator is None:
            self._open()
        elif self._is_open_early and self.origin:
            self._is_open_early = False
            self.origin.generators.update(self._generator_states(True, _AT_FIRST_DRAW))
        position, self._drawn = self._drawn or 0, None
        if self._draws is None:
            key = self._next_key()
        else:
            with self._draws.in_place():
                key = self._next_key()
            if type(self._sampler) in (RandomSampler, WeightedRandomSampler, SubsetRandomSampler):
                self._draws = None  # these have drawn all that they will
        if self._stateful:
            if key is END and self._may_be_spent:  # a state from the end of an epoch was loaded
                self._may_be_spent, self._iterator, self.exhausted, self.origin = False, None, False, None
                return self.draw()
            self._may_be_spent = False
            self.state = None if self.keeps_keys else self._state_with_place(is_first=not position)
            self.keeps_keys = self.keeps_keys or not self._cheap.is_cheap
            if self.keeps_keys and key is not END:
                self._recent[position] = key
        self.exhausted = self.exhausted or key is END
        self._drawn = position + (key is not END)
        return key

    def _state_with_place(self, *, is_first: bool) -> State:
        """Return the sampler's state, or None if drawing does not change it. A resume then draws the order again."""
        state = self._cheap.take(self._sampler, self._iterator)
        if is_first and self.origin:
            self._first_states = list(self.origin.states)
        has_no_place = stream.is_exact(state) and state in self._first_states
        if is_first:
            self._first_states.append(state)
        return None if has_no_place else state

    def forget_keys_before(self, position: int) -> None:
        for old in list(itertools.takewhile(position.__gt__, self._recent)):
            del self._recent[old]

    def state_before(self, position: int) -> tuple[State, list[Key], bool]:
        recent, drawn = self._recent.copy(), self._drawn
        if drawn is None or not all(at in recent for at in range(position, drawn)):  # the order is then drawn again
            return None, [], False
        keys = [recent[at] for at in range(position, drawn)]
        return self._state_at_close or stream.take_state(self._sampler, self._iterator), keys, self.exhausted

    def close(self) -> None:
        if self.exhausted:
            return
        if self.keeps_keys:  # closing a generator may change its sampler's state
            self._state_at_close = stream.take_state(self._sampler, self._iterator)
        self._iterator, self._batches = iter(()), None


class _Started:
    """Stands for a sampler whose iterator has been made already."""

    def __init__(self, iterator: Iterator[int]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[int]:
        return self._iterator


class _Batching(BatchSampler):
    """Groups another sampler's indices as `outer` would. The program may change its batch size within an epoch."""

    def __init__(self, outer: BatchSampler, sampler: _Started) -> None:
        self._outer, self.sampler, self.drop_last = outer, sampler, outer.drop_last

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self._outer.batch_size


def _plain_values(sampler: Any) -> dict[str, Any]:
    """Return the numbers, flags and texts that a sampler holds, and the lengths of its containers."""
    found = reach.variables({"sampler": sampler}).values()
    plain = {each.path: each.value for each in found if is_atom(each.value)}
    return plain | {each.path: len(each.value) for each in found if type(each.value) in (dict, list)}


def _own_copy(key: Key) -> Key:
    """Return a copy of a key, as a batch sampler may fill one list again and again."""
    if isinstance(key, (list, np.ndarray)):
        return copy.copy(key)
    return key.clone() if isinstance(key, torch.Tensor) else key


# The order for each kind of dataset.

_ORDERS: dict[Kind, type[Order]] = {"map": MapOrder, "stream": StreamOrder}


def order_type(config: LoaderConfig) -> type[Order]:
    return _ORDERS[config.spec.kind]
