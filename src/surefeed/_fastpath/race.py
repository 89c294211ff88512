"""Time a plan against the ordinary batches, so that one which loses is dropped."""

import statistics

_SURE_WIN = 0.7  # of the time that the dataset's own code took in the check, which has no collation in it
_TURNS = 3
_LOSS = 1.15


class Race:
    """It is told the seconds for a sample of each batch, and says who makes the next."""

    def __init__(self, ordinary_seconds: float | None) -> None:
        """With no estimate of the ordinary time, the plan has won already."""
        self._estimate = ordinary_seconds or 0.0
        self._planned: list[float] = []
        self._ordinary: list[float] = []
        self.is_open, self.is_lost = ordinary_seconds is not None, False

    @property
    def wants_ordinary(self) -> bool:
        """The plan's first batch does not count, as it warms the caches."""
        return self.is_open and len(self._planned) - 2 > len(self._ordinary)

    def note(self, seconds: float, *, was_planned: bool) -> None:
        (self._planned if was_planned else self._ordinary).append(seconds)
        if was_planned and not self._ordinary and seconds < _SURE_WIN * self._estimate:
            self.is_open = False
        elif len(self._ordinary) >= _TURNS and len(self._planned) > _TURNS:
            self.is_open = False
            self.is_lost = statistics.median(self._planned[1:]) > _LOSS * statistics.median(self._ordinary)
