"""How many batches each worker is given at a time. No I/O happens here.

Two for each worker are too few when the loop waits although a worker could have worked: behind one slow batch, or
while the processes wake each other for batches that take well under a millisecond. Each worker is then given
enough batches to cover such a wait, within a budget of memory, and only where that can't show.
"""

from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._order.samplers import is_safe_to_read_ahead

_DEEPEST = 64
# What the batches beyond `prefetch_factor` may take. Without `seed`, a job must stay about as small as under torch.
_BUDGET_BYTES, _SEEDED_BUDGET_BYTES = 16 << 20, 256 << 20
_MESSAGE_BYTES = 64 << 10  # the most that a batch takes outside its slabs
_WAKING_SECONDS = 0.004  # what is covered for batches that travel in their messages
_SHORTEST_BATCH_SECONDS = 0.00025
_SLOW_SECONDS, _SLOW_FACTOR = 0.02, 3


def may_deepen(config: LoaderConfig, shares_memory: bool) -> bool:
    """Say whether nobody can tell that samples are loaded earlier than under torch.

    After a `break`, the generators of persistent workers stand wherever their last batch left them.
    """
    leaves_no_trace = not config.persistent or config.options.seed is not None
    is_free_to = not config.chose_prefetch and config.options.concurrency == 1 and not shares_memory
    return is_free_to and leaves_no_trace and is_safe_to_read_ahead(config.index_sampler)


class Prefetch:
    """Lives as long as its loader, so that short epochs profit too."""

    def __init__(self) -> None:
        self._extra = 0
        self.is_quick = False  # then keys are sent many at a time

    def depth(self, config: LoaderConfig, delivered: int) -> int:
        """It rises with the batches `delivered`, so that an epoch that is cut short has loaded little in vain."""
        return config.prefetch_factor + min(self._extra, delivered // (2 * config.num_workers))

    def note_wait(self, config: LoaderConfig, waited: float, awaited: BatchResult, later: BatchResult | None) -> None:
        """The loop has waited for a batch. `later` is one whose worker had nothing more to do meanwhile."""
        typical, is_seeded = later or awaited, config.options.seed is not None
        usual = max(typical.fetch_seconds + typical.collate_seconds, _SHORTEST_BATCH_SECONDS)
        self.is_quick = not typical.buffers and 2 * usual < _WAKING_SECONDS
        cover = _WAKING_SECONDS if self.is_quick else 0.0
        if later and waited > (_WAKING_SECONDS if is_seeded else max(_SLOW_SECONDS, _SLOW_FACTOR * usual)):
            cover = self._extra * usual + 2 * waited
        size = config.num_workers * (_MESSAGE_BYTES + sum(buffer.nbytes for buffer in typical.buffers))
        room = (_SEEDED_BUDGET_BYTES if is_seeded else _BUDGET_BYTES) // size
        self._extra = min(max(self._extra, round(cover / usual)), room, _DEEPEST)
