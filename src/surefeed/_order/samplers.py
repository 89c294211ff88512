"""What can be told about a sampler from outside."""

import zlib
from typing import Any

from surefeed._batches import seeds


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
    except Exception:  # a key of the user's that won't print can't be checked
        return 0


def epoch_of(thing: Any) -> int | None:
    epoch = getattr(thing, "epoch", None) if hasattr(type(thing), "set_epoch") else None
    return int(epoch) if hasattr(type(epoch), "__index__") else None  # type: ignore[arg-type]


def innermost(index_sampler: Any) -> Any:
    """The sampler of single indices behind a batch sampler."""
    return getattr(index_sampler, "sampler", index_sampler)
