"""ShardStream: the user's shards and the function that reads one, as an `IterableDataset`."""

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from surefeed._base import integrations, seeds
from surefeed._base.errors import add_note
from surefeed._base.options import whole_number
from surefeed._batches.digests import digest_of
from surefeed._batches.spec import OnFailure
from surefeed._data import remote
from surefeed._objects.pickler import summarize
from surefeed._position.samplers import Place
from surefeed._streams import plans
from surefeed._streams.plans import Piece, Plans, Settings

# Read one piece of a shard, and notice if the shard gives other samples when it is read again.

_PRIME = (1 << 61) - 1
_UNKNOWN = -1  # the checksum of a shard that was not read from its start


def _checksum(sample: Any, before: int) -> int:
    """Add a sample to a shard's checksum.

    An object of an unknown class counts only by that class, so that an address or a handle is no difference.
    """
    return (before * 1_000_003 + digest_of(sample, reads_objects=False)) % _PRIME


class ShardChanged(ValueError):
    """A shard gives other samples than it did before."""


class ShardReader:
    """Reads one piece of a shard. It opens the shard at the first need, and again after a failure."""

    def __init__(
        self, piece: Piece, shard: Any, name: str, read: Callable[..., Any], seed: int, *, seeks: bool
    ) -> None:
        """With `seeks`, `read` takes the number of the first sample that is wanted."""
        self.piece, self._shard, self.name, self._read, self._seed = piece, shard, name, read, seed
        self.taken = self.count = self.checksum = 0  # of the piece's samples; of the shard's, and their checksum
        self.has_ended, self.seeks = False, seeks
        self._known = [piece.known]
        self._iterator: Iterator[Any] | None = None
        self._found: list[Any] = []
        self._generators: Any = None

    def expect(self, count: int, checksum: int) -> None:
        """Note that an earlier run has read this many samples of the shard, with this checksum."""
        self._known.append((count, checksum))

    def take(self, wanted: int) -> list[Any]:
        """Return the piece's next samples. Fewer than `wanted` mean that it has ended. It may be called again."""
        try:
            if self.piece.stride == 1:
                self._fill(wanted)
            else:
                with self._drawing_alike():
                    self._fill(wanted)
        except Exception as error:  # passed on, with the shard's name
            add_note(error, f"Raised by the shard {self.name}, after {self.count} of its samples.")
            self.expect(self.count, self.checksum)
            self._iterator = self._generators = None
            raise
        found, self._found = self._found, []
        return found

    def cut_off(self) -> list[Any]:
        """End the piece where `take` has failed, and return the samples that were read before that."""
        self.has_ended = True
        self.count, self.checksum = max(self._known)
        found, self._found = self._found, []
        return found

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Give `read` the same random numbers on all ranks that split a shard, so that all see one order."""
        with seeds.preserved():
            if self._generators is None:
                seeds.seed_batch(self._seed, 0, self.piece.shard, b"shard")
            else:
                seeds.set_global_state(self._generators)
            yield
            self._generators = seeds.global_state()

    def _fill(self, wanted: int) -> None:
        if self._iterator is None:
            first = self.piece.number_of(self.taken)
            self.count = 0 if not self.seeks else first if first >= 0 else self._most_known()
            self.checksum = _UNKNOWN if self.count else 0
            self._iterator = iter(self._read(self._shard, start=self.count) if self.seeks else self._read(self._shard))
        while len(self._found) < wanted and not self.has_ended:
            number = self.piece.number_of(self.taken)
            sample = self._advance_to(number if number >= 0 else self._most_known() - 1)
            if number < 0:
                self.has_ended = True
            elif not self.has_ended:
                self._found.append(sample)
                self.taken += 1
        if self.has_ended:
            self.close()

    def _most_known(self) -> int:
        return max(self._known)[0]

    def _advance_to(self, number: int) -> Any:
        assert self._iterator is not None
        sample = None
        while self.count <= number:
            try:
                sample = next(self._iterator)
            except StopIteration:
                if self.count < self._most_known():
                    raise self.has_changed() from None
                self.has_ended = True
                break
            self.count += 1
            if self.checksum == _UNKNOWN:
                continue
            self.checksum = _checksum(sample, self.checksum)
            if any(count == self.count and 0 <= checksum != self.checksum for count, checksum in self._known):
                raise self.has_changed()
        return sample

    def has_changed(self) -> ShardChanged:
        return ShardChanged(
            f"The shard {self.name} gives other samples than when it was read before, so going on would repeat "
            "some and miss others. Put the shard back as it was, and have read() give the same samples each time. "
            "To start the epoch afresh, load {}."
        )

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not None and hasattr(iterator, "close"):
            iterator.close()


# One worker's pass over its pieces, with the shuffle buffer.
#
# The buffer is a block of samples from several shards, which is permuted and handed out while the next one is read.
# So the state needs only the block's runs of samples, and how many of them have been given.

_SHARDS_MIXED = 4
_TURNS_IN_BLOCK = 16


class Reader:
    """One worker's pass over its pieces of shards."""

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
            order = plans.permutation(len(self._block), *self._saved["shuffle"])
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
        """Go on from a state, unless it is from the end of an earlier epoch."""
        self._loaded = state if state["pass"] == self._shuffle[1] else None

    def _read_again(self, state: dict[str, Any]) -> None:
        """Read each open shard up to where it was, and keep only the samples that were still in the buffer."""
        waiting: dict[tuple[int, int], Any] = dict.fromkeys(plans.in_buffer(state))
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


