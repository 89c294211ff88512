import itertools
import random
import shutil

import h5py
import netCDF4
import numpy as np
import pytest
import torch
import xarray

from surefeed import ArrayDataset, DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "ignore::FutureWarning")
HOUR, START = np.timedelta64(1, "h"), np.datetime64("2020-01-01T00", "ns")
PACKINGS = [
    {},
    {"_FillValue": -9999.0},
    {"dtype": "i2", "scale_factor": 0.1, "add_offset": 100.0, "_FillValue": -32768},
    {"dtype": "f4", "scale_factor": 2.0, "_FillValue": -9999.0},
    {"dtype": "i1", "_Unsigned": "true", "scale_factor": 1.0, "_FillValue": -1},
]
TIMES = [{}, {"units": "seconds since 1970-01-01"}, {"units": "days since 1900-01-01", "dtype": "f8"}]


def field(hours, seed=0):
    values = np.random.default_rng(seed).integers(250, size=(2, len(hours), 3, 3)).astype("f8")
    values[:, 0, 1, 2] = np.nan
    variables = {name: (("time", "lat", "lon"), each) for name, each in zip("ab", values)}
    variables |= {"crs": 0, "land": (("lat", "lon"), np.arange(9).reshape(3, 3))}
    return xarray.Dataset(variables, {"time": START + HOUR * np.array(hours), "lat": [1.0, 2, 3], "lon": [4, 5, 6]})


def write(data, path, kind):
    if kind in (2, 3):
        data.to_zarr(path := f"{path}.zarr", zarr_format=kind, consolidated=False)
    else:
        data.to_netcdf(path := f"{path}.nc", engine=kind)
    return path


def everything(dataset):
    return dataset[list(range(len(dataset)))]


@pytest.mark.parametrize("seed", range(16))
def test_generated_files_equal_open_mfdataset(tmp_path, seed):
    chance, paths = random.Random(seed), []
    kind, ends = [2, 3, "netcdf4", "h5netcdf"][seed % 4], [0, *sorted(chance.sample(range(1, 12), 3))]
    splits = chance.choice([[["a", "b"]], [["a"], ["b"]]])
    for (start, stop), names in itertools.product(itertools.pairwise(ends), splits):
        data = field(range(start, stop), start)[[*names, "crs", "land"]]
        data = data.isel(lat=slice(None, None, chance.choice([1, -1]) if start else 1))
        data = data.transpose("time", "lon", "lat") if start and chance.random() < 0.4 else data
        for name in names:
            data[name].encoding = dict(chance.choice(PACKINGS))
        data.time.encoding = dict(chance.choice(TIMES))
        paths.append(write(data, tmp_path / f"{chance.random()}", kind))
    options = {"engine": "zarr", "consolidated": False} if kind in (2, 3) else {}

    def upright(data):
        return data.sortby("lat").transpose("time", "lat", "lon").assign_coords(time=data.time.dt.round("s"))

    with xarray.open_mfdataset(paths, preprocess=upright, data_vars="minimal", **options) as expected:
        ours = everything(ArrayDataset.concatenate(tmp_path / "*", along="time"))
        assert ours.keys() - {"time"} == {"a", "b"}
        for name in "ab":
            np.testing.assert_array_equal(ours[name], expected[name].values)
    named = everything(ArrayDataset.concatenate(paths[::-1], variables=["time", "land", "a"], along="time", window=2))
    steps = named["time"].diff().double()
    assert len(steps) == ends[-1] - 1 and steps.min() > 0 and torch.allclose(steps, steps[0])
    assert named["land"].shape == (len(steps), 3, 3) and named["a"].shape == (len(steps), 2, 3, 3)


def test_windows_cross_files_but_no_gap_and_an_overlap_is_refused(tmp_path):
    for hour in (0, 1, 2, 3, 5, 6, 7):
        write(field([hour]), tmp_path / f"{hour}", "netcdf4")
    windows = ArrayDataset.concatenate(tmp_path / "*", variables="time", along="time", window=3)
    hours = torch.cat(list(DataLoader(windows, 2, num_workers=1))) * 24
    assert hours.round().tolist() == [[0, 1, 2], [1, 2, 3], [5, 6, 7]]
    write(field([7, 8]), tmp_path / "more", "netcdf4")
    with pytest.raises(ValueError, match=r"7\.nc.*more\.nc.*overlap"):
        ArrayDataset.concatenate(tmp_path / "*", along="time")


