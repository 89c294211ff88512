"""What one rank reads of a `ShardStream` in one epoch. surefeed's loader makes, saves and serves these plans.

A plan is a dict of plain values: the epoch, the rank, the number of ranks, and under "rest" the pieces that are
dealt by size, or left after a resume on other ranks or workers. With None there, the pieces follow from the seed.
"""

import abc
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefeed._batches.spec import Earlier, OnFailure
from surefeed._data.sharded import Place
from surefeed._data.shards import names, pieces
from surefeed._data.shards.passes import NEXT_PASS, Passes

Plan = dict[str, Any]


class Settings(NamedTuple):
    """The stream's public attributes, as they were last read."""

    shards: list[Any]
    seed: int
    shuffle: bool
    shuffle_buffer: int
    sizes: list[float] | None

    def order(self, epoch: int) -> Sequence[int]:
        count = len(self.shards)
        return pieces.permutation(count, self.seed, epoch, 0) if self.shuffle else range(count)

    @property
    def has_unequal_sizes(self) -> bool:
        return bool(self.sizes and min(self.sizes) != max(self.sizes))


def states_to_share_out(saved: list[Earlier], rank: int, replicas: int) -> tuple[list[Earlier], tuple[int, int]]:
    """Return the saved ranks whose unseen samples this rank has a share of, and which share of how many that is."""
    saved_replicas = saved[0][0]["replicas"]
    by_rank = {plan["rank"]: (plan, states) for plan, states in saved}
    if saved_replicas == replicas and rank in by_rank:  # only the workers have changed, so it keeps its own pieces
        return [by_rank[rank]], (0, 1)
    if len(by_rank) == saved_replicas and len({plan["epoch"] for plan, _ in by_rank.values()}) == 1:
        return [by_rank[each] for each in sorted(by_rank)], (rank, replicas)
    raise ValueError(
        f"The state was saved on {saved_replicas} ranks, and to share out the rest of its epoch anew takes "
        "the states of them all, from one step. Gather them with all_gather_object when you save, and give "
        "load_state_dict the list."
    )


def is_whole_reader(state: dict[str, Any], shuffle: tuple[int, int, int], piece_count: int) -> bool:
    """Say whether a reader's state agrees with itself, and with its seed, its pass and its number in `shuffle`."""
    seed, number, reader = shuffle
    taken = {place: count for place, count, *_ in state["read"]}
    is_in_step = state["shuffle"] == [seed, number, (reader << 32) + state["blocks"] + 1] and state["pass"] == number
    is_in_shards = max(taken, default=-1) < state["begun"] <= piece_count
    is_read = all(0 <= first <= first + count <= taken[place] for place, first, count in state["runs"])
    is_given = 0 <= state["given"] <= max(1, sum(count for *_, count in state["runs"]))
    return bool(is_in_step and is_in_shards and is_read and is_given)


