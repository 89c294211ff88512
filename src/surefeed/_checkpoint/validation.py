"""Whether a saved dict is whole, and fits the loader that it is given to."""

from typing import Any

from surefeed._checkpoint.format import FORMAT, shape
from surefeed._config import LoaderConfig
from surefeed._order.by_kind import order_type
from surefeed._order.samplers import innermost

_NONE = type(None)


_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("world_size", "rank", "num_workers", "epoch", "batches", "skipped", "next_worker"), int),
    **dict.fromkeys(("length", "batch_size", "seed", "pipe_seed", "dataset_epoch"), (int, _NONE)),
    **{"kind": str, "sampler": str, "drop_last": bool, "started": bool, "base_seed": int},
    **{"ahead": list, "order": dict, "workers": list},
}


_ORDER_FIELDS = {"origin": (dict, _NONE), "state": (list, _NONE), "exhausted": bool, "check": (int, _NONE)}


_ORIGIN_FIELDS = {"epochs": list, "states": list, "generators": dict}


_WORKER_FIELDS = {"batches": int, "samples": int, "ended": bool, "state": (list, _NONE)}


def _check_fields(found: Any, fields: dict[str, Any], where: str = "") -> None:
    if not isinstance(found, dict):
        raise ValueError(f"The loader's state is damaged: {where[:-1]!r} is {found!r:.60}, not a dict.")
    for name, kinds in fields.items():
        if name not in found:
            raise ValueError(f"The loader's state is damaged: {where + name!r} is missing.")
        value = found[name]
        if not isinstance(value, kinds) or (type(value) is int and value < 0 and name != "seed"):
            raise ValueError(f"The loader's state is damaged: {where + name!r} is {value!r:.60}.")


def check(config: LoaderConfig, state: Any) -> None:
    """Raise if the state is not one that this loader can resume from."""
    if not isinstance(state, dict):
        raise TypeError(f"load_state_dict needs the dict from state_dict(), not {type(state).__name__}")
    version = state.get("format")
    if type(version) is not int or version < 1:
        raise ValueError(f"This is not a state of surefeed's loader, or it is damaged: 'format' is {version!r}.")
    if version > FORMAT:
        raise ValueError(f"The state has format {version}, and this surefeed reads up to {FORMAT}. Upgrade surefeed.")
    _check_fields(state, _FIELDS)
    _check_fields(state["order"], _ORDER_FIELDS, "order.")
    if state["order"]["origin"] is not None:
        _check_fields(state["order"]["origin"], _ORIGIN_FIELDS, "order.origin.")
    for worker in state["workers"]:
        if worker is not None:
            _check_fields(worker, _WORKER_FIELDS, "workers.")
    for position in state["ahead"]:
        _check_fields({"ahead": position}, {"ahead": int})
    expected, is_shared = shape(config), order_type(config).is_shared
    if state["started"] and (not is_shared or any(state["workers"])):  # each worker has its own place
        expected |= {"num_workers": config.num_workers} | ({} if is_shared else {"rank": config.rank})
    for name, value in expected.items():
        if state[name] != value:
            advice = "A stream needs the state that its own rank saved." if name == "rank" else _ADVICE
            raise ValueError(
                f"The state doesn't fit this loader: it was saved with {name}={state[name]!r} "
                f"({_MEANINGS.get(name, 'the argument')}), and here {name}={value!r}. {advice}"
            )
    has_length = type(innermost(config.index_sampler)).__name__ in ("SequentialSampler", "RandomSampler", "Shuffle")
    if has_length and state["batches"] > (total := len(config.index_sampler)):
        raise ValueError(f"The loader's state is damaged: 'batches' is {state['batches']}, of {total}.")


_ADVICE = "Build the loader as it was, or load {} to start afresh."


_MEANINGS = {
    "kind": "the kind of dataset",
    "length": "the length of the dataset",
    "batch_size": "the batch size",
    "world_size": "the world size",
    "rank": "the rank",
    "sampler": "the order",
}
