"""What a worker notices about the dataset in its first batches, for the training process to judge."""

import hashlib
from typing import Any

from surefeed._batches import seeds
from surefeed._batches.generators import held_generators
from surefeed._batches.spec import DatasetSpec, EpochConfig

_DIGESTED_BATCHES = 2
_WATCHED_BATCHES = 8


class Observations:
    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._generators: list[tuple[Any, Any]] = []
        self._to_digest = self._to_watch = 0
        self._undrawn: object = None

    def before_init(self, config: EpochConfig) -> None:
        if config.seed is not None:
            return
        held = list(held_generators(self._spec.roots()).values())
        self._generators = [(each, seeds.generator_state(each)) for each in held[:100]]

    def after_init(self) -> None:
        kept = [(g, state) for g, state in self._generators if seeds.generator_state(g) == state]
        self._to_watch, self._undrawn = _WATCHED_BATCHES * (len(kept) == len(self._generators)), seeds.fingerprint()
        self._generators = kept

    def begin(self, compares_workers: bool) -> None:
        self._to_digest = _DIGESTED_BATCHES * compares_workers

    @property
    def is_over(self) -> bool:
        return not (self._to_digest or self._to_watch or self._generators)

    def new_digest(self) -> "hashlib.blake2b | None":
        return hashlib.blake2b(digest_size=16) if self._to_digest else None

    def after_batch(self, digest: "hashlib.blake2b | None") -> dict[str, object]:
        """Fields of the batch's `BatchResult`."""
        found: dict[str, object] = {}
        if digest:
            self._to_digest -= 1
            found["digest"] = digest.digest()
        if self._generators:
            drawn = [g for g, state in self._generators if seeds.generator_state(g) != state]
            found["drew_from"], self._generators = tuple(type(g).__name__ for g in drawn), []
        if self._to_watch:
            self._to_watch = 0 if found.get("drew_from") else self._to_watch - 1
            if self._to_watch == 1:
                found["undrawn"] = seeds.fingerprint() == self._undrawn
        return found
