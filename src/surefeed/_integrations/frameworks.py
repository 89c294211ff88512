"""Training frameworks, which tell a loader too little about where they are."""

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from surefeed._base import processes, torch_internals
from surefeed._base.integrations import Handle, Integration, frames_in, is_instance
from surefeed._loader import DataLoader, arguments_for_copy, read
from surefeed._objects import reach
from surefeed._position.samplers import nested

if TYPE_CHECKING:
    from surefeed._fresh.packer import Packer

# Accelerate, and the Transformers `Trainer` on top of it.
#
# `prepare()` and `skip_first_batches()` read torch's arguments off a loader, and wrap a new one in a
# `DataLoaderAdapter`. They have no hook for its class, so the adapter's constructor is wrapped here. From there on
# its own hooks for stateful loaders serve: `save_state` and `load_state` ask for the loader's state.

_MODULE = "accelerate.data_loader"


class _Prepared(DataLoader[Any]):
    """The loader within an adapter, which counts the epochs."""

    adapter: "weakref.ref[Any] | None" = None
    whole: "weakref.ref[Any] | None" = None  # the adapter whose epoch this one finishes, after `skip_first_batches`
    _states_asked = 0
    _passes_skipped = 0  # whole passes of a stream that `skip_first_batches` has gone through, unseen by the script

    def serve(self, adapter: Any, source: Any, *, chose_prefetch: bool, is_shared_out: bool) -> None:
        """`source` is the loader whose arguments this one was built from, if that is one of ours."""
        self.adapter, self.whole = weakref.ref(adapter), getattr(source, "adapter", None)
        self._chose_prefetch, position = chose_prefetch, self._loader_state.position
        if is_shared_out and torch_internals.kind_of(self) == "stream":
            position.leave_sharding_to_framework()
        theirs = source._loader_state.position if source is not None else None
        if theirs and theirs.resume and theirs.resume.started:
            if read(source).options.seed is None:  # only the state knows the epoch's order
                theirs.resume_from_start()
                samplers = [*map(id, nested(torch_internals.index_sampler(source)))]
                own = map(id, nested(torch_internals.index_sampler(self)))
                position.take_order_from(theirs, [samplers.index(key) if key in samplers else None for key in own])
            theirs.drop_resume()

    def __iter__(self) -> Any:
        adapter = self.adapter() if self.adapter else None
        self._states_asked = 0
        if adapter is None:
            return super().__iter__()
        self._loader_state.position.follow_count(adapter.iteration)
        if self._passes_skipped:
            self.set_epoch(adapter.iteration + self._passes_skipped)
        whole = self.whole() if self.whole else None
        if whole is not None:
            whole.iteration = adapter.iteration + 1
        if whole is not None and adapter.skip_batches and read(self).options.seed is not None:
            return self._through_later_passes(adapter, whole.base_dataloader)
        return super().__iter__()

    def _through_later_passes(self, adapter: Any, whole: "_Prepared") -> Iterator[Any]:
        """Skip through whole passes, as the `Trainer` skips every step that it has taken on a stream."""
        turns = adapter.state.num_processes if _dispatches(adapter) and not adapter.split_batches else 1
        steps_left = adapter.skip_batches
        for passes in itertools.count(1):
            count = 0
            for count, batch in enumerate(super().__iter__(), 1):  # noqa: B007
                yield batch
            steps = count // turns if adapter._drop_last else -(-count // turns)
            if not count or steps > steps_left or (steps == steps_left and passes == 1):
                return
            steps_left -= steps
            if count % turns:  # the next pass must begin a step, so this one's last is filled, and skipped too
                yield from [batch] * (-count % turns)
                adapter.skip_batches += bool(adapter._drop_last)
            whole._passes_skipped = passes
            self.set_epoch(adapter.iteration + passes)

    def is_first_of(self, turns: int) -> bool:
        """Count one question for the state. Say whether it is the first of a round of this many."""
        self._states_asked += 1
        return (self._states_asked - 1) % turns == 0

    def with_other_ranks(self, state: dict[str, Any]) -> dict[str, Any]:
        return self._loader_state.position.with_other_ranks(state, on_every_rank=True)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"adapter": None, "whole": None}


