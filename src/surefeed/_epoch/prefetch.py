"""How many batches each worker is given at a time. No I/O happens here.

With batches that take well under a millisecond, two for each worker leave the processes waking each
other for every one. While the loop is starved of such batches, workers get more at a time, but
only where that can't change the data, and only if the user has not chosen `prefetch_factor`.
"""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from surefeed._config import LoaderConfig
from surefeed._order.shuffle import Shuffle

DEEP = 16
JUDGED_EVERY = 64  # batches
_BATCHES_A_STEP = 32
_QUICK_SECONDS = 0.002
_STARVED = 0.5  # of the loop's time


def may_deepen(config: LoaderConfig, shares_memory: bool) -> bool:
    """Drawing keys early must not show: not in a generator, and not in what the loop tells the dataset."""
    sampler: Any = config.index_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    plain = type(sampler) in (SequentialSampler, DistributedSampler, Shuffle, range)
    plain = plain or (type(sampler) is RandomSampler and sampler.generator is None)
    return plain and not shares_memory and not config.chose_prefetch and config.options.concurrency == 1


class AdaptivePrefetch:
    """Lives as long as its loader, so that short epochs profit too."""

    def __init__(self) -> None:
        self.is_deep = False
        self.draws_nothing = False  # a worker has made batches without a random number
        self._last = 0.0, 0.0

    def depth(self, config: LoaderConfig, delivered: int) -> int:
        """It rises with the batches `delivered`, so that an epoch that is cut short has loaded little in vain."""
        # After a `break`, persistent workers' generators stand wherever their last batch left them.
        leaves_no_trace = not config.persistent or config.options.seed is not None or self.draws_nothing
        if not (self.is_deep and leaves_no_trace):
            return config.prefetch_factor
        return DEEP if config.persistent else max(config.prefetch_factor, min(DEEP, delivered // _BATCHES_A_STEP))

    def judge(self, seconds: float, waited: float, uses_slabs: bool) -> None:
        """Takes the loader's running totals, every `JUDGED_EVERY` batches."""
        spent, idle = seconds - self._last[0], waited - self._last[1]
        self.is_deep = not uses_slabs and spent < JUDGED_EVERY * _QUICK_SECONDS and idle > _STARVED * spent
        self._last = seconds, waited
