"""Every message between processes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from surefeed._batches.spec import EpochConfig
from surefeed._pickling.failures import Failure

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
    """Comes with descriptors: stdout, stderr, each worker's `Ends`, and then those of the payload."""

    workers: int
    payload_descriptors: int
    template: bool  # unpack once, and fork the workers from there
    defaults: dict[str, str]  # environment variables that size thread pools


# From the training process to its template, and between it and the template's fork that packs.
class Fork(NamedTuple):
    """Comes with the child's `Ends`."""

    to_pack: bool = False


class Pack(NamedTuple):
    workers: int
    shares_secret: bool  # fresh workers hash strings as the training process does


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
    payload: "bytes | tuple[Any, Any] | None"  # see `codec`; None if there is no batch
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
    parts: bytes | None  # pickled; None if loading the sample a second time could show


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
