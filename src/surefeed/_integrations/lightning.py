"""Where Lightning believes that it is, which a loader can't tell from the calls that it gets.

Lightning calls `iter()` before it says which epoch comes. After a checkpoint from an epoch's last
batch, it takes the loader's empty rest for the whole next epoch, and after a reload of the loader it
would get epoch 0 again. Its first `next()` is the earliest moment at which that can be put right.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from surefeed._base import worker_context
from surefeed._base.callers import frames_in
from surefeed._base.integrations import Handle, Integration
from surefeed._shipping.packer import Packer

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


_TRAINING_HOOKS = frozenset(
    "setup teardown prepare_data configure_optimizers train_dataloader val_dataloader test_dataloader "
    "predict_dataloader training_step validation_step test_step predict_step".split()
)


class Support(Integration):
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
        """It validates after the batch that `len(loader)` says is the last."""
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
        """Its fetcher runs a batch ahead of a stream."""
        frame = next(frames_in(*(f"{package}.loops.fetchers" for package in _PACKAGES)), None)
        if frame is None or not hasattr(frame.f_locals.get("self"), "batches"):
            return None
        fetcher = weakref.ref(frame.f_locals["self"])
        return lambda: bool(getattr(fetcher(), "batches", None))


_TRAINER_FACTS = frozenset(
    "current_epoch global_step max_epochs max_steps global_rank local_rank world_size num_devices num_nodes "
    "is_global_zero training validating testing predicting sanity_checking evaluating precision".split()
)


def _reduce_trainer(trainer: Any, packer: Packer) -> Any:
    """A DataModule points at its Trainer, which holds the model, the optimizers and the loggers."""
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
        found = worker_context.ask("attribute", (self._token, name))
        if not found:
            raise AttributeError(f"'Trainer' object has no attribute {name!r}")
        return vars(self).setdefault(name, found[0])
