"""Batches of a map-style dataset."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from surefeed._base.errors import add_note
from surefeed._batches import seeds, states
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig, Key, name_index
from surefeed._batches.status import MAX_STAMPS, SINCE


def _batch_reader(dataset: Any) -> Callable[[Key], Any] | None:
    """The dataset's `__getitems__`, unless it is only a Subset's loop over single samples."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__ and not _batch_reader(dataset.dataset):
        return None
    if hasattr(type(dataset), "__surefeed_batch_reader__"):
        return dataset.__surefeed_batch_reader__()
    return getattr(dataset, "__getitems__", None) or None


class MapFetcher(Fetcher):
    def begin(self, config: EpochConfig) -> None:
        dataset = self.spec.dataset
        self.read_batch = _batch_reader(dataset) if self.spec.batched else None
        self._stateful = states.is_stateful(dataset)
        super().begin(config)
        if config.cursor and config.cursor.state is not None:
            states.resume(dataset, config.cursor.state, lambda _: None)

    def worker_seed(self, config: EpochConfig) -> int:
        return config.base_seed if config.fresh_seed is None else config.fresh_seed

    def name(self, index: Key) -> str:
        return name_index(index)

    def name_batch(self, key: Key) -> str:
        return f"samples {name_index(key)}"

    def _identity(self, key: Key) -> bytes:
        return seeds.key_bytes(key)

    def note_state(self, result: BatchResult) -> None:
        if self._stateful:
            result.cursor = Cursor(state=states.snapshot(self.spec.dataset, None))

    def _fill(self, request: BatchRequest, result: BatchResult) -> None:
        try:
            self.seed(request.position, request.key)
            indices = request.key if self.spec.batched else [request.key]
            if self.read_batch:
                samples, indices = self.read_whole(request, result)
            else:
                if type(indices) is not list:
                    indices = list(indices)
                samples, failed = self._read_each(indices, request.omit)
                self.note_slow(result, self._durations(result, len(indices)), indices)
                if request.omit or failed:
                    samples, indices = self.sift(result, samples, indices, request.omit)
            self.collate(result, samples, indices)
        finally:
            self.note_state(result)

    def _read_each(self, indices: list[Key], omit: tuple[int, ...]) -> tuple[list[Any], bool]:
        """The samples, and whether a `Raised` is among them."""
        dataset = self.spec.dataset
        stamps = self.status.stamps if len(indices) < MAX_STAMPS else [0.0] * len(indices)
        finish = self._finisher(len(indices))
        samples: list[Any] = []
        failed = False
        for place, index in enumerate(indices):
            stamps[place] = perf_counter()
            if omit and place in omit:
                samples.append(None)
                continue
            try:
                samples.append(finish(dataset[index]) if finish else dataset[index])
            except Exception as error:  # `sift` raises it or counts it as skipped
                samples.append(Raised(error))
                failed = True
                if not self.config.may_skip:
                    break
        return samples, failed

    def read_whole(self, request: BatchRequest, result: BatchResult) -> tuple[Any, Key]:
        """Samples from `__getitems__`. If that fails, single calls find the samples at fault."""
        assert self.read_batch
        read, indices, failure = self.read_batch, request.key, None
        if not request.alone and not request.omit:
            try:
                return self.awaited(read(indices)), indices
            except Exception as error:  # raised below, unless a single sample is found to be its cause
                failure = error
        probes: list[Any] = []
        for place, index in enumerate(indices):
            self.status.stamps[place % MAX_STAMPS] = perf_counter()
            try:
                probes.append(None if place in request.omit else self.awaited(read([index])))
            except Exception as error:  # `sift` raises it or counts it as skipped
                probes.append(Raised(error))
        _, kept = self.sift(result, probes, list(indices), request.omit)
        if failure and not result.skips:
            add_note(failure, f"Raised while loading samples {name_index(indices)} together.")
            raise failure
        self.status.cells[SINCE] = perf_counter()  # no single sample is in hand from here on
        if self.config.concurrency == 1 or request.alone:
            self.seed(request.position, request.key)
        return (self.awaited(read(kept)) if kept else []), kept
