"""Which worker of which rank reads what of a `ShardStream` in one epoch. The loader makes and saves these plans."""

import abc
import collections
import heapq
import os
import pathlib
import re
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from surefeed._batches.spec import Earlier, OnFailure
from surefeed._data import remote
from surefeed._data.shared_memory import SharedFile
from surefeed._objects.parts import is_plain
from surefeed._position.samplers import Place
from surefeed._position.shuffle import Permutation

# The list of shards that the user gives, and the names by which messages and checkpoints know them.

_MOST_SHARDS = 10_000_000
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_STANDARD_LIBRARY = tuple(os.path.join(os.path.dirname(os.__file__), name) for name in ("pathlib", "glob"))
_SIGNATURE = re.compile(r"(?<=://)[^/@]*@|\?.*")


def has_no_order(given: Any, found: list[Any]) -> bool:
    """Say whether the shards come from `Path.glob()` or the like, in the order of this machine's file system."""
    is_users = isinstance(given, types.GeneratorType) and not given.gi_code.co_filename.startswith(_STANDARD_LIBRARY)
    are_paths = all(isinstance(shard, (str, os.PathLike)) for shard in found)
    return isinstance(given, Iterator) and are_paths and not is_users and all(map(os.path.exists, found))


def _expanded(pattern: str) -> list[str]:
    """Return the names that a range such as `{000..099}` stands for."""
    found = _RANGE.search(pattern)
    if not found:
        return [pattern]
    width = len(found[1]) if found[1].startswith("0") else 0
    numbers, rests = range(int(found[1]), int(found[2]) + 1), _expanded(pattern[found.end() :])
    if len(numbers) * len(rests) > _MOST_SHARDS:
        raise ValueError(f"The range {found[0]} stands for more than {_MOST_SHARDS:,} shards.")
    return [f"{pattern[: found.start()]}{number:0{width}}{rest}" for number in numbers for rest in rests]


def listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, os.PathLike)):
        pattern = str(shards) if hasattr(shards, "protocol") else os.path.expanduser(shards)
        if _RANGE.search(pattern) and not os.path.exists(pattern):
            return listed(_expanded(pattern))
        if os.path.isdir(pattern):
            raise IsADirectoryError(f"{pattern!r} is a folder. Give a pattern, such as {os.path.join(pattern, '*')!r}.")
        found = remote.matches(remote.normalize(pattern) if remote.is_url(pattern) else pattern, None)
        return sorted(found)
    if isinstance(shards, (set, frozenset)) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a glob pattern, or a list in a fixed order, not {type(shards).__name__}")
    found = shards.tolist() if hasattr(shards, "tolist") else list(shards)
    if has_no_order(shards, found):
        found.sort(key=os.fspath)
    if not found:
        raise ValueError("shards is empty")
    return [_with_home_folder(shard) for shard in found]


def _with_home_folder(shard: Any) -> Any:
    is_in_home = isinstance(shard, (str, pathlib.Path)) and str(shard).startswith("~/")
    return type(shard)(os.path.expanduser(shard)) if is_in_home else shard


def name_of(shard: Any) -> str:
    """Return a shard's name. A URL's signature is left out, as it is secret and is renewed from run to run."""
    if isinstance(shard, (str, os.PathLike)):
        text = os.fsdecode(shard)
        return _SIGNATURE.sub("", text) if "://" in text else os.path.normpath(text)
    plain = shard.item() if hasattr(shard, "item") else shard
    if not is_plain(plain):
        raise TypeError(f"A shard must be a path, a URL or another plain value, not {type(shard).__name__}")
    return repr(plain)


def below_common_folder(names: list[str]) -> list[str]:
    """Return the names without their common folder, which differs when each job stages its own copy."""
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (URLs are no paths, and the slash is sought)
    return [name[start:] for name in names]


def first_change(before: list[str], after: list[str]) -> str:
    """Say in words how two different lists of names differ."""
    if gone := set(before) - set(after):
        return f"{min(gone)} is gone"
    if new := set(after) - set(before):
        return f"{min(new)} is new"
    moved = next((name for name, other in zip(after, before) if name != other), after[-1])
    return f"{moved} has another place"


# Who reads what in an epoch. No I/O happens here, and the order is frozen, as checkpoints depend on it.

_UNEVEN = 0.02  # by which two ranks' shares may differ


