"""Mixture: draw from several `ShardStream`s by weight.

Every reader, which is one worker of one rank, goes through each source in passes. In a pass the source's samples are
dealt out among all readers. A reader that has given its share begins the next pass at once, and waits for no other.

A plan has an entry for each source. Under "rest" that lists the passes which a resume or an earlier epoch has left
unfinished, each with a list of pieces for each worker. From the pass under "next" on, the pieces follow from the seed.
"""

import bisect
import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from surefeed._base import seeds
from surefeed._base.errors import warn
from surefeed._base.options import whole_number
from surefeed._batches.spec import Earlier, OnFailure
from surefeed._streams import plans
from surefeed._streams.plans import NEXT_PASS, Plan, ServedPlans, Settings, is_whole_reader, states_to_share_out
from surefeed._streams.stream import Reader, ShardStream

# Multiples of the golden ratio fill a circle more evenly than those of any other number. So a source that owns an arc
# of the circle gets its share of any run of draws, to within a few samples.
_CIRCLE, _GOLDEN_STEP = 1 << 64, 0x9E3779B97F4A7C15
_MOST_PASSES_OWED = 8  # by a reader that is behind the others, when the samples are shared out anew
_EMPTY_PASSES = 20  # for each reader, after which a source is taken to have no samples


class Mixture(IterableDataset[Any]):
    """Draws from several `ShardStream`s by weight, and repeats each as often as that takes.

    Under surefeed's loader it resumes on any number of ranks and workers, and with other weights. Each epoch then goes
    on in the sources where the one before it has stopped.

    Args:
        sources: The streams. Each keeps its own `transform`, shuffle buffer and `sizes`.
        weights: Each source's share of the samples, in any unit. The default is equal shares.
        length: The samples of an epoch, on all ranks together. `len` gives one rank's part, which is rounded up and
            is the same on all. With `None`, the epoch never ends.
        seed: The same on all ranks.
    """

    def __init__(
        self,
        sources: Iterable[ShardStream],
        weights: Iterable[float] | None = None,
        *,
        length: int | None = None,
        seed: int = 0,
    ) -> None:
        self.sources = [sources] if isinstance(sources, ShardStream) else list(sources)
        if not self.sources or not all(isinstance(source, ShardStream) for source in self.sources):
            raise TypeError(f"sources must be a list of at least one surefeed.ShardStream, not {sources!r:.80}")
        self.weights = None if weights is None else list(weights)
        self.length = None if length is None else whole_number("length", length, 1)
        self.seed = whole_number("seed", seed, None)
        _arc_ends(self.weights, len(self.sources))
        self._plans = MixturePlans()

    def __surefeed_shards__(self) -> "MixturePlans":
        self._plans.follow(self.sources, self.length, self.seed)
        return self._plans

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("This Mixture never ends, so it has no len(). Give it length= to have epochs.")
        return -(-self.length // self.__surefeed_shards__().place()[1])

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is."""
        if get_worker_info() is None:
            self._plans.set_epoch(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        plans, info = self.__surefeed_shards__(), get_worker_info()
        reader = _MixedReader(self, plans, plans.for_next_pass(), *((info.id, info.num_workers) if info else (0, 1)))
        plans.note_reader(reader)
        return reader


def _arc_ends(weights: list[float] | None, count: int) -> list[int]:
    """Return where each source's arc of the circle ends."""
    numbers = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(numbers) != count or not all(0 <= number < math.inf for number in numbers) or not any(numbers):
        raise ValueError(
            f"weights must have a number for each of the {count} sources, none below zero and not all zero, "
            f"and not {weights!r:.80}"
        )
    totals = list(itertools.accumulate(numbers))
    return [int(total / totals[-1] * _CIRCLE) for total in totals]


def _pass_after(entry: dict[str, Any], number: int) -> int:
    """Return the pass of a source that follows this one. The first follows -1."""
    unfinished = (later for later, _ in entry["rest"] if later > number)
    return int(next(unfinished, entry["next"] if number < entry["next"] else number + NEXT_PASS))


def _share(settings: Settings, whole: Any, which: int, parts: int) -> list[Any]:
    is_even = not settings.has_unequal_sizes and all(isinstance(piece, int) for piece in whole)
    if parts > 1 and settings.sizes and not is_even:
        return plans.share_by_size(whole, settings.sizes, which, parts)
    return plans.share_of_rank(whole, which, parts)


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    """Return the pieces of all lists. Those that were begun come first."""
    return sorted(itertools.chain.from_iterable(lists), key=lambda piece: not plans.piece_from(piece).known[0])


class MixturePlans(ServedPlans):
    """Lives as long as its mixture, which calls `follow` before each use. The methods are those of `Plans`."""

    def follow(self, sources: list[ShardStream], length: int | None, seed: int) -> None:
        self._plans, self._length, self._seed = [source.__surefeed_shards__() for source in sources], length, seed
        self.settings = [
            source._settings()._replace(seed=seeds.derive(b"mixture", seed, source.seed, place))
            for place, source in enumerate(sources)
        ]

    def place(self) -> tuple[int, int]:
        first, *others = {plans.place() for plans in self._plans}
        if others:
            raise ValueError(f"A Mixture's sources must have one rank and num_replicas, not {first} and {others[0]}.")
        return first

    def leave_to_framework(self) -> None:
        for source in self._plans:
            source.leave_to_framework()

    def _new_plan(self, epoch: int) -> Plan:
        rank, replicas = self.place()
        sources = [plans.saved(None) for plans in self._plans]
        return {
            "epoch": epoch,
            "rank": rank,
            "replicas": replicas,
            "rest": None,
            "shards": "",
            "settings": [self._seed, self._length, *(source["settings"] for source in sources)],
            "done": 0,  # samples of the epoch that all ranks together had given before this plan
            "batch_size": 1,
            "sources": [
                {"shards": source["shards"], "settings": source["settings"], "rest": [], "next": epoch}
                for source in sources
            ],
        }

    def _following(self, plan: Plan) -> Plan:
        # The passes of this one must differ from the further passes of the last, which also count in NEXT_PASS.
        return self._new_plan(plan["epoch"] + NEXT_PASS * NEXT_PASS)

    def pieces_of(self, plan: Plan, source: int, number: int, worker: int, workers: int) -> list[Any]:
        """Return one worker's share of a source's pass. The shares go round, so that none is always empty."""
        entry, settings, turn = plan["sources"][source], self.settings[source], number // NEXT_PASS
        if number < entry["next"]:
            left: list[Any] = next((own for listed, own in entry["rest"] if listed == number), [])
            if len(left) == workers:  # to deal them anew in every epoch would split them again and again
                return list(left[worker])
            return _share(settings, _joined(left), worker, workers)
        of_rank = _share(settings, settings.order(number), (plan["rank"] + turn) % plan["replicas"], plan["replicas"])
        return _share(settings, of_rank, (worker + turn // plan["replicas"]) % workers, workers)

    # In the training process.

    def begin(self, saved: Plan | None, earlier: Earlier | None, batch_size: int) -> Plan:
        if saved:
            self.set_epoch(saved["epoch"] + 1)
            return saved | {"batch_size": saved["batch_size"] or batch_size}
        return self._going_on(self._passes.take(), earlier) | {"batch_size": batch_size}

    def saved(self, plan: Plan | None, earlier: Earlier | None = None) -> Plan:
        return copy.deepcopy(plan) if plan else self._going_on(self._passes.upcoming(), earlier)

    def _going_on(self, epoch: int, earlier: Earlier | None) -> Plan:
        """Return an epoch's plan. It goes on from the earlier one if that is the epoch before, of the same sources."""
        if earlier:
            plan, states = earlier
            follows = epoch == plan["epoch"] + 1 or (epoch == plan["epoch"] and not any(states))
            if follows and (plan["rank"], plan["replicas"]) == self.place() and self._has_same_sources(plan):
                return self._unseen(epoch, [earlier], (0, 1)) if any(states) else self._as_saved(epoch, plan)
        return self._new_plan(epoch)

    def _as_saved(self, epoch: int, plan: Plan) -> Plan:
        new = self._new_plan(epoch)
        for entry, saved in zip(new["sources"], plan["sources"]):
            entry |= {"rest": saved["rest"], "next": saved["next"]}
        return new

    def _has_same_sources(self, plan: Plan) -> bool:
        try:
            self.check(plan)
        except ValueError:
            return False
        return True

    def check(self, saved: Plan) -> None:
        if len(saved.get("sources", ())) != len(self._plans) or saved["settings"][0] != self._seed:
            raise ValueError(
                f"The state is not of a Mixture with {len(self._plans)} sources and seed={self._seed}. To stop drawing "
                "from a source, give it the weight 0. To start afresh, load {}."
            )
        for source, entry in zip(self._plans, saved["sources"]):
            source.check(entry)

    def is_whole(self, plan: Plan, states: list[Any]) -> bool:
        if not 0 <= plan["rank"] < plan["replicas"] or min(plan["epoch"], plan["done"], plan["batch_size"]) < 0:
            return False
        for entry, settings in zip(plan["sources"], self.settings):
            shards = [plans.piece_from(piece).shard for _, left in entry["rest"] for piece in _joined(left)]
            if entry["next"] < 0 or not all(0 <= shard < len(settings.shards) for shard in shards):
                return False
        for worker, state in enumerate(states):
            if state is None:
                continue
            if state["epoch"] != plan["epoch"] or state["given"] < 0 or len(state["readers"]) != len(self._plans):
                return False
            for source, reader in enumerate(state["readers"]):
                if reader is None:
                    continue
                own = self.pieces_of(plan, source, reader["pass"], worker, len(states))
                shuffle = self.settings[source].seed, reader["pass"], plan["rank"] * len(states) + worker
                if not is_whole_reader(reader, shuffle, len(own)):
                    return False
        return True

    def between_epochs(self, plans: list[Plan]) -> Plan:
        epoch = plans[0]["epoch"]
        if not self._has_same_sources(plans[0]):
            return self._new_plan(epoch)
        try:
            saved, share = states_to_share_out([(plan, [None]) for plan in plans], *self.place())
        except ValueError as error:
            warn(f"The Mixture begins its sources anew, in the order of epoch {epoch}. {error}")
            return self._new_plan(epoch)
        is_own = len(saved) == share[1] == 1
        return self._as_saved(epoch, saved[0][0]) if is_own else self._unseen(epoch, saved, share)

    def rest(self, plans: list[Earlier]) -> Plan:
        saved, share = states_to_share_out(plans, *self.place())
        first = saved[0][0]
        given = sum(state["given"] for _, states in saved for state in states if state)
        done = first["done"] + given * first["replicas"] // len(saved)
        return self._unseen(first["epoch"], saved, share) | {"done": done, "batch_size": 0}

    def _unseen(self, epoch: int, saved: list[Earlier], share: tuple[int, int]) -> Plan:
        """Return a plan with one share of what the saved readers have left of their passes."""
        new = self._new_plan(epoch)
        for source, entry in enumerate(new["sources"]):
            readers = [
                (plan, worker, len(states), state and state["readers"][source])
                for plan, states in saved
                for worker, state in enumerate(states)
            ]
            entries = [plan["sources"][source] for plan, _ in saved]
            begun = [state["pass"] + NEXT_PASS for *_, state in readers if state]
            entry["next"] = max([*begun, *(each["next"] for each in entries)])
            left: dict[int, list[list[Any]]] = {}  # by pass, and then by reader
            for place, (plan, worker, workers, state) in enumerate(readers):
                number = state["pass"] if state else _pass_after(plan["sources"][source], -1)
                for _ in range(_MOST_PASSES_OWED):
                    if number >= entry["next"]:
                        break
                    if unseen := plans.unseen(self.pieces_of(plan, source, number, worker, workers), state):
                        left.setdefault(number, [[] for _ in readers])[place] = unseen
                    number, state = _pass_after(plan["sources"][source], number), None
            for number, lists in sorted(left.items()):
                is_own = len(saved) == share[1] == 1
                own = lists if is_own else [_share(self.settings[source], _joined(lists), *share)]
                entry["rest"].append([number, own])
        return new


class _MixedReader:
    """One worker's samples of one epoch."""

    def __init__(self, mixture: Mixture, plans: MixturePlans, plan: Plan, worker: int, workers: int) -> None:
        self._sources, self._plans, self._plan = list(mixture.sources), plans, plan
        self._worker, self._workers = worker, workers
        self._number = plan["rank"] * workers + worker
        self._on_failure: OnFailure = plans.on_failure
        self._ends = _arc_ends(mixture.weights, len(self._sources))
        self._start = 4 * seeds.derive(b"mixing", mixture.seed, plan["epoch"], (plan["done"] << 20) + self._number)
        self._quota = math.inf if mixture.length is None else self._own_part(mixture.length)
        self._readers: list[Reader | None] = [None] * len(self._sources)
        self._passes = [-1] * len(self._sources)
        self._given = 0

    def _own_part(self, length: int) -> int:
        """Return this worker's number of samples. Workers take whole batches in turn, so only the last is short."""
        of_rank, size = max(0, -(-(length - self._plan["done"]) // self._plan["replicas"])), self._plan["batch_size"]
        batches, remainder = divmod(of_rank, size)
        whole = len(range(self._worker, batches, self._workers))
        return int(whole * size + (remainder if batches % self._workers == self._worker else 0))

    @property
    def has_given(self) -> bool:
        return self._given > 0

    def __iter__(self) -> "_MixedReader":
        return self

    def __next__(self) -> Any:
        if self._given >= self._quota:
            raise StopIteration
        source = bisect.bisect_right(self._ends, (self._start + self._given * _GOLDEN_STEP) % _CIRCLE)
        self._given += 1  # a sample that fails keeps its place, so that all ranks have as many batches
        reader, entry = self._readers[source], self._plan["sources"][source]
        for _ in range(len(entry["rest"]) + _EMPTY_PASSES * self._plan["replicas"] * self._workers):
            if reader is not None:
                for sample in reader:
                    return sample
            reader = self._open(source, _pass_after(entry, self._passes[source]))
        raise ValueError(f"Source {source} of the Mixture has no samples. Leave it out, or give it the weight 0.")

    def _open(self, source: int, number: int) -> Reader:
        own = self._plans.pieces_of(self._plan, source, number, self._worker, self._workers)
        shuffle = self._plans.settings[source].seed, number, self._number
        reader = self._sources[source]._reader(own, shuffle, self._on_failure)
        self._readers[source], self._passes[source] = reader, number
        return reader

    def state_dict(self) -> dict[str, Any]:
        readers = [reader and reader.state_dict() for reader in self._readers]
        return {"epoch": self._plan["epoch"], "given": self._given, "readers": readers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state, unless it is from the end of an earlier epoch."""
        if state["epoch"] != self._plan["epoch"]:
            return
        self._given = state["given"]
        for source, saved in enumerate(state["readers"]):
            if saved:
                self._open(source, saved["pass"]).load_state_dict(saved)
