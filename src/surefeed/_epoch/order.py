"""The keys of one epoch, drawn from the sampler as torch draws them, and drawn again on resume."""

import inspect
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._arguments import whole_number
from .._batches import seeds, states
from .._errors import warn
from .._permutation import Permutation
from .setup import Setup


class Clock:
    """The number of the next epoch."""

    def __init__(self) -> None:
        self.next = 0

    def tick(self) -> int:
        self.next += 1
        return self.next - 1


def _permuted(size: int, seed: int, epoch: int, start: int = 0) -> Iterator[int]:
    return itertools.chain.from_iterable(block.tolist() for block in Permutation(size, seed, epoch).blocks(start))


class Shuffle(RandomSampler):
    """`shuffle=True` with a seed. Frameworks that swap a RandomSampler for their own may swap it too."""

    def __init__(self, data_source: Any, seed: int) -> None:
        super().__init__(data_source)
        self.seed, self.clock = seed, Clock()

    def set_epoch(self, epoch: int) -> None:
        self.clock.next = whole_number("epoch", epoch)

    def __iter__(self) -> Iterator[int]:
        yield from _permuted(len(self), self.seed, self.clock.tick())


def nested(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    found = [sampler]
    for outer in found:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(outer, name, None)
            if inner is not None and len(found) < 8 and not any(inner is each for each in found):
                found.append(inner)
    return found


def counts_its_passes(sampler: Any) -> bool:
    return getattr(type(sampler), "_counts_its_passes", False)


def check_of(key: Any) -> int:
    try:
        return zlib.crc32(seeds.key_bytes(key))
    except Exception:
        return 0


class Order:
    def __init__(self, setup: Setup, epoch: int, may_be_spent: bool = False) -> None:
        self._setup, self._epoch, self._may_be_spent = setup, epoch, may_be_spent
        outer = setup.index_sampler
        # Plain batching is done here: it is faster, and it lays bare the iterator that may have a state.
        self._batch_size = outer.batch_size if type(outer) is BatchSampler else None
        self._sampler = outer if self._batch_size is None else outer.sampler
        self._iterator: Any = None
        self._peeked: list[Any] = []
        self._stateful = False
        self.origin: dict[str, Any] | None = None  # what the order follows from
        self.state: bytes | None = None  # the sampler's own, after the last draw
        self.exhausted = False
        self.is_lazy = self._batch_size is not None or inspect.isgeneratorfunction(getattr(outer, "__iter__", None))

    def _generators(self, with_global: bool) -> dict[str, Any]:
        found = {} if self._setup.generator is None else {"loader": self._setup.generator}
        for depth, sampler in enumerate(nested(self._setup.index_sampler)):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, seeds.GENERATORS) and type(value).__name__ != "SystemRandom":
                    found[f"{depth}.{name}"] = value
        found = {name: g for name, g in found.items() if getattr(getattr(g, "device", None), "type", "cpu") == "cpu"}
        kind = type(self._sampler)
        if with_global and not self._setup.keyed and kind not in (SequentialSampler, DistributedSampler, list, range):
            everything = seeds.global_generators()
            found |= {"torch": everything["torch"]} if kind.__module__.startswith("torch.") else everything
        return found

    def capture(self, with_global: bool = True) -> dict[str, Any]:
        samplers = nested(self._setup.index_sampler)
        return {
            "epochs": [epoch_of(sampler) for sampler in samplers],
            "states": [states.snapshot(sampler, None) for sampler in samplers],
            "generators": {name: seeds.generator_state(g) for name, g in self._generators(with_global).items()},
        }

    def restore(self, origin: dict[str, Any], *, same_rank: bool, epochs: bool = True, own_states: bool = True) -> None:
        for sampler, epoch, state in zip(nested(self._setup.index_sampler), origin["epochs"], origin["states"]):
            if own_states and state is not None and states.is_stateful(sampler):
                told = epoch_of(sampler)
                states.resume(sampler, state, lambda _: None)
                if not epochs and told:  # the program has said which epoch comes next
                    sampler.set_epoch(told)
            if epochs and epoch is not None and epoch_of(sampler) not in (None, epoch):
                sampler.set_epoch(epoch)
        for name, generator in self._generators(True).items() if same_rank else ():
            if name in origin["generators"]:
                seeds.set_generator_state(generator, origin["generators"][name])

    def open(self, skip: int = 0) -> None:
        """Start the sampler's iterator, `skip` keys in."""
        self.origin = self.origin or self.capture()
        start, sampler = skip * (self._batch_size or 1), self._sampler
        if self._setup.keyed:
            assert self._setup.options.seed is not None
            self._iterator = _permuted(len(sampler), self._setup.options.seed, self._epoch, start)
        elif type(sampler) is SequentialSampler:
            self._iterator = iter(range(start, len(sampler)))
        else:
            self._iterator = iter(sampler)
            next(itertools.islice(self._iterator, start, start), None)
        self._stateful = states.is_stateful(sampler) or states.is_stateful(self._iterator)

    def resume(self, saved: dict[str, Any], batches: int, same_rank: bool) -> None:
        self.origin = saved["origin"]
        self._may_be_spent = False
        if self.origin is None:
            return
        with seeds.preserved():  # the training process's own draws go on from where the program put them
            self.restore(self.origin, same_rank=same_rank, own_states=saved["state"] is None)
            if saved["state"] is not None:
                self._iterator, self._stateful = states.resume(self._sampler, saved["state"], iter), True
                self.state, self.exhausted = saved["state"], saved["exhausted"]
                return
            self.open(max(batches - 1, 0))
            last = self.draw() if batches else None
            self._peeked = [self.draw()]  # a lazy sampler shuffles at its first draw
        if same_rank and batches and saved["check"] not in (None, check_of(last)):
            warn(
                "The sampler gives another order than when the checkpoint was saved, so this epoch may "
                "repeat or miss samples. Use seed= with shuffle=True, or give the sampler a seed of its own."
            )
        elif not same_rank and self.origin["generators"] and not hasattr(self._sampler, "set_epoch"):
            warn("The checkpoint is another rank's, so this rank's random order can't be restored. Use seed=.")

    def draw(self) -> Any:
        """The next key, or END."""
        if self._peeked:
            return self._peeked.pop()
        if self.exhausted:
            return END
        if self._iterator is None:
            self.open()
        size = self._batch_size
        if size is None:
            key = next(self._iterator, END)
        else:
            key = list(itertools.islice(self._iterator, size))
            if len(key) < size:
                self.exhausted = True
                key = key if key and not self._setup.index_sampler.drop_last else END
        if self._stateful:
            if key is END and self._may_be_spent:  # a state from the end of an epoch was loaded
                self._may_be_spent, self._iterator, self.exhausted, self.origin = False, None, False, None
                return self.draw()
            self._may_be_spent = False
            self.state = states.snapshot(self._sampler, self._iterator)
        self.exhausted = self.exhausted or key is END
        return key


END: Any = object()


def epoch_of(thing: Any) -> int | None:
    epoch = getattr(thing, "epoch", None) if hasattr(type(thing), "set_epoch") else None
    return int(epoch) if hasattr(type(epoch), "__index__") else None  # type: ignore[arg-type]
