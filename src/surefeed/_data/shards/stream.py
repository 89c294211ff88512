"""ShardStream: the user's shards and the function that reads one, as an `IterableDataset`."""

import operator
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from surefeed._base import integrations
from surefeed._base.arguments import whole_number
from surefeed._batches import seeds
from surefeed._data import patterns
from surefeed._data.sharded import Place
from surefeed._data.shards import pieces
from surefeed._data.shards.reader import Reader, Take
from surefeed._data.shards.shard_reader import ShardReader
from surefeed._data.shared_file import SharedFile
from surefeed._introspection.objects import is_plain

_SLOTS, _EPOCH_BITS = 256, 24
_SIGNATURE = re.compile(r"(?<=://)[^/@]*@|\?.*")


def _listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, os.PathLike)):
        pattern = os.path.expanduser(shards)
        found = patterns.local_matches(pattern)
        if os.path.isdir(pattern):
            raise IsADirectoryError(f"{pattern!r} is a folder. Give a pattern, such as {os.path.join(pattern, '*')!r}.")
        if not found:
            hint = " Give URLs as a list." * ("://" in pattern)
            raise FileNotFoundError(f"No shard matches the pattern {_SIGNATURE.sub('', pattern)!r}.{hint}")
        return sorted(found)
    if isinstance(shards, (set, frozenset)) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a glob pattern, or a list in a fixed order, not {type(shards).__name__}")
    found = shards.tolist() if hasattr(shards, "tolist") else list(shards)
    if not found:
        raise ValueError("shards is empty")
    return found


def _name_of(shard: Any) -> str:
    """A URL's signature is left out, as it is secret, and is renewed from run to run."""
    if isinstance(shard, (str, os.PathLike)):
        text = os.fsdecode(shard)
        return _SIGNATURE.sub("", text) if "://" in text else os.path.normpath(text)
    plain = shard.item() if hasattr(shard, "item") else shard
    if not is_plain(plain):
        raise TypeError(f"A shard must be a path, a URL or another plain value, not {type(shard).__name__}")
    return repr(plain)


