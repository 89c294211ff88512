"""Read a loader for a few seconds, in surefeed's way or in torch's, and note what it gives and how fast."""

import collections
import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch
from torch.utils.data import Dataset, Sampler

from surefeed._base import integrations, seeds, torch_internals
from surefeed._base.errors import PACKAGE
from surefeed._batches import collate
from surefeed._batches.digests import digest_of
from surefeed._config import LoaderConfig
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.stats import Counters
from surefeed._objects import origins, samples
from surefeed._objects.parts import length_of
from surefeed._objects.pickler import summarize
from surefeed._position.samplers import innermost

_EPOCHS, _BATCHES, _SECONDS = 2, 32, 1.5  # that are compared, of each epoch; and that a speed is measured for
_TIMEOUT_SECONDS = 30.0
_DOCTOR = psutil.Process()  # it stays the same in the child that runs torch's loader
Epochs = Callable[[], Iterator[Any]]  # each call starts the next epoch


def for_trial(config: LoaderConfig, **settings: Any) -> LoaderConfig:
    """Return a copy that loads on this machine and in order, and draws from no generator of the user's."""
    plain = {"keyed": False, "wants_persistent": False, "pin_memory": False, "in_order": True}
    plain_config = config.with_options(device=None, cluster=None).with_settings(**plain)
    return plain_config.with_settings(generator=None, reported_length=None, **settings)


def _memory_in_use() -> int:
    """Return the bytes of the doctor and all its children, with each shared page counted once."""
    total, mapped, shared_files = 0, "", {}
    for process in (_DOCTOR, *_DOCTOR.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError):  # it has just ended, or this system has no /proc
            found = process.memory_full_info()
            total += getattr(found, "pss", found.uss)
            mapped += os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes())
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):  # it has just been closed
                    if (name := os.readlink(link)).startswith("/dev/shm/"):
                        shared_files[name] = link.stat().st_size
    # A batch that waits in torch's queue is an open file that no process has mapped.
    return total + sum(size for name, size in shared_files.items() if name not in mapped)


@dataclasses.dataclass
class Reading:
    # The batches of each epoch. The values of each field are the digests of its rows.
    epochs: list[list[samples.Fields]] = dataclasses.field(default_factory=list)
    samples_per_second: float = 0.0
    first_batch_seconds: float = 0.0
    bytes_before: int = dataclasses.field(default_factory=_memory_in_use)
    added_bytes: int = 0
    failure: str = ""

    def note_memory(self) -> None:
        self.added_bytes = max(self.added_bytes, _memory_in_use() - self.bytes_before)


def _digests_of_rows(part: Any) -> list[int]:
    is_dense = isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
    has_rows = type(part) in (list, tuple) or (is_dense and part.ndim > 0)
    return [*map(digest_of, part)] if has_rows else [digest_of(part)]


def compare_into(reading: Reading, start: Epochs, after_epoch: Callable[[], Any] = bool) -> Reading:
    for _ in range(_EPOCHS):
        began, batches = time.perf_counter(), list[Any]()
        reading.epochs.append(batches)
        for batch in itertools.islice(start(), _BATCHES):
            if not reading.first_batch_seconds:
                reading.first_batch_seconds = time.perf_counter() - began
                time.sleep(min(3 * reading.first_batch_seconds, 1))  # the workers get ahead, as behind a real loop
                reading.note_memory()
                began = time.perf_counter()
            batches.append(samples.fields_of(batch, _digests_of_rows))
            if len(batches) >= 4 and time.perf_counter() - began > _SECONDS:
                break
        after_epoch()
    return reading


def time_into(reading: Reading, start: Epochs, batch_size: int, workers: int) -> Reading:
    """Measure the speed. A short epoch is read again and again, so that its start counts as in training."""
    began, count = 0.0, 0
    while not reading.samples_per_second:
        for _ in start():
            began, count = began or time.perf_counter(), count + 1
            if count == 1 + workers:
                paused = time.perf_counter()
                reading.note_memory()
                began += time.perf_counter() - paused
            elif count > 2 + 4 * workers and time.perf_counter() - began > _SECONDS:
                reading.samples_per_second = (count - 1) * batch_size / (time.perf_counter() - began)
                break
        if not count:
            raise RuntimeError("The loader gives no batch. Check the dataset's length, and drop_last.")
    return reading


