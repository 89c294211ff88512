import collections
import http.server
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import fsspec.config
import h5py
import numpy as np
import pytest
import torch
import xarray
import zarr
from support import run

from surefeed import ArrayDataset, DataLoader, ShardStream

VALUES = np.arange(1, 25).reshape(12, 2)
VALUES[8:] = 0  # a chunk that is never written
SIGNATURE = "sig=a%2Bb%2Fc%3D&se=1%3A2"
WAYS = [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}]


class Files(http.server.SimpleHTTPRequestHandler):
    """The first step of the path says how it behaves."""

    seen = collections.Counter()

    def do_GET(self):
        _, kind, rest = self.path.split("/", 2)
        self.path, is_chunk = f"/{rest}", "/c/" in rest
        if kind == "moved":
            self.send_response(302)
            self.send_header("Location", f"/plain/{rest}")
            return self.end_headers()
        if kind == "token" and self.headers["X-Token"] != "example":
            return self.send_error(404)
        if (kind == "signed" and rest.partition("?")[2] != SIGNATURE) or (kind == "denied" and is_chunk):
            return self.send_error(403)
        if kind.startswith("partly") and "/second/" in rest:
            return self.send_error(int(kind.removeprefix("partly")))
        if kind == "busy":
            self.seen[rest] += 1
            if self.seen[rest] == 1 and is_chunk:
                return self.send_error(503)
        if kind == "short" and "Range" in self.headers:
            data, start = (
                Path(self.translate_path(self.path)).read_bytes(),
                int(self.headers["Range"][6:].partition("-")[0]),
            )
            self.send_response(206)
            self.send_header("Content-Length", len(part := data[start : start + 500]))
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
            self.end_headers()
            return self.wfile.write(part)
        if kind == "flaky":
            self.seen[kind, rest] += 1
            if self.seen[kind, rest] == 1 and rest == "years/1/":
                return self.send_error(503)
        self.hides = kind == "bucket"
        return super().do_GET()

    def do_HEAD(self):
        self.send_error(405)

    def send_error(self, code, *rest):
        super().send_error(403 if getattr(self, "hides", False) else code, *rest)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    zarr.create_array(folder / "z", data=VALUES, chunks=(4, 2))
    zarr.create_array(folder / "sharded", data=VALUES, chunks=(2, 2), shards=(6, 2))
    zarr.create_array(folder / "old", data=VALUES[:8], chunks=(4, 2), zarr_format=2)
    np.save(folder / "a.npy", VALUES)
    with h5py.File(folder / "rows.h5", "w") as file:
        file["x"] = VALUES
    for year in range(3):
        (folder / f"years/{year}").mkdir(parents=True)
        np.save(folder / f"years/{year}/rows.npy", [year])
    for name in ("first", "more/second"):
        zarr.create_array(folder / "group", name=name, data=VALUES, chunks=(4, 2))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def load(dataset, way):
    batches = list(DataLoader(dataset, 4, **way))
    return [torch.cat(parts).tolist() for parts in zip(*batches)]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_every_kind_of_server_gives_the_same_with_and_without_workers(url, way, monkeypatch):
    Files.seen.clear()
    paths = ["moved/z", "busy/z", "token/z/", "busy/sharded", f"signed/z?{SIGNATURE}", f"signed/a.npy?{SIGNATURE}"]
    dataset = ArrayDataset([f"{url}/{path}" for path in paths], storage_options={"headers": {"X-Token": "example"}})
    assert load(dataset, way) == [VALUES.tolist()] * len(paths)
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "example"}})
    assert load(ArrayDataset([f"{url}/token/z"]), way) == [VALUES.tolist()]
    assert load(ArrayDataset([f"{url}/bucket/old"]), way) == [VALUES[:8].tolist()]


@pytest.mark.parametrize("way", WAYS[:2], ids=str)
@pytest.mark.parametrize("path", ["denied/z", "bucket/z", "denied/sharded"])
def test_a_refused_chunk_is_never_the_fill_value(url, path, way):
    with pytest.raises(OSError, match=r"chunk \d.*403.*storage_options"):
        load(ArrayDataset([f"{url}/{path}"]), way)


def test_a_refused_array_says_so_and_keeps_the_signature_to_itself(url):
    with pytest.raises(PermissionError, match="403") as caught:
        ArrayDataset(f"{url}/signed/z?sig=wrong")
    assert "wrong" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("status", [400, 403])
