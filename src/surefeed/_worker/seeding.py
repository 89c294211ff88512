"""A worker's generators: seed them for an epoch, and keep their states for the worker's successor."""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from surefeed._base import integrations, seeds
from surefeed._base.seeds import state_check
from surefeed._batches import status
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.spec import EpochConfig
from surefeed._transport.messages import SeededByInit

# Keep the states of the global generators where a successor finds them, so that it draws what this worker would.
#
# Those that the dataset draws from are saved after every batch, and the others are looked at now and then.

_LOOK_SECONDS = 0.02
_FIRST_BATCHES = 4


class GeneratorLog:
    def __init__(self, fd: int) -> None:
        self._area = status.generators_area(fd)
        self._states: dict[str, Any] = {}
        self._generators = seeds.global_generators()
        self._drawn: set[str] = set()
        self._next_look, self._batches = 0.0, 0

    def at_start(self) -> None:
        """Save the generators' states before the epoch's stream is opened."""
        self._states = {name: seeds.generator_state(each) for name, each in self._generators.items()}
        status.write_generators(self._area, pickle.dumps((True, self._states)))

    def after_batch(self, now: float, *, surely: bool = False) -> None:
        self._batches += 1
        names: Iterable[str] = self._drawn
        if now > self._next_look or surely or self._batches <= _FIRST_BATCHES:
            names, self._next_look = self._generators, now + _LOOK_SECONDS
        if names:
            states = {name: seeds.generator_state(self._generators[name]) for name in names}
            self._drawn |= {name for name, state in states.items() if state != self._states[name]}
            self._states |= states
            status.write_generators(self._area, pickle.dumps((False, self._states)))


def restore_generators(saved: bytes, *, at_start: bool) -> bool:
    """Put them in place if they were saved at this moment of the epoch, its start or after a batch, and say so."""
    were_at_start, states = pickle.loads(saved)
    if were_at_start == at_start:
        for name, generator in seeds.global_generators().items():
            seeds.set_generator_state(generator, states[name])
    return bool(were_at_start == at_start)


def for_next_epoch(saved: bytes) -> bytes:
    """Return the states in which a persistent worker ended an epoch, as those of the next one's start."""
    return pickle.dumps((True, pickle.loads(saved)[1]))


# Seed a worker's generators for an epoch that has no `seed`: the global ones as torch does, and the rest apart.


class Seeding:
    """Lives as long as its worker."""

    def __init__(self, fetcher: Fetcher, send: Callable[[SeededByInit], None]) -> None:
        self._fetcher, self._send = fetcher, send
        self._settled: dict[int, Any] = {}  # the generators that go on by themselves, by id
        self._seeded_by_init: set[int] = set()

    def seed_globals(self, config: EpochConfig, base_seed: int) -> None:
        seeds.seed_worker(base_seed, config.worker_id)
        self._seed_libraries(config, base_seed)

    def _seed_libraries(self, config: EpochConfig, base_seed: int) -> None:
        seeds.seed_libraries(integrations.loaded(), base_seed + config.worker_id, config.epoch, -1, b"")

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Note which generators `worker_init_fn` seeds in this block."""
        held = self._fetcher.generators().every
        before = {path: state_check(each) for path, each in held.items()} if self._fetcher.spec.worker_init_fn else {}
        yield
        if paths := [path for path, check in before.items() if state_check(held[path]) != check]:
            self._seeded_by_init = {id(held[path]) for path in paths}
            self._send(SeededByInit(paths))

    def set_held_apart(self, config: EpochConfig, *, is_replay: bool) -> None:
        """Keep this worker's copies of the dataset's generators from repeating another worker's or epoch's draws."""
        held, spec = self._fetcher.generators(), self._fetcher.spec
        is_successor = not is_replay and (config.generators is not None or config.fresh_seed is not None)
        for path, generator in held.to_seed(is_stream=spec.kind == "stream").items():
            if id(generator) in self._settled:
                continue
            self._settled[id(generator)] = generator
            key = config.generator_keys.get(path)
            # With one worker, nothing shows that worker_init_fn has set the state which the generator already had.
            may_be_seeded = id(generator) in self._seeded_by_init or (spec.worker_init_fn and config.num_workers == 1)
            if is_successor:
                key = f"{config.fresh_seed} {zlib.crc32(config.generators or b'')} {config.epoch}"
            elif key is None or may_be_seeded or (not key and not config.worker_id):
                continue
            self._fetcher.apart.add(generator, f"{key} {config.worker_id}".encode(), at_once=path in held.augmenting)

    def go_on(self, config: EpochConfig) -> None:
        """Take up a predecessor's draws once the dataset is open, or else repeat none of an earlier worker's."""
        if config.generators:
            if restore_generators(config.generators, at_start=False):
                self._seed_libraries(config, config.base_seed ^ zlib.crc32(config.generators))
        elif config.fresh_seed is not None:
            self.seed_globals(config, config.fresh_seed)  # worker_init_fn may have set a fixed seed
