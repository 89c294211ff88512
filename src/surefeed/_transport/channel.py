"""Messages and descriptors over a Unix socket.

Invariants:
- A frame is a header (size, kind) and the message's pickled fields.
- A frame's descriptors are sent no later than its first bytes, so they are there when it is whole.
- `post`, `flush` and `receive(wait=False)` never block. What the socket won't take waits here.
- A peer that has gone is no error: sends are dropped, and `closed` is set once all is read.
"""

import array
import collections
import errno
import os
import pickle
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from surefeed._base import forking
from surefeed._base.errors import out_of_descriptors
from surefeed._transport.messages import KINDS

_HEADER = struct.Struct("<QH")
_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_READ_BYTES = 1 << 18
_DESCRIPTORS_PER_SEND = 200
_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))
_AT_ONCE = int(getattr(socket, "MSG_DONTWAIT", 0))
_NO_INHERIT = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))


def _frame(message: Any, descriptors: int = 0) -> bytes:
    body = pickle.dumps(tuple(message), 5)
    # One spare byte for each send of descriptors, which can't travel without data.
    spare = bytes(descriptors // _DESCRIPTORS_PER_SEND) if descriptors else b""
    return _HEADER.pack(len(body) + len(spare), _NUMBERS[type(message)]) + body + spare


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._ancillary_bytes = socket.CMSG_SPACE(4 * _DESCRIPTORS_PER_SEND)
        self._scratch: memoryview | None = None
        self._partial = bytearray()
        self.unsent = bytearray()
        self.descriptors: collections.deque[int] = collections.deque()  # the receiver takes and owns them
        self.closed = False
        forking.abandon_in_child(self)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        for end in (one, other):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """Blocks until the socket has taken it all."""
        frame = _frame(message, len(descriptors))
        try:
            for start in range(0, len(descriptors), _DESCRIPTORS_PER_SEND):
                self._send_descriptors(frame[:1], descriptors[start : start + _DESCRIPTORS_PER_SEND])
                frame = frame[1:]
            self._socket.sendall(frame, _QUIET)
        except ConnectionError:
            pass

    def _send_descriptors(self, data: bytes, descriptors: Sequence[int]) -> None:
        ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        while True:
            try:
                self._socket.sendmsg([data], ancillary, _QUIET)
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.01)  # descriptors in flight count against the limit until they are read

    def post(self, message: Any) -> None:
        self.unsent += _frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self._socket.send(self.unsent, _QUIET | _AT_ONCE)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def receive(self, wait: bool = True) -> list[Any]:
        """The messages that one read completes. There may be none."""
        if self._scratch is None:
            self._scratch = memoryview(bytearray(_READ_BYTES))
        try:
            size, ancillary, flags, _ = self._socket.recvmsg_into(
                (self._scratch,), self._ancillary_bytes, _NO_INHERIT if wait else _NO_INHERIT | _AT_ONCE
            )
        except BlockingIOError:
            return []
        except ConnectionError:
            size, ancillary, flags = 0, [], 0
        for _, _, numbers in ancillary:
            self.descriptors.extend(array.array("i", numbers))
        if flags & _TRUNCATED:
            raise out_of_descriptors()
        if not size:
            self.closed = True
            return []
        data: Any = self._scratch
        if self._partial:
            self._partial += data[:size]
            data, size = self._partial, len(self._partial)
        messages, start = [], 0
        while size - start >= _HEADER.size:
            length, kind = _HEADER.unpack_from(data, start)
            end = start + _HEADER.size + length
            if end > size:
                break
            messages.append(tuple.__new__(KINDS[kind], pickle.loads(data[end - length : end])))
            start = end
        if data is self._partial:
            del data[:start]
        elif start < size:
            self._partial += data[start:size]
        return messages

    def receive_one(self) -> Any:
        """For a peer that only ever replies. None if it has gone."""
        while not self.closed:
            if messages := self.receive():
                return messages[0]
        return None

    def close(self, _close: Any = os.close) -> None:
        self.closed = True
        self._socket.close()
        while self.descriptors:
            _close(self.descriptors.pop())

    abandon = __del__ = close
