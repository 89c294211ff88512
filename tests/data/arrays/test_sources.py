import http.server
import random
import threading
from functools import partial

import dask.array
import h5py
import numpy as np
import pytest
import scipy.sparse
import tensorstore
import torch
import xarray
import zarr
from support import run

from surefeed import ArrayDataset, DataLoader

pytest.importorskip("zarr", "3", reason="the arrays are written by Zarr 3")


def _zarr(values, chunks, folder, **options):
    array = zarr.create_array(
        folder / "z", shape=values.shape, dtype=values.dtype, chunks=chunks, fill_value=0, **options
    )
    array[:] = values
    return folder / "z"


def _npy(values, _, folder):
    np.save(folder / "a.npy", np.asfortranarray(values))
    return folder / "a.npy"


def _h5py(values, chunks, folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks and tuple(map(min, chunks, values.shape)))
    return h5py.File(folder / "a.h5")["x"]


def _tensorstore(values, chunks, folder):
    padded = np.concatenate([values[:1]] * 3 + [values])
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{_zarr(padded, chunks, folder)}"}).result()[3:]


def _dask(values, chunks, _):
    cuts = sorted({0, 1, len(values) // 3, len(values)})
    return dask.array.from_array(values, (tuple(np.diff(cuts)), *chunks[1:]))


def _xarray(values, chunks, folder, lazily=None):
    array = xarray.DataArray(values.astype(values.dtype.newbyteorder("=")), name="x")
    array.to_zarr(folder / "x", encoding={"x": {"chunks": chunks}}, consolidated=False)
    return xarray.open_dataset(folder / "x", engine="zarr", consolidated=False, chunks=lazily)["x"]


SOURCES = {
    "zarr 3": _zarr,
    "zarr 2": partial(_zarr, zarr_format=2, order="F"),
    "sharded": lambda v, chunks, folder: _zarr(v, chunks, folder, shards=tuple(2 * size for size in chunks)),
    "open zarr": lambda *given: zarr.open(_zarr(*given)),
    "zarr in memory": lambda values, chunks, _: zarr.create_array({}, data=values, chunks=chunks),
    "npy": _npy,
    "h5py": _h5py,
    "plain h5py": lambda values, _, folder: _h5py(values, None, folder),
    "tensorstore": _tensorstore,
    "dask": _dask,
    "xarray": _xarray,
    "xarray on dask": lambda *given: _xarray(*given, {}),
    "numpy": lambda values, *_: np.asfortranarray(values),
    "torch": lambda values, *_: torch.from_numpy(values.astype(values.dtype.newbyteorder("="))),
}


@pytest.mark.filterwarnings("ignore:One chunk of", "ignore:This order decodes")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", SOURCES)
def test_values_equal_numpys(tmp_path, name, seed):
    chance = random.Random(f"{name}{seed}")
    shape = (chance.randrange(20, 50), *(chance.randrange(1, 6) for _ in range(seed % 3)))
    values = np.random.default_rng(seed).integers(1, 99, shape).astype([">i4", "u1", ">f8", "<f4"][seed])
    values[5:16] = 0  # Zarr leaves such chunks unwritten
    source = SOURCES[name](values, tuple(chance.randrange(2, 6) for _ in shape), tmp_path)
    dataset = ArrayDataset(source, cache_bytes=chance.choice([0, values.nbytes // 2, 1 << 20]))
    cut = chance.choice([slice(None), slice(3, -2), slice(1, None, 3), slice(-2, 1, -2)])
    dataset, values = dataset[cut], values[cut].astype(values.dtype.newbyteorder("="))
    keys = [[chance.randrange(-len(values), len(values)) for _ in range(5)] for _ in range(6)]
    assert len(dataset) == len(values)
    np.testing.assert_array_equal(dataset[np.int8(-1)], values[-1], strict=True)
    for workers in (0, 2):
        for key, batch in zip(keys, DataLoader(dataset, batch_sampler=keys, num_workers=workers), strict=True):
            np.testing.assert_array_equal(batch, values[key], strict=True)


def test_dicts_and_tuples_keep_their_form_and_transforms_run_in_order(tmp_path):
    x = np.arange(60).reshape(20, 3)
    source = {"x": _zarr(x, (3, 2), tmp_path), "rest": (dask.array.arange(20, chunks=7), scipy.sparse.csr_matrix(x))}
    for kind in (DataLoader, torch.utils.data.DataLoader):
        batch = list(kind(ArrayDataset(source), batch_size=8, num_workers=1))[1]
        assert batch["x"].tolist() == batch["rest"][1].to_dense().tolist() == x[8:16].tolist()
        assert batch["rest"][0].tolist() == list(range(8, 16)) and batch["rest"][1].layout != torch.strided
    dataset = ArrayDataset(x, transform=lambda row: row.sum(), batch_transform=lambda sums: (sums, -sums))
    assert [part.tolist() for part in next(iter(DataLoader(dataset, 2, num_workers=1)))] == [[3, 12], [-3, -12]]
    assert dataset[1] == (12, -12) and next(iter(DataLoader(dataset, 2, collate_fn=list))) == [(3, -3), (12, -12)]


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.float() / 255,
        lambda x: (x.float() - torch.arange(300.0)) / torch.tensor([[2.0]]) + 1,
        lambda x: (x / 3, x + 200, 1 - x.half() * 2, torch.add(x.float(), 1, alpha=2), x.float().T * 2),
        lambda x: [y := x.float(), y * 2, y.add(y), y[:, :1] + y, y.double() * y],
    ],
)
def test_large_batch_transforms_give_what_they_give_without_workers(transform):
    from support import assert_same

    dataset = ArrayDataset(np.random.default_rng(0).integers(0, 256, (8000, 300), "u1"), batch_transform=transform)
    assert_same(list(DataLoader(dataset, 1000, num_workers=1)), list(DataLoader(dataset, 1000)))


def test_xarrays_decoding_is_applied(tmp_path):
    data = xarray.Dataset({"t": (("time", "x"), [[0.5, np.nan], [1.5, 2.0]]), "n": ("time", [1, 2])})
    data.to_zarr(tmp_path, encoding={"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9}}, consolidated=False)
    (batch,) = DataLoader(ArrayDataset(xarray.open_zarr(tmp_path, chunks=None, consolidated=False)), 2, num_workers=1)
    np.testing.assert_array_equal(batch["t"], data["t"])
    assert batch["n"].tolist() == [1, 2]


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    path = _zarr(np.arange(4), (2,), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    datasets = [
        ArrayDataset(form) for form in (path, f"{path}/", "z", "./z/", "~/z", f"FILE://{path}", path / "zarr.json")
    ]
    monkeypatch.chdir("/")
    assert all(dataset[[0, 3]].tolist() == [0, 3] for dataset in datasets)


def test_bad_sources_are_named(tmp_path):
    group = zarr.open_group(tmp_path / "g")
    group.create_array("clips", shape=(2,), dtype="u1"), group.create_array("more/labels", shape=(2,), dtype="u1")
    for source, kind, words in [
        (tmp_path / "g", ValueError, "group.*clips, more/labels"),
        (group, ValueError, "group.*clips, more/labels"),
        (_h5py(np.ones(2), None, tmp_path).file, ValueError, "group.*holds: x"),
        (tmp_path / "missing", FileNotFoundError, "missing"),
        (tmp_path, ValueError, "not a Zarr array"),
        (tmp_path / "a.h5", ValueError, "a.h5 is neither"),
        ({"a": np.ones(2), "b": np.ones(3)}, ValueError, r"\['a'\] has 2.*\['b'\] has 3"),
        ((np.array(["text"]),), TypeError, r"source\[0\] has dtype <U4"),
        (np.array(1), ValueError, "no axis"),
        (3, TypeError, "int"),
    ]:
        with pytest.raises(kind, match=words):
            ArrayDataset(source)
    with pytest.raises(IndexError, match="-3"):
        ArrayDataset(np.ones(2))[-3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_chunk_is_named(tmp_path, workers):
    path = _zarr(np.arange(1, 9), (2,), tmp_path)
    (path / "c" / "2").write_bytes(b"not zstd")
    with pytest.raises(OSError, match=rf"chunk 2 \(rows 4 to 5\) of {path}"):
        list(DataLoader(ArrayDataset(path), 4, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_server_and_its_failure(tmp_path, workers):
    failing = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(500) if failing and "/c/1" in self.path else super().do_GET()

        def log_message(self, *_):
            pass

    values = np.arange(1, 13).reshape(6, 2)
    _zarr(values, (2, 2), tmp_path), np.save(tmp_path / "a.npy", values)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            for part in next(iter(DataLoader(ArrayDataset((f"{url}/z/", f"{url}/a.npy")), 6, num_workers=workers))):
                assert part.tolist() == values.tolist()
            with pytest.raises(FileNotFoundError, match="nothing"):
                ArrayDataset(f"{url}/nothing")
            failing.append(True)
            with pytest.raises(OSError, match=f"chunk 1 .* of {url}/z"):
                list(DataLoader(ArrayDataset(f"{url}/z"), 6, num_workers=workers))
        finally:
            server.shutdown()


def test_either_library_serves_and_a_missing_one_is_named(tmp_path):
    program = f"""
import sys, surefeed
sys.modules["zarr"] = None
print(surefeed.ArrayDataset({str(_zarr(np.arange(4), (2,), tmp_path))!r})[[3, 0]].tolist())
sys.modules["tensorstore"] = None
surefeed.ArrayDataset({str(tmp_path / "z")!r})
"""
    out, err = run("-c", program, status=1)
    assert out == "[3, 0]\n" and "pip install tensorstore" in err
