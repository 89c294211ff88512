"""States and several ranks: adapt one to another number of them, and gather those of a stream."""

import itertools
import pickle
import time
from typing import Any

from surefeed._base import torch_internals
from surefeed._base.errors import warn
from surefeed._config import LoaderConfig
from surefeed._order import resharding
from surefeed._order.by_kind import order_type
from surefeed._pickling.pickler import dumps

_GATHER_SECONDS = 60
_SECONDS_IF_OPTIONAL = 5  # where a program may well save on its main process alone
_loaders = itertools.count()


def _saved_replicas(state: dict[str, Any], now: dict[str, Any]) -> int:
    if state["sharding"]:
        return int(state["sharding"]["replicas"])
    # Format 1 has the number only in a ChunkSampler's own state.
    own = [each[0] for each in (state["order"]["origin"] or {}).get("states", ()) if each and isinstance(each[0], dict)]
    usual = state["world_size"] if state["world_size"] > 1 or torch_internals.is_distributed() else now["replicas"]
    return int(next((each["num_replicas"] for each in own if "num_replicas" in each), usual))


def replicas_differ(config: LoaderConfig, state: dict[str, Any]) -> bool:
    now = resharding.describe(config)
    return bool(now and state["started"] and state["sharding"] and state["sharding"]["replicas"] != now["replicas"])


def _hindrance(config: LoaderConfig, state: dict[str, Any], now: dict[str, Any] | None) -> str | None:
    if not order_type(config).is_shared:
        return "a stream has no indices to share out anew"
    if now is None:
        return "that needs a DistributedSampler or a ChunkSampler, under the loader's own batch_size"
    if state["seed"] is None:
        return "that needs a state that was saved with seed="
    if state["order"]["origin"] is None or state["sampler"] != "other":
        return "the state was not saved with this kind of sampler"
    if state["sharding"] and state["sharding"]["sampler"] != now["sampler"]:
        return f"the sampler had {state['sharding']['sampler']}, and now has {now['sampler']}"
    if state["started"] and state["ahead"]:
        return "with in_order=False, the other ranks had handed out other batches"
    if state["started"] and any(state["workers"]):
        return "the dataset has a state for each worker"
    return None


def adapted(config: LoaderConfig, state: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The state for this many ranks and this batch size. Else it as it is, and why."""
    now = resharding.describe(config)
    if reason := _hindrance(config, state, now):
        return state, f"It can't go on with other ranks or another batch size: {reason}. Load {{}} to start afresh."
    assert now
    replicas, size = _saved_replicas(state, now), state["batch_size"] or 1
    if (replicas, state["batch_size"], state["world_size"]) == (now["replicas"], config.batch_size, config.world_size):
        return state, ""
    origin = state["order"]["origin"]
    epochs = origin["epochs"][-1:]
    if config.batch_size is not None:  # the batch sampler comes first, and has no epoch
        epochs = [None, *epochs]
    order = {"origin": {"epochs": epochs, "states": [None] * len(epochs), "generators": {}}}
    stretch = [[replicas, state["batches"] * size]] if state["batches"] else []
    return state | {
        "world_size": config.world_size,
        "batch_size": config.batch_size,
        "sharding": now,
        "earlier": state["earlier"] + stretch,
        "batches": 0,
        "order": order | {"state": None, "keys": [], "exhausted": False, "check": None},
        "next_worker": 0,
    }, ""


class Gathering:
    """What one loader remembers of the saves at which the ranks have exchanged its state."""

    def __init__(self) -> None:
        self._number: int | None = None  # which of the loaders that do so it is
        self._saves = self._collective_saves = 0

    def gather(self, state: dict[str, Any], *, on_every_rank: bool, is_collective: bool = False) -> dict[str, Any]:
        """Return rank 0's state with every rank's under "ranks", for a framework that writes only one.

        Each rank keeps its latest state in the process group's store. One that does not save costs a wait, and no
        later save is the worse for it. `is_collective`: every rank saves, and any of them may be the one that writes.
        """
        (rank, world), store = torch_internals.rank_and_world(), torch_internals.default_store()
        self._number = next(_loaders) if self._number is None else self._number
        self._saves += 1
        keys = [f"surefeed/state/{self._number}/{each}" for each in range(world)]
        if is_collective:  # a rank may be a save ahead of one that still reads, but never two
            self._collective_saves += 1
            keys = [f"{key}/{self._collective_saves % 2}" for key in keys]
        store.set(keys[rank], dumps((self._collective_saves if is_collective else self._saves, state)))
        if rank and not on_every_rank:
            return state
        seconds = _SECONDS_IF_OPTIONAL if on_every_rank and not is_collective else _GATHER_SECONDS
        ranks: list[dict[str, Any]] = []
        deadline = time.monotonic() + seconds
        while len(ranks) < world:
            other = len(ranks)
            stored: Any = pickle.loads(store.get(keys[other])) if store.check([keys[other]]) else (0, {})
            saves, theirs = stored
            is_same_step = all(theirs.get(name) == state[name] for name in ("epoch", "started", "batches"))
            if is_collective:
                is_of_this_save = saves == self._collective_saves
            else:  # where every rank saves each time, the counts match even if the ranks are at different steps
                is_of_this_save = is_same_step or (not on_every_rank and saves == self._saves)
            if is_of_this_save:
                ranks.append(theirs)
            elif time.monotonic() > deadline:
                warn(f"Rank {other} has not saved within {seconds} s, so this stream's state serves rank {rank} only.")
                return state
            else:
                time.sleep(0.005)
        return dict(ranks[0], ranks=ranks)
