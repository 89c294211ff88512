import csv
import io
import logging
import os
import random
import resource
import statistics
import sys
import warnings

import numpy as np
import pytest
import torch
from support import Calling, flat, fresh_loader, in_worker


def test_the_process_as_it_is_at_each_epoch(tmp_path, monkeypatch):
    def look():
        mask = os.umask(0)
        os.umask(mask)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0)
        return os.getcwd(), os.environ.get("SOME_SETTING"), sys.argv, sys.path, mask, limits, csv.field_size_limit()

    assert in_worker(look) == look()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_SETTING", "1")
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])
    monkeypatch.syspath_prepend(tmp_path)
    before = os.umask(0o027), os.sched_getaffinity(0), csv.field_size_limit(999)
    os.sched_setaffinity(0, [min(before[1])])
    try:
        assert in_worker(look) == look()
    finally:
        os.umask(before[0]), os.sched_setaffinity(0, before[1]), csv.field_size_limit(before[2])


def test_torch_and_numpy_settings():
    torch.set_default_dtype(torch.float64)
    try:
        with np.errstate(divide="raise"):
            assert in_worker(lambda: (torch.ones(1).dtype, np.geterr()["divide"])) == (torch.float64, "raise")
    finally:
        torch.set_default_dtype(torch.float32)


def test_flags_and_patches_of_libraries_come_and_go(monkeypatch):
    from PIL import Image

    look = lambda: (Image.MAX_IMAGE_PIXELS, statistics.mean([1, 3]), Image.new("L", (2, 2)).getbbox())
    plain, stock = look(), statistics.mean
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(statistics, "mean", lambda values: stock(values) + 10)
    monkeypatch.setattr(Image.Image, "getbbox", lambda self: "patched")
    assert in_worker(look) == (None, 12, "patched")
    monkeypatch.undo()
    assert in_worker(look) == plain


def test_a_flag_of_a_library_that_only_the_worker_imports(monkeypatch):
    import wave

    monkeypatch.setattr(wave, "WAVE_FORMAT_PCM", 99)
    assert in_worker(lambda: __import__("wa" + "ve").WAVE_FORMAT_PCM) == 99


def test_settings_of_zarr_dask_and_opencv():
    import cv2
    import dask

    zarr = pytest.importorskip("zarr", "3")
    look = lambda: (zarr.config.get("async.concurrency"), dask.config.get("scheduler", None), cv2.useOptimized())
    cv2.setUseOptimized(False)
    try:
        with zarr.config.set({"async.concurrency": 3}), dask.config.set(scheduler="synchronous"):
            assert in_worker(look) == (3, "synchronous", False)
    finally:
        cv2.setUseOptimized(True)


def test_thread_pools_do_not_multiply_past_the_cores():
    import cv2
    import dask
    import pyarrow
    import threadpoolctl

    def sizes():
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return [
            *pools,
            torch.get_num_threads(),
            cv2.getNumThreads(),
            pyarrow.cpu_count(),
            dask.config.get("num_workers", 0),
        ]

    assert set(in_worker(sizes, workers=os.cpu_count())) == {1}


def test_libraries_with_threads_that_were_used_before():
    import cv2
    import duckdb
    import fsspec
    import polars

    frame, files = polars.DataFrame({"a": range(1000)}), fsspec.filesystem("file")

    def work():
        total = frame.group_by(polars.col("a") % 2).len().sum()["len"][0]
        blurred = cv2.GaussianBlur(np.ones((800, 800), "u1"), (9, 9), 0)
        return total, int(blurred.sum()), duckdb.sql("select 42").fetchall()[0][0], files.exists(__file__)

    assert work() == in_worker(work) == (1000, 640_000, 42, True)


def test_state_that_lives_inside_a_library_never_goes_missing_in_silence():
    import duckdb
    import fsspec

    import surefeed

    fsspec.filesystem("memory").pipe("/kept", b"7")
    assert in_worker(lambda: fsspec.filesystem("memory").cat("/kept")) == b"7"
    duckdb.sql("create or replace table kept as select 8")
    try:
        with pytest.warns(surefeed.FallbackWarning, match="DuckDB"):
            assert in_worker(lambda: duckdb.sql("from kept").fetchall()) == [(8,)]
    finally:
        duckdb.sql("drop table kept")


FRAME = None


def test_duckdb_finds_a_global_frame_through_an_empty_connection(monkeypatch):
    import duckdb
    import pandas

    connection = duckdb.connect()
    monkeypatch.setitem(globals(), "FRAME", pandas.DataFrame({"n": [1, 2]}))
    assert in_worker(lambda: connection.execute("select sum(n) from FRAME").fetchone()) == (3,)


class Saved:
    value = 5


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs torch 2.5")
def test_settings_that_are_not_globals(tmp_path):
    import urllib.request

    torch.save(Saved(), tmp_path / "a.pt")
    opener = urllib.request.build_opener()
    opener.addheaders = [("User-agent", "mine")]
    urllib.request.install_opener(opener), csv.register_dialect("semi", delimiter=";")

    def look():
        saved = torch.load(tmp_path / "a.pt", weights_only=True)
        return saved.value, urllib.request._opener.addheaders[0][1], next(csv.reader(["a;b"], "semi"))

    try:
        with torch.serialization.safe_globals([Saved]):
            assert in_worker(look) == (5, "mine", ["a", "b"])
    finally:
        urllib.request.install_opener(None), csv.unregister_dialect("semi")


def test_the_global_generator_is_not_copied():
    dataset = Calling(lambda _, draw=random.random, other=np.random.rand: [draw(), other()], 4)
    assert len(set(flat(fresh_loader(dataset, None, num_workers=2)))) == 8


def test_logging_goes_to_the_training_processs_handlers(Loader):
    logger, handler = logging.getLogger("my.data"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        list(Loader(Calling(lambda i: logger.info("read %d", i) or logger.debug("hidden") or i, 2), num_workers=1))
    finally:
        logger.removeHandler(handler)
    assert handler.stream.getvalue() == "read 0\nread 1\n"


def test_warning_filters():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            in_worker(lambda: np.ones(1) / 0)


def test_a_librarys_enum_whose_values_are_sentinels(monkeypatch):
    from click._utils import Sentinel

    monkeypatch.setattr(statistics, "DEFAULTS", {"size": Sentinel.UNSET}, raising=False)
    assert in_worker(lambda: statistics.DEFAULTS["size"] is Sentinel.UNSET)