class Piece(NamedTuple):
    """Some of one shard's samples, by their numbers in it: those in `pending`, and then every `stride`-th."""

    shard: int
    start: int = 0  # the first that is taken by stride, or -1 if the shard has no more
    stride: int = 1
    pending: tuple[int, ...] = ()
    known: tuple[int, int] = (0, 0)  # how many of the shard's samples an earlier run has read, and their checksum

    def number_of(self, ordinal: int) -> int:
        """Return the number in the shard of the piece's n-th sample, or -1 if it has no such."""
        beyond = ordinal - len(self.pending)
        return self.pending[ordinal] if beyond < 0 else -1 if self.start < 0 else self.start + beyond * self.stride

    def part(self, which: int, parts: int) -> "Piece":
        start = self.start if self.start < 0 else self.start + which * self.stride
        return self._replace(start=start, stride=self.stride * parts, pending=self.pending[which::parts])

    def size_left(self, sizes: Sequence[float]) -> float:
        """Estimate the piece's size. The estimate is too large for a begun piece where `sizes` are in bytes."""
        return len(self.pending) + (0 if self.start < 0 else max(sizes[self.shard] - self.start, 0) / self.stride)

    def plain(self) -> Any:
        return self.shard if self == Piece(self.shard) else [*self[:3], list(self.pending), list(self.known)]


def piece_from(plain: Any) -> Piece:
    if isinstance(plain, int):
        return Piece(plain)
    return Piece(plain[0], plain[1], plain[2], tuple(plain[3]), (plain[4][0], plain[4][1]))


def permutation(size: int, seed: int, epoch: int, salt: int) -> list[int]:
    blocks = Permutation(size, seed, epoch, salt).blocks() if size > 1 else [np.arange(size)]
    return [place for block in blocks for place in block.tolist()]


def share_of_rank(pieces: Sequence[Any], rank: int, replicas: int) -> list[Any]:
    """Return one rank's pieces. Those that are left over after an equal deal are each split among several ranks."""
    whole = len(pieces) - len(pieces) % replicas
    own, left = list(pieces[rank:whole:replicas]), pieces[whole:]
    if left:
        place, which = rank % len(left), rank // len(left)
        own.append(piece_from(left[place]).part(which, len(range(place, replicas, len(left)))).plain())
    return own


def _dealt(sizes: Sequence[float], order: Sequence[int], replicas: int) -> tuple[dict[int, int], list[float]]:
    """Give each shard in turn to the rank that has least. Returns each one's rank, and the ranks' totals."""
    ranks, totals = {}, [(0.0, rank) for rank in range(replicas)]
    for shard in order:
        total, ranks[shard] = totals[0]
        heapq.heapreplace(totals, (total + sizes[shard], ranks[shard]))
    return ranks, [total for total, _ in totals]


def share_by_size(pieces: Sequence[Any], sizes: Sequence[float], rank: int, replicas: int) -> list[Any]:
    """Return one rank's pieces, in this order. The largest are split until the shares are even."""
    own_sizes = [sizes[piece] if isinstance(piece, int) else piece_from(piece).size_left(sizes) for piece in pieces]
    # Large pieces go first, though not in the same order in each epoch.
    weights = [size * (1 + place / len(pieces)) for place, size in enumerate(own_sizes)]
    turns, split = sorted(range(len(pieces)), key=weights.__getitem__, reverse=True), 0
    while True:
        ranks, totals = _dealt(own_sizes, turns[split:], replicas)
        if max(totals) - min(totals) <= _UNEVEN * sum(own_sizes) / replicas:
            break
        split += 1 + split // 2
    own = []
    for place, plain in enumerate(pieces):
        if place not in ranks:
            piece = piece_from(plain)
            own.append(piece.part((rank + piece.shard) % replicas, replicas).plain())
        elif ranks[place] == rank:
            own.append(plain)
    return own


def in_buffer(state: dict[str, Any]) -> list[tuple[int, int]]:
    """Return the piece's place and the ordinal of each sample in a reader's buffer, in the order of their turns."""
    block = [(place, ordinal) for place, first, count in state["runs"] for ordinal in range(first, first + count)]
    return [block[at] for at in permutation(len(block), *state["shuffle"])[state["given"] :]]


def unseen(pieces: Sequence[Any], state: dict[str, Any] | None) -> list[Any]:
    """Return what is left of a reader's pieces, given its state. Those that it had begun come first."""
    if state is None:
        return list(pieces)
    waiting = collections.defaultdict(list)
    for place, ordinal in in_buffer(state):
        waiting[place].append(ordinal)
    rest = []
    for place, taken, count, checksum, has_ended in state["read"]:
        piece = piece_from(pieces[place])
        pending = (*map(piece.number_of, sorted(waiting[place])), *piece.pending[taken:])
        start = -1 if has_ended else piece.number_of(max(taken, len(piece.pending)))
        if pending or start >= 0:
            rest.append(Piece(piece.shard, start, piece.stride, pending, max((count, checksum), piece.known)).plain())
    return [*rest, *pieces[state["begun"] :]]


