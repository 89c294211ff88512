"""Batches of a map-style dataset."""

import functools
import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from surefeed._base import worker_context
from surefeed._base.errors import add_note
from surefeed._batches import forms, naming, seeds, states
from surefeed._batches.fetcher import Fetcher, Samples
from surefeed._batches.planned import Planned
from surefeed._batches.retries import Retrier, may_pass
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig, Key, Located, name_index
from surefeed._batches.status import SINCE
from surefeed._fastpath import entry
from surefeed._introspection.objects import length_of


def _batch_reader(dataset: Any) -> Callable[[Key], Any] | None:
    """The dataset's `__getitems__`, unless it is only a Subset's loop over single samples."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__ and not _batch_reader(dataset.dataset):
        return None
    if hasattr(type(dataset), "__surefeed_batch_reader__"):
        return dataset.__surefeed_batch_reader__()
    return getattr(dataset, "__getitems__", None) or None


class _Retried:
    def __init__(self, load: Callable[[Key], Any]) -> None:
        self._load = load

    def __getitem__(self, index: Key) -> Any:
        return self._load(index)


class MapFetcher(Fetcher):
    _planned: Planned | None = None

    def begin(self, config: EpochConfig) -> None:
        super().begin(config)
        dataset = self.spec.dataset
        self.read_batch = _batch_reader(dataset) if self.spec.batched else None
        if config.options.optimize and not worker_context.is_checking.get():
            self._planned = self._planned or Planned(self.spec, self.status)
            self._planned.begin(config)
        else:
            self._planned = None
        self._stateful, self._cheap = states.is_stateful(dataset), states.CheapStates()
        options = config.options
        # With `seed`, a failed try must leave no trace in the draws.
        is_exact = options.seed is not None and options.concurrency == 1
        rewinder = functools.partial(seeds.rewinder, self.held) if is_exact else None
        self.retrier = Retrier(options.max_retries, self.status, rewinder) if options.max_retries else None
        if config.cursor and states.is_exact(config.cursor.state):
            states.resume(dataset, config.cursor.state, lambda _: None)
            self._replay(config.cursor)
        if options.concurrency > 1 and options.seed is not None:  # so that workers do not begin with the same draws
            seeds.seed_held(self._held, options.seed, config.epoch, -1 - config.worker_id, b"")

    def _replay(self, cursor: Cursor) -> None:
        """Make again, and drop, the batches that followed the state."""
        config = self.config
        for epoch, position, key, omit in cursor.replay:
            self.config = config._replace(epoch=epoch)
            self.make(BatchRequest(0, position, key, tuple(omit)))
        self.config, self._cheap = config, states.CheapStates()

    def load(self, index: Key) -> Any:
        """One sample, awaited and retried."""
        return self._call(self.spec.dataset.__getitem__, index)

    def _call(self, read: Callable[[Key], Any], key: Key) -> Any:
        if self.retrier is None:
            return self.awaited(read(key))
        return self.retrier.call(lambda key: self.awaited(read(key)), key)

    def _refill(self, result: BatchResult, found: Samples, gaps: list[int]) -> Samples:
        """Each gap gets another of the batch's indices, loaded anew, so that it has random draws of its own."""
        good = list(zip(found.values, found.indices))
        for place, (sample, index) in zip(gaps, itertools.cycle(good)):
            again = self._try(index)
            same_form = not isinstance(again, Raised) and forms.form_of(again) == forms.form_of(sample)
            found.values.insert(place, again if same_form else sample)
            found.indices.insert(place, index)
        return found

    def _try(self, index: Key) -> Any:
        try:
            return self._call(self.read_batch, [index])[0] if self.read_batch else self.load(index)
        except Exception as error:  # it is no sample of this batch's, or has been loaded once already
            return Raised(error)

    def _more_voters(self, count: int) -> list[Any]:
        length = length_of(self.spec.dataset)
        if length is None:
            return []
        with seeds.preserved(self.held):
            found = [self._try(index) for index in sorted({at * length // count for at in range(count)})]
        return [sample for sample in found if not isinstance(sample, Raised)]

    def seed(self, position: int, key: Key) -> None:
        if self.config.options.seed is not None:
            super().seed(position + self.config.first_position, key)

    def locate(self, index: Key, error: BaseException | None = None) -> Located:
        return naming.locate(self.spec.dataset, index, error)

    def name_batch(self, key: Key) -> str:
        return f"samples {name_index(key)}"

    def _identity(self, key: Key) -> bytes:
        return seeds.key_bytes(key)

    def note_state(self, result: BatchResult) -> None:
        if self.retrier:
            result.retries = self.retrier.take_count()
        if self._stateful:
            dataset, is_here = self.spec.dataset, not self.config.num_workers and self.config.options.concurrency == 1
            state = self._cheap.take(dataset, None) if is_here else self._cheap.take_now_and_then(dataset)
            result.cursor = Cursor(state=state, ask=(lambda _: states.snapshot(dataset, None)) if is_here else None)

    def _fill(self, request: BatchRequest, result: BatchResult) -> None:
        try:
            self.seed(request.position, request.key)
            indices = request.key if self.spec.batched else [request.key]
            if self._planned and not (request.omit or request.alone) and self._fill_by_plan(indices, result):
                return
            if self.read_batch:
                samples, indices = self.read_whole(request, result)
            else:
                if type(indices) is not list:
                    indices = list(indices)
                if self._planned and self._planned.fusion.is_possible:
                    with self._planned.fusion.in_place():
                        samples, failed = self._read_each(indices, request.omit)
                else:
                    samples, failed = self._read_each(indices, request.omit)
                self.note_slow(result, self._durations(result, len(indices)), indices)
                if request.omit or failed:
                    samples, indices = self.mend(result, samples, indices, request.omit)
            self.collate(result, samples, indices)
        finally:
            self.note_state(result)
            if self._planned:
                self._planned.note_batch_done()
                result.plan = self._planned.news()

    def _fill_by_plan(self, indices: Key, result: BatchResult) -> bool:
        assert self._planned
        made = self._planned.make(indices)
        if made is None:
            return False
        if self._planned.reads_files:
            self.note_slow(result, self._durations(result, len(indices)), indices)
        if type(made) is entry.Samples:
            self.collate(result, made.values, indices)
        else:
            result.batch, result.count, result.fetch_seconds = made, len(indices), perf_counter() - result.started
        return True

    def _read_each(self, indices: list[Key], omit: tuple[int, ...]) -> tuple[list[Any], bool]:
        """The samples, and whether a `Raised` is among them."""
        dataset = _Retried(self.load) if self.retrier else self.spec.dataset
        stamps = self.status.stamps if len(indices) < len(self.status.stamps) else [0.0] * len(indices)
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
                return self._call(read, indices), indices
            except Exception as error:  # raised below, unless a single sample is found to be its cause
                failure = error
        probes: list[Any] = []
        for place, index in enumerate(indices):
            self.status.stamps[place % len(self.status.stamps)] = perf_counter()
            try:
                probes.append(None if place in request.omit else self._call(read, [index]))
            except Exception as error:  # `sift` raises it or counts it as skipped
                probes.append(Raised(error))
        kept = self.sift(result, probes, list(indices), request.omit).indices
        gaps = [place for place, probe in enumerate(probes) if isinstance(probe, Raised) or place in request.omit]
        for place, index in zip(gaps, itertools.cycle(kept[:])) if self.refills else ():
            kept.insert(place, index)
        if failure and not result.skips and not (self.retrier and may_pass(failure)):
            add_note(failure, f"Raised while loading samples {name_index(indices)} together.")
            raise failure
        self.status.cells[SINCE] = perf_counter()  # no single sample is in hand from here on
        if self.config.options.concurrency == 1 or request.alone:
            self.seed(request.position, request.key)
        return (self._call(read, kept) if kept else []), kept
