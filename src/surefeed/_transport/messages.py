"""Every message between processes, and the socket that carries them."""

import array
import collections
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from surefeed._base import memory, processes, system
from surefeed._base.errors import out_of_descriptors
from surefeed._batches.spec import EpochConfig
from surefeed._objects.pickler import Failure

# From the training process to the server, and its replies.


class Import(NamedTuple):
    modules: list[str]
    path: list[str]
    environment: dict[str, str]


class Imported(NamedTuple):
    descriptions: dict[str, bytes]  # of the modules that are new to the server
    environment_read: list[str]
    string_hash: int
    left_threads: str | None = None  # the module whose import did; the server is then of no use


class Launch(NamedTuple):
    """Asks for one worker. After its `LocalWorker.theirs` come stdout, stderr, and the payload's descriptors."""

    descriptors: int  # the number of those further ones
    defaults: dict[str, str]  # environment variables that size thread pools


# From the training process to its template, and between it and the template's fork that packs.
class Fork(NamedTuple):
    """Comes with the child's `LocalWorker.theirs`."""

    to_pack: bool = False


class Pack(NamedTuple):
    workers: int
    string_hash: int | None  # that fresh workers have


class Describe(NamedTuple):
    """Asks for these modules to be imported in the server, and for descriptions that are not yet known."""

    modules: set[str]
    known: set[str]


class Reply(NamedTuple):
    value: Any


# From the server or the template about one worker.


class Started(NamedTuple):
    pid: int


class Exited(NamedTuple):
    code: int  # negative for a signal


# From the training process to a worker.


class Begin(NamedTuple):
    """An epoch starts. The first one also seeds the worker and runs worker_init_fn."""

    config: EpochConfig
    synced: list[bytes]  # today's values of tensors that can't be shared between machines


# The fields of a `BatchRequest`, as a plain tuple, which pickles fastest. A key is pickled unless it is made of ints.
RequestFields = tuple[int, int, int | list[int] | bytes, tuple[int, ...], bool]
Place = tuple[int, int, int]  # a slab, an offset in it, and a size


class Requests(NamedTuple):
    requests: list[RequestFields]
    released: list[int]  # slabs to use again; a negated number means: forget it


class Rest(NamedTuple):
    """The epoch is over. Slabs that are not released by now belong to the user."""

    released: list[int]


class DigestEvery(NamedTuple):
    """Changes `EpochConfig.digest_every` for the rest of the epoch."""

    batches: int


class Check(NamedTuple):
    """Asks a fresh worker that does nothing else for one sample. It answers with `Checked`."""

    key: bytes  # pickled
    runs_init: bool


class Stop(NamedTuple):
    pass


class Answer(NamedTuple):
    """Comes with the descriptors of a payload, unless there is a refusal."""

    refusal: str | None = None


# From a worker to the training process.


class Unpacked(NamedTuple):
    failure: Failure | None = None
    suspects: tuple[str, ...] = ()  # names of the classes whose code was running when it failed


class NewSlab(NamedTuple):
    """Comes with the slab's descriptor."""

    slab: int
    size: int


class SlabsDropped(NamedTuple):
    slabs: list[int]


Extras = dict[str, Any]  # the fields of `BatchResult` that most batches lack, by name


class BatchReady(NamedTuple):
    number: int
    payload: "bytes | tuple[Any, Any] | None"  # see `slabs.Encoder`; None if there is no batch
    buffers: "Sequence[Place] | Sequence[np.ndarray]"  # on arrival, the places give way to views of them
    samples: int
    started: float
    fetch_seconds: float
    collate_seconds: float
    send_seconds: float
    extras: Extras | None


class SeededByInit(NamedTuple):
    """`worker_init_fn` has seeded these generators of the dataset."""

    paths: list[str]


class Outdated(NamedTuple):
    """A persistent worker can't take on the changes to the dataset, and serves no more."""


class Checked(NamedTuple):
    loaded: bytes | None  # pickled; None if loading the sample a second time could show


class Need(NamedTuple):
    """Asks for what was not shipped. The worker waits for an `Answer` on its second channel."""

    kind: str
    subject: Any


class Suspect(NamedTuple):
    """A forked worker has met an error that may be the fork's doing. It waits for an `Answer` before it goes on."""

    number: int  # of the request
    kind: str  # the error's class, and where it was raised
    summary: str


class Log(NamedTuple):
    logger: str
    record: dict[str, Any]


