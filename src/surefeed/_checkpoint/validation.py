"""Whether a saved dict is whole, and fits the loader that it is given to."""

import copy
from typing import Any

from surefeed._checkpoint import other_ranks
from surefeed._checkpoint.format import FORMAT, Resume, shape, upgraded
from surefeed._config import LoaderConfig
from surefeed._order.by_kind import order_type
from surefeed._order.samplers import innermost

_NONE = type(None)


_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("world_size", "rank", "num_workers", "epoch", "batches", "skipped", "next_worker"), int),
    **dict.fromkeys(("length", "batch_size", "seed", "pipe_seed", "dataset_epoch"), (int, _NONE)),
    **{"kind": str, "sampler": str, "drop_last": bool, "started": bool, "base_seed": int},
    **{"ahead": list, "order": dict, "workers": list, "skipped_samples": list, "earlier": list},
    **{"rank_seeds": (list, _NONE), "sharding": (dict, _NONE), "sharing": (list, _NONE)},
    **{"draws": dict, "carried": dict},
}


_ORDER_FIELDS = {"origin": (dict, _NONE), "state": (list, _NONE), "exhausted": bool, "check": (int, _NONE)}


_ORIGIN_FIELDS = {"epochs": list, "states": list, "generators": dict}


_WORKER_FIELDS = {"batches": int, "samples": int, "ended": bool, "state": (list, _NONE), "check": (list, _NONE)}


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
        _check_list("workers.state", worker["state"] and [None] * len(worker["state"]), object, 2)
    if state["started"] and not state["workers"]:
        raise _damaged("workers", "is empty")
    if state["kind"] == "stream" and state["started"] and state["batches"] and not any(state["workers"]):
        raise _damaged("workers", "holds no place in the stream")
    _check_list("sharing", state["sharing"], (str, bool), 3)
    if state["sharing"] and state["sharing"][0] not in ("one", "shares", "apart", "as saved"):
        raise _damaged("sharing")
    _check_list("draws", list(state["draws"].values()), list)
    _check_list("ahead", state["ahead"], int)
    _check_list("skipped_samples", state["skipped_samples"], str)
    _check_list("rank_seeds", state["rank_seeds"], int, 3)
    _check_list("earlier", state["earlier"], list)
    for stretch in state["earlier"]:
        _check_list("earlier", stretch, int, 2)
    if state["sharding"] is not None:
        _check_fields(state["sharding"], {"replicas": int, "sampler": dict}, "sharding.")


def fitted(config: LoaderConfig, state: Any) -> dict[str, Any]:
    """A copy that this loader can resume from, on this rank. Raises if there is none."""
    if not isinstance(state, dict):
        raise TypeError(f"load_state_dict needs the dict from state_dict(), not {type(state).__name__}")
    version = state.get("format")
    if type(version) is not int or version < 1:
        raise ValueError(f"This is not a state of surefeed's loader, or it is damaged: 'format' is {version!r}.")
    if version > FORMAT:
        raise ValueError(f"The state has format {version}, and this surefeed reads up to {FORMAT}. Upgrade surefeed.")
    if isinstance(ranks := state.get("ranks"), list) and len(ranks) == config.world_size:
        return fitted(config, ranks[config.rank])
    state = copy.deepcopy(upgraded(state))
    _check_whole(state)
    expected, order = shape(config), order_type(config)(config, state["epoch"])
    state, hindrance = other_ranks.adapted(config, state)
    if state["started"] and (not order.is_shared or any(state["workers"])):  # each worker has its own place
        expected |= {} if config.auto else {"num_workers": config.num_workers}
        expected |= {} if order.is_shared else {"rank": config.rank}
    for name, value in expected.items():
        if state[name] != value:
            advice = _OWN_RANK if name == "rank" else hindrance if name in ("world_size", "batch_size") else ""
            raise ValueError(
                f"The state doesn't fit this loader: it was saved with {name}={state[name]!r} "
                f"({_MEANINGS.get(name, 'the argument')}), and here {name}={value!r}. {advice or _ADVICE}"
            )
    if hindrance and other_ranks.replicas_differ(config, state):
        raise ValueError(f"The state doesn't fit this loader: its sampler had another num_replicas. {hindrance}")
    has_length = type(innermost(config.index_sampler)).__name__ in ("SequentialSampler", "RandomSampler", "Shuffle")
    if has_length and state["batches"] > (total := len(config.index_sampler)):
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
