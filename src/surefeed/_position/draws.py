"""What an epoch's random draws follow from, so that no epoch repeats another's."""

import collections
import dataclasses
from typing import Any

from surefeed._base import seeds
from surefeed._base.seeds import global_generators, seed_generator, state_check
from surefeed._batches import generators, stream
from surefeed._batches.generators import Held
from surefeed._config import LoaderConfig

# Notice that a restarted program is about to repeat an earlier epoch's random draws, and prevent it.
#
# A script that calls `torch.manual_seed(0)` and then loads a checkpoint has its generators as they were before epoch
# 0. One that restores its generators too does not, and is left exactly as it is.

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


# What the seeds of a dataset's own generators follow from. The training process works that out for each epoch.
#
# Without `seed`, a worker derives a new state from a generator's own, and from how many epochs have begun with that
# state. With `seed`, each batch's state follows from the generator's own state and the batch.

_MOST_KNOWN = 4096


@dataclasses.dataclass
class _Uses:
    """The epochs that have begun with one generator in one state."""

    generator: Any  # it is kept, so that its id is not used again
    check: int
    numbers: dict[int, int] = dataclasses.field(default_factory=dict)  # by the workers' base seed
    is_seeded_by_init: bool = False


# By the generator's id. It serves all loaders, since a script may build a new one for each epoch.
_uses: collections.OrderedDict[int, _Uses] = collections.OrderedDict()


def _uses_of(generator: Any) -> _Uses:
    uses, check = _uses.pop(id(generator), None), state_check(generator)
    _uses[id(generator)] = uses = uses if uses and uses.check == check else _Uses(generator, check)
    if len(_uses) > _MOST_KNOWN:
        _uses.popitem(last=False)
    return uses


class HeldDraws:
    """Lives as long as its loader."""

    def __init__(self) -> None:
        # The keys with `seed`. They are None after a state of formats 1 to 3, until an epoch begins.
        self.keys: dict[str, str] | None = {}
        self._checks: dict[str, int] = {}  # the generators' states when the keys were last used
        self._latest: dict[str, _Uses] = {}

    def load(self, keys: dict[str, str] | None) -> None:
        self.keys, self._checks = keys, {}

    def begin_epoch(self, config: LoaderConfig, epoch: int, base_seed: int, *, has_resumed: bool) -> dict[str, str]:
        """Return a key for each generator that is to be seeded, by its path."""
        if config.options.seed is None and not config.num_workers:
            return {}
        held = generators.held_generators(config.spec.reached)
        wanted = held.to_seed(is_stream=config.spec.kind == "stream")
        if config.options.seed is not None:
            return self._with_seed(config, held, wanted)
        self._latest = {path: _uses_of(generator) for path, generator in wanted.items()}
        keys = {}
        for path, uses in self._latest.items():
            # A program that seeds torch alike for two epochs asks for the same draws in both.
            number = uses.numbers.setdefault(base_seed, len(uses.numbers)) if len(wanted) <= _MOST_KNOWN else epoch
            if not uses.is_seeded_by_init:
                keys[path] = f"resumed {base_seed} {epoch}" if has_resumed else str(number or "")
        return keys

    def note_seeded_by_init(self, paths: list[str]) -> None:
        """Remember that `worker_init_fn` seeds these. A later worker can't see a seed that changes nothing."""
        for path in self._latest.keys() & paths:
            self._latest[path].is_seeded_by_init = True

    def _with_seed(self, config: LoaderConfig, held: Held, wanted: dict[str, Any]) -> dict[str, str]:
        if self.keys is None:
            self.keys = stream.names_of(_as_in_format_3(config, held))
        wanted = wanted | {path: held.every[path] for path in self.keys.keys() & held.every.keys()}
        checks = {path: state_check(generator) for path, generator in wanted.items()}
        firsts: dict[int, str] = {}
        keys = {}
        for path, check in checks.items():
            # A library's generator seldom has a seed, and its state would make the run differ each time.
            new = firsts.setdefault(check, path) if path in held.of_libraries else str(check)
            keys[path] = self.keys.get(path, new) if self._checks.get(path, check) == check else new
        self.keys, self._checks = keys, checks
        return keys


def _as_in_format_3(config: LoaderConfig, held: Held) -> dict[str, Any]:
    """Return the generators that `seed` reached then. Of a stream's, those were its transforms'."""
    objects = config.spec.reached.objects
    transforms = tuple(f"{path}." for path, thing in objects if path != "dataset" and callable(thing))
    return {
        path: generator
        for path, generator in held.every.items()
        if config.spec.kind == "map" or path in held.of_libraries or path.startswith(transforms)
    }
