"""Check a saved state, and fit it to this loader: its format, its ranks and its workers."""

import copy
import itertools
import pickle
import re
import time
from typing import Any, get_args

from surefeed._base import torch_internals
from surefeed._base.errors import warn
from surefeed._base.seeds import set_generator_state
from surefeed._batches import generators
from surefeed._batches.spec import Reading, ReadingKind, ShardPlans
from surefeed._config import LoaderConfig
from surefeed._objects.parts import length_of
from surefeed._objects.pickler import dumps
from surefeed._position import samplers
from surefeed._position.order import order_type
from surefeed._position.position import FORMAT, Resume, shape, stream_ranks
from surefeed._position.samplers import innermost

# States and several ranks: adapt one to another number of them, and gather those of a stream.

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
    now = samplers.describe_sharding(config)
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
    """Return the state for this many ranks and this batch size. If there is none, return it with the reason."""
    now = samplers.describe_sharding(config)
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


# Fit the state of a `ShardStream`'s loader to another number of ranks or workers.


def _plan_of(state: dict[str, Any]) -> dict[str, Any]:
    plan: dict[str, Any] = state["shards"]["dataset"]
    return plan


def _with_readers(state: dict[str, Any], epoch: int) -> tuple[dict[str, Any], list[Any]]:
    """Return one rank's plan for this epoch, and the state of each of its workers' readers."""
    if not state["started"]:  # the rank had come to its end and has saved the next epoch, so nothing is left
        return _plan_of(state) | {"rest": [], "epoch": epoch}, []
    return _plan_of(state), [worker and worker["state"] and worker["state"][1] for worker in state["workers"]]


def _check_all_ranks(plans: ShardPlans, state: dict[str, Any]) -> None:
    """Raise if the workers' places do not fit. One that has given no batch may have an earlier epoch's state."""
    damaged = ValueError("The state is damaged: its workers' places do not fit its shards and its epoch.")
    try:
        readers = [worker["state"][1] if worker and worker["batches"] else None for worker in state["workers"]]
        is_whole = not state["started"] or plans.is_whole(_plan_of(state), readers)
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise damaged from error
    if not is_whole:
        raise damaged


