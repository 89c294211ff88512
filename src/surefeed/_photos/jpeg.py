"""Decode a region of a JPEG file with libjpeg-turbo, through its TurboJPEG 3 interface.

Only a baseline file whose one scan reaches the end marker is taken. In such a file, Pillow can meet no error below
the region. Whatever libjpeg-turbo warns of is left to Pillow too.
"""

import ctypes
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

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
    """A conda environment's library comes first, then the system's, and then the one in the `turbojpeg` wheel."""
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


def read(kernels: Any, picture: Any) -> bytes | None:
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


def decode(decoder: Any, data: bytes, size: tuple[int, int], box: Box) -> np.ndarray | None:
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
