"""Which axis and which rows make windows, and values that must not be changed on the way."""

import h5py
import numpy as np
import pandas
import pytest
import xarray
import zarr

from surefeed import ArrayDataset, DataLoader

FLOW = np.arange(24.0).reshape(3, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.*onsolidated")


def series(*times):
    times = times[0].append(list(times[1:]))
    return xarray.Dataset({"x": ("time", np.arange(len(times)))}, {"time": times})


def windows(*parts, **options):
    return ArrayDataset.concatenate(parts, variables="x", along="time", window=4, **options)


def test_the_commonest_step_is_the_rule():
    hours = pandas.date_range("2020", periods=51, freq="6h")
    found = windows(series(hours[:20], hours[19:20] + pandas.Timedelta("1min"), hours[20:]))
    assert len(found) == 17 + 29 and "0 rows fall in no window" in repr(found)
    other = series(pandas.date_range("2021", periods=9, freq="3h"))
    with pytest.raises(ValueError, match=r"sources\[1\].*another step.*sources\[0\]"):
        windows(series(hours), other)
    assert len(windows(series(hours), other, step="6h")) == 48 + 6


@pytest.mark.parametrize("step", ["3D", np.timedelta64(3, "D"), pandas.Timedelta(days=3)])
def test_business_days(step):
    days = series(pandas.bdate_range("2020-01-06", periods=22))
    assert len(windows(days, step=step)) == 19
    assert repr(windows(days)) == "<ArrayDataset: 8 samples of 4 rows; 2 rows fall in no window>"


@pytest.mark.parametrize("workers", [0, 1])
def test_time_last(tmp_path, workers):
    data = xarray.Dataset({"flow": (("station", "time"), FLOW)}, {"time": np.arange(8)})
    data.to_zarr(tmp_path / "z")
    with pytest.raises(ValueError, match="axis='time'"):
        ArrayDataset(data["flow"], window=2)
    found = [ArrayDataset(source, axis="time", window=2) for source in (data["flow"], tmp_path / "z/flow")]
    found += [ArrayDataset(FLOW, axis=-1, window=2)]
    found += [ArrayDataset.concatenate([tmp_path / "z"], variables="flow", along="time", window=2)]
    for each in found:
        (batch,) = DataLoader(each, 7, num_workers=workers)
        assert batch.tolist() == [FLOW.T[start : start + 2].tolist() for start in range(7)]


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": {"scale_factor": 4}},
        {"attributes": {"_ARRAY_DIMENSIONS": ["a", "b"]}, "dimension_names": ["a", "b"]},
        {"attributes": {"_ARRAY_DIMENSIONS": ["a", "b"], "_FillValue": "NaN"}, "zarr_format": 2, "fill_value": np.nan},
    ],
)
def test_zarr_keeps_its_values(tmp_path, options):
    zarr.create_array(tmp_path / "z", data=FLOW, **options)
    assert ArrayDataset(tmp_path / "z")[[0, 1, 2]].tolist() == FLOW.tolist()


def test_what_netcdf_has_never_written_is_nan(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 3)
        file.createVariable("x", "f4", ("time",))[:2] = [1, 2]
    assert str(ArrayDataset.concatenate([tmp_path / "a.nc"], variables="x")[[0, 1, 2]].tolist()) == "[1.0, 2.0, nan]"


def test_a_remote_virtual_dataset_is_refused(tmp_path):
    layout = h5py.VirtualLayout((3, 8), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "x", (3, 8))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    pytest.importorskip("fsspec").filesystem("memory").pipe("/all.h5", (tmp_path / "all.h5").read_bytes())
    with pytest.raises(ValueError, match="other files"):
        ArrayDataset.concatenate("memory://all.h5", variables="x")
