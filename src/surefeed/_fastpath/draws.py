"""The global generators that transforms draw from: take a batch's draws at once, or take draws back."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


class Generators(NamedTuple):
    """The states of the three global generators."""

    of_torch: bytes
    of_random: Any
    of_numpy: Any

    @classmethod
    def now(cls) -> "Generators":
        of_numpy = (
            pickle.dumps(np.random.get_state(legacy=False)) if "timm" in sys.modules else None
        )  # only it draws there
        return cls(torch.default_generator.get_state().numpy().tobytes(), random.getstate(), of_numpy)

    def restore(self) -> None:
        torch.default_generator.set_state(torch.frombuffer(bytearray(self.of_torch), dtype=torch.uint8))
        random.setstate(self.of_random)
        if self.of_numpy:
            np.random.set_state(pickle.loads(self.of_numpy))


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Afterwards, the generators are as they were."""
    before = Generators.now()
    try:
        yield
    finally:
        before.restore()


def draw_words(count: int, each: int) -> Any:
    """Take from torch's generator what `count` samples would, if each drew `each` times 32 bits."""
    if not each:
        return None
    total = count * each
    pairs = torch.empty(total // 2, dtype=torch.int64).random_(-(1 << 63), None).numpy()
    words = np.empty(total, np.int64)
    words[: total - total % 2] = pairs.astype(">u8").view(">u4")  # of 64 bits, the high half is drawn first
    if total % 2:
        words[-1] = _one_word()
    return words.reshape(count, each)


def _one_word() -> int:
    """torch has no call that gives one whole word, so it is read as the first half of a pair."""
    state = torch.default_generator.get_state()
    word = int(torch.empty((), dtype=torch.int64).random_(-(1 << 63), None)) >> 32 & 0xFFFFFFFF
    torch.default_generator.set_state(state)
    torch.rand(())
    return word
