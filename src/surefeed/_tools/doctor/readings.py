"""Read a loader for a few seconds, in surefeed's way or in torch's, and note what it gives and how fast."""

import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from surefeed._base import torch_internals
from surefeed._batches import collate, digests, samples
from surefeed._config import LoaderConfig
from surefeed._epoch.counters import Counters
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._pickling.failures import summarize

_EPOCHS, _BATCHES, _SECONDS = 2, 32, 1.5  # that are compared, of each epoch; and that a speed is measured for
_TIMEOUT_SECONDS = 30.0
Epochs = Callable[[], Iterator[Any]]  # each call starts the next epoch


def for_trial(config: LoaderConfig, **settings: Any) -> LoaderConfig:
    """Return a copy that loads on this machine and in order, and draws from no generator of the user's."""
    plain = {"keyed": False, "wants_persistent": False, "pin_memory": False, "in_order": True}
    plain_config = config.with_options(device=None, cluster=None).with_settings(**plain)
    return plain_config.with_settings(generator=None, reported_length=None, **settings)


@dataclasses.dataclass
class Reading:
    # For each epoch and batch, and each of its fields: the digest of the whole, and those of its rows.
    epochs: list[list[dict[str, tuple[int, list[int]]]]] = dataclasses.field(default_factory=list)
    samples_per_second: float = 0.0
    first_batch_seconds: float = 0.0
    workers_bytes: int = 0
    failure: str = ""


def _fields_of(batch: Any) -> dict[str, tuple[int, list[int]]]:
    found = {}
    for path, part in samples.leaves_of(batch):
        is_rows = isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested and part.ndim
        rows = [*map(digests.digest_of, part)] if is_rows else [digests.digest_of(part)]
        form = str(part.dtype) if hasattr(part, "dtype") else ""
        found[samples.name_of(path).replace("sample", "batch", 1)] = digests.digest_of((form, rows)), rows
    return found


def compare_into(reading: Reading, start: Epochs, after_epoch: Callable[[], Any] = bool) -> Reading:
    for _ in range(_EPOCHS):
        began, batches = time.perf_counter(), list[Any]()
        reading.epochs.append(batches)
        for batch in itertools.islice(start(), _BATCHES):
            reading.first_batch_seconds = reading.first_batch_seconds or time.perf_counter() - began
            batches.append(_fields_of(batch))
            if len(batches) >= 4 and time.perf_counter() - began > _SECONDS:
                break
        after_epoch()
    return reading


def time_into(reading: Reading, start: Epochs, batch_size: int, workers: int) -> Reading:
    """A short epoch is read again and again, so the cost of its start counts as it would in training."""
    began, count = 0.0, 0
    while not reading.samples_per_second:
        for _ in start():
            began, count = began or time.perf_counter(), count + 1
            if count == 1 + workers:
                reading.workers_bytes = _memory_of_children()
            elif count > 2 + 4 * workers and time.perf_counter() - began > _SECONDS:
                reading.samples_per_second = (count - 1) * batch_size / (time.perf_counter() - began)
                break
        if not count:
            raise RuntimeError("The loader gives no batch. Check the dataset's length, and drop_last.")
    return reading


def _memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has just ended
            found = child.memory_full_info()
            total += getattr(found, "pss", found.uss) if child.status() != psutil.STATUS_STOPPED else 0
    return total


@contextlib.contextmanager
def by_surefeed(config: LoaderConfig) -> Iterator[tuple[Epochs, LoaderState]]:
    state, epochs = LoaderState(counters=Counters(keeps_trace=True)), list[Epoch]()
    config = config.with_settings(timeout=(config.timeout or _TIMEOUT_SECONDS) if config.num_workers else 0)

    def start() -> Iterator[Any]:
        if epochs and not config.persistent:
            epochs.pop().close()
        epochs[:] = [Epoch(config, state, *epochs)]
        with contextlib.suppress(StopIteration):
            while True:
                yield epochs[0].next()

    try:
        yield start, state
    finally:
        state.close()


def by_torch(config: LoaderConfig) -> Epochs:
    spec, workers = config.spec, config.num_workers
    options: dict[str, Any] = {"batch_size": spec.batch_size, "drop_last": spec.drop_last}
    if spec.kind == "map":
        options = (
            {"batch_sampler": config.index_sampler}
            if spec.batched
            else {"sampler": config.index_sampler, "batch_size": None}
        )
    if workers:
        options |= {"multiprocessing_context": config.context, "persistent_workers": config.persistent}
    collate_fn = None if collate.is_default(spec.collate_fn) else spec.collate_fn
    loader = torch.utils.data.DataLoader(
        spec.dataset, num_workers=workers, collate_fn=collate_fn, worker_init_fn=spec.worker_init_fn, **options
    )
    kept: list[Any] = []

    def start() -> Iterator[Any]:
        if kept:
            kept[0]._reset(loader)
        iterator = kept[0] if kept else torch_internals.stock_iterator(loader)
        kept[:] = [iterator] * config.persistent
        return iterator  # type: ignore[no-any-return]

    return start


def by_torch_in_child(config: LoaderConfig, restore_seeds: Callable[[], None], seconds: float) -> Reading:
    """torch's workers may crash or hang, so they get a process group of their own, which is then killed."""
    with tempfile.TemporaryFile() as file:
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                restore_seeds()  # `random` seeds itself anew after a fork
                pickle.dump(_read_by_torch(config), file)
                file.flush()
            finally:
                os._exit(0)
        deadline = time.monotonic() + seconds
        while (
            not (has_ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        file.seek(0)
        data = file.read()
    if not data:
        return Reading(failure="it crashes" if has_ended else f"it hangs: it had not finished after {seconds:.0f} s")
    return pickle.loads(data)  # type: ignore[no-any-return]


def _read_by_torch(config: LoaderConfig) -> Reading:
    warnings.simplefilter("ignore")
    table = torch_internals.collate_table()
    if table[torch.Tensor] is collate.stack_tensors:
        table[torch.Tensor] = torch_internals.stock_collate_of("tensor")
    try:
        start = by_torch(config)
        return time_into(compare_into(Reading(), start), start, config.batch_size or 1, config.num_workers)
    except Exception as error:  # it is what the doctor reports
        return Reading(failure=f"it fails with {summarize(error).strip().splitlines()[-1]:.200}")


def write_trace(counters: Counters, path: str) -> None:
    """Write each batch's stages in the Trace Event format."""
    events, tracks = [], {0: "training loop"}
    records = (counters.trace or [])[:5000]
    zero = min((min(result.started, asked) for _, result, asked, _ in records), default=0.0)
    for number, (worker, result, asked, given) in enumerate(records):
        tracks[worker + 1] = f"worker {worker}"
        spans, start = [("wait for batch", 0, asked, given - asked)], result.started
        for stage in ("fetch", "collate", "send"):
            spans.append((stage, worker + 1, start, getattr(result, f"{stage}_seconds")))
            start += spans[-1][-1]
        events += [
            {"ph": "X", "name": name, "pid": 1, "tid": track, "args": {"batch": number}}
            | {"ts": (start - zero) * 1e6, "dur": seconds * 1e6}
            for name, track, start, seconds in spans
        ]
    events += [{"ph": "M", "name": "thread_name", "pid": 1, "tid": t, "args": {"name": n}} for t, n in tracks.items()]
    with open(path, "w") as file:
        json.dump({"traceEvents": events}, file)
