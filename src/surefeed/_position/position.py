"""The position of an epoch, and its form as a dict of plain values. docs/resume.md gives the format."""

import copy
import dataclasses
import pickle
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from surefeed._base import integrations
from surefeed._batches.spec import Anchor, Cursor, Earlier, Key, Reading, ShardPlans, State
from surefeed._config import LoaderConfig
from surefeed._objects import pickler, reach
from surefeed._objects.pickler import Failure, dumps
from surefeed._position import samplers
from surefeed._position.order import END, Order, Origin, SavedOrder, order_type
from surefeed._position.samplers import RankSeeds, Stretch, check_of, innermost

SamplerAfter = tuple[Key, State, bool]  # a batch's key, the sampler's state after it, and whether the sampler had ended


class HandedOut(NamedTuple):
    """The digests of a stream's batch that the loop has got. Each entry leads to the one before it."""

    worker: int
    batch: int  # its number among that worker's, from 1
    digests: tuple[bytes, ...]
    earlier: "HandedOut | None"
    size: int  # of this entry and the earlier ones, in bytes

    @staticmethod
    def after(earlier: "HandedOut | None", worker: int, batch: int, digests: tuple[bytes, ...]) -> "HandedOut":
        return HandedOut(
            worker, batch, digests, earlier, 64 + sum(map(len, digests)) + (earlier.size if earlier else 0)
        )

    @staticmethod
    def listed(last: "HandedOut | None") -> list["HandedOut"]:
        found = []
        while last:
            found.append(last)
            last = last.earlier
        return found[::-1]


class Drawn(Protocol):
    """A batch, with the sampler as it was once its key had been drawn."""

    position: int
    worker: int
    key: Key
    sampler_state: State
    exhausted: bool


@dataclasses.dataclass(eq=False)
class Position:
    """Only its epoch writes it, and it outlives that epoch's workers.

    Its attributes follow each step. A checkpoint is made from `published`, a copy that `publish` replaces whole after
    each batch, so that a signal handler never sees half a step.
    """

    # What was settled when the epoch began.
    epoch: int
    order: Order
    base_seed: int = 0
    pipe_seed: int | None = None
    dataset_epoch: int | None = None
    shard_streams: dict[str, ShardPlans] = dataclasses.field(default_factory=dict)  # by their paths in the dataset
    shard_plans: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    stream_ranks: dict[str, str] | None = None
    draws_by_rank: bool = False  # as in formats 1 and 2, a stream's draws follow from the rank and not from its seeds
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)  # from a state of format 3

    # What moves with the batches.
    batches: int = 0  # all before this position are handed out
    ahead: tuple[int, ...] = ()  # and these later ones, with in_order=False
    sampler: SamplerAfter = (END, None, False)  # after the batch before `batches`
    cursors: tuple[Cursor | None, ...] = ()  # each worker's place in its copy of the dataset
    next_worker: int = 0
    reading: Reading = Reading("unwatched")
    handed_out: HandedOut | None = None
    skipped: int = 0
    # The epoch's skipped samples, in a dict that only grows. Each has the count of skips that it brought about.
    skipped_samples: dict[str, int] = dataclasses.field(default_factory=dict)
    finished: bool = False
    holds_one_back: Callable[[], bool] | None = None  # whether the caller has a batch that its loop has not seen

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        """Publish the first position, once the attributes have been set to where the epoch starts."""
        self.not_yet_drawn = set(self.ahead)  # handed out before the resume
        self._only_counts = not self.order.is_shared
        self._ahead: dict[int, SamplerAfter] = {}
        self.published: Position = self
        self.publish()
        self._previous: Position | None = None

    @property
    def skipped_so_far(self) -> list[str]:
        return [name for name, count in self.skipped_samples.copy().items() if count <= self.skipped]

    def last_trained_on(self) -> "Position":
        return self._previous if self._previous and self.holds_one_back and self.holds_one_back() else self.published

    def shards_read(self, path: str) -> Earlier | None:
        """Return how far the stream at this path has been handed out. That is known only of the dataset itself."""
        if path != "dataset" or path not in self.shard_plans:
            return None
        saved = [cursor.state if cursor and cursor.batches else None for cursor in self.last_trained_on().cursors]
        return self.shard_plans[path], [pickle.loads(each)[1] if type(each) is bytes else None for each in saved]

    def finish(self) -> None:
        self.publish()
        self.finished = True

    def note_cursor(self, worker: int, cursor: Cursor) -> None:
        self.cursors = (*self.cursors[:worker], cursor, *self.cursors[worker + 1 :])

    def forget_cursors(self) -> None:
        self.cursors = (None,) * len(self.cursors)

    def set_reading(self, reading: Reading) -> None:
        self.reading = reading

    def note_digests(self, worker: int, batch: int, digests: tuple[bytes, ...]) -> None:
        self.handed_out = HandedOut.after(self.handed_out, worker, batch, digests)

    def keep_digests_after(self, batch: int | None) -> None:
        """Forget the digests of each worker's batches up to this number, or with None all of them."""
        entries, self.handed_out = HandedOut.listed(self.handed_out) if batch is not None else [], None
        for entry in entries:
            if batch is not None and entry.batch > batch:
                self.note_digests(*entry[:3])

    def pass_over(self, batch: Drawn) -> None:
        """Move past a batch that was a copy of one that is handed out."""
        self.next_worker = batch.worker + 1

    def note_skipped(self, identity: str) -> None:
        self.skipped += 1
        self.skipped_samples[identity] = self.skipped

    def set_width(self, width: int) -> None:
        """Follow a change in the number of workers. Only a stream's lone reader has a place to hand on."""
        self.cursors = (self.cursors[0] if self._only_counts else None, *(None,) * (width - 1))

    def close(self, batch: Drawn) -> None:
        """Move past a batch that is handed out, or left out for good."""
        self.next_worker = batch.worker + 1
        last = batch.key, batch.sampler_state, batch.exhausted
        if self._only_counts:
            self.batches += 1
        elif batch.position == self.batches and not self._ahead:
            self.batches, self.sampler = batch.position + 1, last
        else:
            self._ahead[batch.position] = last
        if self.not_yet_drawn:
            self.not_yet_drawn.discard(batch.position)
        while self._ahead and self.batches in self._ahead:
            self.sampler = self._ahead.pop(self.batches)
            self.batches += 1

    def publish(self) -> None:
        if self.ahead or self._ahead or self.not_yet_drawn:
            self.ahead = (*self._ahead, *self.not_yet_drawn)
        copy = object.__new__(Position)
        copy.__dict__ = self.__dict__.copy()
        copy.published = copy._previous = None  # type: ignore[assignment]  # else all copies would stay alive
        self._previous, self.published = self.published, copy


