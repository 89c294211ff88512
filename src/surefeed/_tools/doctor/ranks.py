"""The script's other ranks, while the doctor examines the first one and lets it take some steps.

Under torchrun each rank has a doctor, and they agree on every step. Ranks that the script has started itself, as
Lightning does, have none: they are paused for the examination, run beside the steps, and are then ended.
"""

import contextlib
import datetime
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from surefeed._base import integrations, torch_internals

_ARRIVAL_SECONDS = 60  # for another rank to come to the same point of the script
_EXAMINATION_SECONDS = 1800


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
        self._rounds = 0
        is_shared_out_later = any(framework.shares_out_later() for framework in integrations.loaded())
        # Whether this loader gives what its rank trains on, so that it can be compared with another rank's.
        self.are_comparable = self.world > 1 and not is_shared_out_later
        self.have_doctors = self.are_comparable and not self._started and "TORCHELASTIC_RUN_ID" in os.environ

    @property
    def were_started_here(self) -> bool:
        return bool(self._started)

    @property
    def can_step(self) -> bool:
        """Whether every rank that a step needs will take it too."""
        return self.world == 1 or self.have_doctors or self.were_started_here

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

    def publish(self, marks: set[Any]) -> None:
        """`marks` stand for this rank's samples."""
        torch_internals.default_store().set(f"surefeed/doctor/marks/{self._rank}", pickle.dumps(marks))

    def marks_of_last(self) -> set[Any]:
        """The last rank is no tensor-parallel peer of the first, unless all are."""
        store, key = torch_internals.default_store(), f"surefeed/doctor/marks/{self.world - 1}"
        store.wait([key], datetime.timedelta(seconds=_ARRIVAL_SECONDS))
        marks: set[Any] = pickle.loads(store.get(key))
        return marks

    def all_go_on(self, wants_to: bool) -> bool:
        """Say whether every doctor wants another step. The first round follows the examination."""
        if not self.have_doctors:
            return wants_to
        seconds = _ARRIVAL_SECONDS if self.is_first or self._rounds else _EXAMINATION_SECONDS
        keys = [f"surefeed/doctor/round/{self._rounds}/{rank}" for rank in range(self.world)]
        self._rounds += 1
        store = torch_internals.default_store()
        try:
            store.set(keys[self._rank], b"go" if wants_to else b"end")
            if wants_to:
                store.wait(keys, datetime.timedelta(seconds=seconds))
            return wants_to and all(store.get(key) == b"go" for key in keys)
        except RuntimeError:  # a rank has ended, or never comes to this step, so the steps are over
            return False
