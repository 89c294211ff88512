"""The file in which a process leaves its status, its generators and, on a crash or on request, its Python stack."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import time
from typing import Any

from surefeed._base import memory, system
from surefeed._base.errors import PACKAGE
from surefeed._batches.status import STATUS_BYTES, WorkerStatus

# Ignored by default, so that it is safe to send before the handler is in place.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)
_SIGNAL_STACK_BYTES = 1 << 18
_MAX_STACK_BYTES = 1 << 20


# The file holds the offset of its text, the generators, the status, and then the text.
_GENERATORS_START, _STATUS_START = 8, 24 << 10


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
    """faulthandler needs no GIL, so this works for a process that is stuck in C."""
    faulthandler.enable(fd, all_threads=True)
    faulthandler.unregister(STACK_SIGNAL)
    faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
    if system.abilities().linux_calls:
        # Every Python signal handler now runs on faulthandler's small stack, which lies in the heap. Signals that
        # arrive together nest there, and would overflow it into other objects.
        stack = signal_stack()
        ctypes.memset(stack, 0, len(stack))
        memory.libc().sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)


@functools.cache
def signal_stack() -> Any:
    return ctypes.create_string_buffer(_SIGNAL_STACK_BYTES)


def read_text(fd: int, start: int = 0) -> str:
    return os.pread(fd, _MAX_STACK_BYTES, start or text_start(fd)).decode(errors="replace")


def request_stack(pid: int, fd: int) -> str:
    """The Python stack of a living process. Empty if it gives none in time, as a stopped one won't."""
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
    """What was dumped, after offset `start` if that is given, less the frames that say nothing to a user."""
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