@contextlib.contextmanager
def by_surefeed(config: LoaderConfig) -> Iterator[tuple[Epochs, LoaderState]]:
    state, epochs = LoaderState(counters=Counters(keeps_trace=True)), list[Epoch]()
    config = config.with_settings(timeout=(config.timeout or _TIMEOUT_SECONDS) if config.num_workers else 0)

    def start() -> Iterator[Any]:
        earlier = epochs[0].hand_over(config) if epochs else None
        if epochs:
            epochs.pop().close()
        epochs.append(Epoch(config, state, earlier))
        with contextlib.suppress(StopIteration):
            while True:
                yield epochs[0].next()

    try:
        yield start, state
    finally:
        state.close()


def _epochs_by_torch(config: LoaderConfig) -> Epochs:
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
        kept[:] = [iterator] if config.persistent else []
        return iterator  # type: ignore[no-any-return]

    return start


def by_torch_in_child(config: LoaderConfig, restore_seeds: Callable[[], None], seconds: float) -> Reading:
    """Read with torch's workers. They may crash or hang, so they get a process group, which is then killed."""
    with tempfile.TemporaryFile() as file:
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                restore_seeds()  # `random` seeds itself anew after a fork
                warnings.simplefilter("ignore")
                pickle.dump(by_torch(config), file)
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
        return Reading(failure="it crashes" if has_ended else f"it hangs (it was ended after {seconds:.0f} s)")
    return pickle.loads(data)  # type: ignore[no-any-return]


def by_torch(config: LoaderConfig) -> Reading:
    """Read with torch's loader, and with the collation that it has in a program that never imports surefeed."""
    table = torch_internals.collate_table()
    stack = table[torch.Tensor]
    if stack is collate.stack_tensors:
        table[torch.Tensor] = torch_internals.stock_collate_of("tensor")
    try:
        start = _epochs_by_torch(config)
        return time_into(compare_into(Reading(), start), start, config.batch_size or 1, config.num_workers)
    except Exception as error:  # it is what the doctor reports
        return Reading(failure=f"it fails with {summarize(error).strip().splitlines()[-1]:.200}")
    finally:
        table[torch.Tensor] = stack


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


# Where a sample's time goes, by the user's own functions, by transform, and by decoding and collation.

_MOST_LABELS = 7
_PROFILE_BATCHES, _PROFILE_SECONDS = 4, 0.5  # at least, so that one pause does not decide the shares
_ENTRIES = ("__call__", "forward")
_OF_TRANSFORMS = re.compile(r"transform|augment", re.IGNORECASE)


def _label(frame: FrameType, dataset: Any) -> str | None:
    code = frame.f_code
    if code.co_filename.startswith(PACKAGE):
        return "collation" if code.co_name == "collate_samples" else None
    if origins.is_own_name(frame.f_globals.get("__name__")):
        name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        if name in ("<listcomp>", "<dictcomp>"):
            return None
        return f"{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    if code.co_name == "load" and frame.f_globals.get("__name__") == "PIL.ImageFile":
        return "decoding pictures, whose results surefeed.cached can keep"
    if code.co_name in ("__getitem__", "__getitems__", "__iter__"):
        owner = frame.f_locals.get("self")
        if owner is dataset or isinstance(owner, (Dataset, Sampler)):
            return f"{type(owner).__name__}.{code.co_name}"
    kind = type(frame.f_locals.get("self")) if code.co_name in _ENTRIES else object
    return kind.__name__ if _OF_TRANSFORMS.search(kind.__module__) and kind.__name__ != "Compose" else None


def time_shares(batches: Iterator[Any], dataset: Any) -> list[tuple[str, float]]:
    """Read some batches, and return each label's share of the time. A call counts for its innermost label."""
    seconds: collections.Counter[Any] = collections.Counter()
    stack, last = ["the loader itself"], time.perf_counter()

    def note(frame: FrameType, event: str, _: Any) -> None:
        nonlocal last
        if event in ("call", "return"):
            seconds[stack[-1]] += time.perf_counter() - last  # type: ignore[assignment]
            if event == "call":
                stack.append(_label(frame, dataset) or stack[-1])
            elif len(stack) > 1:
                stack.pop()
            last = time.perf_counter()

    deadline = last + _PROFILE_SECONDS
    sys.setprofile(note)
    try:
        for count, _ in enumerate(batches, 1):
            if count >= _PROFILE_BATCHES and time.perf_counter() > deadline:
                break
    finally:
        sys.setprofile(None)
    total = sum(seconds.values()) or 1
    found = [(label, spent / total) for label, spent in seconds.most_common(_MOST_LABELS) if spent >= total / 100]
    rest = 1 - sum(share for _, share in found)
    return found if rest < 0.01 else [*found, (f"{len(seconds) - len(found)} smaller parts", rest)]


