"""Whole jobs, each in a new program: from building the loader to the last batch."""

import gc
import itertools
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import measure

NAMES = ("tiny", "digits", "array", "paths", "annotations", "tensors", "uneven", "short")
# (job, what is changed, arguments, its limit in seconds)
TUNED = [
    ("annotations", "`SharedList`", {"shared": True}, None),
    ("uneven", "`seed=0`", {"seed": 0}, 9.6),
    ("short", "`persistent_workers=True`", {"persistent_workers": True}, None),
]


def in_new_program(name: str, loader: str, **options: Any) -> tuple[float, ...]:
    """(seconds, the most megabytes added), or NaN if a peer fails."""
    line = [sys.executable, "-m", "benchmarks.jobs", json.dumps([name, loader, options])]
    done = subprocess.run(line, check=loader == "surefeed", stdout=subprocess.PIPE)
    return (math.nan, math.nan) if done.returncode else tuple(json.loads(done.stdout))


def run() -> Iterator[str]:
    measure.compile_package()
    rows, tuned, ratios = [], [], []
    for name in filter(measure.wanted, NAMES):
        settings = {"torch": ("torch.utils.data", {}), "surefeed": ("surefeed", {})}
        settings |= {change: ("surefeed", options) for job, change, options, _ in TUNED if job == name}
        trials = {key: lambda s=setting, n=name: in_new_program(n, s[0], **s[1]) for key, setting in settings.items()}
        found = measure.interleaved(trials, times=3 if name == "tiny" else 1)
        (theirs, their_memory), (ours, our_memory) = found["torch"], found["surefeed"]
        if math.isnan(theirs.median):
            rows.append([name, "fails", ours, "", "", round(our_memory.median)])
            continue
        ratios.append(theirs.median / ours.median)
        rows.append(
            [name, theirs, ours, f"**{ratios[-1]:.2f}×**", round(their_memory.median), round(our_memory.median)]
        )
        for _, change, _, limit in (row for row in TUNED if row[0] == name):
            seconds, memory = found[change]
            share = f"{limit / seconds.median:.0%} of {limit} s" if limit else ""
            tuned.append([name, change, seconds, f"{theirs.median / seconds.median:.2f}×", share, round(memory.median)])
    rows.append(["**geometric mean**", "", "", f"**{statistics.geometric_mean(ratios):.2f}×**", "", ""])
    header = ["job", "torch (s)", "surefeed (s)", "speed ÷ torch's", "torch (MB)", "surefeed (MB)"]
    yield measure.table("Default arguments", header, rows)
    header = ["job", "with", "seconds", "speed ÷ torch's", "of its limit", "MB"]
    yield measure.table("With one change", header, tuned)


def _measure_here(name: str, module: str, options: dict[str, Any]) -> list[float]:
    import importlib

    import torch

    from .job_datasets import JOBS

    library = importlib.import_module(module)
    kind, job = library.DataLoader, JOBS[name](*[library.SharedList] if options.pop("shared", False) else [])
    gc.collect()  # else one that is due would run in some loaders' workers, and not in others'
    before, most, weighing = measure.private_megabytes(), 0.0, 0.0
    began = time.perf_counter()
    loader = kind(job, job.batch_size, shuffle=True, num_workers=job.workers, **options)
    steps = job.steps or len(loader)
    for epoch in range(job.epochs):
        seen = 0
        for step, (values, indices) in enumerate(itertools.islice(loader, job.steps), 1):
            if step % 16 == 1:
                assert torch.equal(values[-1], torch.as_tensor(job.value(int(indices[-1]))))
            if epoch == job.epochs - 1 and step == max(1, steps - 2 * job.workers - 1):
                stopped = time.perf_counter()
                most, weighing = measure.private_megabytes() - before, time.perf_counter() - stopped
            seen += len(indices)
            if job.step_seconds:
                time.sleep(job.step_seconds)
        assert seen == min(steps * job.batch_size, len(job))
    return [time.perf_counter() - began - weighing, most]


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.loads(sys.argv[1]))))
