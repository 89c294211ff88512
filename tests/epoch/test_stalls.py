import ctypes
import os
import signal
import threading
import time

import pytest
from support import Calling, flat

from surefeed import DataLoader, LoaderWarning


def hold_the_gil(seconds):
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:  # the request for a stack cuts a sleep short
        ctypes.PyDLL(None).usleep(min(int(left * 1e6) + 1, 999_999))


@pytest.fixture
def warm(Loader):
    assert len(list(Loader(range(2), num_workers=2))) == 2


@pytest.mark.parametrize("concurrency", [1, 3])
def test_one_warning_gives_worker_sample_time_and_stack(Loader, warm, concurrency):
    dataset = Calling(lambda i: (i == 3 and hold_the_gil(3)) or i, 4)
    with pytest.warns(LoaderWarning) as said:
        values = flat(Loader(dataset, 2, num_workers=2, stall_warning_seconds=1, concurrency=concurrency))
    texts = [str(each.message) for each in said if "sample 3" in str(each.message)]
    assert values == [0, 1, 2, 3] and len(texts) == 1
    assert "worker 1" in texts[0] and " s." in texts[0] and "in hold_the_gil" in texts[0]


def test_a_worker_that_is_still_starting(warm):
    with pytest.warns(LoaderWarning, match=r"(?s)running worker_init_fn.*hold_the_gil"):
        list(DataLoader(range(2), num_workers=1, stall_warning_seconds=0.7, worker_init_fn=lambda _: hold_the_gil(1.5)))


def test_timeout_says_the_same(Loader, warm):
    dataset = Calling(lambda i: (i == 2 and hold_the_gil(600)) or i)
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 1 seconds.*sample 2.*in hold_the_gil"):
        list(Loader(dataset, num_workers=1, timeout=1))


def test_threads_without_workers_report_too():
    def dawdle(index):
        time.sleep(0.8 * (index == 2))
        return index

    with pytest.warns(LoaderWarning, match=r"(?s)sample 2.*in dawdle"):
        assert flat(DataLoader(Calling(dawdle, 4), concurrency=2, stall_warning_seconds=0.3)) == [0, 1, 2, 3]


def test_the_loops_own_time_is_no_stall(warm):
    loader = DataLoader(range(2), num_workers=1, stall_warning_seconds=1, timeout=1)
    assert [time.sleep(1.2) or int(batch) for batch in loader] == [0, 1]


@pytest.mark.timeout(30)
def test_a_stopped_worker_is_reported_and_does_not_block_close():
    with DataLoader(Calling(lambda _: os.getpid(), 100), num_workers=1, timeout=0.5) as loader:
        batches = iter(loader)
        os.kill(int(next(batches)), signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="has been stopped"):
            list(batches)


@pytest.mark.timeout(30)
def test_close_from_another_thread_ends_a_wait():
    loader = DataLoader(Calling(lambda _: time.sleep(600)), num_workers=1)
    batches = iter(loader)
    threading.Timer(0.3, loader.close).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
