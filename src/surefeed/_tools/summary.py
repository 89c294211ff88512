"""The line that `surefeed run` prints for each loader when the script ends."""

import sys

from surefeed._base import torch_internals
from surefeed._epoch.counters import Counters
from surefeed._epoch.verdict import Setup, judge
from surefeed._executors.start_method import StartState

_FEWEST_BATCHES, _MOST_LOADERS = 4, 16  # fewer batches are only a look at the data
_STARTS = {"none": "no workers", "fork": "forked workers", "fresh": "fresh workers", "ray": "workers on Ray"}


class Summary:
    """It holds nothing of a dataset. Of loaders that are built alike again and again, the busiest stands for all."""

    def __init__(self) -> None:
        self._loaders: dict[str, dict[int, tuple[Counters, StartState, Setup]]] = {}
        self._is_first_rank = True

    def note(self, name: str, counters: Counters, start: StartState, setup: Setup) -> None:
        self._is_first_rank = self._is_first_rank and not torch_internals.rank_and_world()[0]
        alike = self._loaders.setdefault(name, {})
        if id(counters) not in alike and len(alike) >= _MOST_LOADERS:
            del alike[min(alike, key=lambda key: alike[key][0].samples)]
        alike[id(counters)] = counters, start, setup

    def print(self) -> None:
        for name, alike in list(self._loaders.items())[: _MOST_LOADERS * self._is_first_rank]:
            counters, start, setup = max(alike.values(), key=lambda each: each[0].samples)
            totals, (method, reason) = counters.totals(), start.method
            if totals.batches < _FEWEST_BATCHES:
                continue
            parts = [f"{totals.samples:,} samples", _STARTS.get(method, "torch's workers")]
            parts += [f"because {reason}"] * (method == "fresh" or (method == "none" and setup.workers > 0))
            parts += ["one reader, so that no sample comes twice"] * counters.has_one_reader
            parts += ["planned"] * counters.plan.startswith("a plan")
            parts += [f"{counters.restarts} dead workers replaced"] * bool(counters.restarts)
            parts += [f"{counters.skipped_samples} samples skipped"] * bool(counters.skipped_samples)
            verdict = judge(counters.latest(), setup._replace(workers=counters.num_workers)).text
            print(
                f"surefeed: {name}: {', '.join(parts)}; waited {totals.wait_fraction:.0%}. {verdict}", file=sys.stderr
            )
