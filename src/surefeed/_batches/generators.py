"""Random generators that a dataset or its transforms hold."""

import random
from typing import Any

import torch

from surefeed._batches import seeds
from surefeed._introspection import reach


def _is_held(thing: Any) -> bool:
    kind = type(thing)
    if not issubclass(kind, seeds.GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    is_global = any(thing is each for each in seeds.global_generators().values())
    return not is_global and (not issubclass(kind, torch.Generator) or thing.device.type == "cpu")


def held_generators(roots: dict[str, object]) -> dict[str, Any]:
    """By their paths, which are the same in every copy of the dataset."""
    return reach.find_all(roots, _is_held)


def held_by_transforms(roots: dict[str, object]) -> dict[str, Any]:
    """Those within something that is called. A stream's own may shuffle its shards, alike in every worker."""
    found = held_generators(roots)
    callables = (
        [path for path, thing in reach.near(roots) if callable(thing) and not isinstance(thing, type)] if found else []
    )
    inside = tuple(f"{path}." for path in callables if path != "dataset")
    return {path: generator for path, generator in found.items() if path.startswith(inside)}
