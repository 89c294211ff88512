"""Padding, crops and flips for a whole batch of pixels, as an array of (samples, channels, height, width).

A move that draws gets the 32-bit words that torch's generator would have given each sample, and makes of them what
`torch.randint` and `torch.rand` do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Move(NamedTuple):
    apply: Callable[[np.ndarray, Any], np.ndarray]
    words: int = 0
    fills: bool = False  # it brings in values of its own, so the pixels must still be the picture's bytes


def pad(left: int, top: int, right: int, bottom: int, mode: Any, fill: tuple[int, ...]) -> Move:
    def apply(pixels: np.ndarray, _: Any) -> np.ndarray:
        if mode != "constant":
            return np.pad(pixels, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)
        count, channels, height, width = pixels.shape
        padded = np.empty((count, channels, top + height + bottom, left + width + right), pixels.dtype)
        padded[:] = np.array(fill, pixels.dtype)[:, None, None]
        padded[:, :, top : top + height, left : left + width] = pixels
        return padded

    return Move(apply, fills=mode == "constant")


def crop(top: int, left: int, height: int, width: int) -> Move:
    return Move(lambda pixels, _: pixels[:, :, top : top + height, left : left + width])


def random_crop(height: int, width: int, *, draws_top: bool, draws_left: bool) -> Move:
    def apply(pixels: np.ndarray, words: Any) -> np.ndarray:
        places = np.lib.stride_tricks.sliding_window_view(pixels, (height, width), (2, 3))
        tops = words[:, 0] % places.shape[2] if draws_top else 0
        lefts = words[:, -1] % places.shape[3] if draws_left else 0
        cropped: np.ndarray = places[np.arange(len(pixels)), :, tops, lefts]
        return cropped

    return Move(apply, draws_top + draws_left)


def random_flip(axis: int, chance: float) -> Move:
    def apply(pixels: np.ndarray, words: Any) -> np.ndarray:
        drawn = (words[:, 0] & 0xFFFFFF).astype(np.float32) / np.float32(1 << 24)
        chosen, flipped = drawn < np.float32(chance), pixels.copy()
        flipped[chosen] = np.flip(flipped[chosen], axis)
        return flipped

    return Move(apply, 1)
