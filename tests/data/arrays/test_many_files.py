import h5py
import numpy as np
import psutil
import pytest
import xarray
import zarr

from surefeed import ArrayDataset, ChunkSampler, DataLoader


def _hdf5(path, x, rows):
    with h5py.File(f"{path}.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=rows and (min(rows, len(x)), 2))
        file["other"] = np.ones(1)


def _labelled(x):
    return xarray.Dataset({"x": (("time", "place"), x), "other": ("level", [1])})


WRITERS = {
    "npy": lambda path, x, _: np.save(path, x),
    "zarr": lambda path, x, rows: zarr.create_array(f"{path}.zarr", data=x, chunks=(rows, 2)),
    "zarr group": lambda path, x, rows: _labelled(x).to_zarr(
        f"{path}.zarr", encoding={"x": {"chunks": (rows, 2)}}, consolidated=False
    ),
    "hdf5": _hdf5,
    "plain hdf5": lambda path, x, _: _hdf5(path, x, None),
    "netcdf 4": lambda path, x, _: _labelled(x).to_netcdf(f"{path}.nc", encoding={"x": {"zlib": True}}),
    "netcdf 3": lambda path, x, _: _labelled(x).to_netcdf(f"{path}.nc", format="NETCDF3_CLASSIC"),
}


@pytest.mark.filterwarnings("ignore:One chunk of")
@pytest.mark.parametrize(("workers", "cache_bytes"), [(0, 0), (2, 1 << 20), (2, 600)])
@pytest.mark.parametrize("kind", WRITERS)
def test_files_are_joined_in_natural_order_and_no_window_spans_two(tmp_path, kind, workers, cache_bytes):
    parts = [
        np.arange(2 * n, dtype="f4").reshape(n, 2) + 1000 * i
        for i, n in enumerate([9, 2, 14, 4, 30, 5, 8, 6, 7, 4, 11])
    ]
    for number, x in enumerate(parts):
        WRITERS[kind](tmp_path / f"day{number}", x, number + 1)
    options = {"variables": None if kind in ("npy", "zarr") else "x", "cache_bytes": cache_bytes}
    rows = ArrayDataset.concatenate(tmp_path / "day*", **options)
    np.testing.assert_array_equal(rows[list(range(len(rows)))], np.concatenate(parts), strict=True)
    dataset = ArrayDataset.concatenate(tmp_path.glob("day*"), window=4, stride=2, **options)
    expected = np.stack([x[start : start + 4] for x in parts for start in range(0, len(x) - 3, 2)])
    order = list(ChunkSampler(dataset))
    assert sorted(order) == list(range(len(expected)))
    loader = DataLoader(dataset, 5, sampler=ChunkSampler(dataset), num_workers=workers)
    np.testing.assert_array_equal(np.concatenate(list(loader)), expected[order], strict=True)


def test_a_list_keeps_its_order_may_mix_formats_and_gives_dicts(tmp_path):
    x = np.arange(8.0).reshape(4, 2)
    for number, kind in enumerate(("hdf5", "netcdf 4", "zarr group")):
        WRITERS[kind](tmp_path / str(number), x + number, 3)
    sources = [tmp_path / "2.zarr", f"file://localhost{tmp_path}/0.h5", tmp_path / "1.nc", {"x": x + 3}]
    dataset = ArrayDataset.concatenate(sources, variables=["x"])
    (batch,) = DataLoader(dataset, 16, num_workers=1, multiprocessing_context="spawn")
    assert batch.keys() == {"x"} and batch["x"].tolist() == np.concatenate([x + 2, x, x + 1, x + 3]).tolist()


@pytest.mark.parametrize("ending", ["nc", "zarr", "zarr2"])
def test_each_file_is_unpacked_by_its_own_scale(tmp_path, ending):
    for scale in (0.5, 0.25):
        data = _labelled(np.array([[1.5, np.nan]]))
        how = {"encoding": {"x": {"dtype": "i2", "scale_factor": scale, "_FillValue": -9}}}
        if ending == "nc":
            data.to_netcdf(tmp_path / f"{scale}.nc", **how)
        else:
            data.to_zarr(tmp_path / str(scale), consolidated=False, zarr_format=2 if "2" in ending else 3, **how)
    np.testing.assert_array_equal(ArrayDataset.concatenate(f"{tmp_path}/*", variables="x")[[0, 1]], [[1.5, np.nan]] * 2)


def test_the_file_that_does_not_fit_is_named(tmp_path):
    good = np.ones((3, 2), "f4")
    for name, x in {"a": good, "wide": np.ones((3, 5), "f4"), "double": np.ones((3, 2))}.items():
        np.save(tmp_path / name, x)
    _hdf5(tmp_path / "b", good, 1)
    (tmp_path / "cut.h5").write_bytes((tmp_path / "b.h5").read_bytes()[:99])
    for names, options, kind, words in [
        (["a.npy", "wide.npy"], {}, ValueError, r"wide.npy has rows of shape \(5,\).*a.npy"),
        (["a.npy", "double.npy"], {}, ValueError, "double.npy has dtype float64"),
        (["a.npy", "gone.npy"], {}, FileNotFoundError, "gone.npy"),
        (["a.npy"], {"variables": "x"}, ValueError, "a.npy is one array"),
        (["b.h5"], {"variables": "y"}, ValueError, "b.h5 has no variable 'y'.*other, x"),
        (["b.h5"], {}, ValueError, "equal lengths.*variables="),
        (["b.h5", "cut.h5"], {"variables": "x"}, OSError, "cut.h5"),
        ([], {}, ValueError, "at least one"),
    ]:
        with pytest.raises(kind, match=words):
            ArrayDataset.concatenate([tmp_path / name for name in names], **options)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        ArrayDataset.concatenate(tmp_path / "*.nc")
    dataset = ArrayDataset.concatenate([tmp_path / "a.npy"] * 2)
    (tmp_path / "a.npy").write_bytes(b"")
    with pytest.raises(OSError, match=r"a\.npy"):
        dataset[4]


@pytest.mark.parametrize("kind", ["npy", "hdf5"])
def test_files_are_opened_on_demand(tmp_path, kind):
    for number in range(300):
        WRITERS[kind](tmp_path / str(number), np.full((2, 2), number), 1)
    before = psutil.Process().num_fds()
    dataset = ArrayDataset.concatenate(tmp_path / "*", variables=None if kind == "npy" else "x")
    assert [int(batch[0, 0]) for batch in DataLoader(dataset, 2)] == list(range(300))
    assert psutil.Process().num_fds() < before + 50
