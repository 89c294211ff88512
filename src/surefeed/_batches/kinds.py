"""The fetchers for each kind of dataset."""

from collections.abc import Callable

from surefeed._batches.concurrent_fetch import ConcurrentFetcher, ConcurrentMapFetcher, ConcurrentStreamFetcher
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.map_fetcher import MapFetcher
from surefeed._batches.spec import DatasetSpec, Kind
from surefeed._batches.status import WorkerStatus
from surefeed._batches.stream_fetcher import StreamFetcher

_FETCHERS: dict[Kind, Callable[..., Fetcher]] = {"map": MapFetcher, "stream": StreamFetcher}
_CONCURRENT: dict[Kind, Callable[..., ConcurrentFetcher]] = {
    "map": ConcurrentMapFetcher,
    "stream": ConcurrentStreamFetcher,
}


def fetcher_for(spec: DatasetSpec, status: WorkerStatus) -> Fetcher:
    return _FETCHERS[spec.kind](spec, status)


def concurrent_for(fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> ConcurrentFetcher | None:
    """For the epoch that the fetcher has begun. None if it has one sample in flight."""
    if fetcher.config.options.concurrency == 1:
        return None
    return _CONCURRENT[fetcher.spec.kind](fetcher, on_done, in_worker=in_worker)
