"""`surefeed doctor --scan`: load every sample once, and list the bad ones."""

import collections
import contextlib
import copy
import csv
import dataclasses
import itertools
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from surefeed._base import progress, system
from surefeed._base.errors import LoaderWarning
from surefeed._batches import collate, forms, naming
from surefeed._batches.samples import name_of, parts_of
from surefeed._batches.spec import Located
from surefeed._config import LoaderConfig
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._order.by_kind import order_type
from surefeed._pickling.failures import summarize
from surefeed._tools.doctor.readings import for_trial
from surefeed._tools.doctor.report import Findings

_STUCK_SECONDS = 120.0
_VOTERS, _SHOWN = 2000, 3
_FORMULA_STARTS = ("=", "+", "-", "@")
FormKey = tuple[tuple[str, Any], ...]


def _has_nan(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.is_floating_point() and bool((part if part.is_nested else part.to_dense()).isnan().any())
    if isinstance(part, (np.ndarray, np.generic)):
        return part.dtype.kind in "fc" and bool(np.isnan(part).any())
    return isinstance(part, float) and math.isnan(part)


def _inspect(samples: Any) -> tuple[FormKey, str | None]:
    """In place of `collate_fn`: the form of a batch's one sample, and the first of its parts with a NaN."""
    parts = [(name_of(path), part) for path, part in parts_of(samples[0])]
    dtypes = [(f"{path} ", f"dtype {part.dtype}") for path, part in parts if hasattr(part, "dtype")]
    return (*forms.form_of(samples[0]).items(), *dtypes), next((path for path, part in parts if _has_nan(part)), None)


def _inspect_unbatched(sample: Any) -> tuple[FormKey, str | None]:
    return _inspect([sample])


def _keys(config: LoaderConfig) -> tuple[Any, Any]:
    """The dataset and all its keys. A Subset stands for the whole, as a bad file is bad in any split."""
    dataset, sampler = config.spec.dataset, config.index_sampler

    def drawn() -> Iterator[Any]:
        return itertools.chain.from_iterable(sampler) if config.spec.batched else iter(sampler)

    if hasattr(dataset, "__len__") and hasattr(type(next(drawn(), 0)), "__index__"):
        while type(dataset) is Subset and hasattr(dataset.dataset, "__len__"):
            dataset = dataset.dataset
        return dataset, range(len(dataset))
    return dataset, list(drawn())


def _one_by_one(given: LoaderConfig) -> tuple[LoaderConfig, Any]:
    """Settings under which a bad sample is skipped whatever it does, and the keys, unless it is a stream."""
    dataset, keys, batched = given.spec.dataset, None, given.spec.batched
    workers = max(given.num_workers, 1)  # a stream may count on its number of workers
    if order_type(given).is_shared:
        dataset, keys = _keys(given)
        workers = system.usable_cores()
    indices: Any = itertools.repeat(None) if keys is None else keys
    sampler = torch.utils.data.BatchSampler(indices, 1, False) if batched else indices
    collate_fn = _inspect if batched else _inspect_unbatched
    spec = dataclasses.replace(
        given.spec, dataset=dataset, collate_fn=collate_fn, batch_size=1 if batched else None, drop_last=False
    )
    config = for_trial(given, spec=spec, index_sampler=sampler, num_workers=workers, timeout=0).with_options(
        seed=None,
        max_skipped_samples=sys.maxsize,
        max_restarts=sys.maxsize,
        refill_skipped=False,
        sample_timeout_seconds=given.options.sample_timeout_seconds or _STUCK_SECONDS,
    )
    return config, keys


class _Scan:
    def __init__(self, given: LoaderConfig) -> None:
        self._config, self._keys = _one_by_one(given)
        is_stacked = collate.is_default(given.spec.collate_fn)
        self._share = 0.5 if is_stacked and (given.batch_size or 1) > 1 else 0.9  # else sizes may rightly vary
        self._state = LoaderState()
        self._by_form: dict[FormKey, list[int]] = collections.defaultdict(list)
        self._found: dict[int, list[str]] = collections.defaultdict(list)

    def load(self) -> None:
        epoch, total = Epoch(self._config, self._state), None if self._keys is None else len(self._keys)
        with contextlib.closing(epoch), progress.bar(None, "scanning", "sample", total=total) as bar:
            for number in itertools.count():
                try:
                    form, nan = epoch.next()
                except StopIteration:
                    return
                place = number if self._keys is None else epoch.progress.published.batches - 1
                self._by_form[form].append(place)
                if nan:
                    self._found[place].append(f"{nan} holds NaN")
                bar.update(place + 1 - bar.n)

    @property
    def count(self) -> int:
        return sum(map(len, self._by_form.values())) + len(self._state.counters.errors)

    def _locate(self, place: int) -> Located:
        if self._keys is None:
            return Located(str(place), str(place))
        return naming.locate(self._config.spec.dataset, self._keys[place])

    def bad(self) -> list[tuple[Located, str]]:
        kinds = [dict(form) for form in self._by_form]
        each = [form for form, places in zip(kinds, self._by_form.values()) for _ in places]
        groups, found = list(self._by_form.values()), copy.deepcopy(self._found)
        for kind, text in forms.unlike_most(kinds, each[:: len(each) // _VOTERS + 1], self._share).items():
            for place in groups[kind]:
                found[place].insert(0, " ".join(text.split()))
        rows = [*self._state.counters.errors.items(), *((self._locate(at), "; ".join(found[at])) for at in found)]
        return sorted(rows, key=lambda row: (row[0].part, len(row[0].inner), row[0].inner))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    is_formula = cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def run(config: LoaderConfig, path: str, report: Findings) -> None:
    scan = _Scan(config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LoaderWarning)  # of each sample that the file will list
        try:
            scan.load()
        except (Exception, KeyboardInterrupt) as error:  # reported, with what was found until then
            report.fault(f"The scan stopped early: {summarize(error)}")
    rows = scan.bad()
    with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        cells = [[_as_text(cell) for cell in (sample.identity, sample.path or "", text)] for sample, text in rows]
        csv.writer(file).writerows([["index", "path", "error"], *cells])
    report.add("scan", f"{scan.count:,} samples loaded; {len(rows):,} bad, listed in {path}")
    if rows:
        shown = [f"sample {sample}: {text.splitlines()[0]:.200}" for sample, text in rows[:_SHOWN]]
        advice = f"Mend or remove them. max_skipped_samples={len(rows)} with refill_skipped=True gets past all but NaN."
        report.fault("\n".join([*shown, advice]))
