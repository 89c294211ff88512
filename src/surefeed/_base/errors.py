"""The public errors and warnings, and how a warning reaches the user."""

import contextlib
import functools
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from surefeed._base import processes


class WorkerDiedError(RuntimeError):
    """A worker ended, and its work could not be made good."""

    __module__ = "surefeed"


class LoaderWarning(UserWarning):
    """Loading goes on, but something needs the user's attention."""

    __module__ = "surefeed"


class FallbackWarning(LoaderWarning):
    """You get no workers, or another kind than you asked for. Filter this to "error" to forbid that."""

    __module__ = "surefeed"


class Unshippable(Exception):
    """`culprit` would not be the same thing in a fresh worker. The message ends "it is ..."."""

    def __init__(self, culprit: Any, reason: str, *, needs_this_process: bool = False) -> None:
        super().__init__(reason)
        self.culprit, self.needs_this_process = culprit, needs_this_process


class CannotShip(Exception):
    """The message says which attribute, and why."""

    def __init__(self, text: str, needs_this_process: bool = False) -> None:
        super().__init__(text)
        self.needs_this_process = needs_this_process  # as an attribute, it survives pickling


PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str, category: type[Warning] = LoaderWarning) -> None:
    """Warn at the nearest caller outside this package and torch's loader."""
    if category is LoaderWarning and (worker := processes.current_worker()):
        worker.warn(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(PACKAGE) or frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def ignoring(pattern: str) -> Iterator[None]:
    """Ignore matching warnings. `catch_warnings` would make Python forget which others it has already shown."""
    entry = ("ignore", re.compile(pattern), Warning, None, 0)
    filters: list[Any] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the program has reset its filters meanwhile
            filters.remove(entry)


def out_of_descriptors() -> RuntimeError:
    """Return the error for EMFILE, which names the limit in force."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return RuntimeError(
        f"Too many open files: this process may hold {limit} (`ulimit -n`, RLIMIT_NOFILE), and each "
        "worker needs 5. Raise the limit, close other files, or use fewer workers."
    )


def add_note(error: BaseException, note: str) -> None:
    """Do what `BaseException.add_note` does, also on Python 3.10 and for frozen dataclasses."""
    vars(error).setdefault("__notes__", []).append(note)


class Notices:
    """Gives each of a loader's warnings once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn_once(self, topic: str, text: str, category: type[Warning] = LoaderWarning) -> None:
        if topic not in self._given:
            warn(text, category)
            self._given.add(topic)


# A progress bar on standard error.


@functools.cache
def _bar_type() -> Any:
    import tqdm

    class Bar(tqdm.tqdm):
        monitor_interval = 0  # its thread would rule out forking

    Bar.set_lock(threading.RLock())  # the default is a semaphore in /dev/shm
    return Bar


def progress_bar(
    items: Iterable[Any] | None, what: str, unit: str, *, total: int | None = None, delay: float = 0
) -> Any:
    """Return a progress bar that shows after `delay` seconds."""
    return _bar_type()(items, what, total, unit=unit, delay=delay, mininterval=0.5, leave=False)
