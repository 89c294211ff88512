"""What a fork of the dataset would break."""

import io
import re
import types
from typing import Any

import torch

from surefeed._base import integrations
from surefeed._introspection import origins

# Their threads, locks or connections are gone, or are shared by mistake, in a forked child.
_BREAKS_UNDER_FORK = re.compile(
    r"(concurrent\.futures|multiprocessing\.pool|asyncio\.\w*events|socket|ssl)(\.|$)"
    r"|threading\.Thread$|subprocess\.Popen$|queue\.Queue$"
)


def breaks_under_fork(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        return not (thing.is_cpu or thing.is_meta)
    if issubclass(kind, types.ModuleType):  # code that opens such handles as it goes
        return integrations.library_of(origins.namespace_of(thing).get("__name__", "")).even_if_only_named
    if issubclass(kind, io.IOBase) and kind.__module__ == "_io" and kind not in (io.BytesIO, io.StringIO):
        return not thing.closed and thing.readable() and (thing.writable() or not thing.seekable())
    return any(
        _BREAKS_UNDER_FORK.match(f"{base.__module__}.{base.__name__}")
        or integrations.library_of(str(base.__module__)).breaks_under_fork
        for base in kind.__mro__
    )
