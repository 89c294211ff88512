"""Which sample an index stands for: through `Subset` and `ConcatDataset`, and by its file where that can be known."""

import bisect
import itertools
import operator
import os
import re
from pathlib import PosixPath, WindowsPath
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from surefeed._batches.spec import Key, Located, name_index
from surefeed._introspection.objects import attributes_of

PATHS = (str, PosixPath, WindowsPath, os.DirEntry)  # not every os.PathLike: one of a bucket may download its file
_LOOKS_LIKE_A_FILE = re.compile(r"[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{1,4}")


def _as_int(index: Key) -> int | None:
    try:
        return operator.index(index)
    except TypeError:
        return None


def locate(dataset: Any, key: Key, error: BaseException | None = None) -> Located:
    outer, index, parts = dataset, key, []
    while (at := _as_int(index)) is not None and isinstance(dataset, (Subset, ConcatDataset)):
        if not -len(dataset) <= at < len(dataset):
            break
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[at]
        else:
            at %= len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, at)
            dataset, index = dataset.datasets[part], at - (dataset.cumulative_sizes[part - 1] if part else 0)
            parts.append(f"datasets[{part}]")
    path = _file_of(dataset, index)
    if path is None and isinstance(error, OSError) and isinstance(error.filename, (str, os.PathLike)):
        path = os.fsdecode(error.filename)
    wrapper = "" if dataset is outer else type(outer).__name__
    return Located(name_index(key), name_index(index), ".".join(parts), wrapper, path)


def _file_of(dataset: Any, index: Key) -> str | None:
    """From a list with an entry for each sample, as `ImageFolder.samples` is."""
    if isinstance(index, os.PathLike):
        return os.fsdecode(index)
    at, values = _as_int(index), [*attributes_of(dataset).values(), *vars(type(dataset)).values()]
    if at is None:
        return None
    roots = ["", *(os.fsdecode(v) for v in values if isinstance(v, PATHS) and os.path.isdir(v))]
    guess = None
    for value in values:
        table = value.iloc if hasattr(type(value), "iloc") else value
        is_table = (
            table is not value or isinstance(value, (list, tuple, np.ndarray)) or hasattr(type(value), "_is_table")
        )
        try:
            row = table[at] if is_table and len(value) == len(dataset) else None
        except (TypeError, IndexError, NotImplementedError):  # one of the two has no length
            continue
        row = cast(Any, row)
        is_row = isinstance(row, (list, tuple)) or hasattr(type(row), "iloc")
        for field in itertools.islice(row.values() if isinstance(row, dict) else row if is_row else [row], 16):
            if isinstance(field, PATHS) and len(text := os.fsdecode(field)) < 4096:
                for root in roots:
                    if os.path.isfile(os.path.join(root, text)):
                        return os.path.join(root, text)
                if isinstance(field, os.PathLike) or (
                    _LOOKS_LIKE_A_FILE.fullmatch(text) and ("/" in text or " " not in text)
                ):
                    guess = guess or text
    return guess
