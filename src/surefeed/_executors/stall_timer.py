"""How long to wait for a batch before saying so, and before giving up."""

import time
from collections.abc import Callable

from surefeed._base.errors import warn

LOOK_SECONDS = 0.2  # the longest that any wait sleeps at a time
_LONGEST_TICK_SECONDS = 0.3
# `timeout` is for samples. A fresh worker's start gets this much more, and the server's imports this.
START_GRACE_SECONDS = 5.0
_IMPORT_GRACE_SECONDS = 120.0


class Stopwatch:
    """Counts only the time in which someone kept looking at it. A job that was suspended has not been waiting."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds, self._last = seconds, time.perf_counter()

    def tick(self) -> float:
        now = time.perf_counter()
        self.seconds += min(now - self._last, _LONGEST_TICK_SECONDS)
        self._last = now
        return self.seconds


class StallTimer:
    """A loader's `timeout` and `stall_warning_seconds`."""

    def __init__(self, timeout: float, warn_after: float | None) -> None:
        self.timeout, self.warn_after = timeout, warn_after
        self.interval = min([LOOK_SECONDS, *(limit / 20 for limit in (timeout, warn_after) if limit)])

    def for_server(self) -> Callable[[Callable[[], str]], None]:
        wait = Wait(self)
        return lambda what: wait.check(lambda: f"Workers are still starting.\n{what()}", _IMPORT_GRACE_SECONDS)


class Wait:
    """One wait. Its owner calls `check` at least every `interval` seconds."""

    def __init__(self, timer: StallTimer, waited: float = 0.0) -> None:
        """`waited` is how long ago it began."""
        self._timer, self._stopwatch = timer, Stopwatch(min(waited, timer.interval))
        self._quiet_from, self._has_warned = 0.0, False

    def heard(self) -> None:
        """Something has arrived, or a fault has been cured, so `timeout` counts from here."""
        self._quiet_from = self._stopwatch.tick()

    def check(self, where: Callable[[], str], grace: float = 0.0) -> None:
        """Warn or raise if it is time to."""
        timer, seconds = self._timer, self._stopwatch.tick()
        if timer.warn_after is not None and seconds >= timer.warn_after and not self._has_warned:
            self._has_warned = True
            warn(
                f"No batch has come for {seconds:.1f} s.\n{where()}\nStill waiting. If samples may take "
                "this long, raise stall_warning_seconds; to give up instead, set timeout."
            )
        if timer.timeout and seconds - self._quiet_from >= timer.timeout + grace:
            raise RuntimeError(f"DataLoader timed out after {timer.timeout} seconds.\n{where()}")