def fitted_to_ranks(config: LoaderConfig, plans: ShardPlans, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return this rank's state, of one or of all ranks' whole states. Raises ValueError."""
    place = plans.place()
    own = next((state for state in states if (_plan_of(state)["rank"], _plan_of(state)["replicas"]) == place), None)
    begun = next((state for state in states if state["started"]), None)
    here = {"rank": config.rank, "world_size": config.world_size, "batch_size": config.batch_size}
    if begun is None or (own and not own["started"]):
        plan = plans.between_epochs([_plan_of(state) for state in ([own] if own else states)])
        return (own or states[0]) | here | {"workers": [], "shards": {"dataset": plan}}

    plans.check(_plan_of(begun))
    for state in states:
        _check_all_ranks(plans, state)
    here["num_workers"] = config.num_workers
    has_same_buffer = own is not None and _plan_of(own)["settings"] == plans.saved(None)["settings"]
    if own and has_same_buffer and len(own["workers"]) == max(config.num_workers, 1):
        return own | here

    # The unseen samples become a new plan, which is read from its start.
    rest = plans.rest([_with_readers(state, _plan_of(begun)["epoch"]) for state in states])
    at_start = {"batches": 0, "next_worker": 0, "workers": [None]}
    return (own or begun) | here | at_start | {"shards": {"dataset": rest}}


# Bring a state of formats 1 to 3 into today's format.


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of any released format in today's format. What is damaged in it stays so."""
    if state["format"] == 1:
        state = state | {"format": 2, "skipped_samples": [], "rank_seeds": None, "sharding": None, "earlier": []}
    if state["format"] == 2:
        workers, has_begun = state.get("workers"), state.get("kind") == "stream" and state.get("started")
        state = state | {
            "format": 3,
            "draws": {},
            "carried": {},
            "shards": {},
            "stream_ranks": None,
            "draws_by_rank": bool(has_begun),
            "sharing": ["as saved"] if has_begun else None,
        }
        if isinstance(workers, list):
            state["workers"] = [each | {"check": None} if isinstance(each, dict) else each for each in workers]
    if state["format"] == 3:
        state = _from_format_3(copy.deepcopy(state))
    return state


def _from_format_3(state: dict[str, Any]) -> dict[str, Any]:
    sharing = state.pop("sharing", None)
    saved_kind = sharing[0] if isinstance(sharing, list) and sharing else None
    kind = {None: "watched", "one": "one", "as saved": "unwatched"}.get(saved_kind, "format 3")
    reading = Reading()._asdict() | {"kind": kind, "left_out": []}
    for worker in state["workers"] if isinstance(state.get("workers"), list) else ():
        if isinstance(worker, dict):
            worker["anchor"], worker["replay"] = None, []
            worker["has_old_check"] = worker.get("check") is not None
            own: Any = worker.get("state")
            is_of_shards = "dataset" in state.get("shards", ()) and isinstance(own, list) and isinstance(own[-1], dict)
            for read in own[-1].get("read", ()) if is_of_shards else ():
                read[3] = ~read[3]  # a negative checksum is of the earlier kind, and is not compared
    for plan in state["shards"].values() if isinstance(state.get("shards"), dict) else ():
        for piece in plan.get("rest") or ():
            if isinstance(piece, list):
                piece[4][1] = ~piece[4][1]
    if isinstance(state.get("order"), dict):
        state["order"]["keys"] = []
    return state | {"format": 4, "reading": reading, "handed_out": [], "generator_keys": None}


def put_carried(config: LoaderConfig, state: dict[str, Any]) -> dict[str, Any]:
    """Give a stream the counters and generators with which an epoch of format 3 began, and return those."""
    carried: dict[str, Any] = state["carried"] if state["rank"] == config.rank else {}
    if not carried:
        return {}
    objects, held = dict(config.spec.reached.objects), generators.held_generators(config.spec.reached).every
    for path, value in carried.items():
        owner, _, name = path.rpartition(".")
        if path in held:
            set_generator_state(held[path], value)
        elif owner in objects and type(value) is int:
            object.__setattr__(objects[owner], name, value)
    return carried


# Whether a saved dict is whole, and fits the loader that it is given to.

_NONE = type(None)
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("world_size", "rank", "num_workers", "epoch", "batches", "skipped", "next_worker"), int),
    **dict.fromkeys(("length", "batch_size", "seed", "pipe_seed", "dataset_epoch"), (int, _NONE)),
    **{"kind": str, "sampler": str, "drop_last": bool, "started": bool, "base_seed": int},
    **{"ahead": list, "order": dict, "workers": list, "skipped_samples": list, "earlier": list},
    **{"rank_seeds": (list, _NONE), "sharding": (dict, _NONE), "generator_keys": (dict, _NONE)},
    **{"reading": dict, "handed_out": list},
    **{"draws": dict, "carried": dict, "shards": dict, "draws_by_rank": bool, "stream_ranks": (dict, _NONE)},
}
_ORDER_FIELDS = {
    "origin": (dict, _NONE),
    "state": (list, _NONE),
    "keys": list,
    "exhausted": bool,
    "check": (int, _NONE),
}
_ORIGIN_FIELDS = {"epochs": list, "states": list, "generators": dict}
_WORKER_FIELDS = {
    "batches": int,
    "samples": int,
    "ended": bool,
    "state": (list, _NONE),
    "check": (list, _NONE),
    "has_old_check": bool,
    "replay": list,
    "anchor": (list, _NONE),
}
_READING_FIELDS = {"kind": str, "field": int, "left_out": list, "batches_before": int, "clean_epochs": int}
_PLAN_FIELDS = {"epoch": int, "rank": int, "replicas": int, "rest": (list, _NONE), "shards": str, "settings": list}


def _check_fields(found: Any, fields: dict[str, Any], where: str = "") -> None:
    if not isinstance(found, dict):
        raise ValueError(f"The loader's state is damaged: {where[:-1]!r} is {found!r:.60}, not a dict.")
    for name, kinds in fields.items():
        if name not in found:
            raise ValueError(f"The loader's state is damaged: {where + name!r} is missing.")
        value = found[name]
        if not isinstance(value, kinds) or (type(value) is int and value < 0 and name != "seed"):
            raise ValueError(f"The loader's state is damaged: {where + name!r} is {value!r:.60}.")


def _damaged(name: str, how: str = "") -> ValueError:
    return ValueError(f"The loader's state is damaged: {name!r} {how or 'is not as it was saved'}.")


