"""Where a loader is, as a dict of plain values. docs/resume.md gives the format."""

import copy
import pickle
from typing import Any, NamedTuple

from .._batches import states
from .._batches.recipe import Cursor
from .._wire.pickler import dumps
from .order import END, Order, check_of, epoch_of
from .setup import Setup

FORMAT = 1


class Mark(NamedTuple):
    """The position after a batch. It is replaced whole, so that a signal handler never sees half of one."""

    batches: int = 0  # all before this position are handed out
    ahead: tuple[int, ...] = ()  # and these later ones, with in_order=False
    skipped: int = 0
    key: Any = END  # of the batch before `batches`
    sampler_state: bytes | None = None
    exhausted: bool = False
    cursors: tuple[Cursor | None, ...] = ()
    next_worker: int = 0


class Progress:
    """What a checkpoint needs of an epoch. It outlives the epoch's iterator and workers."""

    def __init__(self, epoch: int, base_seed: int, order: Order | None, dataset_epoch: int | None, mark: Mark):
        self.epoch, self.base_seed, self.order, self.mark = epoch, base_seed, order, mark
        self.dataset_epoch = dataset_epoch
        self.pipe_seed: int | None = None
        self.finished = False
        self.previous = mark
        self.prefetcher: Any = None

    def last_trained_on(self) -> Mark:
        """A batch that Lightning has taken ahead of its loop does not count as handed out."""
        return self.previous if self.prefetcher and getattr(self.prefetcher(), "batches", None) else self.mark


def _shape(setup: Setup) -> dict[str, Any]:
    """What must be the same in the loader that resumes."""
    length = None
    size: Any = getattr(setup.index_sampler, "batch_size", None)
    if not setup.recipe.is_stream and hasattr(type(setup.recipe.dataset), "__len__"):
        try:
            length = len(setup.recipe.dataset)
        except Exception:
            length = None
    return {
        "kind": "stream" if setup.recipe.is_stream else "map",
        "length": length,
        "batch_size": int(size) if setup.recipe.batched and hasattr(type(size), "__index__") else None,
        "drop_last": bool(setup.recipe.drop_last),
        "world_size": setup.world_size,
        "seed": setup.options.seed,
        "sampler": "shuffle" if setup.keyed else "sequential" if _innermost(setup) == "SequentialSampler" else "other",
    }


def _innermost(setup: Setup) -> str:
    return type(getattr(setup.index_sampler, "sampler", setup.index_sampler)).__name__


def _opened(state: bytes | None) -> Any:
    try:
        return None if state is None else pickle.loads(state)
    except Exception:
        return None


def _closed(state: Any) -> bytes | None:
    return None if state is None else dumps(state)


def _with_states(origin: dict[str, Any] | None, convert: Any) -> dict[str, Any] | None:
    if origin is None:
        return None
    return {
        "epochs": list(origin["epochs"]),
        "states": [convert(state) for state in origin["states"]],
        "generators": copy.deepcopy(origin["generators"]) if origin["generators"] else {},
    }


def save(setup: Setup, progress: Progress | None, next_epoch: int) -> dict[str, Any]:
    between = progress is None or progress.finished
    if progress is None or between:
        cursors = progress.mark.cursors if progress and (setup.persistent or not setup.num_workers) else ()
        origin = None if setup.recipe.is_stream else Order(setup, next_epoch).capture(with_global=False)
        progress = Progress(next_epoch, 0, None, None, Mark(cursors=cursors))
    else:
        origin = (progress.order.origin or progress.order.capture()) if progress.order else None
    mark = progress.last_trained_on()
    return {
        "format": FORMAT,
        **_shape(setup),
        "rank": setup.rank,
        "num_workers": setup.num_workers,
        "epoch": progress.epoch,
        "started": not between,
        "batches": mark.batches,
        "ahead": list(mark.ahead),
        "skipped": mark.skipped,
        "base_seed": progress.base_seed,
        "pipe_seed": progress.pipe_seed,
        "dataset_epoch": progress.dataset_epoch,
        "order": {
            "origin": _with_states(origin, _opened),
            "state": _opened(mark.sampler_state),
            "exhausted": mark.exhausted,
            "check": None if mark.key is END else check_of(mark.key),
        },
        "workers": [c and {**c._asdict(), "state": _opened(c.state)} for c in mark.cursors],
        "next_worker": mark.next_worker,
    }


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


def check(setup: Setup, state: Any) -> None:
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
    expected = _shape(setup)
    if state["started"] and (setup.recipe.is_stream or any(state["workers"])):  # each worker has its own place
        expected |= {"num_workers": setup.num_workers} | ({"rank": setup.rank} if setup.recipe.is_stream else {})
    for name, value in expected.items():
        if state[name] != value:
            advice = "A stream needs the state that its own rank saved." if name == "rank" else _ADVICE
            raise ValueError(
                f"The state doesn't fit this loader: it was saved with {name}={state[name]!r} "
                f"({_MEANINGS.get(name, 'the argument')}), and here {name}={value!r}. {advice}"
            )
    has_length = _innermost(setup) in ("SequentialSampler", "RandomSampler", "Shuffle")
    if has_length and state["batches"] > (total := len(setup.index_sampler)):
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


class Resume(NamedTuple):
    """A checked state, in the form that an epoch starts from."""

    state: dict[str, Any]
    order: dict[str, Any]
    cursors: tuple[Cursor | None, ...]

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Resume":
        order = state["order"]
        return cls(
            state,
            {**order, "origin": _with_states(order["origin"], _closed), "state": _closed(order["state"])},
            tuple(w and Cursor(w["batches"], w["samples"], w["ended"], _closed(w["state"])) for w in state["workers"]),
        )

    def cursors_for(self, setup: Setup, width: int) -> tuple[Cursor | None, ...]:
        if self.state["started"]:
            if any(self.cursors) and len(self.cursors) != width:
                raise ValueError(f"The state holds the places of {len(self.cursors)} workers, and {width} are running.")
            return self.cursors if any(self.cursors) else (None,) * width
        # Between epochs, only what a dataset carries from one to the next is of use.
        fits = len(self.cursors) == width and self.state["rank"] == setup.rank
        if not fits or any(states.hugging_face_streams(setup.recipe.dataset)):
            return (None,) * width
        return tuple(Cursor(state=c.state) if c and c.state else None for c in self.cursors)


def dataset_epoch(setup: Setup, told: int | None) -> int | None:
    dataset = setup.recipe.dataset
    own = epoch_of(dataset)
    return told if own is None and hasattr(type(dataset), "set_epoch") else own
