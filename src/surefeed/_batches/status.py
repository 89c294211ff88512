"""Where a worker notes what it is doing, in memory that outlives its crash.

A note is one store of a double, so that it can be made for every sample. Times are those of
`time.perf_counter`, which the processes of one machine share.
"""

import contextlib
import enum
import faulthandler
import functools
import itertools
import math
import os
import signal
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from surefeed._base import memory, system
from surefeed._base.errors import PACKAGE
from surefeed._base.options import MAX_CONCURRENCY

_MAX_STAMPS = 1 << 18
# TRIED: when the latest retry of a sample begins. ROWS: how much of `in_flight` has been in use.
# THREAD_TASK and THREAD_SINCE: the batch that a thread takes from a stream, and since when; 0 if there is none.
# TOUCHED: a `Touch`, or 0. TAKEN: 1 once the worker has taken something from a queue that processes share.
STOP, STAGE, TASK, SINCE, TRIED, ROWS, THREAD_TASK, THREAD_SINCE, TOUCHED, TAKEN, _HEAD = range(11)
_PATH_CELLS = 128
STATUS_BYTES = 8 * (_PATH_CELLS + _HEAD + 3 * MAX_CONCURRENCY + _MAX_STAMPS)
WHOLE_BATCH = -1


class Stage(enum.IntEnum):
    STARTING = 0
    UNPACKING = 1
    INITIALIZING = 2
    IDLE = 3
    FETCHING = 4
    COLLATING = 5
    SENDING = 6
    STOPPING = 7


class Touch(enum.IntEnum):
    """What a forked worker has used that only the training process may."""

    NOTHING = 0
    CONNECTION = 1
    POOL = 2


class SampleInProgress(NamedTuple):
    """A sample in progress: its task's number, its place in the batch, and for how long."""

    task: int
    place: int
    seconds: float


class Activity(NamedTuple):
    stage: Stage
    task: int
    seconds: float
    samples: list[SampleInProgress]
    tried: float = 0.0
    read_at: float = math.inf
    touched: Touch = Touch.NOTHING
    has_taken: bool = False
    writing: str = ""  # a file that it has opened for a sample, to write, and has not closed

    @property
    def since_tried(self) -> float:
        return self.read_at - self.tried

    def held(self) -> list[tuple[int, int]]:
        """Return (request, place) of all that it has in hand."""
        whole = [(self.task, WHOLE_BATCH)] if self.stage in (Stage.COLLATING, Stage.SENDING) else []
        return [(each.task, each.place) for each in self.samples] + whole