def _check_list(name: str, items: list[Any] | None, kinds: Any, length: int | None = None) -> None:
    if items is not None and length not in (None, len(items)):
        raise _damaged(name, f"has {len(items)} entries, not {length}")
    for item in items or ():
        _check_fields({name: item}, {name: kinds})


def _is_hex(text: Any) -> bool:
    return isinstance(text, str) and not len(text) % 16 and bool(re.fullmatch("[0-9a-f]*", text))


def _check_reading(state: dict[str, Any]) -> None:
    reading = state["reading"]
    _check_fields(reading, _READING_FIELDS, "reading.")
    is_known = reading.keys() == _READING_FIELDS.keys() and reading["kind"] in get_args(ReadingKind)
    if not is_known or not all(map(_is_hex, reading["left_out"])):
        raise _damaged("reading")
    for entry in state["handed_out"]:
        is_whole = isinstance(entry, list) and [*map(type, entry)] == [int, int, list] and entry[2]
        if not is_whole or not 0 <= entry[0] < len(state["workers"]) or not all(map(_is_hex, entry[2])):
            raise _damaged("handed_out")
    _check_list("generator_keys", list((state["generator_keys"] or {}).values()), str)


def _check_whole(state: dict[str, Any]) -> None:
    _check_fields(state, _FIELDS)
    order = state["order"]
    _check_fields(order, _ORDER_FIELDS, "order.")
    _check_list("order.state", order["state"], object, 2)
    if (origin := order["origin"]) is not None:
        _check_fields(origin, _ORIGIN_FIELDS, "order.origin.")
        _check_list("order.origin.epochs", origin["epochs"], (int, _NONE), max(len(origin["states"]), 1))
        _check_list("order.origin.states", origin["states"], (list, _NONE), len(origin["epochs"]))
        for own in origin["states"]:
            _check_list("order.origin.states", own and [None] * len(own), object, 2)
    for worker in filter(lambda each: each is not None, state["workers"]):
        _check_fields(worker, _WORKER_FIELDS, "workers.")
        if (anchor := worker["anchor"]) and (len(anchor) != 4 or [*map(type, anchor[:2])] != [int, int]):
            raise _damaged("workers.anchor")
        for batch in worker["replay"]:
            _check_list("workers.replay", batch if isinstance(batch, list) else [], object, 4)
        _check_list("workers.state", worker["state"] and [None] * len(worker["state"]), object, 2)
    if state["started"] and not state["workers"]:
        raise _damaged("workers", "is empty")
    if (
        state["kind"] == "stream"
        and state["started"]
        and state["batches"]
        and not any(state["workers"])
        and not state["drop_last"]
    ):
        raise _damaged("workers", "holds no place in the stream")
    _check_reading(state)
    _check_list("draws", list(state["draws"].values()), list)
    _check_list("ahead", state["ahead"], int)
    _check_list("skipped_samples", state["skipped_samples"], str)
    _check_list("rank_seeds", state["rank_seeds"], int, 3)
    _check_list("earlier", state["earlier"], list)
    for stretch in state["earlier"]:
        _check_list("earlier", stretch, int, 2)
    if state["sharding"] is not None:
        _check_fields(state["sharding"], {"replicas": int, "sampler": dict}, "sharding.")


class DoesNotFit(ValueError):
    """The state is whole, but of a loader with other arguments."""


def _whole(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict):
        raise TypeError(f"load_state_dict needs the dict from state_dict(), not {type(state).__name__}")
    version = state.get("format")
    if type(version) is not int or version < 1:
        raise ValueError(f"This is not a state of surefeed's loader, or it is damaged: 'format' is {version!r}.")
    if version > FORMAT:
        raise ValueError(f"The state has format {version}, and this surefeed reads up to {FORMAT}. Upgrade surefeed.")
    state = copy.deepcopy(upgraded({name: value for name, value in state.items() if name != "ranks"}))
    _check_whole(state)
    for plan in state["shards"].values():
        _check_fields(plan, _PLAN_FIELDS, "shards.")
    return state  # type: ignore[no-any-return]


def _of_this_rank(config: LoaderConfig, given: Any) -> dict[str, Any]:
    """`given` is one state, a list of each rank's, or a state that has such a list under "ranks"."""
    ranks = given if isinstance(given, list) and given else given.get("ranks") if isinstance(given, dict) else None
    ranks = ranks if isinstance(ranks, list) and ranks else [given]
    streams = config.spec.shard_streams()
    if "dataset" in streams:
        states = [*map(_whole, ranks)]
        if all("dataset" in state["shards"] for state in states):
            return fitted_to_ranks(config, streams["dataset"], states)
    state = _whole(ranks[config.rank if len(ranks) == config.world_size else 0])
    for path, plans in streams.items():
        if state["started"] and path in state["shards"]:
            plans.check(state["shards"][path])
    return state


