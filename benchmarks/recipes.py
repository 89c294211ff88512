"""Everyday datasets, each turn in a new program: from building the loader to the last batch."""

import functools
import gc
import hashlib
import importlib
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import measure, peers

PEER, LIMIT = "torchdata nodes, 2 threads", "by hand"


def _in_new_program(name: str, folder: str, *ways: str) -> Any:
    line = [sys.executable, "-m", "benchmarks.recipes", name, folder, *ways]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def run(module: str = "recipe_datasets") -> Iterator[str]:
    if not importlib.util.find_spec("torchvision"):
        yield "Not measured: this run had no torchvision.\n"
        return
    library = importlib.import_module("surefeed._pictures.library")
    recipes = importlib.import_module(f"benchmarks.{module}")
    measure.compile_package()
    while not library.get() and "being compiled" in library.summary():
        time.sleep(1)
    rows, ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        recipes.write_files(Path(folder))
        for name in filter(measure.wanted, recipes.RECIPES):
            ask = functools.partial(_in_new_program, f"{module}.{name}", folder)
            is_same, peer, limit = ask("compare", PEER, LIMIT)
            assert is_same, f"{name} differs from torch's batches"
            ways = ("torch.utils.data", "surefeed")
            found = measure.interleaved({w: lambda w=w, ask=ask: ask(w)[0] for w in ways})
            theirs, ours = found.values()
            ratios.append(theirs.median / ours.median)
            rows.append(
                [
                    name,
                    theirs,
                    ours,
                    f"**{ratios[-1]:.1f}×**",
                    measure.number(peer) if peer else "",
                    measure.number(limit) if limit else "",
                ]
            )
    rows.append(["**geometric mean**", "", "", f"**{statistics.geometric_mean(ratios):.1f}×**", "", ""])
    header = ["recipe", "torch", "surefeed", "speed ÷ torch's", PEER, LIMIT]
    yield measure.table(f"Seconds, with torch {torch.__version__}", header, rows)


def _loader(module: str, recipe: Any) -> Any:
    kind = importlib.import_module(module).DataLoader
    return kind(
        recipe.dataset, recipe.batch_size, shuffle=True, num_workers=recipe.workers, collate_fn=recipe.collate_fn
    )


def _digest(module: str, recipe: Any) -> bytes:
    """Of the first batches, their strides, and torch's generator afterwards."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    digest = hashlib.blake2b()
    for _, batch in zip(range(8), _loader(module, recipe)):
        for part in torch.utils._pytree.tree_leaves(batch):
            is_tensor = isinstance(part, torch.Tensor)
            digest.update(repr((part.dtype, part.stride(), part.numpy().tobytes()) if is_tensor else part).encode())
    return digest.digest() + torch.get_rng_state().numpy().tobytes()


def _peers_seconds(recipe: Any) -> float:
    """Return the job's time at the peer's steady rate."""
    recipe.dataset.batch_size, began = recipe.batch_size, None
    with peers.single_threaded():
        for count, _ in enumerate(peers.nodes(recipe.dataset, "thread")):
            began = began or time.perf_counter()
            if count % 2 == 0 and time.perf_counter() - began > 1.5:
                break
    return (time.perf_counter() - began) / count * recipe.epochs * len(recipe.dataset) / recipe.batch_size


def _measure(way: str, recipe: Any) -> Any:
    if way == "compare":
        return _digest("surefeed", recipe) == _digest("torch.utils.data", recipe)
    if way == LIMIT and recipe.by_hand is None:
        return None
    if way == PEER:
        return None if recipe.collate_fn else _peers_seconds(recipe)
    if way != LIMIT:
        importlib.import_module(way).DataLoader  # noqa: B018  (the import is not timed)
    gc.collect()  # the imports leave a full collection due, which would land on whoever allocates next
    began = time.perf_counter()
    loader = None if way == LIMIT else _loader(way, recipe)
    for _ in range(recipe.epochs):
        if way == LIMIT:
            batches = map(recipe.by_hand, torch.randperm(len(recipe.dataset)).split(recipe.batch_size))
        else:
            batches = loader
        assert sum(1 for _ in batches) >= len(recipe.dataset) // recipe.batch_size
    return time.perf_counter() - began


if __name__ == "__main__":
    home, _, wanted = sys.argv[1].partition(".")
    made = importlib.import_module(f"benchmarks.{home}").RECIPES[wanted](Path(sys.argv[2]))
    print(json.dumps([_measure(way, made) for way in sys.argv[3:]]), flush=True)
    os._exit(0)  # the peer's threads can abort an ordinary exit
