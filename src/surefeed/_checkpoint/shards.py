"""Fit the state of a `ShardStream`'s loader to another number of ranks or workers."""

from typing import Any

from surefeed._batches.spec import ShardPlans
from surefeed._config import LoaderConfig


def _plan_of(state: dict[str, Any]) -> dict[str, Any]:
    plan: dict[str, Any] = state["shards"]["dataset"]
    return plan


def _with_readers(state: dict[str, Any], epoch: int) -> tuple[dict[str, Any], list[Any]]:
    """Return one rank's plan for this epoch, and the state of each of its workers' readers."""
    if not state["started"]:  # the rank had come to its end and has saved the next epoch, so nothing is left
        return _plan_of(state) | {"rest": [], "epoch": epoch}, []
    return _plan_of(state), [worker and worker["state"] and worker["state"][1] for worker in state["workers"]]


def _check_whole(plans: ShardPlans, state: dict[str, Any]) -> None:
    """A worker that has given no batch may still have the state of the epoch before."""
    damaged = ValueError("The state is damaged: its workers' places do not fit its shards and its epoch.")
    try:
        readers = [worker["state"][1] if worker and worker["batches"] else None for worker in state["workers"]]
        is_whole = not state["started"] or plans.is_whole(_plan_of(state), readers)
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise damaged from error
    if not is_whole:
        raise damaged


def fitted(config: LoaderConfig, plans: ShardPlans, states: list[dict[str, Any]]) -> dict[str, Any]:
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
        _check_whole(plans, state)
    here["num_workers"] = config.num_workers
    has_same_buffer = own is not None and _plan_of(own)["settings"] == plans.saved(None)["settings"]
    if own and has_same_buffer and len(own["workers"]) == max(config.num_workers, 1):
        return own | here

    # The unseen samples become a new plan, which is read from its start.
    rest = plans.rest([_with_readers(state, _plan_of(begun)["epoch"]) for state in states])
    at_start = {"batches": 0, "next_worker": 0, "workers": [None]}
    return (own or begun) | here | at_start | {"shards": {"dataset": rest}}