def _wrap(name: str) -> Callable[[Any], None]:
    """Put a method in the adapter's class. It gets the stock one first, and serves only adapters of ours."""

    def put(method: Any) -> None:
        kind = sys.modules[_MODULE].DataLoaderAdapter
        stock = getattr(kind, name)

        @functools.wraps(stock)
        def either(adapter: Any, *arguments: Any, **keywords: Any) -> Any:
            if name == "__init__" or isinstance(vars(adapter).get("base_dataloader"), _Prepared):
                return method(stock, adapter, *arguments, **keywords)
            return stock(adapter, *arguments, **keywords)

        setattr(kind, name, either)

    return put


def _dispatches(adapter: Any) -> bool:
    return type(adapter).__name__ == "DataLoaderDispatcher"


def _update_state(stock: Any, adapter: Any) -> None:
    """Take the loader's state once a step. A dispatcher asks before it reads each process's batch."""
    reads_once = adapter.split_batches if _dispatches(adapter) else True
    if reads_once or adapter.end_of_dataloader or vars(adapter).get("submesh_tp"):
        turns = 1
    else:
        turns = adapter.state.num_processes
    if adapter.base_dataloader.is_first_of(turns):
        adapter.dl_state_dict = adapter.base_dataloader.state_dict()


def _state_dict(stock: Any, adapter: Any) -> Any:
    """Return the states of all ranks if each has its own stream, as every process writes to the same file."""
    return adapter.base_dataloader.with_other_ranks(adapter.dl_state_dict)


def _load_state_dict(stock: Any, adapter: Any, state_dict: dict[str, Any]) -> None:
    stock(adapter, state_dict)
    position, config = adapter.base_dataloader._loader_state.position, read(adapter.base_dataloader)
    # `seed` is how a script asks for its position. Any other skips by itself, and gets only the epoch's order.
    if position.is_unasked and (config.options.seed is None or (config.auto and config.has_drawn_seed)):
        position.resume_from_start()
    adapter.dl_state_dict = adapter.base_dataloader.state_dict()
    adapter.iteration = adapter.dl_state_dict["epoch"]


