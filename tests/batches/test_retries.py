import asyncio
import errno
import os
import time
import urllib.error

import pytest
from support import Calling, Stateful, first_time, flat, noise

from surefeed import DataLoader, LoaderWarning
from surefeed._batches import failures


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(failures, "_FIRST_WAIT_SECONDS", 0.01)


def http_error(status):
    return urllib.error.HTTPError("http://127.0.0.1/a", status, "", {}, None)


def caused_by(cause):
    error = OSError("Can't read chunk 3")
    error.__cause__ = cause
    return error


def test_which_errors_may_pass():
    passing = [TimeoutError(), ConnectionResetError(), OSError(errno.EIO, ""), http_error(503)]
    passing += [urllib.error.URLError(TimeoutError()), caused_by(http_error(500))]
    lasting = [FileNotFoundError("timeout.jpg"), PermissionError(), http_error(404), ValueError("timed out")]
    lasting += [OSError("image file is truncated (512 bytes not processed)"), caused_by(FileNotFoundError())]
    lasting += [OSError("cannot identify image file 'presets/timeout/503.png'")]
    assert [failures.may_pass(error) for error in passing + lasting] == [True] * len(passing) + [False] * len(lasting)
    assert failures.wait_before(0) < failures.wait_before(1) < failures.wait_before(2) < failures.wait_before(99) < 40


def flaky(folder, times, function=noise):
    def sample(index):
        value = function(index)
        if index % 3 == 1 and any(first_time(folder / f"{index} {attempt}") for attempt in range(times)):
            raise ConnectionResetError
        return value

    return sample


class Whole(Calling):
    def __getitems__(self, indices):
        return [*map(self.function, indices)]


class Async(Calling):
    async def __getitem__(self, index):
        return await asyncio.sleep(0, self.function(index))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Calling, Whole])
def test_with_a_seed_the_batch_is_that_of_a_clean_run(Loader, tmp_path, kind, workers):
    loader = Loader(kind(flaky(tmp_path, 2)), 3, num_workers=workers, seed=0, max_retries=2)
    assert flat(loader) == flat(DataLoader(kind(noise), 3, seed=0)) and loader.stats().retries == 6


@pytest.mark.parametrize("kind", [Calling, Async])
def test_samples_in_flight_are_retried_too(tmp_path, kind):
    loader = DataLoader(kind(flaky(tmp_path, 1, int)), 3, num_workers=1, concurrency=4, max_retries=1)
    assert flat(loader) == list(range(8)) and loader.stats().retries == 3


def test_after_the_last_try_it_fails_and_a_missing_file_gets_one(tmp_path):
    with pytest.raises(ConnectionResetError) as caught:
        list(DataLoader(Calling(flaky(tmp_path, 3)), max_retries=2))
    assert "tried 3 times" in caught.value.__notes__[0]
    loader = DataLoader(Calling(lambda _: os.stat(tmp_path / "none")), max_retries=5)
    with pytest.raises(FileNotFoundError):
        list(loader)
    assert loader.stats().retries == 0


@pytest.mark.parametrize("kind", [Calling, Whole, Stateful])
def test_a_sample_that_is_stuck_once_is_tried_again_in_a_new_worker(Loader, tmp_path, kind):
    def sample(index):
        time.sleep(600 * (index == 5 and first_time(tmp_path / "once")))
        return noise(index)

    options = {"batch_size": 2, "num_workers": 2, "seed": 0}
    loader = Loader(kind(sample, 8), sample_timeout_seconds=0.5, max_retries=1, max_restarts=0, **options)
    assert flat(loader) == flat(DataLoader(kind(noise, 8), **options))
    assert (loader.stats().sample_timeouts, loader.stats().retries) == ((0, 0) if kind is Whole else (1, 1))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_sample_that_is_always_stuck_is_raised_or_skipped(concurrency):
    def dawdle(index):
        time.sleep(600 * (index == 3))
        return index

    options = {"batch_size": 2, "num_workers": 1, "sample_timeout_seconds": 0.4, "concurrency": concurrency}
    with pytest.raises(TimeoutError, match=r"(?s)sample 3 timed out.*in dawdle"):
        list(DataLoader(Calling(dawdle), **options))
    loader = DataLoader(Calling(dawdle), max_skipped_samples=1, max_retries=1, **options)
    with pytest.warns(LoaderWarning, match="Skipped sample 3"):
        assert flat(loader) == [0, 1, 2, 4, 5, 6, 7]
    assert (loader.stats().sample_timeouts, loader.stats().restarts) == (2, 0)


def test_each_sample_of_a_batched_read_has_its_own_retries(tmp_path):
    class Batched(Calling):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    def sample(index):
        if index in (1, 2) and first_time(tmp_path / str(index)):
            raise ConnectionResetError
        return noise(index)

    clean = flat(DataLoader(Batched(noise), 4, seed=0))
    assert flat(DataLoader(Batched(sample), 4, seed=0, max_retries=1)) == clean


def test_a_download_that_boto3_has_given_up_on_may_pass():
    errors = pytest.importorskip("s3transfer.exceptions")
    assert failures.may_pass(errors.RetriesExceededError(ConnectionResetError()))
    assert not failures.may_pass(errors.RetriesExceededError(PermissionError()))
