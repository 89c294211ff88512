"""Load one sample under fixed seeds, so that a fresh worker's copy of the dataset can be compared with the original."""

import contextlib
import io
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from surefeed._base import processes, torch_internals
from surefeed._base.options import Options
from surefeed._base.seeds import GENERATORS
from surefeed._batches.concurrent_fetch import fetcher_for
from surefeed._batches.spec import BatchRequest, DatasetSpec, EpochConfig, Key
from surefeed._batches.status import WorkerStatus
from surefeed._objects import reach
from surefeed._objects.pickler import dumps
from surefeed._objects.samples import Fields, fields_of
from surefeed._objects.snapshot import Snapshot
from surefeed._transport.messages import Check, Checked

_EFFECTS = frozenset("os.rename os.remove os.rmdir os.truncate os.kill os.fork os.system subprocess.Popen".split())
_TAKING = frozenset(("socket.connect", "socket.sendto"))  # a stream may take its samples from a server's queue


class Loaded(NamedTuple):
    fields: Fields
    error: str = ""  # the class of the error that came in place of the sample


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Turn logging and `cached` off, because the sample belongs to no epoch."""
    level, token = logging.root.manager.disable, processes.is_checking.set(True)
    logging.disable()
    try:
        yield
    finally:
        logging.disable(level)
        processes.is_checking.reset(token)


def load_one(spec: DatasetSpec, key: Key) -> Loaded:
    """Load the batch that has only this key's sample."""
    fetcher, config = fetcher_for(spec, WorkerStatus()), EpochConfig(0, Options(seed=0))
    fetcher.configure(config)
    try:
        with _leaving_no_trace(), fetcher.keeping_generators():
            fetcher.begin(config)
            result = fetcher.make(BatchRequest(0, 0, key))
    except Exception as error:  # the epoch itself will raise it
        return Loaded({}, type(error).__name__)
    finally:
        fetcher.close()
    if result.error is not None:
        return Loaded({}, type(result.error).__name__)
    return Loaded(fields_of(result.batch))


def _is_unset(value: Any) -> bool:
    """Say whether a variable holds nothing yet, as one does that is opened or filled on first use."""
    return value is None or (type(value) in (dict, list) and not value)


def _offsets(spec: DatasetSpec) -> dict[str, int]:
    """Return how far each file that the dataset holds has been read."""
    found = {}
    for path, thing in reach.near(spec.roots()):
        if issubclass(type(thing), io.IOBase) and not thing.closed and thing.seekable():
            found[path] = getattr(thing, "buffer", thing).tell()  # a text file tells nothing while it is iterated
    return found


def answer(spec: DatasetSpec, check: Check, send: Callable[[Checked], None], *, has_open_logs: bool) -> None:
    """Load a sample in a worker that serves no epoch. Give up before anything that others could notice."""

    def give_up_before_effects(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes and arguments[0] != os.devnull) or event in _EFFECTS or (spec.kind == "stream" and event in _TAKING):
            os._exit(0)

    sys.dont_write_bytecode = True
    sys.addaudithook(give_up_before_effects)
    if check.runs_init and spec.worker_init_fn:
        torch_internals.set_worker_info(0, 1, 0, spec.dataset)
        spec.worker_init_fn(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    before, offsets = Snapshot(spec.roots(), 0), _offsets(spec)
    unset = {path for path, each in reach.variables(spec.roots()).items() if _is_unset(each.value)}
    loaded = None if has_open_logs else load_one(spec, pickle.loads(check.key))
    # A sample that changes the dataset, if only by opening a file, would do so in the training process too.
    moves_on = False
    for path in Snapshot(spec.roots(), 0).changes_since(before):
        if path in before and path not in unset:
            moves_on = moves_on or not isinstance(before.variable(path).value, GENERATORS)
        elif path.startswith("dataset"):
            moves_on = True
    moves_on = moves_on or not offsets.items() <= _offsets(spec).items()
    send(Checked(None if moves_on or loaded is None else dumps(loaded)))
