"""The list of shards that the user gives, and the names by which messages and checkpoints know them."""

import os
import re
from collections.abc import Iterable
from typing import Any

from surefeed._data import patterns
from surefeed._introspection.objects import is_plain

_SIGNATURE = re.compile(r"(?<=://)[^/@]*@|\?.*")


def listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, os.PathLike)):
        pattern = os.path.expanduser(shards)
        found = patterns.local_matches(pattern)
        if os.path.isdir(pattern):
            raise IsADirectoryError(f"{pattern!r} is a folder. Give a pattern, such as {os.path.join(pattern, '*')!r}.")
        if not found:
            hint = " Give URLs as a list." if "://" in pattern else ""
            raise FileNotFoundError(f"No shard matches the pattern {_SIGNATURE.sub('', pattern)!r}.{hint}")
        return sorted(found)
    if isinstance(shards, (set, frozenset)) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a glob pattern, or a list in a fixed order, not {type(shards).__name__}")
    found = shards.tolist() if hasattr(shards, "tolist") else list(shards)
    if not found:
        raise ValueError("shards is empty")
    return found


def name_of(shard: Any) -> str:
    """A URL's signature is left out, as it is secret, and is renewed from run to run."""
    if isinstance(shard, (str, os.PathLike)):
        text = os.fsdecode(shard)
        return _SIGNATURE.sub("", text) if "://" in text else os.path.normpath(text)
    plain = shard.item() if hasattr(shard, "item") else shard
    if not is_plain(plain):
        raise TypeError(f"A shard must be a path, a URL or another plain value, not {type(shard).__name__}")
    return repr(plain)


def first_change(before: list[str], after: list[str]) -> str:
    """Say in words how two different lists of names differ."""
    if gone := set(before) - set(after):
        return f"{min(gone)} is gone"
    if new := set(after) - set(before):
        return f"{min(new)} is new"
    moved = next((name for name, other in zip(after, before) if name != other), after[-1])
    return f"{moved} has another place"
