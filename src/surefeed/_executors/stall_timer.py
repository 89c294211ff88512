"""How long to wait for a batch before saying so, and before giving up."""

import math
import time
from collections.abc import Callable

from surefeed._base.errors import warn

# `timeout` is for samples. A fresh worker's start gets this much more, and the server's imports this.
_START_GRACE_SECONDS = 5.0
_IMPORT_GRACE_SECONDS = 120.0
_LONGEST_WAIT_SECONDS = 86_400.0


class StallTimer:
    def __init__(self, timeout: float, warn_after: float | None) -> None:
        self.timeout, self._warn_after = timeout, warn_after
        self.first_wait = min(
            timeout or _LONGEST_WAIT_SECONDS, warn_after or _LONGEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS
        )
        self._warned_since = -1.0
        self.is_speaking = False  # what is raised meanwhile, a timeout too, leaves the workers as they were

    def check(self, since: float, last_arrival: float, starting: bool, where: Callable[[], str]) -> float:
        """Warn or raise if it is time to. Returns how long the next wait may be."""
        self.is_speaking = True
        seconds = self._check(since, max(since, last_arrival), _START_GRACE_SECONDS * starting, where)
        self.is_speaking = False
        return seconds

    def remind(self, since: float, where: Callable[[], str]) -> None:
        """Warn if it is time to, during a wait that `timeout` does not count."""
        self._check(since, since, math.inf, where)

    def _check(self, since: float, quiet_since: float, grace: float, where: Callable[[], str]) -> float:
        now, waits = time.perf_counter(), [_LONGEST_WAIT_SECONDS]
        if self._warn_after is not None and self._warned_since != since:
            waits.append(since + self._warn_after - now)
            if waits[-1] <= 0:
                self._warned_since = since
                waits.pop()
                warn(
                    f"No batch has come for {now - since:.1f} s.\n{where()}\nStill waiting. If samples may take "
                    "this long, raise stall_warning_seconds; to give up instead, set timeout."
                )
        if self.timeout:
            waits.append(quiet_since + self.timeout + grace - now)
            if waits[-1] <= 0:
                raise RuntimeError(f"DataLoader timed out after {self.timeout} seconds.\n{where()}")
            waits.append(self.timeout)  # the grace may end
        return min(waits)

    def for_server(self) -> Callable[[Callable[[], str]], None]:
        since = time.perf_counter()

        def waiting(what: Callable[[], str]) -> None:
            self._check(since, since, _IMPORT_GRACE_SECONDS, lambda: f"Workers are still starting.\n{what()}")

        return waiting
