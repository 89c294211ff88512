"""The variables of a Zarr group, with the axes and coordinates that xarray has written for them."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefeed._data.arrays import conversions, labels
from surefeed._data.arrays.labels import Entry, Labels
from surefeed._data.arrays.readers import NoRows, Reader, Static
from surefeed._data.arrays.zarrs import ZarrReader


def _whole(reader: Reader) -> np.ndarray:
    values = np.empty((reader.length, *reader.sample_shape), reader.dtype)
    reader.read(0, reader.length, values)
    return values


def open_variables(place: Any, present: Sequence[str] | None, keys: Sequence[str] | None, along: str | None) -> Any:
    """`place` is a folder, or remote or zipped files. `present` is None where the group has not been listed."""
    name = place if isinstance(place, str) else place.name

    @functools.cache
    def stored(key: str) -> ZarrReader | None:
        try:
            return ZarrReader(os.path.join(place, key)) if isinstance(place, str) else ZarrReader(place, key)
        except NoRows:  # a scalar, or texts
            if key in (keys or ()):
                raise
            return None

    def opened(key: str) -> Reader:
        reader = stored(key)
        assert reader
        return conversions.decoded(reader, reader.attributes)

    def coordinate_keys(key: str) -> dict[str, str]:
        """By axis. Texts are left out."""
        reader = stored(key)
        found: dict[str, str] = {}
        for axis in reader.axes if reader else ():
            path = posixpath.join(posixpath.dirname(key), axis)
            with contextlib.suppress(*(() if present else (FileNotFoundError, PermissionError))):  # it has none
                found |= {axis: path} if (present is None or path in present) and stored(path) else {}
        return found

    wanted = [key for key in keys or present or () if present is None or key in present]
    entries = dict.fromkeys(present or (), Entry((), None, False))
    coordinates = [path for key in wanted for path in coordinate_keys(key).values()]
    # As in xarray, a variable is also a coordinate if another one names it as such.
    named = [(key, str(reader.attributes.get("coordinates", ""))) for key in wanted if (reader := stored(key))]
    auxiliary = {posixpath.join(posixpath.dirname(key), name) for key, text in named for name in text.split()}
    for key in dict.fromkeys([*wanted, *coordinates]):
        if reader := stored(key):
            is_time = reader.axes == (posixpath.basename(key),) and " since " in str(reader.attributes.get("units"))
            is_usual = not reader.axes or (key not in coordinates and key not in auxiliary)
            entries[key] = Entry((reader.length, *reader.sample_shape), reader.axes or None, is_usual, is_time)
    if along and along in entries and (reader := stored(along)):
        entries[along] = Entry((reader.length,), reader.axes, False)
    choice = labels.choose(name, keys, entries, along)
    coordinate = functools.cache(lambda key: labels.coordinate(_whole(opened(key)), stored(key).attributes))  # type: ignore[union-attr]
    found: dict[str, Reader] = {}
    for key in choice.keys:
        reader, found[key] = stored(key), opened(key)
        if not reader or not reader.axes:
            continue
        paths = coordinate_keys(key)
        bounded = [each for path in paths.values() if (each := stored(path)) and each.attributes.get("bounds") == key]
        units = labels.units_of((bounded[0] if bounded else reader).attributes)
        found[key].labels = Labels(reader.axes, {axis: coordinate(path) for axis, path in paths.items()}, units)
        if choice.axis in reader.axes[1:]:
            found[key] = found[key].along(reader.axes.index(choice.axis))
        if key in choice.static:
            found[key] = Static(reader.name, _whole(found[key]), found[key].labels)
    return found
