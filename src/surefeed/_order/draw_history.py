"""Notice that a restarted program is about to repeat an earlier epoch's random draws, and prevent it.

A script that calls `torch.manual_seed(0)` and then loads a checkpoint has its generators as they were before
epoch 0. One that restores its generators too does not, and is left exactly as it is.
"""

from typing import Any

from surefeed._base.generator_states import (
    global_generators,
    seed_generator,
    state_check,
)
from surefeed._batches import seeds

_MOST_EPOCHS = 1000


class DrawHistory:
    """For each generator that an epoch has drawn from, it keeps a checksum of its state at that epoch's start."""

    def __init__(self) -> None:
        self.checks: dict[str, list[int]] = {}
        self._before_restart: dict[str, set[int]] = {}
        self._undrawn: dict[str, tuple[Any, int]] = {}

    def load(self, checks: dict[str, list[int]]) -> None:
        self.checks = {name: list(found) for name, found in checks.items()}
        # A program that has begun two epochs from one state seeds each of them on purpose.
        self._before_restart = {name: set(found) for name, found in checks.items() if len(set(found)) == len(found)}

    def begin_epoch(self, own: Any, *, may_move: bool) -> None:
        """`own` is the loader's generator, if it has one."""
        generators = global_generators() | ({} if own is None or own.device.type != "cpu" else {"loader": own})
        self._undrawn = {}
        for name, generator in generators.items():
            while (check := state_check(generator)) in self._before_restart.get(name, ()) and may_move:
                seed_generator(generator, seeds.derive(b"restarted", check, len(self.checks[name])))
            self._undrawn[name] = generator, check

    def note_draws(self) -> None:
        """Call this once the epoch's seeds are drawn, and again after its first batch."""
        for name, (generator, check) in list(self._undrawn.items()):
            if state_check(generator) != check:
                del self._undrawn[name]
                if len(earlier := self.checks.get(name, [])) < _MOST_EPOCHS:
                    self.checks = self.checks | {name: [*earlier, check]}  # whole, as a signal handler may read it
