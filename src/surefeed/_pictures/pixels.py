"""Decode a region of a JPEG file, and do Pillow's operations on arrays of pixels."""

import ctypes
import importlib.util
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from PIL import Image

# Decode a region of a JPEG file with libjpeg-turbo, through its TurboJPEG 3 interface.
#
# Only a baseline file whose one scan reaches the end marker is taken. In such a file, Pillow can meet no error below
# the region. Whatever libjpeg-turbo warns of is left to Pillow too.

_DECOMPRESS, _RGBX = 1, 2
_STOP_ON_WARNING, _WIDTH, _HEIGHT = 0, 5, 6
_RARE_CODINGS = (12, 14, 15)  # progressive, arithmetic and lossless
_BLOCK = 16  # pixels; a region begins at a multiple of it
_MARGIN = 2  # pixels, from which colours are interpolated
_SAMPLINGS = [[first, *rest] for first in ((1, 1), (2, 1), (2, 2)) for rest in ([], [(1, 1), (1, 1)])]
Box = tuple[int, int, int, int]  # left, top, right and bottom


class _Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in "xywh")


def _candidates() -> Iterator[str]:
    """Yield the paths to try: a conda environment's library, the system's, and the `turbojpeg` wheel's."""
    yield f"{sys.prefix}/lib/libturbojpeg.so.0"
    yield "libturbojpeg.so.0"
    if (wheel := importlib.util.find_spec("turbojpeg")) and wheel.origin:
        yield from map(str, Path(wheel.origin).parent.glob("turbojpeg.libs/libturbojpeg*"))


def find_decoder() -> Any:
    handle, number, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    for path in _candidates():
        try:
            found = ctypes.CDLL(path)
            found.tj3Init.restype = handle
        except (OSError, AttributeError):  # it is not there, or older than version 3
            continue
        found.tj3Destroy.argtypes, found.tj3Get.argtypes = [handle], [handle, number]
        found.tj3Set.argtypes, found.tj3SetCroppingRegion.argtypes = [handle, number, number], [handle, _Region]
        found.tj3DecompressHeader.argtypes = [handle, ctypes.c_char_p, size]
        found.tj3Decompress8.argtypes = [handle, ctypes.c_char_p, size, handle, number, number]
        return found
    return None


def read_jpeg(kernels: Any, picture: Any) -> bytes | None:
    """Return the file of a picture that Pillow has only just opened, if it is a JPEG that can be decoded in part."""
    if type(picture).__name__ != "JpegImageFile" or len(picture.tile) != 1 or picture.decoderconfig or not picture.fp:
        return None
    samplings = [tuple(layer[1:3]) for layer in picture.layer]
    if (
        picture.info.get("progressive")
        or samplings not in _SAMPLINGS
        or tuple(picture.tile[0][3]) != (picture.mode, "")
    ):
        return None
    start, count = picture.fp.tell(), len(samplings)  # Pillow has read the head of the first scan
    picture.fp.seek(0)
    data: bytes = picture.fp.read()
    picture.fp.seek(start)
    if data[max(0, start - 8 - 2 * count) : start - 3 - 2 * count] != bytes([0xFF, 0xDA, 0, 6 + 2 * count, count]):
        return None
    return data if kernels.has_plain_scan(np.frombuffer(data, np.uint8).ctypes.data, start, len(data)) else None


def decode_jpeg(decoder: Any, data: bytes, size: tuple[int, int], box: Box) -> np.ndarray | None:
    """Return the pixels within the box, or None if the file is to be left to Pillow."""
    left, top, right, bottom = box
    last = min(size[0], max(right + _MARGIN, _BLOCK))
    first = max(0, min(left - _MARGIN, last - _BLOCK)) // _BLOCK * _BLOCK  # a narrow region is interpolated otherwise
    out = np.empty((bottom - top, last - first), np.uint32)
    handle = decoder.tj3Init(_DECOMPRESS)  # a used one would remember the last file's tables
    try:
        has_failed = (
            not handle
            or decoder.tj3Set(handle, _STOP_ON_WARNING, 1)
            or decoder.tj3DecompressHeader(handle, data, len(data))
            or (decoder.tj3Get(handle, _WIDTH), decoder.tj3Get(handle, _HEIGHT)) != size
            or any(decoder.tj3Get(handle, coding) for coding in _RARE_CODINGS)
            or decoder.tj3SetCroppingRegion(handle, _Region(first, top, last - first, bottom - top))
            or decoder.tj3Decompress8(handle, data, len(data), out.ctypes.data, 0, _RGBX)
        )
    finally:
        decoder.tj3Destroy(handle)
    return None if has_failed else out[:, left - first : right - first]


# Pillow's operations on arrays of pixels, by the kernels. Within a row of such an array, pixels lie side by side.