class Advice(NamedTuple):
    """A LoaderWarning to give once."""

    text: str


ToWorker = Requests | Begin | Rest | DigestEvery | Check | Stop
FromWorker = BatchReady | Unpacked | Suspect | SeededByInit | Outdated | Checked | Need | Log | Advice
Message = (
    ToWorker
    | FromWorker
    | Answer
    | NewSlab
    | SlabsDropped
    | Import
    | Imported
    | Launch
    | Started
    | Exited
    | Fork
    | Pack
    | Describe
    | Reply
)
KINDS: tuple[Any, ...] = get_args(Message)


# Messages and descriptors over a Unix socket.
#
# Invariants:
# - A frame is a header (size, kind) and the message's pickled fields.
# - A frame's descriptors are sent no later than its first bytes, so they are there when it is whole.
# - `post`, `flush` and `receive(wait=False)` never block. What the socket won't take waits here.
# - Outside Linux, a descriptor that is closed in flight may be lost, so `send` waits for its receipt.
# - A peer that has gone is no error: sends are dropped, and `closed` is set once all is read.

_HEADER = struct.Struct("<QH")
_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_READ_BYTES = 1 << 18
_DESCRIPTORS_PER_SEND = 200
_DESCRIPTORS_PER_SEND_ELSEWHERE = 16
_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))
_AT_ONCE = int(getattr(socket, "MSG_DONTWAIT", 0))
_NO_INHERIT = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))


def _frame(message: Message, sends: int = 0) -> bytes:
    body = pickle.dumps(tuple(message), 5)
    # One spare byte for each send of descriptors, which can't travel without data.
    return _HEADER.pack(len(body) + sends, _NUMBERS[type(message)]) + body + bytes(sends)


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._is_linux = system.abilities().linux_calls
        self._ancillary_bytes = socket.CMSG_SPACE(4 * _DESCRIPTORS_PER_SEND)
        self._scratch: memoryview | None = None
        self._partial = bytearray()
        self.unsent = bytearray()
        self.descriptors: collections.deque[int] = collections.deque()  # the receiver takes and owns them
        self.closed = False
        processes.abandon_in_child(self)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        with processes.lock:
            one, other = socket.socketpair()
            for end in (one, other):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            return cls(memory.above_standard(one.detach())), cls(memory.above_standard(other.detach()))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Send a message, and block until the socket has taken all of it."""
        size = _DESCRIPTORS_PER_SEND if self._is_linux else _DESCRIPTORS_PER_SEND_ELSEWHERE
        starts = range(0, len(descriptors), size)
        frame = _frame(message, len(starts))
        try:
            for start in starts:
                send = self._send_descriptors if self._is_linux else self._send_with_receipt
                send(frame[:1], descriptors[start : start + size])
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
                # Too many are in flight, or, on macOS, the buffer has no room for them. Both pass as the peer reads.
                if error.errno not in (errno.ETOOMANYREFS, errno.EMSGSIZE, errno.ENOBUFS):
                    raise
                time.sleep(0.01)

    def _send_with_receipt(self, data: bytes, descriptors: Sequence[int]) -> None:
        receipt, theirs = memory.pipe()
        self._send_descriptors(data, [*descriptors, theirs.fd])
        poller = select.poll()
        poller.register(receipt.fd, select.POLLIN)
        poller.register(self.fileno(), select.POLLHUP)
        poller.poll()

    def post(self, message: Message) -> None:
        self.unsent += _frame(message)
        self.flush()

    def flush(self) -> None:
        if self.closed:
            self.unsent.clear()
            return
        try:
            if not self._is_linux:  # there, MSG_DONTWAIT does not keep a send from blocking
                self._socket.setblocking(False)
            del self.unsent[: self._socket.send(self.unsent, _QUIET | _AT_ONCE)]
        except ConnectionError:
            self.unsent.clear()
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM):  # these are tried again
                raise
        finally:
            if not self._is_linux:
                self._socket.setblocking(True)

    def receive(self, wait: bool = True) -> list[Any]:
        """Return the messages that one read completes. There may be none."""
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
            if not self._is_linux and not flags & _TRUNCATED:
                with open(self.descriptors.pop(), "wb", 0) as receipt, contextlib.suppress(BrokenPipeError):
                    receipt.write(b"\0")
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
        """Return the next message of a peer that only ever replies, or None if it has gone."""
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