# Where a loader is, as a dict of plain values. docs/resume.md gives the format.

FORMAT = 4
_SUMMARY = (
    "format kind length batch_size drop_last world_size seed sampler rank num_workers epoch started batches".split()
)
_MOST_DIGEST_BYTES = 1 << 17  # of the samples handed out, that a state holds
_ASKS_FOR_RANK = frozenset(("get_rank", "global_rank", "process_index", "environ", "getenv"))
_RANK = re.compile(r"(rank|shard_id|shard_index|process_index)$", re.IGNORECASE)


def shape(config: LoaderConfig) -> dict[str, Any]:
    """Return what must be the same in the loader that resumes."""
    is_sequential = type(innermost(config.index_sampler)).__name__ == "SequentialSampler"
    return {
        "kind": config.spec.kind,
        "length": order_type(config).length(config),
        "batch_size": config.batch_size,
        "drop_last": bool(config.spec.drop_last),
        "world_size": config.world_size,
        "seed": config.options.seed,
        "sampler": "shuffle" if config.keyed else "sequential" if is_sequential else "other",
    }


def stream_ranks(config: LoaderConfig) -> dict[str, str] | None:
    """Return the attributes by which a stream knows its rank, or None if it asks for that itself."""
    if config.spec.kind != "stream" or config.world_size == 1:
        return {}
    if not _ASKS_FOR_RANK.isdisjoint(config.spec.reached.loading_names):
        return None
    found = reach.variables(config.spec.roots()).values()
    return {path: repr(value) for path, value, *_ in found if _RANK.search(path) and type(value) is int}


def _opened(state: State) -> Any:
    if isinstance(state, Failure):
        error = RuntimeError(f"The loader has no state to give, because a state_dict() raised {state.summary}")
        raise error from pickler.revive(state, None)
    return None if state is None else pickle.loads(state)


def _closed(state: Any) -> bytes | None:
    return None if state is None else dumps(state)


