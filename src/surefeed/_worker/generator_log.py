"""Keep the states of the global generators where a successor finds them, so that it draws what this worker would.

Those that the dataset draws from are saved after every batch, and the others are looked at now and then.
"""

import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from surefeed._transport import record

_LOOK_SECONDS = 0.02
_FIRST_BATCHES = 4
_READERS: dict[str, Callable[[], Any]] = {
    "torch": lambda: torch.default_generator.get_state().numpy().tobytes(),
    "numpy": lambda: pickle.dumps(np.random.get_state(legacy=False)),
    "random": random.getstate,
}


class GeneratorLog:
    def __init__(self, fd: int) -> None:
        self._area = record.generators_area(fd)
        self._states: dict[str, Any] = {}
        self._drawn: set[str] = set()
        self._next_look, self._batches = 0.0, 0

    def at_start(self) -> None:
        """Before the epoch's stream is opened."""
        self._states = {name: read() for name, read in _READERS.items()}
        record.write_generators(self._area, pickle.dumps((True, self._states)))

    def after_batch(self, now: float, *, surely: bool = False) -> None:
        self._batches += 1
        names: Iterable[str] = self._drawn
        if now > self._next_look or surely or self._batches <= _FIRST_BATCHES:
            names, self._next_look = _READERS, now + _LOOK_SECONDS
        if names:
            states = {name: _READERS[name]() for name in names}
            self._drawn |= {name for name, state in states.items() if state != self._states[name]}
            self._states |= states
            record.write_generators(self._area, pickle.dumps((False, self._states)))


def restore(saved: bytes, *, at_start: bool) -> bool:
    """Put them in place if they were saved at this moment of the epoch, its start or after a batch, and say so."""
    were_at_start, states = pickle.loads(saved)
    if were_at_start == at_start:
        torch.default_generator.set_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
        np.random.set_state(pickle.loads(states["numpy"]))
        random.setstate(states["random"])
    return bool(were_at_start == at_start)


def for_next_epoch(saved: bytes) -> bytes:
    """Return the states in which a persistent worker ended an epoch, as those of the next one's start."""
    return pickle.dumps((True, pickle.loads(saved)[1]))
