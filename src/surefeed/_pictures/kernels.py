"""The loops over pixels, which Numba compiles. Only the process that compiles them imports this module.

A pixel is a 32-bit word, with red in its lowest byte and nothing of use in its highest. An exported kernel takes
integers, of which the first are the addresses of its arrays. It allocates nothing, and never raises.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from numba import carray, types
from numba.extending import intrinsic
from numpy import float32, float64, int32, uint8, uint32

_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
_BITS = 22  # of a weight, as in Pillow
_TILE = 16  # pixels, which fill a line of the cache
EXPORTED: dict[str, Any] = {}
_inlined: Any = numba.njit(inline="always", **_OPTIONS)


def _exported(function: Callable[..., int]) -> Callable[..., int]:
    arguments = [types.int64] * len(inspect.signature(function).parameters)
    EXPORTED[function.__name__] = numba.cfunc(types.int64(*arguments), **_OPTIONS)(function)
    return function


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


def _viewer(dtype: Any) -> Any:
    """Return a function that gives the array of this dtype at an address."""
    return _inlined(lambda address, size: carray(_pointer(address), size, dtype))  # type: ignore[call-arg]


_bytes, _integers, _words, _floats = map(_viewer, (uint8, int32, uint32, float32))


@_exported
def has_plain_scan(data_at: int, start: int, size: int) -> int:
    """Say whether a JPEG's coded data run from `start` to the end marker, with only restart markers on the way."""
    data = _bytes(data_at, size)
    for first in range(start, size - 1, 256):
        part, found = data[first : first + 257], uint8(0)
        for place in range(len(part) - 1):
            found |= uint8((part[place] == 0xFF) & (part[place + 1] != 0) & (part[place + 1] & 0xF8 != 0xD0))
        for place in range(len(part) - 1 if found else 0):
            if part[place] == 0xFF and part[place + 1] != 0 and part[place + 1] & 0xF8 != 0xD0:
                return 1 if part[place + 1] == 0xD9 else 0
    return 0


@_inlined
def _filter(distance: float, reach: int) -> float:
    """Return the filter's weight at a distance. The triangle reaches one pixel, and the cubic of Keys two."""
    x = abs(distance)
    if x >= reach:
        return 0.0
    if reach == 1:
        return 1.0 - x
    return (1.5 * x - 2.5) * x * x + 1 if x < 1.0 else (((x - 5) * x + 8) * x - 4) * -0.5


@_exported
def weigh(out_at: int, taps: int, old: int, new: int, first: int, count: int, reach: int) -> int:
    """For `count` new pixels of an axis, write the first old pixel, how many there are, and their weights."""
    scale = old / new
    stretch = max(scale, 1.0)
    support, inverse = reach * stretch, 1.0 / stretch
    for pixel in range(count):
        row = _integers(out_at + 4 * pixel * (taps + 2), taps + 2)
        centre = (first + pixel + 0.5) * scale
        start = max(int(centre - support + 0.5), 0)
        used, total = min(int(centre + support + 0.5), old) - start, 0.0
        for tap in range(used):
            total += _filter((tap + start - centre + 0.5) * inverse, reach)
        row[0], row[1] = start, used
        for tap in range(used):
            weight = _filter((tap + start - centre + 0.5) * inverse, reach) / total
            row[2 + tap] = int(weight * (1 << _BITS) + (-0.5 if weight < 0 else 0.5))
    return 0


@_exported
def sum_rows(
    rows_at: int, weights_at: int, sums_at: int, out_at: int, step: int, size: int, taps: int, count: int
) -> int:
    """Make each new row of `size` bytes a weighted sum of old rows, which lie `step` bytes apart."""
    sums = _integers(sums_at, size)
    for number in range(count):
        weights = _integers(weights_at + 4 * number * (taps + 2), taps + 2)
        out, start, used = _bytes(out_at + number * size, size), weights[0], weights[1]
        for place in range(size):
            sums[place] = 1 << (_BITS - 1)
        for tap in range(0, used, 2):  # two rows at once halve the traffic to the sums
            last = min(tap + 1, used - 1)
            one, other = (
                _bytes(rows_at + (start + tap) * step, size),
                _bytes(rows_at + (start + last) * step, size),
            )
            weight, next_weight = weights[2 + tap], weights[2 + last] if last > tap else int32(0)
            for place in range(size):
                sums[place] = int32(sums[place] + int32(one[place]) * weight + int32(other[place]) * next_weight)
        for place in range(size):
            out[place] = min(max(int32(sums[place] >> _BITS), int32(0)), int32(255))
    return 0


