"""Whether a saved dict is whole, and fits the loader that it is given to."""

import copy
import re
from typing import Any, get_args

from surefeed._batches.spec import ReadingKind
from surefeed._checkpoint import other_ranks, shards
from surefeed._checkpoint.format import FORMAT, Resume, shape, stream_ranks
from surefeed._checkpoint.older import upgraded
from surefeed._config import LoaderConfig
from surefeed._introspection.objects import length_of
from surefeed._order.by_kind import order_type
from surefeed._order.samplers import innermost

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
            return shards.fitted(config, streams["dataset"], states)
    state = _whole(ranks[config.rank if len(ranks) == config.world_size else 0])
    for path, plans in streams.items():
        if state["started"] and path in state["shards"]:
            plans.check(state["shards"][path])
    return state


def _is_of_a_peer(config: LoaderConfig, state: dict[str, Any]) -> bool:
    """Say whether another rank's stream is this one's too, as in a tensor-parallel group, and has its own state."""
    has_own_state = all(worker["state"] for worker in state["workers"] if worker)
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
        if is_same_on_all_ranks or _is_of_a_peer(config, state):
            state["rank"] = config.rank
    expected, order = shape(config), order_type(config)(config, state["epoch"])
    state, hindrance = other_ranks.adapted(config, state)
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
    if hindrance and other_ranks.replicas_differ(config, state):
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
