"""Sets and tables that depend on the hashes and addresses of one process, and so differ in a copy."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from surefeed._introspection import reach
from surefeed._shipping.code.hashes import ADVICE
from surefeed._shipping.code.reducers import CodePacker

# Only the start of each container is looked at, as this runs while the first batch is waited for.
_ITEMS, _OBJECTS = 16, 3000


def _near(roots: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(itertools.islice(reach.walk(roots, items=_ITEMS), _OBJECTS))


def _only(found: list[tuple[str, Any]], *kinds: type) -> Iterator[tuple[str, Any]]:
    return ((path, thing) for path, thing in found if issubclass(type(thing), kinds))


def keyed_by_id(roots: dict[str, Any]) -> str | None:
    """The path of a table whose keys are the `id` of objects, which their copies don't have."""
    near = _near(roots)
    addresses = {id(thing) for _, thing in near}
    for path, table in _only(near, dict, set, frozenset):
        if any(type(key) is int and key in addresses for key in list(itertools.islice(table, _ITEMS))):
            return path
    return None


def _hashes_strings(item: Any) -> bool:
    return any(map(_hashes_strings, item)) if type(item) is tuple else isinstance(item, (str, bytes))


def order_warning(roots: dict[str, Any], code: CodePacker, shares_secret: bool) -> str | None:
    """About code that plainly reads the order of a set that differs in workers."""
    for path, found in _only(_near(roots), set, frozenset) if code.iterated else ():
        if len(found) < 2 or re.split(r"[.\[]", path)[-1] not in code.iterated:
            continue
        items = list(found)
        if _hashes_strings(items[0]) and not shares_secret:
            return (
                f"The dataset goes through the set {path}, whose strings come in another order in workers than in "
                f"this process, and again in the next run. {ADVICE}"
            )
        by_address = type(items[0]).__hash__ is object.__hash__
        if by_address or list(set(items)) != items:
            return f"The dataset goes through the set {path}, whose copy in a worker has another order. Use a list."
    return None


_NAME_OF_DESCRIPTOR = re.compile(r"(^|_)(fds?|fileno|descriptors?)($|_)", re.I)


def raw_descriptor(roots: dict[str, Any], names: set[str]) -> str | None:
    """The path of an int that code hands to `os.pread` or its kin. It would mean nothing in a worker."""
    for path, thing in reach.walk(roots, with_ints=True):
        if type(thing) is int and thing > 2:
            name = re.sub(r"\[.*", "", path.rpartition(".")[2])
            if name in names or _NAME_OF_DESCRIPTOR.search(name):
                return path
    return None
