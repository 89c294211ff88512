"""Keep a forked worker off the training process's connections, where two would read each other's answers.

Each connection's descriptor is pointed at one socket, which holds one byte. Writing to it has the kernel
end the worker with `SIGNAL`, whatever the dataset catches. Reading takes the byte, which `check` sees
before a batch is sent. Closing it, as a pool does with a stale connection, is no touch.
"""

import contextlib
import ctypes
import glob
import os
import select
import signal
import socket
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from surefeed._base import memory

SIGNAL = getattr(signal, "SIGIO", 0)


def connections(statuses: dict[int, os.stat_result]) -> dict[int, str]:
    """In the training process: connected sockets and the pipes of helper programs, with a name for each.

    Standard streams, datagram sockets, and pairs of sockets or pipes that were made to be shared are left out.
    """
    standard = {statuses[fd].st_ino for fd in (0, 1, 2) if fd in statuses}
    found, pipes = {}, {}
    for fd, status in statuses.items():
        if stat.S_ISSOCK(status.st_mode) and status.st_ino not in standard and (peer := _peer(fd)):
            found[fd] = peer
        elif stat.S_ISFIFO(status.st_mode) and status.st_ino not in standard:
            pipes[f"pipe:[{status.st_ino}]"] = fd
    for path in glob.glob("/proc/self/task/*/children") if pipes else ():
        with contextlib.suppress(OSError):  # the thread or the child has ended
            for child in Path(path).read_text().split():
                ends = [pipes.get(os.readlink(f"/proc/{child}/fd/{number}")) for number in (0, 1)]
                if ends[1] is not None:  # it answers
                    found |= {fd: f"process {child}" for fd in ends if fd is not None}
    return found


def _peer(fd: int) -> str | None:
    """Asks the C library: a `socket.socket` over the descriptor could change its blocking mode."""
    kind, address = ctypes.c_int(), ctypes.create_string_buffer(128)
    sizes = ctypes.c_uint(4), ctypes.c_uint(128)
    memory.libc().getsockopt(fd, socket.SOL_SOCKET, socket.SO_TYPE, ctypes.byref(kind), ctypes.byref(sizes[0]))
    if kind.value == socket.SOCK_DGRAM or memory.libc().getpeername(fd, address, ctypes.byref(sizes[1])):
        return None
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")  # type: ignore[arg-type]
    if family in (socket.AF_INET, socket.AF_INET6):
        return f"{socket.inet_ntop(family, address.raw[4:8] if family == socket.AF_INET else address.raw[8:24])}:{port}"
    return os.fsdecode(address.raw[2 : sizes[1].value].strip(b"\0")) if family == socket.AF_UNIX else None


class Tripwire:
    def __init__(self, descriptors: Iterable[int]) -> None:
        import fcntl

        self._near, self._far = (memory.Descriptor(end.detach(), inherited=True) for end in socket.socketpair())
        os.write(self._far.fd, b"\0")
        signal.signal(SIGNAL, signal.SIG_DFL)
        fcntl.fcntl(self._far.fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._far.fd, fcntl.F_SETFL, os.O_ASYNC)
        for fd in descriptors:
            with contextlib.suppress(OSError):  # a library's fork handler has closed it
                os.dup2(self._near.fd, fd, inheritable=False)
        self._untouched = select.poll()
        self._untouched.register(self._near.fd, select.POLLIN)

    def check(self) -> None:
        if not self._untouched.poll(0):
            signal.raise_signal(SIGNAL)
