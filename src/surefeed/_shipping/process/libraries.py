"""What the script has changed in libraries: flags, replaced functions, entries in registries.

A process that has freshly imported a module describes it, and the training process compares its own
copy with that.
"""

import contextlib
import operator
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from surefeed._base.integrations import Setting
from surefeed._introspection.origins import namespace_of
from surefeed._pickling.failures import summarize
from surefeed._shipping.process import hidden, snapshots
from surefeed._shipping.process.changes import ABSENT, Place, judge
from surefeed._shipping.steps import CannotShip


class _Watch:
    """A snapshot of one module. Its changes are worked out again only when it differs from that."""

    def __init__(self, name: str, module: Any) -> None:
        self._name, self._module = name, module
        self._changes: list[Setting] | None = None
        self._owners = snapshots.take(module)
        self._live = [part for snapshot in self._owners.values() for part in snapshot.live]
        self._copies = [part for snapshot in self._owners.values() for part in snapshot.copies]

    def changes(self, described: dict[str, bytes]) -> list[Setting]:
        owners = self._owners  # first, as another thread that gets here drops them when it is done
        if self._changes is None:
            fresh, found = pickle.loads(described[self._name]), []
            for owner, snapshot in owners.items():
                now = snapshot.fingerprints
                then = fresh.get(owner, now)
                for key in [key for key in now if now[key] != then.get(key, ABSENT)] if now != then else ():
                    place = Place(self._name, owner, key)
                    found += judge(place, snapshot.values[key], now[key], then.get(key, ABSENT), described)
            self._changes, self._owners = found, {}
        return self._changes

    def is_current(self) -> bool:
        try:
            return sys.modules.get(self._name) is self._module and all(map(operator.eq, self._live, self._copies))
        except Exception:  # a changed value, such as an array, that won't compare
            return False


class Baseline:
    """The descriptions of freshly imported modules, and today's differences from them."""

    def __init__(self) -> None:
        self.descriptions: dict[str, bytes] = {}
        self._watches: dict[str, _Watch] = {}

    def _watch(self, name: str) -> _Watch | None:
        watch = self._watches.get(name)
        if watch is None or not watch.is_current():
            module = sys.modules.get(name)
            if not namespace_of(module) or not snapshots.is_watched(name):
                return None
            watch = self._watches[name] = _Watch(name, module)
        return watch

    def prepare(self, libraries: set[str]) -> Iterator[None]:
        """Take snapshots of these libraries, one at each step, while their descriptions are awaited."""
        wanted = {name.partition(".")[0] for name in libraries} | sys.stdlib_module_names
        for name in list(sys.modules):
            if name not in self._watches and name.partition(".")[0] in wanted:
                with contextlib.suppress(Exception):  # `changes` will meet it again, if the module matters
                    self._watch(name)
                yield

    def changes(self) -> list[Setting]:
        """Raises CannotShip."""
        found: list[Setting] = []
        for name in list(self.descriptions):
            try:
                watch = self._watch(name)
                found += watch.changes(self.descriptions) if watch else ()
            except Exception as error:  # passed on, with the library's name
                raise CannotShip(f"the settings of {name} can't be read ({summarize(error):.300})") from None
        return found + hidden.read(self.descriptions)