def test_a_group_that_is_listed_in_part_loses_no_variable_in_silence(url, status):
    assert list(ArrayDataset.concatenate([f"{url}/plain/group"])[0]) == ["first", "more/second"]
    with pytest.raises(OSError, match=rf"can't be listed.*{status}.*variables="):
        ArrayDataset.concatenate([f"{url}/partly{status}/group"])
    assert ArrayDataset.concatenate([f"{url}/partly{status}/group"], variables="first")[1].tolist() == [3, 4]


S3_SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def test_s3(tmp_path):
    zarr.create_array(tmp_path / "day2.zarr", data=VALUES, chunks=(4, 2))
    zarr.create_array(tmp_path / "day10.zarr", data=-VALUES, chunks=(5, 2))
    data = xarray.Dataset({"x": (("time", "place"), VALUES)})
    data.to_netcdf(tmp_path / "a.nc"), data.to_zarr(tmp_path / "group", consolidated=False)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = VALUES
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", S3_SERVER], **pipes) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        options = {"endpoint_url": endpoint, "key": "example", "secret": "example"}
        files = fsspec.filesystem("s3", **options)
        files.mkdir("bucket"), files.put(f"{tmp_path}/", "bucket", recursive=True)
        assert len(ArrayDataset.concatenate("s3://bucket/day?.zarr", storage_options=options)) == len(VALUES)
        for way in WAYS[:2]:
            days = ArrayDataset.concatenate("S3://bucket/day*.zarr", storage_options=options)
            assert torch.cat(list(DataLoader(days, 5, **way))).tolist() == [*VALUES.tolist(), *(-VALUES).tolist()]
            mixed = ArrayDataset.concatenate(
                [f"s3://bucket/{n}" for n in ("a.nc", "a.h5", "group")], storage_options=options
            )
            assert torch.cat([batch["x"] for batch in DataLoader(mixed, 5, **way)]).tolist() == VALUES.tolist() * 3


def test_short_replies_are_completed(url):
    assert ArrayDataset.concatenate(f"{url}/short/rows.h5", variables="x")[list(range(12))].tolist() == VALUES.tolist()


@pytest.mark.parametrize("pattern", ["flaky/years/*/*.npy", f"signed/years/**/rows.npy?{SIGNATURE}"])
def test_a_pattern_finds_every_file(url, pattern):
    assert ArrayDataset.concatenate(f"{url}/{pattern}")[[0, 1, 2]].tolist() == [0, 1, 2]


def test_a_password_stays_out_of_errors(url):
    with pytest.raises(FileNotFoundError, match="missing") as caught:
        ArrayDataset(f"{url}/plain/missing.npy".replace("://", "://reader:made-up@"))
    assert "made-up" not in str(caught.value) and caught.value.__cause__ is None


def test_shards_by_a_pattern_of_urls(url):
    stream = ShardStream(f"{url}/plain/years/*/*.npy", lambda shard: [shard], shuffle=False)
    assert list(stream) == [f"{url}/plain/years/{year}/rows.npy" for year in range(3)]


COLLECTING_MEANWHILE = """
import asyncio, gc, sys, fsspec.asyn, h5py, surefeed
from fsspec.implementations.http import HTTPFileSystem

gc.disable()
stock = HTTPFileSystem._cat_file

async def collect():
    gc.collect()

async def cat_file(*arguments, **keywords):
    asyncio.run_coroutine_threadsafe(collect(), fsspec.asyn.get_loop())
    await asyncio.sleep(0.2)
    return await stock(*arguments, **keywords)

async def within_a_loop():
    return surefeed.ArrayDataset.concatenate(sys.argv[1], variables="x")[1].tolist()

garbage = [h5py.h5p.create(h5py.h5p.FILE_ACCESS)]
garbage.append(garbage)
del garbage
HTTPFileSystem._cat_file = cat_file
print(surefeed.ArrayDataset.concatenate(sys.argv[1], variables="x")[0].tolist(), asyncio.run(within_a_loop()))
"""


def test_a_collection_on_fsspecs_thread_does_not_hang_a_read_of_hdf5(url):
    assert run("-c", COLLECTING_MEANWHILE, f"{url}/plain/rows.h5", seconds=60) == ("[1, 2] [3, 4]\n", "")
