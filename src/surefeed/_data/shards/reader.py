"""One worker's pass over its pieces, with the shuffle buffer.

The buffer is a block of samples from several shards, which is permuted and handed out while the next one is read.
So the state needs only the block's runs of samples, and how many of them have been given.
"""

from collections.abc import Callable
from typing import Any

from surefeed._batches.spec import OnFailure
from surefeed._data.shards import pieces
from surefeed._data.shards.shard_reader import ShardChanged, ShardReader
from surefeed._pickling.failures import summarize

_SHARDS_MIXED = 4
_TURNS_IN_BLOCK = 16


class Reader:
    def __init__(
        self,
        own: list[Any],
        open_piece: Callable[[Any], ShardReader],
        size: int,
        shuffle: tuple[int, ...],
        on_failure: OnFailure,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        """`shuffle` is the seed, the pass, and the reader's number."""
        self._own, self._open_piece, self._shuffle, self._on_failure = own, open_piece, shuffle, on_failure
        self._size, self._transform = max(size, 1), transform
        self._turn = max(1, self._size // _TURNS_IN_BLOCK)
        self._width = _SHARDS_MIXED if size > 1 else 1
        self._open: dict[int, ShardReader] = {}  # by the piece's place, in the order of their turns
        self._ended: dict[int, ShardReader] = {}  # those that have ended within the next block
        self._begun = self._blocks = self._given = 0
        self._block: list[Any] = []  # in reverse, so that each sample is let go as it is given
        self._next: list[Any] = []
        self._runs: list[list[int]] = []  # of the next block: the piece's place, the first ordinal, and the count
        self._saved: dict[str, Any] | None = None  # as it was when the block had been read
        self._loaded: dict[str, Any] | None = None
        self._failure: Exception | None = None
        # An error for each shard whose rest is left out. It is raised when the next block begins.
        self._cut_off: list[Exception] = []
        self._to_raise: list[Exception] = []
        self.has_given = False

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        if self._failure:  # to go on would leave out the rest of a shard
            raise self._failure
        try:
            if self._loaded:
                self._read_again(self._loaded)
            if not self._block:
                self._begin_block()
            elif len(self._next) + self._turn <= self._given:
                self._read_turn()
        except Exception as error:  # passed on
            self._failure = error
            raise
        if self._to_raise:  # the loader counts it as a skipped sample, and goes on
            raise self._to_raise.pop(0)
        if not self._block:
            raise StopIteration
        self._given, self.has_given = self._given + 1, True
        return self._transform(self._block.pop()) if self._transform else self._block.pop()

    def _take(self, shard: ShardReader, count: int) -> list[Any]:
        retry = self._on_failure.retry
        return retry(shard.take, count) if retry else shard.take(count)

    def _take_or_cut_off(self, shard: ShardReader, count: int) -> list[Any]:
        try:
            return self._take(shard, count)
        except Exception as error:  # passed on, now or as a skipped sample
            if not self._on_failure.may_skip or isinstance(error, ShardChanged):
                raise
            text = f"The shard {shard.name} is left out after {shard.count} samples, as it raised {summarize(error)}"
            self._cut_off.append(OSError(text))
            self._cut_off[-1].__cause__ = error
            return shard.cut_off()

    def _read_turn(self) -> bool:
        """Add samples of the shard whose turn it is to the next block. Returns False if there is no shard left."""
        while len(self._open) < self._width and self._begun < len(self._own):
            self._open[self._begun] = self._open_piece(self._own[self._begun])
            self._begun += 1
        if not self._open:
            return False
        place, shard = next(iter(self._open.items()))
        found = self._take_or_cut_off(shard, min(self._turn, self._size - len(self._next)))
        del self._open[place]
        (self._ended if shard.has_ended else self._open)[place] = shard
        self._next += found
        if found and self._size > 1:
            self._runs.append([place, shard.taken - len(found), len(found)])
        return True

    def _begin_block(self) -> None:
        while len(self._next) < self._size and self._read_turn():
            if self._cut_off and self._size == 1:  # with no buffer, a state can't hold a sample that has been read
                break
        self._to_raise, self._cut_off = self._to_raise + self._cut_off, []
        self._blocks, self._given, self._block, self._next = self._blocks + 1, 0, self._next, []
        if self._size > 1:
            self._saved = self._now()
            order = pieces.permutation(len(self._block), *self._saved["shuffle"])
            self._block = [self._block[at] for at in reversed(order)]
        self._runs, self._ended = [], {}

    def _now(self) -> dict[str, Any]:
        seed, number, reader = self._shuffle
        shards = (self._open | self._ended).items()
        return {
            "pass": number,
            "shuffle": [seed, number, (reader << 32) + self._blocks + 1],
            "blocks": self._blocks,
            "begun": self._begun,
            "read": [[place, each.taken, each.count, each.checksum, each.has_ended] for place, each in shards],
            "runs": self._runs,
        }

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._saved or self._now()) | {"given": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state from the end of an earlier epoch says nothing about this one."""
        self._loaded = state if state["pass"] == self._shuffle[1] else None

    def _read_again(self, state: dict[str, Any]) -> None:
        """Read each open shard up to where it was, and keep only the samples that were still in the buffer."""
        waiting: dict[tuple[int, int], Any] = dict.fromkeys(pieces.in_buffer(state))
        needed = {place for place, _ in waiting}
        for place, taken, count, checksum, has_ended in state["read"]:
            if has_ended and place not in needed:
                continue
            shard = self._open_piece(self._own[place])
            shard.expect(count, checksum)
            if shard.seeks:
                shard.taken = min((ordinal for at, ordinal in waiting if at == place), default=taken)
                shard.count, shard.checksum = count, checksum  # for a state that is saved before it is read on
            checks_end = has_ended and not self._on_failure.may_skip  # else the shard may have been cut off there
            while shard.taken < taken + checks_end and not shard.has_ended:
                found = self._take(shard, min(self._turn, taken + checks_end - shard.taken))
                for ordinal, sample in enumerate(found, shard.taken - len(found)):
                    if (place, ordinal) in waiting:
                        waiting[place, ordinal] = sample
            if shard.has_ended != checks_end:
                raise shard.has_changed()
            if not has_ended:
                self._open[place] = shard
        self._begun, self._blocks, self._given = state["begun"], state["blocks"], state["given"]
        self._block, self._saved, self._loaded = [*waiting.values()][::-1], state if self._size > 1 else None, None
