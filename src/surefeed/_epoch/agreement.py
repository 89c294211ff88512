"""`uneven_ranks="stop"`: before each batch, the ranks agree on whether all of them have one.

Each rank casts exactly one vote for each step, and one for the epoch's end or for leaving it early.
"""

import itertools

import torch.distributed as dist

from surefeed._base import torch_internals
from surefeed._config import LoaderConfig
from surefeed._epoch.votes import open_votes
from surefeed._executors.stall_timer import StallTimer, Wait

_GO, _END = 1, 0  # a rank that leaves votes -1 less its number, and the least vote decides


class Agreement:
    """Lives as long as its loader. Every rank must make one, at the same point of its program."""

    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self._votes = open_votes()
        self._epoch: int | None = None  # the one that has votes still to cast
        self._epochs = itertools.count()

    def begin(self) -> int:
        """Returns what this epoch gives the other methods."""
        self.leave(self._epoch)
        self._epoch = next(self._epochs)
        return self._epoch

    def leave(self, epoch: int | None) -> None:
        if epoch is not None and epoch == self._epoch:
            self._epoch = None
            if torch_internals.is_distributed() and dist.group.WORLD is self.world:
                self._votes.cast(-1 - dist.get_rank())

    def all_go_on(self, epoch: int, has_batch: bool, timer: StallTimer) -> bool:
        if epoch != self._epoch:
            raise RuntimeError('With uneven_ranks="stop", a later iter() ends the earlier iterator.')
        self._epoch = None
        wait = Wait(timer)

        def wait_limit(has_waited: bool) -> float:
            if has_waited:
                wait.check(lambda: _WAITING)
            return timer.interval

        try:
            vote = self._votes.least(_GO if has_batch else _END, wait_limit)
        except ConnectionError as error:
            raise RuntimeError(
                f'uneven_ranks="stop" has lost contact with another rank, which may have died: {error}'
            ) from None
        if vote < _END:
            raise RuntimeError(
                f"Rank {-1 - vote} has left its loop over this loader early, and this rank has not. With "
                'uneven_ranks="stop", every rank must take batches until the epoch ends, or all must stop at one step.'
            )
        self._epoch = epoch if vote == _GO else None
        return vote == _GO


_WAITING = 'With uneven_ranks="stop", this rank waits for another, which has not asked for its next batch.'


def agreement_for(config: LoaderConfig, known: Agreement | None) -> Agreement | None:
    if config.options.uneven_ranks is None or config.world_size == 1:
        return None
    return known if known and known.world is dist.group.WORLD else Agreement()
