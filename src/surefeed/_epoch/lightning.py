"""Where Lightning believes that it is, which a loader can't tell from the calls that it gets.

Lightning calls `iter()` before it says which epoch comes. After a checkpoint from an epoch's last
batch, it takes the loader's empty rest for the whole next epoch, and after a reload of the loader it
would get epoch 0 again. Its first `next()` is the earliest moment at which that can be put right.
"""

import weakref
from typing import Any

from .._callers import frames_in

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def epoch_being_started() -> int | None:
    """None unless the caller is Lightning's training loop, asking for an epoch's first batch."""
    for frame in frames_in(*(f"{package}.loops.training_epoch_loop" for package in _PACKAGES)):
        if frame.f_code.co_name == "advance":
            trainer, fetcher = frame.f_locals["self"].trainer, frame.f_locals.get("data_fetcher")
            is_first = getattr(fetcher, "fetched", None) == 0 and not getattr(trainer, "validating", True)
            return int(trainer.current_epoch) if is_first else None
    return None


def prefetcher() -> Any:
    """A weak reference to the caller, if that is Lightning's fetcher, which runs a batch ahead of a stream."""
    for frame in frames_in(*(f"{package}.loops.fetchers" for package in _PACKAGES)):
        fetcher = frame.f_locals.get("self")
        return weakref.ref(fetcher) if hasattr(fetcher, "batches") else None
    return None
