"""What a NetCDF file or a Zarr group says about a variable's axes, and which variables make a sample."""

import hashlib
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_seen: "weakref.WeakValueDictionary[tuple[str, bytes], np.ndarray]" = weakref.WeakValueDictionary()
_DURATIONS = frozenset("days hours minutes seconds milliseconds microseconds nanoseconds".split())


class Units(NamedTuple):
    """Of a time, such as "hours since 2020-01-01", or of a duration."""

    text: str
    calendar: str


def units_of(attributes: Mapping[str, Any]) -> Units | None:
    text, calendar = str(attributes.get("units", "")), str(attributes.get("calendar", "standard")).lower()
    return Units(text, calendar) if " since " in text or text in _DURATIONS else None


class Coordinate(NamedTuple):
    values: np.ndarray
    units: Units | None


def coordinate(values: Any, attributes: Mapping[str, Any]) -> Coordinate:
    """Equal values are kept once, as thousands of files may share a grid."""
    values = np.array(values)
    if values.dtype.kind == "M":
        return Coordinate(values.astype("M8[us]").astype(np.int64), Units("microseconds since 1970-01-01", "standard"))
    if values.dtype.hasobject and values.size and hasattr(values.flat[0], "calendar"):  # cftime's, as for "noleap"
        units = Units("microseconds since 1970-01-01", values.flat[0].calendar)
        return Coordinate(np.asarray(sys.modules["cftime"].date2num(values, *units), np.int64), units)
    if values.dtype.kind in "biuf":
        values = _seen.setdefault((values.dtype.str, hashlib.blake2b(values.tobytes()).digest()), values)
    return Coordinate(values, units_of(attributes))


class Labels(NamedTuple):
    axes: tuple[str, ...]
    coordinates: Mapping[str, Coordinate] = {}  # by axis
    units: Units | None = None  # of the variable's own values


class Entry(NamedTuple):
    """A variable of a file, before it is opened."""

    shape: tuple[int, ...]
    axes: tuple[str, ...] | None
    is_usual: bool  # it is taken if no variables are named: it holds numbers, and is no coordinate
    is_time: bool = False  # it is a coordinate of times


class Choice(NamedTuple):
    axis: str | None  # along which the samples lie, if the axes have names
    keys: list[str]
    static: list[str]  # those among `keys` that come whole with each sample


def _sample_axis(entries: Mapping[str, Entry], keys: Sequence[str]) -> str | None:
    """Return the axis of times, or else the first one of the variable with most axes."""
    named = [entries[key] for key in keys if entries[key].axes]
    times = {entry.axes[0] for entry in entries.values() if entry.is_time and entry.axes}
    lead = max(named, key=lambda e: (e.axes and e.axes[0] in times, len(e.shape), e.shape[0]), default=None)
    return lead.axes[0] if lead and lead.axes else None


def choose(name: str, keys: Sequence[str] | None, entries: Mapping[str, Entry], along: str | None) -> Choice:
    """With `along`, each file may hold only some of the variables."""
    for key in keys if keys and along is None else ():
        if key not in entries:
            raise ValueError(f"{name} has no variable {key!r}. It holds: {', '.join([*entries][:20]) or 'none'}.")
    usual = [key for key, entry in entries.items() if entry.is_usual and entry.shape]
    wanted = usual if keys is None else [key for key in keys if key in entries]
    axis = along or _sample_axis(entries, wanted)
    if along and not any(entry.axes == (along,) and key.rpartition("/")[2] == along for key, entry in entries.items()):
        raise ValueError(f"{name} has no coordinate {along!r} to order it by. It holds: {', '.join([*entries][:20])}.")
    lying = [entries[key] for key in wanted if axis in (entries[key].axes or ())]
    beside = {each for entry in lying for each in entry.axes or ()} - {axis}

    def is_static(entry: Entry) -> bool:
        if not entry.shape or not entry.axes or axis in entry.axes:
            return not entry.shape and len(wanted) > 1
        length = lying[0].shape[(lying[0].axes or ()).index(axis or "")] if lying else None
        return bool(along) or keys is None or entry.axes[0] in beside or entry.shape[0] != length

    static = [key for key in wanted if is_static(entries[key])]
    if keys is None:
        wanted, static = [key for key in wanted if key not in static], []
    if not wanted and keys is None:
        raise ValueError(f"No array was found in {name}. Name its arrays with variables=.")
    return Choice(axis, wanted, static)