@_exported
def transpose(rows_at: int, out_at: int, step: int, height: int, width: int) -> int:
    whole = height - height % _TILE
    for top in range(0, whole, _TILE):
        for x in range(width):
            out = _words(out_at + 4 * (x * height + top), _TILE)
            for y in range(_TILE):
                out[y] = _words(rows_at + (top + y) * step + 4 * x, 1)[0]
    for y in range(whole, height):
        row = _words(rows_at + y * step, width)
        for x in range(width):
            _words(out_at + 4 * (x * height + y), 1)[0] = row[x]
    return 0


@_exported
def look_up(rows_at: int, table_at: int, out_at: int, step: int, height: int, width: int) -> int:
    """Write three planes of 32-bit values, each by its channel's 256 entries of the table."""
    table = _words(table_at, 768)
    for y in range(height):
        row = _bytes(rows_at + y * step, 4 * width)
        red = _words(out_at + 4 * y * width, width)
        green = _words(out_at + 4 * (height + y) * width, width)
        blue = _words(out_at + 4 * (2 * height + y) * width, width)
        for x in range(width):
            red[x], green[x], blue[x] = table[row[4 * x]], table[256 + row[4 * x + 1]], table[512 + row[4 * x + 2]]
    return 0


@_inlined
def _channels(pixel: Any) -> tuple[Any, Any, Any]:
    return int32(pixel & 255), int32(pixel >> 8 & 255), int32(pixel >> 16 & 255)


@_inlined
def _pixel(red: Any, green: Any, blue: Any) -> Any:
    return uint32(red | green << 8 | blue << 16)


@_inlined
def _grey(red: Any, green: Any, blue: Any) -> Any:
    return int32(int32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@_exported
def sum_greys(pixels_at: int, count: int) -> int:
    total, pixels = 0, _words(pixels_at, count)
    for place in range(count):
        red, green, blue = _channels(pixels[place])
        total += _grey(red, green, blue)
    return total


@_inlined
def _blended(base: Any, value: Any, factor: Any, rounding: Any) -> Any:
    moved = float32(base) + factor * float32(int32(value - base))
    return int32(min(max(moved + rounding, float32(0)), float32(255)))


@_exported
def blend(pixels_at: int, factor_at: int, count: int, level: int, rounds: int) -> int:
    """Move each channel away from a grey level by a factor. A level below zero stands for each pixel's own grey."""
    pixels, factor, rounding = _words(pixels_at, count), _floats(factor_at, 1)[0], float32(0.5 if rounds else 0.0)
    for place in range(count):
        red, green, blue = _channels(pixels[place])
        base = _grey(red, green, blue) if level < 0 else int32(level)
        pixels[place] = _pixel(
            _blended(base, red, factor, rounding),
            _blended(base, green, factor, rounding),
            _blended(base, blue, factor, rounding),
        )
    return 0


@_inlined
def _rounded(value: Any, share: Any) -> Any:
    return int32(float64(value) * (1.0 - share) + 0.5)


@_exported
def shift_hue(pixels_at: int, count: int, shift: int) -> int:
    """Go to bytes of hue, saturation and value, and back. Each step has the precision that it has in Pillow."""
    pixels = _words(pixels_at, count)
    for place in range(count):
        red, green, blue = _channels(pixels[place])
        value = max(red, max(green, blue))
        chroma = float32(int32(value - min(red, min(green, blue))))
        divisor = max(chroma, float32(1))
        is_red, is_green = red == value, green == value
        ahead = float32(int32(value - (blue if is_red else red if is_green else green))) / divisor
        behind = float32(int32(value - (green if is_red else blue if is_green else red))) / divisor
        sixths = float32((0.0 if is_red else 2.0 if is_green else 4.0) + float64(ahead) - float64(behind))
        turn = float64(sixths) / 6.0 + 1.0
        hue = int32(int32(float64(float32(turn - 1.0 if turn >= 1.0 else turn)) * 255.0) + shift & 255)
        saturation = int32(float64(chroma / max(float32(value), float32(1))) * 255.0)

        angle = float64(hue) * 6.0 / 255.0
        sector = int32(angle)
        rest, share = float32(angle - float64(sector)), float32(float64(saturation) / 255.0)
        low = _rounded(value, float64(share))
        falling, rising = (
            _rounded(value, float64(share * rest)),
            _rounded(value, float64(share) * (1.0 - float64(rest))),
        )
        sector = int32(0) if sector == 6 else sector
        red = value if (sector == 0) | (sector == 5) else falling if sector == 1 else rising if sector == 4 else low
        green = value if (sector == 1) | (sector == 2) else falling if sector == 3 else rising if sector == 0 else low
        blue = value if (sector == 3) | (sector == 4) else falling if sector == 5 else rising if sector == 2 else low
        pixels[place] = _pixel(red, green, blue)
    return 0