def _saved_cursor(cursor: Cursor) -> dict[str, Any]:
    state = cursor.state or (cursor.ask(cursor.samples) if cursor.ask else None)
    anchor = None if state else cursor.anchor
    return {
        "batches": cursor.batches,
        "samples": cursor.samples,
        "ended": cursor.ended,
        "state": _opened(state),
        "check": None if cursor.check is None or state else list(cursor.check),
        "has_old_check": cursor.has_old_check,
        "replay": copy.deepcopy([*map(list, cursor.replay)]) if cursor.replay else [],
        "anchor": anchor and [*anchor[:2], _opened(anchor.state), pickle.loads(anchor.generators or pickle.dumps([]))],
    }


def _saved_origin(origin: Origin) -> dict[str, Any]:
    return {
        "epochs": list(origin.epochs),
        "states": [*map(_opened, origin.states)],
        "generators": copy.deepcopy(origin.generators) if origin.generators else {},
    }


def _loaded_cursor(saved: dict[str, Any]) -> Cursor:
    check, anchor = None if saved["check"] is None else tuple(saved["check"]), saved["anchor"]
    anchor = anchor and Anchor(anchor[0], anchor[1], _closed(anchor[2]), pickle.dumps(anchor[3]) if anchor[3] else None)
    place = saved["batches"], saved["samples"], saved["ended"]
    return Cursor(*place, _closed(saved["state"]), check, saved["has_old_check"], anchor, replay=tuple(saved["replay"]))


def packed(state: dict[str, Any]) -> dict[str, Any]:
    """Give every state the same keys when it is flattened, as `torch.distributed.checkpoint` needs.

    That goes into dicts and lists, and takes a tuple whole. It may take each key from another rank, so with several
    ranks the tuple holds all of the state.
    """
    summary = {name: state[name] for name in _SUMMARY}
    details = {name: value for name, value in state.items() if name not in summary or state["world_size"] > 1}
    return summary | {"details": (details,)}


def unpacked(state: Any) -> Any:
    """Undo `packed`, also for a list of states. Anything else is left for the validation to judge."""
    if isinstance(state, list):
        return [*map(unpacked, state)]
    details = state.get("details") if isinstance(state, dict) else None
    if not isinstance(details, (tuple, list)) or len(details) != 1 or not isinstance(details[0], dict):
        return state
    return {name: value for name, value in state.items() if name != "details"} | details[0]


def _saved_digests(last: HandedOut | None) -> list[list[Any]]:
    entries = HandedOut.listed(last) if last and last.size <= _MOST_DIGEST_BYTES else []
    return [[entry.worker, entry.batch, [column.hex() for column in entry.digests]] for entry in entries]


def save(
    config: LoaderConfig,
    progress: Position | None,
    next_epoch: int,
    rank_seeds: RankSeeds | None,
    draws: dict[str, list[int]],
    generator_keys: dict[str, str] | None,
    *,
    is_left: bool = False,
) -> dict[str, Any]:
    """`is_left`: the program has named another epoch than that of `progress`."""
    between = progress is None or progress.finished or is_left
    if progress and not between:
        shards = {path: each.saved(progress.shard_plans[path]) for path, each in progress.shard_streams.items()}
    else:
        streams = config.spec.shard_streams()
        shards = {
            path: each.saved(None, progress.shards_read(path) if progress else None) for path, each in streams.items()
        }
    if progress is None or between:
        cursors = progress.published.cursors if progress and (config.persistent or not config.num_workers) else ()
        reading = progress.published.reading.for_next_epoch() if progress else Reading()
        order = order_type(config)(config, next_epoch, rank_seeds)
        progress = Position(next_epoch, order, cursors=cursors, reading=reading)
    origin = progress.order.origin or progress.order.capture(with_global=not between)
    position = progress.last_trained_on()
    key, sampler_state, exhausted = position.sampler
    keys: list[Any] = []
    if sampler_state is None and progress.order.keeps_keys:
        sampler_state, keys, exhausted = progress.order.state_before(position.batches)
    return {
        "format": FORMAT,
        **shape(config),
        "rank": config.rank,
        "num_workers": config.num_workers,
        "epoch": progress.epoch,
        "started": not between,
        "batches": position.batches,
        "ahead": list(position.ahead),
        "skipped": position.skipped,
        "skipped_samples": sorted(position.skipped_so_far),
        "rank_seeds": progress.order.rank_seeds and list(progress.order.rank_seeds),
        "sharding": samplers.describe_sharding(config),
        "earlier": [*map(list, progress.order.earlier)],
        "base_seed": position.base_seed,
        "pipe_seed": position.pipe_seed,
        "dataset_epoch": position.dataset_epoch,
        "order": {
            "origin": origin and _saved_origin(origin),
            "state": _opened(sampler_state),
            "keys": copy.deepcopy(keys) if keys else [],
            "exhausted": exhausted,
            "check": None if key is END else check_of(key),
        },
        "draws": {name: list(checks) for name, checks in draws.items()},
        "generator_keys": generator_keys and dict(generator_keys),
        "reading": position.reading._asdict() | {"left_out": list(position.reading.left_out)},
        "handed_out": _saved_digests(position.handed_out),
        "carried": copy.deepcopy(position.carried) if position.carried else {},
        "shards": shards,
        "stream_ranks": position.stream_ranks,
        "draws_by_rank": position.draws_by_rank,
        "workers": [cursor and _saved_cursor(cursor) for cursor in position.cursors],
        "next_worker": position.next_worker,
    }