class ServedPlans(abc.ABC):
    """Counts a stream's passes, and holds the plan that surefeed's loader has given to this copy of it."""

    __surefeed_opaque__ = True

    def __init__(self) -> None:
        self._passes = Passes()
        self.serve(None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_served": None, "_latest": None, "on_failure": OnFailure()}

    @abc.abstractmethod
    def _new_plan(self, epoch: int) -> Plan: ...

    @abc.abstractmethod
    def _following(self, plan: Plan) -> Plan:
        """Return the plan of a further pass within the same epoch."""

    def set_epoch(self, epoch: int) -> None:
        self._passes.set(epoch)

    def serve(self, plan: Plan | None, on_failure: OnFailure = OnFailure()) -> None:  # noqa: B008
        """Have the next pass follow this plan."""
        self._served, self.on_failure = plan, on_failure
        self._latest: Any = None  # the iterator of the plan that is served

    def for_next_pass(self) -> Plan:
        """Return the plan that is served, or under another loader that of the next epoch."""
        if self._served is None:
            return self._new_plan(self._passes.take())
        if self._latest and self._latest.has_given:  # a dataset around this one goes through it again and again
            self._served = self._following(self._served)
        return self._served

    def note_reader(self, reader: Any) -> None:
        self._latest = reader if self._served else None


class Plans(ServedPlans):
    """Lives as long as its stream, which calls `follow` before each use."""

    def __init__(self, place: Place, settings: Settings) -> None:
        super().__init__()
        self._place, self._settings = place, settings
        self.takes_saved_order = False  # the shards came in no order, and an earlier release has saved them unsorted
        self._names: tuple[list[Any], str] | None = None

    def follow(self, settings: Settings) -> None:
        self._settings = settings

    def place(self) -> tuple[int, int]:
        """Return the rank, and the number of ranks."""
        return self._place.now()

    def leave_to_framework(self) -> None:
        self._place.leave_to_framework()

    def _new_plan(self, epoch: int) -> Plan:
        (rank, replicas), settings = self.place(), self._settings
        plan: Plan = {"epoch": epoch, "rank": rank, "replicas": replicas, "rest": None}
        if replicas > 1 and settings.sizes and settings.has_unequal_sizes:
            plan["rest"] = pieces.share_by_size(settings.order(epoch), settings.sizes, rank, replicas)
        return plan

    def _following(self, plan: Plan) -> Plan:
        return plan | {"epoch": plan["epoch"] + NEXT_PASS, "rest": None}

    def pieces_of(self, plan: Plan) -> list[Any]:
        if plan["rest"] is not None:
            return list(plan["rest"])
        return pieces.share(self._settings.order(plan["epoch"]), plan["rank"], plan["replicas"])

    # In the training process.

    def begin(self, saved: Plan | None, earlier: Earlier | None, batch_size: int) -> Plan:
        """Return the plan of the epoch that starts, or of the saved one that goes on."""
        if not saved:
            return self._new_plan(self._passes.take())
        self.set_epoch(saved["epoch"] + 1)
        return {name: saved[name] for name in ("epoch", "rank", "replicas", "rest")}

    def saved(self, plan: Plan | None, earlier: Earlier | None = None) -> Plan:
        """Return a plan as a checkpoint holds it. With None, it is that of the next epoch."""
        shards, seed, shuffle, shuffle_buffer, _ = self._settings
        if self._names is None or self._names[0] != shards:  # they are one text, which is made once and never copied
            self._names = list(shards), "\n".join(map(names.name_of, shards))
        rank, replicas = self.place()
        plan = plan or {"epoch": self._passes.upcoming(), "rank": rank, "replicas": replicas, "rest": None}
        return plan | {"shards": self._names[1], "settings": [seed, shuffle, shuffle_buffer]}

    def check(self, saved: Plan) -> None:
        """Raise ValueError unless the epoch of a saved plan can go on with these shards."""
        now = self.saved(None)
        before, after = (names.below_common_folder(each["shards"].split("\n")) for each in (saved, now))
        if self.takes_saved_order and before != after and sorted(before) == sorted(after):
            places = {name: place for place, name in enumerate(after)}
            for each in filter(None, (self._settings.shards, self._settings.sizes)):
                each[:] = [each[places[name]] for name in before]
        elif before != after:
            change = names.first_change(saved["shards"].split("\n"), now["shards"].split("\n"))
            raise ValueError(
                f"The list of shards has changed since the state was saved: {change}. Give the stream the shards that "
                "it had, or load {} to start afresh."
            )
        if saved["settings"][:2] != now["settings"][:2]:
            raise ValueError(f"The state is of a ShardStream with seed, shuffle = {saved['settings'][:2]}.")

    def is_whole(self, plan: Plan, states: list[Any]) -> bool:
        """Say whether a saved plan and the states of its workers' readers agree with each other."""
        if not 0 <= plan["rank"] < plan["replicas"] or plan["epoch"] < 0:
            return False
        own = self.pieces_of(plan)
        if not all(0 <= pieces.piece_from(piece).shard < len(self._settings.shards) for piece in own):
            return False
        for worker, state in enumerate(states):
            shuffle = plan["settings"][0], plan["epoch"], plan["rank"] * len(states) + worker
            if state is not None and not is_whole_reader(state, shuffle, len(own[worker :: len(states)])):
                return False
        return True

    def between_epochs(self, plans: list[Plan]) -> Plan:
        """Return this rank's plan from those that were saved between two epochs. Only the epoch's number counts."""
        return plans[0]

    def rest(self, plans: list[Earlier]) -> Plan:
        """Return this rank's plan for the unseen samples. Each saved plan comes with its workers' states."""
        plans, share = states_to_share_out(plans, *self.place())
        rest: list[Any] = []
        for plan, states in plans:
            own = self.pieces_of(plan)
            for worker, state in enumerate(states):
                rest += pieces.unseen(own[worker :: len(states)], state)
        rest.sort(key=self._turn_of)
        return self.saved(self._new_plan(plans[0][0]["epoch"]) | {"rest": pieces.share(rest, *share)})

    def _turn_of(self, piece: Any) -> tuple[bool, int]:
        """Shards that were begun come before whole ones. With `shuffle`, each kind is mixed."""
        if isinstance(piece, list) and piece[4][1] < 0:  # the order follows from the checksum that format 3 held
            piece = [*piece[:4], [piece[4][0], ~piece[4][1]]]
        return isinstance(piece, int), zlib.crc32(repr(piece).encode()) if self._settings.shuffle else 0