def test_another_grid_is_refused_and_each_file_has_its_own_static_field(tmp_path):
    paths = [write(field([day]).assign(land=lambda d, day=day: d.land + day), tmp_path / f"{day}", 3) for day in (0, 1)]
    assert everything(ArrayDataset.concatenate(paths, variables=["a", "land"]))["land"][:, 0, 0].tolist() == [0, 1]
    other = write(field([2]).assign_coords(lat=[7.0, 8, 9]), tmp_path / "other", 3)
    with pytest.raises(ValueError, match=r"other\.zarr.*coordinate lat"):
        ArrayDataset.concatenate([*paths, other])


@pytest.mark.parametrize("dtype", [torch.float32, np.float32, "Float32"])
def test_a_packed_variable_by_any_name_in_any_dtype(tmp_path, dtype):
    import zarr

    data = field(range(4))
    data.a.encoding = dict(PACKINGS[2])
    store, file = write(data, tmp_path / "x", 2), write(data, tmp_path / "x", "netcdf4")
    expected = xarray.open_zarr(store, consolidated=False).a.values.astype("f4")
    with netCDF4.Dataset(file) as opened:
        datasets = [ArrayDataset(each, dtype=dtype) for each in (f"{store}/a", zarr.open(store)["a"], opened["a"])]
    zipped = shutil.make_archive(store, "zip", store)
    for dataset in (*datasets, ArrayDataset.concatenate(zipped, variables="a", dtype=dtype)):
        np.testing.assert_array_equal(everything(dataset).numpy(), expected, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_under_a_folder_with_brackets(tmp_path, save):
    (folder := tmp_path / "run [1]").mkdir()
    save(folder / "a.npz", x=np.arange(6).reshape(3, 2), version=1, names=np.array(list("abc")))
    found = everything(ArrayDataset.concatenate(folder / "*.npz"))
    assert list(found) == ["x"] and found["x"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_links_groups_and_masks(tmp_path):
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=512) as file:
        file["x"], file["soft"], file["loop"] = np.arange(3), h5py.SoftLink("/x"), h5py.SoftLink("/")
    assert set(everything(ArrayDataset.concatenate(tmp_path / "x.mat"))) == {"x", "soft"}
    field(range(2)).to_netcdf(tmp_path / "grouped.nc", group="Grid")
    assert set(everything(ArrayDataset.concatenate(tmp_path / "grouped.nc"))) == {"Grid/a", "Grid/b"}
    masked = everything(ArrayDataset(np.ma.masked_equal([[1, -9]], -9)))
    assert masked[0, 0] == 1 and masked[0, 1].isnan()


def test_filters_of_hdf5plugin_work_in_fresh_workers(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.arange(9000) // 100, **hdf5plugin.Zstd())
    dataset = ArrayDataset.concatenate(tmp_path / "x.h5", variables="x")
    loader = DataLoader(dataset, 9000, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(next(iter(loader)), torch.arange(9000) // 100)


def test_the_same_data_has_the_same_keys_in_each_format(tmp_path):
    data = field(range(4)).assign_coords(lead=("time", np.arange(4.0)))
    for source in (data, *(write(data, tmp_path / str(kind), kind) for kind in (2, 3, "netcdf4"))):
        assert list(ArrayDataset.concatenate([source])[0]) == ["a", "b"]


def test_a_calendar_without_leap_years():
    def year(number):
        days = xarray.date_range(f"{number}-01-01", periods=365, calendar="noleap", use_cftime=True)
        return xarray.Dataset({"x": ("time", np.arange(365) + 1000 * number)}, {"time": days})

    windows = ArrayDataset.concatenate([year(2001), year(2000)], variables=["x", "time"], along="time", window=2)
    assert len(windows) == 729 and windows[364]["x"].tolist() == [2000364, 2001000]
    assert windows[364]["time"].diff().item() == 86400 * 10**6


def test_packed_rows_that_were_never_written_are_nan(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 3), file.createDimension("place", 2)
        variable = file.createVariable("x", "i2", ("time", "place"))
        variable.scale_factor, variable.add_offset = 0.5, 3.0
        variable.set_auto_scale(False)
        variable[:2] = [[2, 4], [-32767, 6]]
    found = ArrayDataset.concatenate(tmp_path / "a.nc", variables="x")[[0, 1, 2]]
    np.testing.assert_array_equal(found, [[4, 5], [-16380.5, 6], [np.nan, np.nan]])