class WorkerStatus:
    def __init__(self, memory: Any = None) -> None:
        if memory is None:
            memory = np.zeros(STATUS_BYTES, np.uint8)
        self._path: Any = memoryview(memory)[: 8 * _PATH_CELLS]
        cells: Any = memoryview(memory)[8 * _PATH_CELLS :].cast("d")
        rows = min(MAX_CONCURRENCY, len(cells) // 6)  # a limit on the size of files may leave less than STATUS_BYTES
        self.cells = cells
        # (task, place, start) of each sample that is loaded beside others; a start of 0 means idle.
        self.in_flight = cells[_HEAD : _HEAD + 3 * rows]
        # When each sample of a batch was begun, where they are loaded one by one.
        self.stamps = cells[_HEAD + 3 * rows :]

    def note_writing(self, path: bytes) -> None:
        self._path[:] = path[-len(self._path) :].ljust(len(self._path), b"\0")

    def enter(self, stage: Stage) -> None:
        self.cells[SINCE] = time.perf_counter()
        self.cells[STAGE] = stage

    @contextlib.contextmanager
    def taking(self, task: int, *, on_thread: bool) -> Iterator[None]:
        """Record that samples are being taken from a stream. A thread has cells of its own for that."""
        if on_thread:
            self.cells[THREAD_TASK], self.cells[THREAD_SINCE] = task, time.perf_counter()
        else:
            self.cells[TASK] = task
            self.enter(Stage.FETCHING)
        yield
        if on_thread:
            self.cells[THREAD_SINCE] = 0
        else:
            self.enter(Stage.IDLE)

    def _latest(self, task: int, since: float, now: float) -> SampleInProgress:
        """Return the sample in progress, of a batch whose samples are loaded one by one."""
        begun = len(list(itertools.takewhile(since.__le__, self.stamps)))
        return SampleInProgress(task, begun - 1, now - (self.stamps[begun - 1] if begun else since))

    def read(self) -> Activity:
        now = time.perf_counter()
        stage, task, since = Stage(int(self.cells[STAGE])), int(self.cells[TASK]), self.cells[SINCE]
        notes = self.in_flight[: 3 * int(self.cells[ROWS])].tolist()
        rows = zip(notes[::3], notes[1::3], notes[2::3])
        samples = [SampleInProgress(int(t), int(place), now - start) for t, place, start in rows if start > 0]
        if stage == Stage.FETCHING:
            samples.append(self._latest(task, since, now))
        if thread_since := self.cells[THREAD_SINCE]:
            samples.append(self._latest(int(self.cells[THREAD_TASK]), thread_since, now))
        samples.sort(key=lambda held: -held.seconds)
        touched, has_taken = Touch(int(self.cells[TOUCHED])), bool(self.cells[TAKEN])
        writing = os.fsdecode(bytes(self._path).rstrip(b"\0"))
        return Activity(stage, task, now - since, samples, self.cells[TRIED], now, touched, has_taken, writing)


# The file in which a process leaves its status, its generators and, on a crash or on request, its Python stack.

# Ignored by default, so that it is safe to send before the handler is in place.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)
_SIGNAL_STACK_BYTES = 1 << 18
_MAX_STACK_BYTES = 1 << 20


# The file holds the offset of its text, the generators, the status, and then the text.
_GENERATORS_START, _STATUS_START = 8, 32 << 10


def new_record() -> memory.Descriptor:
    import resource

    size, limit = _STATUS_START + STATUS_BYTES, resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY:
        size = min(size, max(limit // 16 * 12, _STATUS_START + 4096) // 8 * 8)
    file = memory.shared_file("surefeed-record", size)
    os.write(file.fd, size.to_bytes(8, "little"))
    os.lseek(file.fd, size, os.SEEK_SET)
    return file


def text_start(fd: int) -> int:
    return int.from_bytes(os.pread(fd, 8, 0), "little")


def generators_area(fd: int) -> memoryview:
    return memory.Mapping(fd, _STATUS_START).array(_GENERATORS_START).data


def write_generators(area: memoryview, states: bytes) -> None:
    """Leave the states of the random generators for a successor."""
    area[: 4 + len(states)] = len(states).to_bytes(4, "little") + states


def read_generators(fd: int) -> bytes | None:
    data = os.pread(fd, _STATUS_START - _GENERATORS_START, _GENERATORS_START)
    return data[4 : 4 + int.from_bytes(data[:4], "little")] or None


def status_of(fd: int) -> WorkerStatus:
    return WorkerStatus(memory.Mapping(fd, text_start(fd)).array(_STATUS_START))


def write_stacks_to(fd: int) -> None:
    """Have crashes and requests write this process's stack to a file. It works even while C code is stuck."""
    faulthandler.enable(fd, all_threads=True)
    faulthandler.unregister(STACK_SIGNAL)
    faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
    if system.abilities().linux_calls:
        # Every Python signal handler now runs on faulthandler's small stack, which lies in the heap. Signals that
        # arrive together nest there, and would overflow it into other objects.
        stack = _signal_stack()
        memory.libc().sigaltstack(struct.pack("PiN", stack.address, 0, stack.size), None)


@functools.cache
def _signal_stack() -> memory.Mapping:
    return memory.Mapping(-1, _SIGNAL_STACK_BYTES, shared=False)


def read_text(fd: int, start: int = 0) -> str:
    return os.pread(fd, _MAX_STACK_BYTES, start or text_start(fd)).decode(errors="replace")


def request_stack(pid: int, fd: int) -> str:
    """Return the Python stack of a living process, or "" if it gives none in time, as a stopped one won't."""
    start = size = os.fstat(fd).st_size
    with contextlib.suppress(OSError):
        os.kill(pid, STACK_SIGNAL)
    for _ in range(30):
        time.sleep(0.01)
        before, size = size, os.fstat(fd).st_size
        if start < before == size:
            break
    return read_stack(fd, start)


def read_stack(fd: int, start: int = 0) -> str:
    """Return the stack that was written after offset `start`, less the frames that say nothing to a user."""
    text = read_text(fd, start)
    text = text.rpartition("Fatal Python error")[2].partition("\nExtension modules")[0]
    stacks: list[list[str]] = []
    for block in text.split("(most recent call first):")[1:]:
        frames = [line for line in block.splitlines() if line.startswith("  File")]
        ours = [i for i, line in enumerate(frames) if PACKAGE in line]
        shown = (frames[: ours[0]] or frames[:1]) if ours else frames
        if shown and shown not in stacks:
            stacks.append(shown)
    stacks.sort(key=lambda frames: PACKAGE in frames[0])
    return "\n\n".join("\n".join(frames[:25]) for frames in stacks[:4])