class ShardStream(IterableDataset[Any]):
    """Gives each sample of some shards exactly once an epoch, over all ranks and workers.

    Each pass is the next epoch and has another order, unless `set_epoch` says which one comes. Under
    surefeed's loader it resumes on any number of ranks and workers.

    Args:
        shards: A glob pattern, or a list of paths, URLs or other plain values.
        read: Takes one shard, and yields its samples. It must give the same ones each time.
        shuffle: With `False`, the shards keep their order, and there is no buffer.
        shuffle_buffer: This many samples in each worker, from four shards or more, are mixed at a time.
        seed: The same on all ranks.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    __surefeed_shards__ = True

    def __init__(
        self,
        shards: Any,
        read: Callable[[Any], Iterable[Any]],
        *,
        shuffle: bool = True,
        shuffle_buffer: int = 0,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, not {read!r:.80}")
        self.shards, self.read, self.shuffle = _listed(shards), read, bool(shuffle)
        self.shuffle_buffer, self.seed = (
            whole_number("shuffle_buffer", shuffle_buffer),
            whole_number("seed", seed, None),
        )
        self._place = Place("ShardStream", rank, num_replicas)
        _name_of(self.shards[0])
        # torch's workers change only their copies, so passes are counted in shared memory. Cell 0 is the training
        # process's, and each other is a worker's. Each has a token of the pass, and the number of the one after it.
        self._file = SharedFile("surefeed-passes", 8 * (1 + _SLOTS), is_cache=False)
        self._plan: dict[str, Any] | None = None
        self._take: Take = _take_once
        self._latest: Reader | None = None
        self._names: tuple[list[Any], str] | None = None
        for framework in integrations.loaded():
            framework.on_stream_built()

    @property
    def _passes(self) -> np.ndarray:
        return self._file.bytes.view(np.int64)

    @property
    def rank(self) -> int:
        return self._place.now()[0]

    @property
    def num_replicas(self) -> int:
        return self._place.now()[1]

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is."""
        if get_worker_info() is None:
            self._passes[:] = 0
            self._passes[0] = whole_number("epoch", epoch)

    def _next_epoch(self) -> int:
        """Each of a pass's workers gets the same number, whichever of them asks first."""
        info, cells, mask = get_worker_info(), self._passes.tolist(), (1 << _EPOCH_BITS) - 1
        slot, token = (1 + info.id % _SLOTS, 1 + (info.seed - info.id) % (1 << 38)) if info else (0, 0)
        alike = [cell & mask for cell in cells if info and cell >> _EPOCH_BITS == token]
        if (
            info and cells[slot] >> _EPOCH_BITS == token
        ):  # a persistent worker, or a program that seeds each epoch alike
            epoch = cells[slot] & mask
        else:
            epoch = min(alike) - 1 if alike else max(cell & mask for cell in cells)
        self._passes[slot] = token << _EPOCH_BITS | epoch + 1
        return int(epoch)

    def __iter__(self) -> Iterator[Any]:
        plan, info = self._plan, get_worker_info()
        if plan is None:
            plan = self._new_plan(self._next_epoch())
        elif self._latest and self._latest.has_given:  # a dataset around this one goes through it again and again
            plan = self._plan = plan | {"epoch": plan["epoch"] + (1 << _EPOCH_BITS), "rest": None}
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        seed = seeds.derive(b"shards", self.seed, plan["epoch"])

        def open_piece(plain: Any) -> ShardReader:
            piece = pieces.piece_from(plain)
            shard = self.shards[piece.shard]
            return ShardReader(piece, shard, _name_of(shard), self.read, seed)

        shuffle = self.seed, plan["epoch"], plan["rank"] * workers + worker
        own = self._pieces_of(plan)[worker::workers]
        reader = Reader(own, open_piece, self.shuffle_buffer * self.shuffle, shuffle, self._take)
        self._latest = reader if self._plan else None
        return reader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None, "_latest": None, "_take": _take_once}

    # What follows is for surefeed's loader. A plan says what one rank reads in one epoch, and goes in its state.

    def _new_plan(self, epoch: int) -> dict[str, Any]:
        rank, replicas = self._place.now()
        return {"epoch": epoch, "rank": rank, "replicas": replicas, "rest": None}

    def _pieces_of(self, plan: dict[str, Any]) -> list[Any]:
        if plan["rest"] is not None:
            return list(plan["rest"])
        count = len(self.shards)
        order = pieces.permutation(count, self.seed, plan["epoch"], 0) if self.shuffle else range(count)
        return pieces.share(order, plan["rank"], plan["replicas"])

    def _begin(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """In the training process: return the plan of the epoch that starts, or goes on."""
        if saved:
            self.set_epoch(saved["epoch"] + 1)
        return {name: saved[name] for name in self._new_plan(0)} if saved else self._new_plan(self._next_epoch())

    def _serve(self, plan: dict[str, Any] | None, take: Take | None = None) -> None:
        self._plan, self._latest, self._take = plan, None, take or _take_once

    def _saved(self, plan: dict[str, Any] | None) -> dict[str, Any]:
        """`plan` is None between epochs. The shards' names are one text, which is made once and never copied."""
        if self._names is None or self._names[0] != self.shards:
            self._names = list(self.shards), "\n".join(map(_name_of, self.shards))
        upcoming = int((self._passes & (1 << _EPOCH_BITS) - 1).max())
        settings = [self.seed, self.shuffle, self.shuffle_buffer]
        return (plan or self._new_plan(upcoming)) | {"shards": self._names[1], "settings": settings}

    def _check(self, saved: dict[str, Any]) -> None:
        """Raise ValueError unless the epoch of a saved plan can go on with these shards."""
        now = self._saved(None)
        before, after = saved["shards"].split("\n"), now["shards"].split("\n")
        if before != after:
            gone, new = sorted(set(before) - set(after)), sorted(set(after) - set(before))
            moved = next((name for name, other in zip(after, before) if name != other), after[-1])
            what = f"{gone[0]} is gone" if gone else f"{new[0]} is new" if new else f"{moved} has another place"
            raise ValueError(
                f"The list of shards has changed since the state was saved: {what}. Give the stream the shards that "
                "it had, or load {} to start afresh."
            )
        if saved["settings"][:2] != now["settings"][:2]:
            raise ValueError(f"The state is of a ShardStream with seed, shuffle = {saved['settings'][:2]}.")

    def _rest(self, plans: list[tuple[dict[str, Any], list[Any]]]) -> dict[str, Any]:
        """Return this rank's plan for the unseen samples. Each saved plan comes with its workers' states."""
        rank, replicas = self._place.now()
        if plans[0][0]["replicas"] == replicas and any(plan["rank"] == rank for plan, _ in plans):
            plans, parts = [each for each in plans if each[0]["rank"] == rank][:1], (0, 1)
        else:
            plans, parts = sorted({each[0]["rank"]: each for each in plans}.values(), key=_rank_of), (rank, replicas)
            if len(plans) != plans[0][0]["replicas"] or len({plan["epoch"] for plan, _ in plans}) > 1:
                raise ValueError(
                    f"The state was saved on {plans[0][0]['replicas']} ranks, and to share out the rest of its epoch "
                    "anew takes the states of them all, from one step. Gather them with all_gather_object when you "
                    "save, and give load_state_dict the list."
                )
        rest: list[Any] = []
        for plan, states in plans:
            own = self._pieces_of(plan)
            for worker, state in enumerate(states):
                rest += pieces.unseen(own[worker :: len(states)], state)
        rest.sort(key=lambda piece: (isinstance(piece, int), self.shuffle and zlib.crc32(repr(piece).encode())))
        return self._saved(self._new_plan(plans[0][0]["epoch"]) | {"rest": pieces.share(rest, *parts)})


def _take_once(function: Callable[[int], list[Any]], count: int) -> list[Any]:
    return function(count)


def _rank_of(saved: tuple[dict[str, Any], list[Any]]) -> int:
    return operator.index(saved[0]["rank"])
