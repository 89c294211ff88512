"""What an epoch needs to know about its kind of dataset. `MapOrder` and `StreamOrder` answer."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from surefeed._batches.spec import Cursor, Key, State
from surefeed._config import LoaderConfig
from surefeed._order.resharding import Stretch
from surefeed._order.sampler_draws import RankSeeds

END: Key = object()


class Origin(NamedTuple):
    """What an epoch's order follows from. The first two have an entry for each of the nested samplers."""

    epochs: list[int | None]
    states: list[State]
    generators: dict[str, Any]


class SavedOrder(NamedTuple):
    origin: Origin | None
    state: State  # the sampler's own, after the last batch handed out
    exhausted: bool
    check: int | None  # of that batch's key
    same_rank: bool  # it was saved by the rank that loads it
    is_seeded: bool  # `seed` has reached the sampler, which it did not in format 1
    keys: list[Key]  # that the sampler had given beyond that batch, when its state was taken
    earlier: tuple[Stretch, ...]  # parts of the epoch that ran on other ranks


class Order(abc.ABC):
    """The keys of one epoch."""

    origin: Origin | None = None
    earlier: tuple[Stretch, ...] = ()
    state: State = None  # the sampler's own, after the last draw
    exhausted = False
    keeps_keys = False  # the sampler's state is costly, so `state_before` must be asked instead
    is_shared: ClassVar[bool]  # there is one order for all workers, so a batch has a position in it

    def __init__(
        self, config: LoaderConfig, epoch: int, rank_seeds: RankSeeds | None = None, may_be_spent: bool = False
    ) -> None:
        """`may_be_spent`: a loaded state may have left the sampler at its end."""
        self._config, self._epoch, self._may_be_spent = config, epoch, may_be_spent
        self.rank_seeds = rank_seeds  # None where the sampler draws from the program's generators

    def check(self, saved: SavedOrder, started: bool) -> str | None:
        """The name of a field that is damaged."""
        return None

    def rewind(self, saved: SavedOrder | None) -> None:
        """A state from between two epochs, or an empty one, has been loaded. Forget later epochs."""
        return

    @staticmethod
    @abc.abstractmethod
    def length(config: LoaderConfig) -> int | None:
        """The dataset's, if a checkpoint depends on it."""

    @abc.abstractmethod
    def open_early(self) -> None:
        """Start the sampler anew, if torch would have started it before the first draw."""

    @abc.abstractmethod
    def draw(self) -> Key:
        """The next key, or END."""

    def forget_keys_before(self, position: int) -> None:
        return

    def state_before(self, position: int) -> tuple[State, list[Key], bool]:
        """Return the sampler's state now, its keys from this position on, and whether it has ended."""
        return None, [], False

    def peek(self) -> Key:
        """Return what `draw` will give next."""
        return self.draw()

    @abc.abstractmethod
    def capture(self, with_global: bool = True) -> Origin | None: ...

    @abc.abstractmethod
    def follow(self, saved: SavedOrder) -> None:
        """Be the epoch that comes after a state from between two."""

    @abc.abstractmethod
    def resume(self, saved: SavedOrder, batches: int, cursors: Sequence[Cursor | None]) -> None:
        """Go on within the epoch."""

    def start_over(self) -> None:
        """`resume` has raised `OtherOrder`. Give all that the sampler gives."""
        return

    @abc.abstractmethod
    def seed_on_resume(self, base_seed: int, batches: int) -> int:
        """The workers' seed for the rest of an epoch that has no `seed`."""

    @abc.abstractmethod
    def name(self, key: Key, place: int, worker: int, taken: Callable[[], int]) -> str:
        """The sample at a place in a batch, or the batch. `taken()` samples came before it in its worker."""

    @abc.abstractmethod
    def can_take_over(self, cursor: Cursor | None) -> bool:
        """Whether another worker would give exactly the rest of what one that has begun would have."""
