"""The list of shards that the user gives, and the names by which messages and checkpoints know them."""

import os
import pathlib
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from surefeed._data.arrays import remote
from surefeed._introspection.objects import is_plain

_MOST_SHARDS = 10_000_000
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_STANDARD_LIBRARY = tuple(os.path.join(os.path.dirname(os.__file__), name) for name in ("pathlib", "glob"))
_SIGNATURE = re.compile(r"(?<=://)[^/@]*@|\?.*")


def has_no_order(given: Any, found: list[Any]) -> bool:
    """Say whether the shards come from `Path.glob()` or the like, in the order of this machine's file system."""
    is_users = isinstance(given, types.GeneratorType) and not given.gi_code.co_filename.startswith(_STANDARD_LIBRARY)
    are_paths = all(isinstance(shard, (str, os.PathLike)) for shard in found)
    return isinstance(given, Iterator) and are_paths and not is_users and all(map(os.path.exists, found))


def _expanded(pattern: str) -> list[str]:
    """Return the names that a range such as `{000..099}` stands for."""
    found = _RANGE.search(pattern)
    if not found:
        return [pattern]
    width = len(found[1]) if found[1].startswith("0") else 0
    numbers, rests = range(int(found[1]), int(found[2]) + 1), _expanded(pattern[found.end() :])
    if len(numbers) * len(rests) > _MOST_SHARDS:
        raise ValueError(f"The range {found[0]} stands for more than {_MOST_SHARDS:,} shards.")
    return [f"{pattern[: found.start()]}{number:0{width}}{rest}" for number in numbers for rest in rests]


def listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, os.PathLike)):
        pattern = str(shards) if hasattr(shards, "protocol") else os.path.expanduser(shards)
        if _RANGE.search(pattern) and not os.path.exists(pattern):
            return listed(_expanded(pattern))
        if os.path.isdir(pattern):
            raise IsADirectoryError(f"{pattern!r} is a folder. Give a pattern, such as {os.path.join(pattern, '*')!r}.")
        found = remote.matches(remote.normalize(pattern) if remote.is_url(pattern) else pattern, None)
        return sorted(found)
    if isinstance(shards, (set, frozenset)) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a glob pattern, or a list in a fixed order, not {type(shards).__name__}")
    found = shards.tolist() if hasattr(shards, "tolist") else list(shards)
    if has_no_order(shards, found):
        found.sort(key=os.fspath)
    if not found:
        raise ValueError("shards is empty")
    return [_with_home_folder(shard) for shard in found]


def _with_home_folder(shard: Any) -> Any:
    is_in_home = isinstance(shard, (str, pathlib.Path)) and str(shard).startswith("~/")
    return type(shard)(os.path.expanduser(shard)) if is_in_home else shard


def name_of(shard: Any) -> str:
    """A URL's signature is left out, as it is secret, and is renewed from run to run."""
    if isinstance(shard, (str, os.PathLike)):
        text = os.fsdecode(shard)
        return _SIGNATURE.sub("", text) if "://" in text else os.path.normpath(text)
    plain = shard.item() if hasattr(shard, "item") else shard
    if not is_plain(plain):
        raise TypeError(f"A shard must be a path, a URL or another plain value, not {type(shard).__name__}")
    return repr(plain)


def below_common_folder(names: list[str]) -> list[str]:
    """The same shards may lie in another folder, as when each job stages its own copy."""
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (URLs are no paths, and the slash is sought)
    return [name[start:] for name in names]


def first_change(before: list[str], after: list[str]) -> str:
    """Say in words how two different lists of names differ."""
    if gone := set(before) - set(after):
        return f"{min(gone)} is gone"
    if new := set(after) - set(before):
        return f"{min(new)} is new"
    moved = next((name for name, other in zip(after, before) if name != other), after[-1])
    return f"{moved} has another place"
