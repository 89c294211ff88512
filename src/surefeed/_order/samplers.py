"""What can be told about a sampler from outside."""

import zlib
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from surefeed._batches import seeds
from surefeed._introspection.objects import attributes_of
from surefeed._order.shuffle import Shuffle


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
    return getattr(type(sampler), "__surefeed_counts_passes__", False)


def check_of(key: Any) -> int:
    try:
        return zlib.crc32(seeds.key_bytes(key))
    except Exception:  # a key of the user's that won't print can't be checked
        return 0


class _Untold(int):
    """The epoch of a `DistributedSampler` whose `set_epoch` the program has not called. That call puts a plain int."""

    is_over = False  # a pass with gradients on has run to its end


def watch_epoch(index_sampler: Any) -> None:
    """Begin to notice whether the program tells a shuffling `DistributedSampler` its epoch."""
    for sampler in nested(index_sampler):
        is_stock = getattr(type(sampler), "set_epoch", None) is DistributedSampler.set_epoch
        if is_stock and vars(sampler).get("shuffle") and type(vars(sampler).get("epoch")) is int and not sampler.epoch:
            sampler.epoch = _Untold(0)


def _untold(index_sampler: Any) -> list[Any]:
    return [each for each in nested(index_sampler) if type(attributes_of(each).get("epoch")) is _Untold]


def begin_pass(index_sampler: Any, epoch: int) -> None:
    """Give this epoch to each sampler that the program leaves alone."""
    for sampler in _untold(index_sampler):
        sampler.epoch = _Untold(epoch)


def repeats_its_order(index_sampler: Any) -> bool:
    return any(sampler.epoch.is_over for sampler in _untold(index_sampler))


def end_pass(index_sampler: Any) -> None:
    for sampler in _untold(index_sampler):
        sampler.epoch.is_over = True


def put_epoch(sampler: Any, epoch: int) -> None:
    """Restore a sampler's epoch, which is not the program calling `set_epoch`."""
    if any(sampler is each for each in _untold(sampler)):
        sampler.epoch = _Untold(epoch)
    else:
        sampler.set_epoch(epoch)


def epoch_of(thing: Any) -> int | None:
    """Return the epoch of a sampler's or a dataset's next pass, if it keeps one."""
    epoch = getattr(thing, "epoch", None) if hasattr(type(thing), "set_epoch") else None
    return int(epoch) if hasattr(type(epoch), "__index__") else None  # type: ignore[arg-type]


def is_stock(index_sampler: Any) -> bool:
    """Say whether drawing from it runs none of the user's code."""
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler, Shuffle, range, list)


def is_safe_to_read_ahead(index_sampler: Any) -> bool:
    """Say whether it is a shuffle, whose next sample the loop can't know, and drawing from it early can't show."""
    sampler = innermost(index_sampler)
    if not is_stock(index_sampler):
        return False
    if isinstance(sampler, RandomSampler):
        return sampler.generator is None
    return isinstance(sampler, DistributedSampler) and bool(sampler.shuffle)


def innermost(index_sampler: Any) -> Any:
    """The sampler of single indices behind a batch sampler."""
    return getattr(index_sampler, "sampler", index_sampler)
