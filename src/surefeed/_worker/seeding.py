"""Seed a worker's generators for an epoch that has no `seed`: the global ones as torch does, and the rest apart."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

from surefeed._base import integrations
from surefeed._batches import generators, seeds
from surefeed._batches.spec import DatasetSpec, EpochConfig
from surefeed._worker import generator_log


class Seeding:
    """Lives as long as its worker."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._held: list[tuple[str, Any]] = []
        self._seeded_by_init: list[Any] = []

    def seed_globals(self, config: EpochConfig, base_seed: int) -> None:
        seeds.seed_worker(base_seed, config.worker_id)
        self._seed_libraries(config, base_seed)

    def _seed_libraries(self, config: EpochConfig, base_seed: int) -> None:
        seeds.seed_libraries(integrations.loaded(), base_seed + config.worker_id, config.epoch, -1, b"")

    def _find(self) -> dict[str, Any]:
        reached = self._spec.reached
        return (
            generators.held_generators(reached)
            if self._spec.kind == "map"
            else generators.of_stream(reached).of_transforms
        )

    def look(self, config: EpochConfig) -> None:
        """Find the dataset's generators. Across ranks their states count, which tell how the program seeded each."""
        self._held = generators.named(self._find(), with_states=config.world_size > 1)

    @contextlib.contextmanager
    def initializing(self, config: EpochConfig) -> Iterator[None]:
        """Note which generators `worker_init_fn` seeds in this block."""
        self.look(config)
        before = [(each, seeds.state_check(each)) for _, each in self._held if self._spec.worker_init_fn]
        yield
        self._seeded_by_init = [each for each, check in before if seeds.state_check(each) != check]

    def seed_held(self, config: EpochConfig, *, is_replay: bool) -> None:
        """A lone persistent worker is left as it is: like the training process, it goes on from epoch to epoch."""
        is_successor = not is_replay and (config.generators is not None or config.fresh_seed is not None)
        is_as_saved = config.sharing is not None and config.sharing.kind == "as saved"
        if is_as_saved or (config.is_persistent and config.num_workers == 1 and not is_successor):
            return
        left_alone = set() if is_successor else set(map(id, self._seeded_by_init))
        position = (config.fresh_seed or zlib.crc32(config.generators or b"")) if is_successor else 0
        wanted = [(name, each) for name, each in self._held if id(each) not in left_alone]
        seeds.seed_held(wanted, config.base_seed + config.worker_id, config.epoch, position, b"worker")

    def go_on(self, config: EpochConfig) -> None:
        """Once the dataset is open: take up a predecessor's draws, or else draw none of an earlier worker's again."""
        if config.generators:
            if generator_log.restore(config.generators, at_start=False):
                self._seed_libraries(config, config.base_seed ^ zlib.crc32(config.generators))
        elif config.fresh_seed is not None:
            self.seed_globals(config, config.fresh_seed)  # worker_init_fn may have set a fixed seed