REACHES = {2: 1, 3: 2}  # of Pillow's bilinear and bicubic filters, in pixels
_MAY_BEGIN_WITH_HEIGHT = int(PIL.__version__.partition(".")[0]) >= 13
# Pillow 13.1 rounds a blend to the nearest level, and earlier versions round it down.
_ROUNDS_BLENDS = Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75).tobytes() == b"\x01"


def _mapped(pixels: np.ndarray) -> Any:
    return Image.core.map_buffer(pixels, pixels.shape[::-1], "raw", 0, ("RGBX", 0, 1))  # type: ignore[attr-defined]


def from_pillow(picture: Image.Image, box: Box) -> np.ndarray:
    left, top, right, bottom = box
    pixels = np.empty((bottom - top, right - left), np.uint32)
    _mapped(pixels).paste(picture.im, (-left, -top, picture.width - left, picture.height - top))
    return pixels


def to_pillow(pixels: np.ndarray) -> Image.Image:
    picture = Image.new("RGB", pixels.shape[::-1], None)  # type: ignore[arg-type]
    picture.im.paste(_mapped(np.bitwise_or(pixels, np.uint32(0xFF000000), order="C")), (0, 0, *picture.size))
    return picture


class Axis:
    """How some of the pixels along one axis follow from the old ones, of which those from `start` to `stop` count."""

    def __init__(self, kernels: Any, old: int, new: int, first: int, last: int, reach: int) -> None:
        self._kernels, self._weights = kernels, None
        self.start, self.stop = first, last
        if old != new:
            taps = 2 * math.ceil(reach * max(old / new, 1.0)) + 1
            self._weights = weights = np.empty((last - first, taps + 2), np.int32)
            kernels.weigh(weights.ctypes.data, taps, old, new, first, last - first, reach)
            self.start, self.stop = int(weights[0, 0]), int(weights[-1, 0] + weights[-1, 1])

    def down(self, pixels: np.ndarray, *, is_reversed: bool = False) -> np.ndarray:
        """Resize an array's first axis."""
        if self._weights is None:
            return pixels[::-1] if is_reversed else pixels
        weights = self._weights[::-1].copy() if is_reversed else self._weights
        (count, taps), step, size = weights.shape, pixels.strides[0], 4 * pixels.shape[1]
        out, sums = np.empty((count, pixels.shape[1]), np.uint32), np.empty(size, np.int32)
        origin = pixels.ctypes.data - self.start * step
        self._kernels.sum_rows(
            origin, weights.ctypes.data, sums.ctypes.data, out.ctypes.data, step, size, taps - 2, count
        )
        return out

    def across(self, pixels: np.ndarray, *, is_reversed: bool) -> np.ndarray:
        """Resize an array's second axis."""
        if self._weights is None:
            return pixels[:, ::-1].copy() if is_reversed else pixels
        return self._transposed(self.down(self._transposed(pixels), is_reversed=is_reversed))

    def _transposed(self, pixels: np.ndarray) -> np.ndarray:
        out = np.empty(pixels.shape[::-1], np.uint32)
        self._kernels.transpose(pixels.ctypes.data, out.ctypes.data, pixels.strides[0], *pixels.shape)
        return out


def begins_with_height(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """Say whether Pillow resizes the height first. Each pass rounds, so the order shows in the pixels."""
    return _MAY_BEGIN_WITH_HEIGHT and old[1] - new[1] > max(0, 2 * (old[0] - new[0]))


def look_up(kernels: Any, pixels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Fill the three planes of `out` with the entries that a table of (3, 256) has for the pixels' bytes."""
    if out.shape != (3, *pixels.shape) or table.shape != (3, 256) or table.dtype != out.dtype:
        raise ValueError(f"A picture of {pixels.shape} and a table of {table.shape} do not make {out.shape}.")
    if table.itemsize == 4 and out.flags.c_contiguous:
        kernels.look_up(pixels.ctypes.data, table.ctypes.data, out.ctypes.data, pixels.strides[0], *pixels.shape)
        return
    channels = np.ascontiguousarray(pixels).view(np.uint8).reshape(*pixels.shape, 4)
    for number, (entries, plane) in enumerate(zip(table, out)):
        entries.take(channels[..., number], out=plane, mode="wrap")


def recolour(kernels: Any, pixels: np.ndarray, name: str, factor: float) -> None:
    """Change a packed array in place, as torchvision's `adjust_` function of this name changes a picture."""
    address, count = pixels.ctypes.data, pixels.size
    if name == "hue":
        kernels.shift_hue(address, count, int(factor * 255) & 255)
        return
    level = -1 if name == "saturation" else 0
    if name == "contrast":
        level = int(kernels.sum_greys(address, count) / count + 0.5)
    single = np.array([factor], np.float32)
    kernels.blend(address, single.ctypes.data, count, level, _ROUNDS_BLENDS)
