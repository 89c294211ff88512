"""`num_workers="auto"`: find the number of workers from what is measured on the way. No I/O happens here."""

from typing import Any, NamedTuple

MOST = 64  # unless there are more cores
_FIRST, _FIXED = 4, 8  # at most: to begin with, and where the number can't change
_GROWTH = 4
_STARVED = 0.05  # of the loop's time
_BUSY = 0.85  # of the cores, above which more workers only take turns
_GAIN = 1.15  # what more workers must bring
_SECOND_LOOKS = 1  # before they are judged not to: the first stretch holds their start


class Auto(int):
    """A number of workers that was chosen by measuring. Given to another loader, it means "auto" again."""


class DrawnSeed(int):
    """A seed that no one asked for, which a loaded state may replace."""


def draw_seed(generator: Any = None) -> DrawnSeed:
    import torch

    return DrawnSeed(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class Measured(NamedTuple):
    """A stretch of an epoch with one number of workers."""

    batches_per_second: float
    wait_fraction: float
    cores_used: float  # by the workers together
    room: float  # for how many more workers there is memory


class WorkerCount:
    """Lives as long as its loader."""

    def __init__(self, cores: float) -> None:
        self._cores = max(cores, 1.0)
        self.count, self.reason = min(int(self._cores), _FIRST), "a first guess, from this rank's share of the cores"
        self._seed: DrawnSeed | None = None
        self.is_fixed = self.is_settled = False
        self._doubts = 0
        self._before: tuple[int, float] | None = None  # the number and the rate before the last rise

    def seed(self) -> DrawnSeed:
        """Return the seed for a loader that can hold none of its own. It is drawn once."""
        if self._seed is None:
            self._seed = draw_seed()
        return self._seed

    def take_seed(self, saved: DrawnSeed) -> None:
        self._seed = saved

    def fix(self, count: int | None = None) -> None:
        """For a dataset whose data or state depends on the number."""
        if count is not None:
            self.count, self.reason = count, "the checkpoint has a place for each of them"
        elif not self.is_fixed:
            self.count, self.reason = min(int(self._cores), _FIXED), "fixed, as each worker has a place of its own"
        self.is_fixed = self.is_settled = True

    def judge(self, found: Measured) -> None:
        before, self._before = self._before, None
        if before and found.batches_per_second < _GAIN * before[1] and found.wait_fraction >= _STARVED:
            self._doubts += 1
            if self._doubts <= _SECOND_LOOKS:
                self._before = before
            else:
                self.count, self.reason, self.is_settled = before[0], f"{self.count} were no faster", True
        elif found.wait_fraction < _STARVED:
            self.reason = "the loop does not wait for data"
        else:
            self._rise(found)

    def _rise(self, found: Measured) -> None:
        each = max(found.cores_used / self.count, 1e-3)
        limits = {
            "the loop still waits for data": self.count * _GROWTH,
            "they keep this rank's share of the cores busy": max(int(self._cores), int(_BUSY * self._cores / each)),
            "this rank's share of the memory allows no more": self.count + int(found.room),
            "samples mostly wait, and that is the most that is tried": max(MOST, int(self._cores)),
        }
        self.reason = min(limits, key=limits.__getitem__)
        wanted = limits[self.reason]
        if (wanted >= 1.5 * self.count and (wanted <= self._cores or each < 0.5)) or self.count < wanted <= self._cores:
            self._doubts = 0
            self._before, self.count = (self.count, found.batches_per_second), wanted