# The public class.


def _takes_start(read: Callable[..., Any]) -> bool:
    """Say whether `read` takes the number of the first sample as `start`.

    A `start` that `functools.partial` has bound, or whose default is not zero, means something else.
    """
    try:
        start = list(inspect.signature(read).parameters.values())[1:2]
    except ValueError:  # a built-in function may have no signature
        return False
    return any(
        each.name == "start" and each.kind is each.POSITIONAL_OR_KEYWORD and each.default in (each.empty, 0)
        for each in start
    )


class ShardStream(IterableDataset[Any]):
    """Gives each sample of some shards exactly once an epoch, over all ranks and workers.

    Each pass is the next epoch and has another order, unless `set_epoch` says which one comes. Under
    surefeed's loader it resumes on any number of ranks and workers.

    Args:
        shards: A glob pattern or a range such as `part-{000..099}.tar`, of paths or URLs. Or a list of plain values.
        read: Takes one shard, and yields its samples. It must give the same ones each time. If it has a
            parameter `start`, a resume passes the number of the first sample that it needs.
        sizes: Each shard's number of samples, by which the ranks get even shares. With a pattern, the default is
            the files' sizes.
        transform: Gets each sample after the shuffle. It may draw at random, and a resume does not run it again.
        shuffle: With `False`, the shards keep their order, and there is no buffer.
        shuffle_buffer: This many samples in each worker, from four shards or more, are mixed at a time.
        seed: The same on all ranks.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    def __init__(
        self,
        shards: Any,
        read: Callable[..., Iterable[Any]],
        *,
        sizes: Iterable[float] | None = None,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = True,
        shuffle_buffer: int = 0,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, not {read!r:.80}")
        self.shards, self.read, self.shuffle = plans.listed(shards), read, bool(shuffle)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function or None, not {transform!r:.80}")
        self.transform, has_no_order = transform, plans.has_no_order(shards, self.shards)
        self.sizes = None if sizes is None else [float(size) for size in sizes]
        if self.sizes is not None and (
            has_no_order or len(self.sizes) != len(self.shards) or not all(0 <= size < math.inf for size in self.sizes)
        ):
            raise ValueError(
                f"sizes must have a number of samples for each of the {len(self.shards)} shards, in a list's order."
            )
        # Only files that every rank has listed for itself are sure to be there for all, and so to be dealt alike.
        is_pattern = (
            isinstance(shards, (str, os.PathLike)) and "{" not in str(shards) and not remote.is_url(str(shards))
        )
        is_listed = has_no_order or is_pattern
        self._file_sizes = {shard: float(os.path.getsize(shard)) for shard in self.shards} if is_listed else {}
        self.shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self.seed = whole_number("seed", seed, None)
        plans.name_of(self.shards[0])  # it refuses a shard that is no plain value
        self._plans = Plans(Place("ShardStream", rank, num_replicas), self._settings())
        self._plans.takes_saved_order = has_no_order
        for framework in integrations.loaded():
            framework.on_stream_built()

    def _settings(self) -> Settings:
        sizes = self.sizes or (self._file_sizes and [self._file_sizes.get(shard, 0.0) for shard in self.shards])
        if sizes and len(sizes) != len(self.shards):
            raise ValueError(f"The stream has {len(self.shards)} shards, but {len(sizes)} sizes.")
        return Settings(self.shards, self.seed, self.shuffle, self.shuffle_buffer, sizes or None)

    def __surefeed_shards__(self) -> Plans:
        """Return the stream's plans. surefeed's loader knows the stream by this method."""
        self._plans.follow(self._settings())
        return self._plans

    @property
    def rank(self) -> int:
        return self._plans.place()[0]

    @property
    def num_replicas(self) -> int:
        return self._plans.place()[1]

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is."""
        if get_worker_info() is None:
            self._plans.set_epoch(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        plans, info = self.__surefeed_shards__(), get_worker_info()
        plan = plans.for_next_pass()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        shuffle = self.seed, plan["epoch"], plan["rank"] * workers + worker
        reader = self._reader(plans.pieces_of(plan)[worker::workers], shuffle, plans.on_failure)
        plans.note_reader(reader)
        return reader

    def _reader(self, own: list[Any], shuffle: tuple[int, int, int], on_failure: OnFailure) -> Reader:
        """Return one pass over these pieces. `shuffle` has its seed, its number, and the number of its reader."""
        seed, seeks = seeds.derive(b"shards", *shuffle[:2]), _takes_start(self.read)

        def open_piece(plain: Any) -> ShardReader:
            piece = plans.piece_from(plain)
            shard = self.shards[piece.shard]
            return ShardReader(piece, shard, plans.name_of(shard), self.read, seed, seeks=seeks)

        return Reader(own, open_piece, self.shuffle_buffer if self.shuffle else 0, shuffle, on_failure, self.transform)
