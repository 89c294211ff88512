"""Seed a worker's generators for an epoch that has no `seed`: the global ones as torch does, and the rest apart."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base import integrations
from surefeed._base.generator_states import state_check
from surefeed._batches import seeds
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.spec import EpochConfig
from surefeed._transport.messages import SeededByInit
from surefeed._worker import generator_log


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
        """Once the dataset is open: take up a predecessor's draws, or else draw none of an earlier worker's again."""
        if config.generators:
            if generator_log.restore(config.generators, at_start=False):
                self._seed_libraries(config, config.base_seed ^ zlib.crc32(config.generators))
        elif config.fresh_seed is not None:
            self.seed_globals(config, config.fresh_seed)  # worker_init_fn may have set a fixed seed
