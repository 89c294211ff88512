"""Programs that a fork, a guess or a shortcut would get wrong in silence."""

import contextlib
import logging
import multiprocessing
import os
import queue
import socket
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import Calling, flat, segfault

from surefeed import DataLoader, WorkerDiedError, cached
from surefeed._batches import failures

falls_back = pytest.mark.filterwarnings("ignore::surefeed.FallbackWarning")


@falls_back
def test_a_dataset_that_its_own_thread_serves():
    asked, answers = queue.Queue(), queue.Queue()

    class Served(Calling):
        def __init__(self):
            self.length, self.thread = 8, threading.Thread(target=self.serve)
            self.thread.start()

        def serve(self):
            for index in iter(asked.get, None):
                answers.put(index)

        def __getitem__(self, index):
            asked.put(index)
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=2)
            return -1

    dataset = Served()
    try:
        assert flat(DataLoader(dataset, 2, num_workers=2)) == list(range(8))
    finally:
        asked.put(None)
        dataset.thread.join()


@falls_back
@pytest.mark.parametrize("pair", [multiprocessing.Pipe, socket.socketpair])
def test_a_helper_behind_a_connection(pair):
    ours, theirs = pair()
    helper = multiprocessing.Process(
        target=lambda: [os.write(theirs.fileno(), os.read(theirs.fileno(), 1)) for _ in range(40)]
    )
    helper.start()

    def ask(index):
        os.write(ours.fileno(), bytes([index]))
        time.sleep(0.002 * (index % 3))
        return os.read(ours.fileno(), 1)[0]

    with ours, theirs:
        try:
            assert flat(DataLoader(Calling(ask, 40), 2, num_workers=2)) == list(range(40))
        finally:
            helper.kill()
            helper.join()


@falls_back
def test_a_scratch_file_that_each_sample_rewrites(tmp_path):
    class Scratch(Calling):
        path = str(tmp_path / "scratch")

        def __getitem__(self, index):
            with open(self.path, "w") as file:
                file.write(str(index))
            time.sleep(0.005)
            with open(self.path) as file:
                return int(file.read())

    assert flat(DataLoader(Scratch(None, 20), 2, num_workers=2)) == list(range(20))


def test_a_worker_that_dies_with_the_datasets_lock_is_an_error():
    lock = multiprocessing.Lock()

    def load(index):
        with lock:
            return segfault() if index == 3 else index

    with pytest.raises(WorkerDiedError, match="lock"):
        list(DataLoader(Calling(load), num_workers=2))


def test_views_stay_views_and_a_reused_buffer_keeps_its_label():
    def views(samples):
        whole = torch.tensor(samples * 4000)
        return whole, whole[1:]

    whole, rest = next(iter(DataLoader(range(4), 4, num_workers=1, collate_fn=views)))
    whole.fill_(9)
    assert rest.eq(9).all()
    picture, label = np.zeros(40_000), np.zeros(1)
    dataset = Calling(lambda i: picture.fill(i) or label.fill(i) or (picture, label))
    for pictures, labels in DataLoader(dataset, 4, num_workers=1):
        assert pictures[:, 0].tolist() == labels[:, 0].tolist() and len(labels.unique()) == 4


def test_a_log_handler_of_the_datasets_own_hears_its_records():
    class Keeping(logging.Handler):
        def emit(self, record):
            self.last = record.args[0]

    logger, handler = logging.getLogger("the dataset's"), Keeping()
    logger.addHandler(handler)
    try:
        dataset = Calling(lambda i: logger.warning("%d", i) or handler.last)
        assert flat(DataLoader(dataset, num_workers=2)) == list(range(8))
    finally:
        logger.removeHandler(handler)


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
def test_long_keys_are_told_apart():
    keys = ["x" * 500 + str(index) for index in range(4)]
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Calling(lambda _: 1 / 0), sampler=keys, max_skipped_samples=1))
    last = cached(lambda key: key[-1], max_bytes=1 << 20)
    assert [*map(last, keys * 2)] == list("01230123")


def test_a_cached_result_equals_the_uncached_one(tmp_path):
    read, path = cached(Image.open, max_bytes=1 << 20), tmp_path / "a.tif"
    for size in (2, 3):
        Image.new("L", (size, size)).save(path, description="a tag")
        assert [(each.size, each.tag_v2[270]) for each in (read(path), read(path))] == [((size, size), "a tag")] * 2


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_whose_file_is_closed_is_cached(tmp_path, compression):
    def load(path):
        with Image.open(path) as picture:
            picture.load()
        return picture

    Image.new("L", (2, 3), 7).save(path := tmp_path / "a.tif", description="a long tag", compression=compression)
    read = cached(load, max_bytes=1 << 20)
    for picture in (read(path), read(path)):
        assert (picture.tobytes(), picture.tag_v2[256], picture.getexif()[257]) == (bytes([7] * 6), 2, 3)


def test_the_passing_failures_of_common_clients():
    import aiohttp
    import botocore.exceptions
    import httpx
    import urllib3

    def status(code):
        response = httpx.Response(code, request=httpx.Request("GET", "http://127.0.0.1/timeout"))
        answer = {"Error": {}, "ResponseMetadata": {"HTTPStatusCode": code}}
        return [
            httpx.HTTPStatusError("", request=response.request, response=response),
            botocore.exceptions.ClientError(answer, "GetObject"),
            aiohttp.ClientResponseError(None, (), status=code),
        ]

    lost = [httpx.ReadTimeout(""), urllib3.exceptions.ProtocolError(), aiohttp.ServerDisconnectedError()]
    assert all(map(failures.may_pass, [*lost, *status(503), *status(429)])) and not any(
        map(failures.may_pass, status(404))
    )
