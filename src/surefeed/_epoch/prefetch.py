"""How many batches each worker is given at a time. No I/O happens here.

Two for each worker are too few in two cases. With batches that take well under a millisecond, the
processes wake each other for every one. And behind one slow batch, the other workers run out of work.
While the loop is starved in either way, the schedule deepens, but only where that can't change the
data, and only if the user has not chosen `prefetch_factor`.
"""

import math
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._order.shuffle import Shuffle

DEEP = 16
JUDGED_EVERY = 64  # batches
_BATCHES_A_STEP = 32
_DEEPEST = 64
# What the batches beyond `prefetch_factor` may take. Without `seed`, a job must stay about as small as under torch.
_BUDGET_BYTES, _SEEDED_BUDGET_BYTES = 16 << 20, 256 << 20
_MESSAGE_BYTES = 64 << 10  # the most that a batch takes outside its slabs
_SLOW_SECONDS, _SLOW_FACTOR = 0.02, 3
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
        self._behind_slow = 0  # the depth that slow batches have called for

    def depth(self, config: LoaderConfig, delivered: int) -> int:
        """It rises with the batches `delivered`, so that an epoch that is cut short has loaded little in vain."""
        # After a `break`, persistent workers' generators stand wherever their last batch left them.
        leaves_no_trace = not config.persistent or config.options.seed is not None or self.draws_nothing
        quick = self.is_deep * (DEEP if config.persistent else min(DEEP, delivered // _BATCHES_A_STEP))
        return max(config.prefetch_factor, quick, self._behind_slow) if leaves_no_trace else config.prefetch_factor

    def note_idle_worker(self, config: LoaderConfig, waited: float, later: BatchResult) -> None:
        """The loop has waited for one batch, while the worker that made a later one had nothing to do."""
        is_seeded, usual = config.options.seed is not None, later.fetch_seconds + later.collate_seconds
        if waited > (_QUICK_SECONDS if is_seeded else max(_SLOW_SECONDS, _SLOW_FACTOR * usual)):
            size = config.num_workers * (_MESSAGE_BYTES + sum(buffer.nbytes for buffer in later.buffers))
            room = config.prefetch_factor + (_SEEDED_BUDGET_BYTES if is_seeded else _BUDGET_BYTES) // size
            wanted = max(self._behind_slow, config.prefetch_factor) + math.ceil(2 * waited / max(usual, _QUICK_SECONDS))
            self._behind_slow = min(wanted, room, _DEEPEST)

    def judge(self, seconds: float, waited: float, uses_slabs: bool) -> None:
        """Takes the loader's running totals, every `JUDGED_EVERY` batches."""
        spent, idle = seconds - self._last[0], waited - self._last[1]
        self.is_deep = not uses_slabs and spent < JUDGED_EVERY * _QUICK_SECONDS and idle > _STARVED * spent
        self._last = seconds, waited