# Count the passes over a stream in shared memory, as torch's workers change only their own copies of it.

EPOCH_BITS = 24
NEXT_PASS = 1 << EPOCH_BITS  # what is added to an epoch's number for each further pass within that epoch
_EPOCH_MASK = (1 << EPOCH_BITS) - 1
_SLOTS = 256


class Passes:
    """Cell 0 is the training process's, and each other is a worker's.

    A cell's high bits are a token that the workers of one pass have in common. Its low bits are the next epoch.
    """

    def __init__(self) -> None:
        self._file = SharedFile("surefeed-passes", 8 * (1 + _SLOTS), is_cache=False)

    @property
    def _cells(self) -> np.ndarray:
        return self._file.bytes.view(np.int64)

    def upcoming(self) -> int:
        return int((self._cells & _EPOCH_MASK).max())

    def set(self, epoch: int) -> None:
        self._cells[:] = 0
        self._cells[0] = epoch

    def take(self) -> int:
        """Return the epoch of a pass that begins. Each of its workers gets the same, whichever of them asks first."""
        info, cells = get_worker_info(), self._cells.tolist()
        slot, token = (1 + info.id % _SLOTS, 1 + (info.seed - info.id) % (1 << 38)) if info else (0, 0)
        alike = [cell & _EPOCH_MASK for cell in cells if info and cell >> EPOCH_BITS == token]
        if not alike:
            epoch = max(cell & _EPOCH_MASK for cell in cells)
        elif cells[slot] >> EPOCH_BITS == token:  # a persistent worker, or a program that seeds each epoch alike
            epoch = cells[slot] & _EPOCH_MASK
        else:
            epoch = min(alike) - 1
        self._cells[slot] = token << EPOCH_BITS | epoch + 1
        return int(epoch)


# What one rank reads of a `ShardStream` in one epoch. surefeed's loader makes, saves and serves these plans.
#
# A plan is a dict of plain values: the epoch, the rank, the number of ranks, and under "rest" the pieces that are
# dealt by size, or left after a resume on other ranks or workers. With None there, the pieces follow from the seed.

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
        return permutation(count, self.seed, epoch, 0) if self.shuffle else range(count)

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
            plan["rest"] = share_by_size(settings.order(epoch), settings.sizes, rank, replicas)
        return plan

    def _following(self, plan: Plan) -> Plan:
        return plan | {"epoch": plan["epoch"] + NEXT_PASS, "rest": None}

    def pieces_of(self, plan: Plan) -> list[Any]:
        if plan["rest"] is not None:
            return list(plan["rest"])
        return share_of_rank(self._settings.order(plan["epoch"]), plan["rank"], plan["replicas"])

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
            self._names = list(shards), "\n".join(map(name_of, shards))
        rank, replicas = self.place()
        plan = plan or {"epoch": self._passes.upcoming(), "rank": rank, "replicas": replicas, "rest": None}
        return plan | {"shards": self._names[1], "settings": [seed, shuffle, shuffle_buffer]}

    def check(self, saved: Plan) -> None:
        """Raise ValueError unless the epoch of a saved plan can go on with these shards."""
        now = self.saved(None)
        before, after = (below_common_folder(each["shards"].split("\n")) for each in (saved, now))
        if self.takes_saved_order and before != after and sorted(before) == sorted(after):
            places = {name: place for place, name in enumerate(after)}
            for each in filter(None, (self._settings.shards, self._settings.sizes)):
                each[:] = [each[places[name]] for name in before]
        elif before != after:
            change = first_change(saved["shards"].split("\n"), now["shards"].split("\n"))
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
        if not all(0 <= piece_from(piece).shard < len(self._settings.shards) for piece in own):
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
                rest += unseen(own[worker :: len(states)], state)
        rest.sort(key=self._turn_of)
        return self.saved(self._new_plan(plans[0][0]["epoch"]) | {"rest": share_of_rank(rest, *share)})

    def _turn_of(self, piece: Any) -> tuple[bool, int]:
        """Return a sort key that puts begun shards before whole ones. With `shuffle`, each kind is mixed."""
        if isinstance(piece, list) and piece[4][1] < 0:  # the order follows from the checksum that format 3 held
            piece = [*piece[:4], [piece[4][0], ~piece[4][1]]]
        return isinstance(piece, int), zlib.crc32(repr(piece).encode()) if self._settings.shuffle else 0