class Resume:
    """A checked state, in the form that an epoch starts from."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.epoch: int = state["epoch"]
        self.started: bool = state["started"]
        self.base_seed: int = state["base_seed"]
        self.pipe_seed: int | None = state["pipe_seed"]
        self.dataset_epoch: int | None = state["dataset_epoch"]
        self.batches: int = state["batches"]
        self.reading = Reading(**state["reading"])._replace(left_out=tuple(state["reading"]["left_out"]))

    def at_start(self) -> "Resume":
        """Return the same epoch, in the same order, with nothing handed out."""
        order = self.state["order"] | {"state": None, "keys": [], "exhausted": False, "check": None}
        nothing = {"batches": 0, "ahead": [], "next_worker": 0, "handed_out": [], "workers": [None]}
        reading: dict[str, Any] = self.reading.for_next_epoch()._asdict() | {"left_out": []}
        return Resume(self.state | nothing | {"order": order, "reading": reading})

    def had_no_workers(self, config: LoaderConfig) -> bool:
        """Say whether the state has the one place of a training process that loaded in its workers' stead."""
        places = self.state["workers"]
        return self.started and len(places) == 1 < config.num_workers and any(places)

    def order(self, config: LoaderConfig) -> SavedOrder:
        saved, origin = self.state["order"], self.state["order"]["origin"]
        return SavedOrder(
            origin=origin and Origin(origin["epochs"], [*map(_closed, origin["states"])], origin["generators"]),
            state=_closed(saved["state"]),
            keys=saved["keys"],
            exhausted=saved["exhausted"],
            check=saved["check"],
            same_rank=self.state["rank"] == config.rank,
            is_seeded=self.state["rank_seeds"] is not None,
            earlier=tuple(Stretch(replicas, samples) for replicas, samples in self.state["earlier"]),
        )

    def move(self, position: Position, config: LoaderConfig, width: int) -> None:
        """Put a new epoch's position where this state has it."""
        state, order = self.state, self.state["order"]
        position.cursors, position.reading = self._cursors(config, width), self.reading
        if not self.started:
            return
        for worker, batch, columns in state["handed_out"]:
            position.note_digests(worker, batch, tuple(map(bytes.fromhex, columns)))
        position.batches, position.ahead = self.batches, tuple(state["ahead"])
        position.next_worker = state["next_worker"]
        position.sampler = END, None if order["keys"] else _closed(order["state"]), order["exhausted"]
        position.skipped, position.skipped_samples = state["skipped"], dict.fromkeys(state["skipped_samples"], 0)

    def saved_cursors(self) -> list[Cursor | None]:
        return [worker and _loaded_cursor(worker) for worker in self.state["workers"]]

    def _cursors(self, config: LoaderConfig, width: int) -> tuple[Cursor | None, ...]:
        saved = self.saved_cursors()
        if self.started:
            if any(saved) and len(saved) != width:
                raise ValueError(f"The state holds the places of {len(saved)} workers, and {width} are running.")
            return tuple(saved) if any(saved) else (None,) * width
        # Between epochs, only what a dataset carries from one to the next is of use.
        fits = len(saved) == width and self.state["rank"] == config.rank
        if not fits or any(library.streams_in(config.spec.dataset) for library in integrations.loaded()):
            return (None,) * width
        return tuple(Cursor(state=c.state, replay=c.replay) if c and c.state else None for c in saved)
