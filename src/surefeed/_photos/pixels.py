"""Pillow's operations on arrays of pixels, by the kernels. Within a row of such an array, pixels lie side by side."""

import math
from typing import Any

import numpy as np
import PIL
from PIL import Image

from surefeed._photos.jpeg import Box

REACHES = {2: 1, 3: 2}  # of Pillow's bilinear and bicubic filters, in pixels
_MAY_BEGIN_WITH_HEIGHT = int(PIL.__version__.partition(".")[0]) >= 13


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
    """Each of the two passes rounds, so their order shows in the pixels."""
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
    level = (
        -1
        if name == "saturation"
        else int(kernels.sum_greys(address, count) / count + 0.5)
        if name == "contrast"
        else 0
    )
    single = np.array([factor], np.float32)
    kernels.blend(address, single.ctypes.data, count, level)