class AccelerateSupport(Integration):
    def __init__(self) -> None:
        self._read = threading.local()  # the loader whose arguments were read last
        self._installed: Any = None
        self._is_wrapped = False

    def on_arguments_read(self, loader: Any) -> None:
        self._read.loader = weakref.ref(loader)
        self._wrap_adapter()

    def on_install(self, installed: Any) -> None:
        self._installed = installed
        self._wrap_adapter()

    def on_stream_built(self) -> None:
        self._wrap_adapter()

    def _wrap_adapter(self) -> None:
        if not self._is_wrapped and hasattr(sys.modules.get(_MODULE), "DataLoaderAdapter"):
            self._is_wrapped = True
            _wrap("__init__")(self._build)
            _wrap("_update_state_dict")(_update_state)
            _wrap("state_dict")(_state_dict)
            _wrap("load_state_dict")(_load_state_dict)

    def _build(
        self,
        stock: Any,
        adapter: Any,
        dataset: Any,
        use_stateful_dataloader: bool = False,
        batch_sampler: Any = None,
        **given: Any,
    ) -> None:
        is_shared_out = _dispatches(adapter) or is_instance(dataset, _MODULE, "IterableDatasetShard")
        for _, thing in reach.near({"dataset": dataset}) if is_shared_out else ():
            if hasattr(type(thing), "__surefeed_shards__"):
                thing.__surefeed_shards__().leave_to_framework()
        source = vars(self._read).pop("loader", type(None))()
        is_source = source is not None and source.collate_fn == given.get("collate_fn")
        # `prepare()` wraps a stream, or makes a new one of some of a Hugging Face stream's shards.
        is_of_shards = is_instance(dataset, "datasets", "IterableDataset") and type(
            getattr(source, "dataset", None)
        ) is type(dataset)
        if is_source and (
            is_of_shards or any(source.dataset is each for each in (dataset, getattr(dataset, "dataset", None)))
        ):
            arguments = arguments_for_copy(source)
        elif self._installed and self._installed.options.seed is not None and given.get("generator") is None:
            source = None
            arguments = self._installed.arguments(
                dataset, given.get("batch_size") or getattr(batch_sampler, "batch_size", None)
            )
        else:
            stock(
                adapter, dataset, use_stateful_dataloader=use_stateful_dataloader, batch_sampler=batch_sampler, **given
            )
            return
        # Under a dispatcher only the main process reads, so no other may write its state over that one's.
        adapter.use_stateful_dataloader = not _dispatches(adapter) or torch_internals.rank_and_world()[0] == 0
        adapter.base_dataloader = loader = _Prepared(dataset, batch_sampler=batch_sampler, **given | arguments)
        chose_prefetch = given.get("prefetch_factor") not in (None, 2)
        loader.serve(adapter, source, chose_prefetch=chose_prefetch, is_shared_out=is_shared_out)
        adapter.dl_state_dict = loader.state_dict()

    def current_run(self) -> Any:
        callers = (frame.f_locals.get("self") for frame in frames_in("accelerate.accelerator"))
        return next((caller for caller in callers if is_instance(caller, "accelerate", "Accelerator")), None)

    def is_restoring(self) -> bool:
        return any(frame.f_code.co_name == "load_accelerator_state" for frame in frames_in("accelerate.checkpointing"))

    def shares_out_later(self) -> bool:
        """Say whether the loader may be unsharded. Only one within a `DataLoaderShard` is known to be sharded."""
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        callers = [type(frame.f_locals.get("self")).__name__ for frame in frames_in(_MODULE)]
        return bool(state and state._shared_state) and "DataLoaderShard" not in callers

    def batches_left_out(self, sampler: Any) -> int:
        return int(sampler.skip_batches) if is_instance(sampler, _MODULE, "SkipBatchSampler") else 0

    def refuse_second_sharding(self) -> None:
        for frame in frames_in("accelerate.data_loader"):
            owner = frame.f_locals.get("self")
            shards = getattr(owner, "num_processes", 1) if type(owner).__name__ == "BatchSamplerShard" else 1
            if shards > 1 or type(owner).__name__ == "DataLoaderDispatcher":
                raise RuntimeError(
                    "Accelerate is sharding a sampler that already gives each rank its own samples, so "
                    "most samples would never be seen. Leave this loader out of prepare() and pass it "
                    "device=accelerator.device, or build the sampler with num_replicas=1."
                )


# Where Lightning believes that it is, which a loader can't tell from the calls that it gets.
#
# Lightning calls `iter()` before it says which epoch comes. After a checkpoint from an epoch's last batch, it takes
# the loader's empty rest for the whole next epoch, and after a reload of the loader it would get epoch 0 again. Its
# first `next()` is the earliest moment at which that can be put right.

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


_TRAINING_HOOKS = frozenset(
    "setup teardown prepare_data configure_optimizers train_dataloader val_dataloader test_dataloader "
    "predict_dataloader training_step validation_step test_step predict_step".split()
)


class LightningSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [(f"{package}.trainer.trainer", "Trainer", _reduce_trainer) for package in _PACKAGES]

    def stays_behind(self, kind: type) -> bool:
        return any(base.__name__ == "Trainer" and base.__module__.startswith(_PACKAGES) for base in kind.__mro__)

    def is_training_method(self, kind: type, name: str) -> bool:
        is_hook = name == "__init__" or name in _TRAINING_HOOKS or name.startswith("on_")
        return is_hook and any(base.__module__.startswith(("lightning.", *_PACKAGES)) for base in kind.__mro__)

    def epoch_being_started(self) -> int | None:
        for frame in frames_in(*(f"{package}.loops.training_epoch_loop" for package in _PACKAGES)):
            if frame.f_code.co_name == "advance":
                trainer, fetcher = frame.f_locals["self"].trainer, frame.f_locals.get("data_fetcher")
                is_first = getattr(fetcher, "fetched", None) == 0 and not getattr(trainer, "validating", True)
                return int(trainer.current_epoch) if is_first else None
        return None

    def is_before_training(self) -> bool:
        frames = frames_in(*(f"{package}.trainer.trainer" for package in _PACKAGES))
        return any(frame.f_code.co_name == "_run_sanity_check" for frame in frames)

    def saves_one_rank(self) -> bool:
        return any(True for _ in frames_in(*(f"{package}.utilities.combined_loader" for package in _PACKAGES)))

    def _in_combined_loader(self, method: str) -> bool:
        frames = frames_in(*(f"{package}.utilities.combined_loader" for package in _PACKAGES))
        return any(frame.f_code.co_name == method for frame in frames)

    def needs_exact_length(self) -> bool:
        """Say whether the length must be exact. Lightning validates after the batch that it says is the last."""
        return self.saves_one_rank()

    def current_run(self) -> Any:
        frames = frames_in(*(f"{package}.trainer.trainer" for package in _PACKAGES))
        return next((frame.f_locals["self"] for frame in frames if "self" in frame.f_locals), None)

    def is_cycling(self) -> bool:
        return self._in_combined_loader("__next__")

    def is_restoring(self) -> bool:
        return self._in_combined_loader("_load_state_dicts")

    def data_parallel_place(self) -> tuple[int, int] | None:
        for frame in frames_in(*(f"{package}.trainer.trainer" for package in _PACKAGES)):
            strategy = getattr(frame.f_locals.get("self"), "strategy", None)
            if getattr(strategy, "_device_mesh", None) is not None:
                place = strategy.distributed_sampler_kwargs  # type: ignore[union-attr]
                return place["rank"], place["num_replicas"]
        return None

    def read_ahead(self) -> Callable[[], bool] | None:
        """Return a function that says whether Lightning's fetcher holds a batch, as it runs ahead of a stream."""
        frame = next(frames_in(*(f"{package}.loops.fetchers" for package in _PACKAGES)), None)
        if frame is None or not hasattr(frame.f_locals.get("self"), "batches"):
            return None
        fetcher = weakref.ref(frame.f_locals["self"])
        return lambda: bool(getattr(fetcher(), "batches", None))


_TRAINER_FACTS = frozenset(
    "current_epoch global_step max_epochs max_steps global_rank local_rank world_size num_devices num_nodes "
    "is_global_zero training validating testing predicting sanity_checking evaluating precision".split()
)


def _reduce_trainer(trainer: Any, packer: "Packer") -> Any:
    """Reduce a Trainer to a stand-in. It holds the model and the optimizers, and a DataModule points at it."""
    facts = {}
    for name in _TRAINER_FACTS:
        with contextlib.suppress(Exception):  # a worker that needs it asks again, and gets the error
            facts[name] = getattr(trainer, name)
    packer.lent[id(trainer)] = trainer
    return _Remote, (id(trainer), facts)


class _Remote:
    """Stands for an object of the training process, and fetches each attribute on first use."""

    def __init__(self, token: int, facts: dict[str, Any]) -> None:
        vars(self).update(facts, _token=token)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = processes.ask_trainer("attribute", (self._token, name))
        if not found:
            raise AttributeError(f"'Trainer' object has no attribute {name!r}")
        return vars(self).setdefault(name, found[0])
