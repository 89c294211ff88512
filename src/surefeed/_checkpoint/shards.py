"""Fit the state of a `ShardStream`'s loader to another number of ranks or workers."""

from typing import Any

from surefeed._config import LoaderConfig


def _reader_states(state: dict[str, Any]) -> list[Any]:
    return [worker and worker["state"] and worker["state"][1] for worker in state["workers"]]


def fitted(config: LoaderConfig, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return this rank's state, of one or of all ranks' whole states. Raises ValueError."""
    stream = config.spec.dataset
    begun = [state for state in states if state["started"]]
    same_ranks = (stream.rank, stream.num_replicas)
    own = next(
        (s for s in states if (s["shards"]["dataset"]["rank"], s["shards"]["dataset"]["replicas"]) == same_ranks), None
    )
    here = {"rank": config.rank, "world_size": config.world_size, "batch_size": config.batch_size}
    if not begun or (own and not own["started"]):
        return (own or states[0]) | here | {"workers": []}
    stream._check(begun[0]["shards"]["dataset"])
    is_same_buffer = own and own["shards"]["dataset"]["settings"] == stream._saved(None)["settings"]
    if own and is_same_buffer and len(own["workers"]) == max(config.num_workers, 1):
        return own | here | {"num_workers": config.num_workers}
    # A rank that had come to its end has saved the next epoch, and has nothing left of this one.
    finished = {"rest": [], "epoch": begun[0]["shards"]["dataset"]["epoch"]}
    plans = [
        (state["shards"]["dataset"], _reader_states(state))
        if state["started"]
        else (state["shards"]["dataset"] | finished, [])
        for state in states
    ]
    fresh = {"batches": 0, "next_worker": 0, "sharing": None, "workers": [None], "num_workers": config.num_workers}
    return (own or begun[0]) | here | fresh | {"shards": {"dataset": stream._rest(plans)}}
