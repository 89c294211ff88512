"""The two ends of a chain of transforms: the picture that goes in, and the floats that come out."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._objects import tensors
from surefeed._pictures import library

# Where known transforms get a `Photo` in place of a Pillow picture, and where an ordinary picture comes out again.

_FEWEST_PIXELS = 128 * 128  # for a smaller picture, Pillow is done before the kernels have been called


@functools.cache
def _photo_class() -> Any:
    return importlib.import_module("surefeed._pictures.photo").Photo


def is_photo(thing: Any) -> bool:
    return type(thing).__module__ == "surefeed._pictures.photo"


def is_worthwhile(thing: Any) -> bool:
    is_pillows = type(thing).__module__.startswith("PIL.") and getattr(thing, "mode", None) == "RGB"
    return is_pillows and thing.width * thing.height >= _FEWEST_PIXELS


def put_off(thing: Any) -> Any:
    found = library.get() if is_worthwhile(thing) else None
    return _photo_class().of_picture(found, thing) if found else thing


def real(thing: Any) -> Any:
    return thing.real() if is_photo(thing) else thing


def converted(picture: Any, mode: str) -> Any:
    """Return what `picture.convert("RGB")` gives for a file that has just been opened."""
    found = library.get() if picture.width * picture.height >= _FEWEST_PIXELS else None
    return _photo_class().of_file(found, picture) if found else picture.convert(mode)


def loaded(path: Any) -> Any:
    """Return what torchvision's `pil_loader` gives."""
    with open(path, "rb") as file:
        return converted(sys.modules["PIL.Image"].open(file), "RGB")


# Bytes to floats by a table of 256 entries for each channel.
#
# The table is made by the user's own transforms, so it is exact whatever they round to, and on any device.

_ELEMENTS_AT_ONCE = 1 << 15  # NumPy widens the bytes to 64 bits first, and those should stay in the cache
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def every_byte(channels: int) -> np.ndarray:
    """Return a picture of (channels, 16, 16) that has each byte once in each channel."""
    return np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (channels, 1, 1))


def planes_of(picture: Any) -> list[np.ndarray]:
    """Return the channels of a Pillow picture of mode L or RGB."""
    picture.load()  # a TIFF may be turned as it is decoded
    shape = picture.height, picture.width
    return [np.frombuffer(picture.tobytes("raw", band), np.uint8).reshape(shape) for band in picture.mode]


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    """Return the tensor's memory as integers, which also serves for a dtype that NumPy lacks."""
    return tensors.array_in(tensor.view(_SAME_SIZE[tensor.element_size()]))


@functools.cache
def unchanged(channels: int) -> "Table":
    """Return the table that leaves bytes as they are."""
    return Table(torch.from_numpy(every_byte(channels)))


class Table:
    def __init__(self, values: torch.Tensor) -> None:
        """`values` is what the transforms have made of `every_byte`."""
        self.values = torch.Tensor.as_subclass(values, torch.Tensor).reshape(len(values), 256).contiguous()
        self._bits = bits_of(self.values)
        self._kind, self._is_planar = type(values), values.stride() == (256, 16, 1)
        # Whether `apply` can give a tensor with the transforms' own strides.
        self.has_layout = self._is_planar or values.stride() == (1, 16 * len(values), len(values))
        self._changes = self.values.dtype != torch.uint8 or bool((self._bits != np.arange(256)).any())

    def __reduce__(self) -> Any:
        return Table, (self.values,)

    def apply(self, picture: Any) -> torch.Tensor:
        """Return what the transforms make of a Pillow picture that is at least two pixels wide and high."""
        if not is_photo(picture):
            picture.load()  # a TIFF may be turned as it is decoded
        (width, height), channels = picture.size, len(picture.mode)
        strides = (height * width, width, 1) if self._is_planar else (1, width * channels, channels)
        out = torch.empty_strided((channels, height, width), strides, dtype=self.values.dtype)
        self.look_up_picture(picture, bits_of(out))
        return out if self._kind is torch.Tensor else out.as_subclass(self._kind)

    def look_up_picture(self, picture: Any, out: np.ndarray) -> None:
        picture = put_off(picture) if library.is_loaded() else picture  # the table alone is not worth loading them
        if is_photo(picture):
            picture.look_up(self._bits, out)
        else:
            self.look_up_one(planes_of(picture), out)

    def look_up_one(self, planes: Sequence[np.ndarray] | np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, which holds the bits of one picture."""
        for entries, plane, place in zip(self._bits, planes, out, strict=True):
            if self._changes:
                entries.take(plane, out=place, mode="wrap")
            else:
                place[:] = plane

    def look_up(self, pixels: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, which holds the bits of a batch."""
        step = _ELEMENTS_AT_ONCE // max(1, pixels[0].size)
        if not self._changes:
            out[:] = pixels
            return
        if step < 2:
            for planes, place in zip(pixels, out):
                self.look_up_one(planes, place)
            return
        entries, offsets = self._bits.reshape(-1), 256 * np.arange(len(self._bits), dtype=np.uint16)[:, None, None]
        for start in range(0, len(pixels), step):
            entries.take(pixels[start : start + step] + offsets, out=out[start : start + step], mode="wrap")


class Deferred:
    """Stands in a batch for pictures that are still bytes. They become floats as they are pinned, or on the GPU."""

    def __init__(self, pixels: torch.Tensor, table: Table) -> None:
        self.pixels, self.table = pixels, table
        self.strides: tuple[int, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.table.values.dtype

    @property
    def shape(self) -> torch.Size:
        return self.pixels.shape

    def filler(self, out: torch.Tensor) -> Callable[[int, int], None]:
        """Return a function that writes the floats of the samples from one place to another."""
        pixels, bits = self.pixels.numpy(), bits_of(out)
        return lambda start, stop: self.table.look_up(pixels[start:stop], bits[start:stop])