# The script's other ranks, while the doctor examines the first one.
#
# Under torchrun each rank has a doctor, and the last one tells the first which samples it has. Ranks that the script
# has started itself, as Lightning does, have none: they are paused for the examination, and are then ended.

_ARRIVAL_SECONDS = 60  # for another rank to come to the same point of the script
_KEYS, _STREAM_BATCHES, _SAMPLER_SECONDS = 2000, 4, 2.0


_MARKS = "surefeed/doctor/marks"


def _started_ranks() -> list[psutil.Process]:
    """Return the ranks that this process has started, with their own children."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.environ().get("LOCAL_RANK", "0") != "0":
                found += [child, *child.children(recursive=True)]
    return found


def _signal_all(processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)


class Ranks:
    """Make it at the moment when the script iterates a loader."""

    def __init__(self) -> None:
        self._rank, self.world = torch_internals.rank_and_world()
        self.is_first = os.environ.get("RANK", "0") == "0"
        self._started = _started_ranks()
        is_shared_out_later = any(framework.shares_out_later() for framework in integrations.loaded())
        # Whether this loader gives what its rank trains on, so that it can be compared with another rank's.
        self.are_comparable = self.world > 1 and not is_shared_out_later
        self.have_doctors = self.are_comparable and not self._started and "TORCHELASTIC_RUN_ID" in os.environ

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        _signal_all(self._started, psutil.Process.suspend)
        yield
        _signal_all(self._started, psutil.Process.resume)

    def end(self) -> None:
        """Call this last, as a launcher answers the end of its ranks by ending this one."""
        if self._started:
            _signal_all([*self._started, *_started_ranks()], psutil.Process.kill)

    # What the doctors tell each other.

    def publish(self, config: LoaderConfig) -> None:
        """Tell the first rank which samples the last has. They are no tensor-parallel peers, unless all are."""
        if self.have_doctors and self._rank == self.world - 1:
            torch_internals.default_store().set(_MARKS, pickle.dumps(_marks_of(config)))

    def shared_samples(self, config: LoaderConfig) -> str | None:
        """Return the fault if another rank trains on this one's samples."""
        if not self.are_comparable or getattr(innermost(config.index_sampler), "replacement", False):
            return None
        own, has_keys = _marks_of(config), config.spec.kind == "map"
        if self.have_doctors:
            store = torch_internals.default_store()
            store.wait([_MARKS], datetime.timedelta(seconds=_ARRIVAL_SECONDS))
            both = len(own & pickle.loads(store.get(_MARKS)))
            if both < (self.world if has_keys else _STREAM_BATCHES):  # so many may be padding
                return None
            what = "samples" if has_keys else "batches"
            found = f"Ranks 0 and {self.world - 1} both train on {both:,} of the {len(own):,} {what} compared"
        elif has_keys and len(own) == length_of(config.spec.dataset) and len(own) > self.world:
            found = f"Each of the {self.world} ranks trains on all {len(own):,} samples"
        else:
            return None
        cure = "a DistributedSampler with one seed on all ranks" if has_keys else "surefeed.ShardStream"
        return f"{found}. Unless they share one model, give each its own share, with {cure}."


def _marks_of(config: LoaderConfig) -> set[Any]:
    """Return what stands for this rank's samples: its first indices, or the digests of a stream's first batches."""
    with seeds.preserved():
        if config.spec.kind != "map":
            with by_surefeed(for_trial(config, num_workers=max(config.num_workers, 1))) as (start, _):
                return set(map(digest_of, itertools.islice(start(), _STREAM_BATCHES)))
        deadline = time.monotonic() + _SAMPLER_SECONDS
        keys = [
            *itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.islice(config.index_sampler, _KEYS))
        ]
        return set(map(seeds.key_bytes, itertools.chain(*keys) if config.spec.batched else keys))
