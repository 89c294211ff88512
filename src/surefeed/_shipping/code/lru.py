"""What an `lru_cache` holds."""

import gc
from typing import Any


def entries_of(cached: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """(arguments, keywords, result) of each, which only the collector can see."""
    parts, size = gc.get_referents(cached), cached.cache_info().currsize
    tables = [part for part in parts if type(part) is dict and len(part) == size and part is not vars(cached)]
    if not size or not tables or cached.cache_parameters()["typed"]:
        return []
    table = tables[-1]
    if cached.cache_parameters()["maxsize"] is not None:  # the table holds links; each key precedes its result
        pairs = parts[parts[0] is type(cached) :]
        stride = next(i for i, part in enumerate(pairs) if part is table) // size
        table = {pairs[i * stride]: pairs[i * stride + 1] for i in range(size)}
    entries = []
    for key, result in table.items():
        items = key if type(key) is tuple else (key,)
        mark = next((i for i, item in enumerate(items) if type(item) is object), len(items))
        entries.append((items[:mark], dict(zip(items[mark + 1 :: 2], items[mark + 2 :: 2])), result))
    return entries