def _may_be_of_a_peer(config: LoaderConfig, state: dict[str, Any]) -> bool:
    """Say whether another rank's stream has its own state, and shows no sign of being another than this rank's.

    Nothing proves that the two are the same, so this decides only between an error and a warning.
    """
    has_own_state = all(worker["state"] or worker["anchor"] for worker in state["workers"] if worker)
    here = stream_ranks(config)
    is_alike = here is not None and config.world_size > 1 and here == (state["stream_ranks"] or {})
    return is_alike and has_own_state and not state["shards"]


def nearest(config: LoaderConfig, state: dict[str, Any]) -> tuple[dict[str, Any] | None, int]:
    """Return a state that fits this loader's batch size, if one can be made, and the samples that come again."""
    state = _whole(state)
    seen, size = state["batches"] * (state["batch_size"] or 1), config.batch_size or 1
    is_exact = state["kind"] == "stream" and all(worker["state"] for worker in state["workers"] if worker)
    changed = state | {"batch_size": config.batch_size, "drop_last": bool(config.spec.drop_last)}
    if not is_exact:
        changed |= {"batches": seen // size, "order": state["order"] | {"check": None}}
    if not is_exact and (state["ahead"] or any(state["workers"]) or state["order"]["state"]):
        return None, seen
    try:
        return fitted(config, changed), 0 if is_exact else seen % size
    except DoesNotFit:
        return None, seen


def fitted(config: LoaderConfig, given: Any, is_same_on_all_ranks: bool = False) -> dict[str, Any]:
    """Return a copy that this loader can resume from, on this rank. Raises if there is none."""
    state = _of_this_rank(config, given)
    if state["kind"] == "stream" and state["rank"] != config.rank and state["started"]:
        if is_same_on_all_ranks:  # each rank was given other samples of it, so the checksums are not this one's
            state["workers"] = [worker and worker | {"check": None} for worker in state["workers"]]
            state["rank"] = config.rank
        elif _may_be_of_a_peer(config, state):
            warn(
                f"Rank {config.rank} resumes its stream from the state of rank {state['rank']}. That is right only if "
                "both ranks read the same samples, as in a tensor-parallel group. If they don't, gather the states "
                "with all_gather_object, and give each rank its own."
            )
            state["rank"] = config.rank
    expected, order = shape(config), order_type(config)(config, state["epoch"])
    state, hindrance = adapted(config, state)
    if state["started"] and (not order.is_shared or any(state["workers"])):  # each worker has its own place
        expected |= {} if config.auto else {"num_workers": config.num_workers}
        expected |= {} if order.is_shared else {"rank": config.rank}
    for name, value in expected.items():
        if state[name] != value:
            advice = _OWN_RANK if name == "rank" else hindrance if name in ("world_size", "batch_size") else ""
            raise DoesNotFit(
                f"The state doesn't fit this loader: it was saved with {name}={state[name]!r} "
                f"({_MEANINGS.get(name, 'the argument')}), and here {name}={value!r}. {advice or _ADVICE}"
            )
    if hindrance and replicas_differ(config, state):
        raise DoesNotFit(f"The state doesn't fit this loader: its sampler had another num_replicas. {hindrance}")
    has_length = type(innermost(config.index_sampler)).__name__ in ("SequentialSampler", "RandomSampler", "Shuffle")
    if has_length and (total := length_of(config.index_sampler)) is not None and state["batches"] > total:
        raise _damaged("batches", f"is {state['batches']}, of {total}")
    if field := order.check(Resume(state).order(config), state["started"]):
        raise _damaged(field)
    return state


_OWN_RANK = (
    "A stream needs the state that its own rank saved: gather them with all_gather_object, and give each its own."
)
_ADVICE = "Build the loader as it was, or load {} to start afresh."


_MEANINGS = {
    "kind": "the kind of dataset",
    "length": "the length of the dataset",
    "batch_size": "the batch size",
    "world_size": "the world size",
    "rank": "the rank",
    "sampler": "the order",
}
