"""What one rank reads of a `ShardStream` in one epoch. surefeed's loader makes, saves and serves these plans.

A plan is a dict of plain values: the epoch, the rank, the number of ranks, and under "rest" the pieces that are
dealt by size, or left after a resume on other ranks or workers. With None there, the pieces follow from the seed.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from surefeed._data.sharded import Place
from surefeed._data.shards import names, pieces
from surefeed._data.shards.passes import EPOCH_BITS, Passes
from surefeed._data.shards.reader import Reader, Take

Plan = dict[str, Any]


class Settings(NamedTuple):
    """The stream's public attributes, as they were last read."""

    shards: list[Any]
    seed: int
    shuffle: bool
    shuffle_buffer: int
    sizes: list[float] | None


def _take_once(function: Callable[[int], list[Any]], count: int) -> list[Any]:
    return function(count)


class Plans:
    """Lives as long as its stream, which calls `follow` before each use."""

    __surefeed_opaque__ = True

    def __init__(self, place: Place, settings: Settings) -> None:
        self._place, self._settings = place, settings
        self._passes = Passes()
        self.takes_saved_order = False  # the shards came in no order, and an earlier release has saved them unsorted
        self._served: Plan | None = None
        self._latest: Reader | None = None  # of the plan that is served
        self.take: Take = _take_once
        self._names: tuple[list[Any], str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_served": None, "_latest": None, "take": _take_once}

    def follow(self, settings: Settings) -> None:
        self._settings = settings

    def place(self) -> tuple[int, int]:
        """Return the rank, and the number of ranks."""
        return self._place.now()

    def leave_to_framework(self) -> None:
        self._place.leave_to_framework()

    def set_epoch(self, epoch: int) -> None:
        self._passes.set(epoch)

    def _new_plan(self, epoch: int) -> Plan:
        rank, replicas = self.place()
        plan: Plan = {"epoch": epoch, "rank": rank, "replicas": replicas, "rest": None}
        sizes = self._settings.sizes
        if sizes and replicas > 1 and min(sizes) != max(sizes):
            plan["rest"] = pieces.share_by_size(self._order(epoch), sizes, rank, replicas)
        return plan

    def _order(self, epoch: int) -> Sequence[int]:
        count, seed = len(self._settings.shards), self._settings.seed
        return pieces.permutation(count, seed, epoch, 0) if self._settings.shuffle else range(count)

    def pieces_of(self, plan: Plan) -> list[Any]:
        if plan["rest"] is not None:
            return list(plan["rest"])
        return pieces.share(self._order(plan["epoch"]), plan["rank"], plan["replicas"])

    # Where the stream is read.

    def serve(self, plan: Plan | None, take: Take | None = None) -> None:
        """Have the next pass follow this plan. `take(function, count)` may read a shard again after a failure."""
        self._served, self._latest, self.take = plan, None, take or _take_once

    def for_next_pass(self) -> Plan:
        """Return the plan that is served, or under another loader that of the next epoch."""
        if self._served is None:
            return self._new_plan(self._passes.take())
        if self._latest and self._latest.has_given:  # a dataset around this one goes through it again and again
            self._served = self._served | {"epoch": self._served["epoch"] + (1 << EPOCH_BITS), "rest": None}
        return self._served

    def note_reader(self, reader: Reader) -> None:
        self._latest = reader if self._served else None

    # In the training process.

    def begin(self, saved: Plan | None) -> Plan:
        """Return the plan of the epoch that starts, or of the saved one that goes on."""
        if not saved:
            return self._new_plan(self._passes.take())
        self.set_epoch(saved["epoch"] + 1)
        return {name: saved[name] for name in ("epoch", "rank", "replicas", "rest")}

    def saved(self, plan: Plan | None) -> Plan:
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
            if state is None:
                continue
            reader = plan["rank"] * len(states) + worker
            taken = {place: count for place, count, *_ in state["read"]}
            is_in_step = state["shuffle"] == [plan["settings"][0], plan["epoch"], (reader << 32) + state["blocks"] + 1]
            is_in_shards = max(taken, default=-1) < state["begun"] <= len(own[worker :: len(states)])
            is_read = all(0 <= first <= first + count <= taken[place] for place, first, count in state["runs"])
            is_given = 0 <= state["given"] <= max(1, sum(count for *_, count in state["runs"]))
            if not (is_in_step and is_in_shards and is_read and is_given and state["pass"] == plan["epoch"]):
                return False
        return True

    def rest(self, plans: list[tuple[Plan, list[Any]]]) -> Plan:
        """Return this rank's plan for the unseen samples. Each saved plan comes with its workers' states."""
        rank, replicas = self.place()
        saved_replicas = plans[0][0]["replicas"]
        by_rank = {plan["rank"]: (plan, states) for plan, states in plans}
        if saved_replicas == replicas and rank in by_rank:  # only the workers have changed, so it keeps its own pieces
            plans, share = [by_rank[rank]], (0, 1)
        elif len(by_rank) == saved_replicas and len({plan["epoch"] for plan, _ in by_rank.values()}) == 1:
            plans, share = [by_rank[each] for each in sorted(by_rank)], (rank, replicas)
        else:
            raise ValueError(
                f"The state was saved on {saved_replicas} ranks, and to share out the rest of its epoch anew takes "
                "the states of them all, from one step. Gather them with all_gather_object when you save, and give "
                "load_state_dict the list."
            )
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
