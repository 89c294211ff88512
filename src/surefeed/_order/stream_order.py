"""An IterableDataset has no sampler: each worker is asked for the next samples of its own stream."""

from collections.abc import Callable, Sequence

from surefeed._base.errors import warn
from surefeed._batches import states
from surefeed._batches.spec import Cursor, Key
from surefeed._batches.status import WHOLE_BATCH
from surefeed._config import LoaderConfig
from surefeed._order.order import Order, Origin, SavedOrder


class StreamOrder(Order):
    is_shared = False

    @staticmethod
    def length(config: LoaderConfig) -> int | None:
        return None

    def open_early(self) -> None:
        """There is nothing to start."""

    def draw(self) -> Key:
        return self._config.spec.batch_size or 1

    def capture(self, with_global: bool = True) -> Origin | None:
        return None

    def follow(self, saved: SavedOrder) -> None:
        """What a stream carries over is in its workers' cursors."""

    def resume(self, saved: SavedOrder, batches: int, cursors: Sequence[Cursor | None]) -> None:
        if not all(map(self.can_take_over, cursors)):
            replayed = [cursor for cursor in cursors if cursor and not self.can_take_over(cursor)]
            is_checked = all(cursor.check is not None for cursor in replayed)
            caveat = "" if is_checked else "That is right only if it gives the same order each time. "
            warn(
                f"This stream has no exact state of its own, so its first {batches} batches are loaded again and "
                f"dropped. {caveat}Give it state_dict() and load_state_dict() to go on at once."
            )

    def seed_on_resume(self, base_seed: int, batches: int) -> int:
        return base_seed  # it is replayed from there

    def name(self, key: Key, place: int, worker: int, taken: Callable[[], int]) -> str:
        what = f"the batch from sample {taken()}" if place == WHOLE_BATCH else f"sample {taken() + place}"
        return f"{what} of stream {worker}"

    def can_take_over(self, cursor: Cursor | None) -> bool:
        return cursor is None or states.is_exact(cursor.state) or cursor.anchor is not None or cursor.ended
