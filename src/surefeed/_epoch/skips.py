"""Bad samples: count those that are left out, and find other samples for a batch that lost all of its own."""

from collections.abc import Callable, Iterator
from typing import Any

from .._batches.recipe import Made
from .._errors import add_note, warn
from .._wire.failures import Failure, summarize
from .dispatch import Dispatch
from .ledger import Ledger
from .schedule import Schedule, Slot
from .setup import Setup
from .stats import Tally

_LAST_RESORTS = 16


def count_skips(slot: Slot, made: Made, dispatch: Dispatch, ledger: Ledger, tally: Tally) -> BaseException | None:
    """Warn of each. Returns the error to raise, if one sample too many is bad."""
    skips = sorted(slot.skips + made.skips, key=lambda skip: skip.place)
    slot.skips, slot.omit = (), tuple(skip.place for skip in skips)
    limit = ledger.max_skipped
    for skip in skips if slot.stand_ins is None else ():  # another batch's are counted there
        if not ledger.may_skip:
            error = dispatch.crew.revive(skip.error, slot.worker)
            add_note(error, f"max_skipped_samples={limit} is used up in this epoch. Raise it, or mend the data.")
            return error
        ledger.skipped += 1
        tally.skipped += 1
        cause = skip.error.summary if isinstance(skip.error, Failure) else summarize(skip.error)
        warn(f"Skipped sample {skip.sample} ({ledger.skipped} of at most {limit}). {cause}")
    return None


def stand_ins(
    slot: Slot, last_good: Slot | None, schedule: Schedule, draw_more: Callable[[], None], setup: Setup
) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Other batches' keys, each with the places to leave out: the last one's, later ones', then the first indices."""
    if last_good:
        yield last_good.sent_key, last_good.omit
    tried = {slot.number}
    while True:
        if not schedule.slots.keys() - tried:
            schedule.widen()
            draw_more()
        other = next((each for each in schedule.slots.values() if each.number not in tried), None)
        if other is None:
            break
        tried.add(other.number)
        yield other.key, other.omit
    if type(slot.key) is list and all(type(index) is int for index in slot.key):  # as after a resume at the last batch
        size, length = len(slot.key), len(setup.recipe.dataset)
        for start in range(0, min(length - size + 1, _LAST_RESORTS * size), size):
            yield list(range(start, start + size)), ()
    raise RuntimeError("Every sample of this rank's epoch is bad, so there is none to fill a batch with.")
