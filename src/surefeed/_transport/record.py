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


_GENERATORS_BYTES = 1 << 16
TEXT_START = STATUS_BYTES + _GENERATORS_BYTES


def new_record() -> memory.Descriptor:
    file = memory.shared_file("surefeed-record", TEXT_START)
    os.lseek(file.fd, TEXT_START, os.SEEK_SET)
    return file


def generators_area(fd: int) -> memoryview:
    return memory.Mapping(fd, TEXT_START).array(STATUS_BYTES).data


def write_generators(area: memoryview, states: bytes) -> None:
    """Leave the states of the random generators for a successor."""
    area[: 4 + len(states)] = len(states).to_bytes(4, "little") + states


def read_generators(fd: int) -> bytes | None:
    data = os.pread(fd, _GENERATORS_BYTES, STATUS_BYTES)
    return data[4 : 4 + int.from_bytes(data[:4], "little")] or None


def status_of(fd: int) -> WorkerStatus:
    return WorkerStatus(memory.Mapping(fd, STATUS_BYTES).array())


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


def read_text(fd: int, start: int = TEXT_START) -> str:
    return os.pread(fd, _MAX_STACK_BYTES, start).decode(errors="replace")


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


def read_stack(fd: int, start: int = TEXT_START) -> str:
    """What was dumped after offset `start`, less the frames that say nothing to a user."""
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
