"""Readers that change what another one reads: CF decoding, units of time, the order of axes, and the dtype."""

import datetime
import functools
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from surefeed._arrays.readers import Reader, Units, as_tensor
from surefeed._data.remote import require
from surefeed._objects import tensors

_ENCODING = ("scale_factor", "add_offset", "missing_value", "_FillValue", "_Unsigned", "dtype")


class Converted(Reader):
    """`change` gets some rows, and must treat each by itself."""

    def __init__(self, stored: Reader, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self._stored, self._change = stored, change
        example = change(np.zeros((1, *stored.sample_shape), stored.dtype)[:0])
        super().__init__(stored.name, (stored.length, *example.shape[1:]), example.dtype)
        self.grid, self.labels = stored.grid, stored.labels

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        values = np.empty((stop - start, *self._stored.sample_shape), self._stored.dtype)
        self._stored.read(start, stop, values)
        out[...] = self._change(values)

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return as_tensor(np.ascontiguousarray(self._change(self._stored.take(rows).numpy())))

    def _moved(self, axis: int) -> Reader:
        """Move the axis of the stored array. The change works value by value, and so stays right."""
        return Converted(self._stored.along(axis), self._change)


def _decode(name: str, encoding: dict[str, Any], values: np.ndarray) -> np.ndarray:
    xarray = require("xarray", f"{name}, which has a scale or missing values,")
    stored = xarray.Dataset({"values": ("place", values.reshape(-1), dict(encoding))})
    return np.asarray(xarray.decode_cf(stored, decode_times=False)["values"].values).reshape(values.shape)


def decoded(reader: Reader, attributes: Mapping[str, Any]) -> Reader:
    """Return a Zarr array's values as xarray gives them. `attributes` has `_FillValue` if xarray would use it."""
    if not attributes.get("_ARRAY_DIMENSIONS"):  # xarray can't open it, so its attributes mean what its writer likes
        return reader
    encoding = {name: attributes[name] for name in _ENCODING if attributes.get(name) is not None}
    if str(encoding.get("_FillValue")) in ("NaN", "Infinity", "-Infinity"):
        encoding["_FillValue"] = float(encoding["_FillValue"])
    if isinstance(encoding.get("_FillValue"), str) and encoding["_FillValue"] != "AAAAAAAA+H8=":  # that one is NaN
        coder = require("xarray.backends.zarr", reader.name, "xarray").FillValueCoder
        encoding["_FillValue"] = coder.decode(encoding["_FillValue"], reader.dtype)
    if isinstance(fill := encoding.get("_FillValue"), str) or fill != fill:
        del encoding["_FillValue"]
    if encoding.get("dtype") != "bool":
        encoding.pop("dtype", None)
    return Converted(reader, functools.partial(_decode, reader.name, encoding)) if encoding else reader


def _nanoseconds(span: Any) -> int:
    if isinstance(span, datetime.timedelta):
        return span // datetime.timedelta(microseconds=1) * 1000
    return int(span / np.timedelta64(1, "ns")) if abs(span) < np.timedelta64(1, "s") else _long_span(span)


def _long_span(span: Any) -> int:
    return int(span // np.timedelta64(1, "s")) * 10**9 + int(span % np.timedelta64(1, "s") / np.timedelta64(1, "ns"))


def _origin_and_step(units: Units, *, use_cftime: bool | None) -> tuple[Any, int]:
    text = units.text if " since " in units.text else f"{units.text} since 2000-01-01"
    decode = require("xarray.coding.times", "files with different units of time", "xarray").decode_cf_datetime
    origin, following = decode(np.arange(2), text, units.calendar, use_cftime)
    return origin, _nanoseconds(following - origin)


@functools.lru_cache(maxsize=8)
def milliseconds_in(units: Units) -> float:
    """Return the length of a unit of time. Months and years have no fixed length, and give 0."""
    if units.text.lower().startswith(("month", "year")):
        return 0
    return _origin_and_step(units, use_cftime=None)[1] / 1e6


def time_scale(name: str, own: Units | None, wanted: Units | None) -> tuple[Fraction, Fraction]:
    """Return the factor and the shift that take a file's times into other units."""
    if own == wanted:
        return Fraction(1), Fraction(0)
    usual = {"gregorian": "standard", "proleptic_gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
    kinds = [units and (usual.get(units.calendar, units.calendar), " since " in units.text) for units in (own, wanted)]
    if not own or not wanted or kinds[0] != kinds[1]:
        raise ValueError(f"{name} has times in {own}, which can't be joined with those in {wanted}. Convert the file.")
    (start, step), (origin, unit) = (_origin_and_step(units, use_cftime=None) for units in (own, wanted))
    if type(start) is not type(origin):
        same = wanted._replace(calendar=own.calendar)
        (start, step), (origin, unit) = (_origin_and_step(units, use_cftime=True) for units in (own, same))
    if isinstance(start, np.datetime64):  # in seconds first, since nanoseconds overflow after 292 years
        whole = [each.astype("M8[s]") for each in (start, origin)]
        shift = _nanoseconds(whole[0] - whole[1]) + _nanoseconds(start - whole[0]) - _nanoseconds(origin - whole[1])
    else:
        shift = _nanoseconds(start - origin)
    return Fraction(step, unit), Fraction(shift, unit)


def rescale(scale: tuple[Fraction, Fraction], dtype: Any, values: np.ndarray) -> np.ndarray:
    number = int if np.dtype(dtype).kind == "i" else float
    return np.asarray(values.astype(dtype) * number(scale[0]) + number(scale[1]))


def rearrange(order: tuple[int, ...], places: dict[int, np.ndarray], values: np.ndarray) -> np.ndarray:
    """Transpose the values, and then take these places along some axes."""
    values = values.transpose(order)
    for axis, wanted in places.items():
        values = values.take(wanted, axis)
    return values


def cast(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    return values.astype(dtype, copy=False)


def numpy_dtype(given: Any) -> np.dtype:
    if isinstance(given, torch.dtype):
        found = [theirs for theirs, ours in tensors.TORCH_TYPES.items() if ours == given]
    else:
        try:
            found = [np.dtype(given.strip().lower().removeprefix("torch.") if isinstance(given, str) else given)]
        except TypeError:
            found = []
    if not found or found[0].kind not in "biufc":
        raise TypeError(f"dtype must be a number type that both torch and NumPy have, such as float32, not {given!r}")
    return found[0]


def as_dtype(reader: Reader, dtype: np.dtype) -> Reader:
    """Return a reader of this dtype. Times keep theirs, as float32 can't tell one minute from the next."""
    if (reader.labels and reader.labels.units) or (reader.dtype == dtype and not reader.is_torch):
        return reader
    if reader.is_sparse:
        raise TypeError(f"{reader.name} is sparse, and dtype= needs dense arrays. Convert it in batch_transform.")
    return reader.as_dtype(dtype) or Converted(reader, functools.partial(cast, dtype))


def along_axis(reader: Reader, axis: int | str | None, *, has_windows: bool) -> Reader:
    """Return the reader with its samples along this axis. With None, windows must not pass over a time axis."""
    names, count = reader.labels.axes if reader.labels else (), len(reader.sample_shape) + 1
    if axis is None:
        coordinates = reader.labels.coordinates if reader.labels else {}
        dated = {name for name, each in coordinates.items() if each.units and " since " in each.units.text}
        times = [name for name in names if name == "time" or name in dated]
        if has_windows and times and names[0] not in times and not reader.is_static:
            raise ValueError(
                f"{reader.name} has the axes {names}, so its windows would run over {names[0]}. Pass "
                f"axis={times[0]!r}, or along={times[0]!r} to concatenate. If {names[0]} is meant, name that."
            )
        return reader
    if axis not in (names if isinstance(axis, str) else range(-count, count)):
        raise ValueError(f"{reader.name} has no axis {axis!r}: it has {names or count}.")
    place = names.index(axis) if isinstance(axis, str) else axis % count
    return reader.along(place) if place else reader
