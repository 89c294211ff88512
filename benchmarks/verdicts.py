"""Follow each piece of advice that a verdict can give, and time the loop before and after."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import surefeed

from . import measure

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MATRIX = np.random.default_rng(0).random((160, 160))


class Calling(torch.utils.data.Dataset):
    def __init__(self, function: Any, length: int) -> None:
        self.function, self.length = function, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.function(index)


def compute(index: int) -> int:
    return sum(number * index for number in range(20_000)) % 97


def wait(index: int) -> int:
    time.sleep(0.004)
    return index


def multiply(index: int) -> float:
    return float(sum((_MATRIX @ _MATRIX)[0, 0] for _ in range(4)))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, takes_share: bool) -> None:
        self.takes_share = takes_share

    def __iter__(self) -> Iterator[Any]:
        info = torch.utils.data.get_worker_info()
        rows = range(info.id, 1000, info.num_workers) if self.takes_share else range(1000)
        return ((row, compute(row)) for row in rows)


class Mining:
    def __init__(self, in_bulk: bool) -> None:
        self.in_bulk, self.weights = in_bulk, np.full(20_000, 1 / 20_000)

    def __iter__(self) -> Iterator[int]:
        chance = np.random.default_rng(0)
        if self.in_bulk:
            return iter(chance.choice(20_000, 4000, p=self.weights).tolist())
        return (int(chance.choice(20_000, p=self.weights)) for _ in range(4000))


def pad_slowly(samples: list[int]) -> torch.Tensor:
    return torch.tensor([[index if place < index % 900 else 0 for place in range(900)] for index in samples])


def pad_quickly(samples: list[int]) -> torch.Tensor:
    column = torch.tensor(samples)[:, None]
    return column * (torch.arange(900) < column % 900)


def fields(is_joined: bool, index: int) -> Any:
    return np.zeros((200, 4)) if is_joined else _FIELDS


_FIELDS = [np.zeros(4)] * 200
_Loader = surefeed.DataLoader
_CORES = len(os.sched_getaffinity(0))

# By the words of the advice: the epochs, and a function that builds the loader before or after it is followed.
LOOPS: dict[str, tuple[int, Any]] = {
    f"Set num_workers={_CORES}": (1, lambda after: _Loader(Calling(compute, 1000), 20, num_workers=_CORES * after)),
    "Set num_workers=0": (1, lambda after: _Loader(torch.arange(200_000), 32, num_workers=0 if after else 2)),
    "Have __iter__ take its share": (2, lambda after: _Loader(Stream(after), 20, num_workers=2)),
    "Make collate_fn cheaper": (
        1,
        lambda after: _Loader(range(16_000), 64, num_workers=_CORES, collate_fn=pad_quickly if after else pad_slowly),
    ),
    "Have each sample hold fewer arrays": (
        1,
        lambda after: _Loader(Calling(functools.partial(fields, after), 8000), 32, num_workers=_CORES),
    ),
    "OPENBLAS_NUM_THREADS=1": (1, lambda _: _Loader(Calling(multiply, 400), 10, num_workers=_CORES)),
    "Set concurrency=8": (1, lambda after: _Loader(Calling(wait, 600), 20, num_workers=2, concurrency=1 + 7 * after)),
    "with surefeed.cached": (
        4,
        lambda after: _Loader(
            Calling(surefeed.cached(compute, max_bytes=1 << 20) if after else compute, 800), 20, num_workers=_CORES
        ),
    ),
    "compute its indices in bulk": (1, lambda after: _Loader(range(20_000), 32, sampler=Mining(after))),
    "Set persistent_workers=True": (30, lambda after: _Loader(range(64), 8, num_workers=2, persistent_workers=after)),
}


def _loop(advice: str, after: bool) -> tuple[float, str]:
    epochs, make = LOOPS[advice]
    began, loader = time.perf_counter(), make(after)
    for _ in range(epochs):
        for _ in loader:
            pass
    return time.perf_counter() - began, loader.stats().verdict


def _seconds(advice: str, after: bool) -> float:
    """Each loop is a program of its own, as BLAS reads its variables at import."""
    environment = {name: value for name, value in os.environ.items() if name not in _ONE_THREAD}
    environment |= _ONE_THREAD if after and "THREADS" in advice else {}
    printed = subprocess.check_output([sys.executable, "-m", __name__, json.dumps([advice, after])], env=environment)
    seconds, verdict = json.loads(printed)
    assert (advice in verdict) != after, f"{'After' if after else 'Before'} {advice!r}, the verdict is: {verdict}"
    return seconds


def run() -> Iterator[str]:
    rows = []
    for advice in filter(measure.wanted, LOOPS):
        found = measure.interleaved({after: functools.partial(_seconds, advice, after) for after in (False, True)})
        rows.append([f"`{advice}`", *found.values(), f"{found[False].median / found[True].median:.1f}×"])
    yield measure.table("Following the verdict", ["advice", "before (s)", "after (s)", "gain"], rows)


if __name__ == "__main__":
    print(json.dumps(_loop(*json.loads(sys.argv[1]))))
