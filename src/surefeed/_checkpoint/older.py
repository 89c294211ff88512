"""Bring a state of formats 1 to 3 into today's format."""

import copy
from typing import Any

from surefeed._base.generator_states import set_generator_state
from surefeed._batches import generators
from surefeed._batches.spec import Reading
from surefeed._config import LoaderConfig


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A state of any released format in today's. What is damaged in it stays so."""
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
