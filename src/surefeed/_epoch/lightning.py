"""Where Lightning believes that it is, which a loader can't tell from the calls that it gets.

Lightning calls `iter()` before it says which epoch comes. After a checkpoint from an epoch's last
batch, it takes the loader's empty rest for the whole next epoch, and after a reload of the loader it
would get epoch 0 again. Its first `next()` is the earliest moment at which that can be put right.
"""

import sys
import weakref
from typing import Any

_LOOPS = ("lightning.pytorch.loops.training_epoch_loop", "pytorch_lightning.loops.training_epoch_loop")


def epoch_being_started() -> int | None:
    """None unless the caller is Lightning's training loop, asking for an epoch's first batch."""
    frame: Any = sys._getframe(1) if any(name in sys.modules for name in _LOOPS) else None
    while frame:
        if frame.f_globals.get("__name__") in _LOOPS and frame.f_code.co_name == "advance":
            loop, fetcher = frame.f_locals.get("self"), frame.f_locals.get("data_fetcher")
            validating = getattr(loop.trainer, "validating", True)
            return (
                int(loop.trainer.current_epoch) if getattr(fetcher, "fetched", None) == 0 and not validating else None
            )
        frame = frame.f_back
    return None


def prefetcher() -> Any:
    """A weak reference to the caller, if that is Lightning's fetcher, which runs a batch ahead of a stream."""
    frame: Any = sys._getframe(1) if any(name in sys.modules for name in _LOOPS) else None
    while frame:
        if str(frame.f_globals.get("__name__")).endswith(("lightning.loops.fetchers", "pytorch.loops.fetchers")):
            fetcher = frame.f_locals.get("self")
            return weakref.ref(fetcher) if hasattr(fetcher, "batches") else None
        frame = frame.f_back
    return None
