"""Where known transforms get a `Photo` in place of a Pillow picture, and where an ordinary picture comes out again."""

import functools
import importlib
import sys
from typing import Any

from surefeed._photos import library

_FEWEST_PIXELS = 128 * 128  # for a smaller picture, Pillow is done before the kernels have been called


@functools.cache
def _photo_class() -> Any:
    return importlib.import_module("surefeed._photos.photo").Photo


def is_photo(thing: Any) -> bool:
    return type(thing).__module__ == "surefeed._photos.photo"


def is_worthwhile(thing: Any) -> bool:
    is_pillows = type(thing).__module__.startswith("PIL.") and getattr(thing, "mode", None) == "RGB"
    return is_pillows and thing.width * thing.height >= _FEWEST_PIXELS


def put_off(thing: Any) -> Any:
    found = library.get() if is_worthwhile(thing) else None
    return _photo_class().of_picture(found, thing) if found else thing


def real(thing: Any) -> Any:
    return thing.real() if is_photo(thing) else thing


def converted(picture: Any, mode: str) -> Any:
    """Stands for `picture.convert("RGB")` of a file that has just been opened."""
    found = library.get() if picture.width * picture.height >= _FEWEST_PIXELS else None
    return _photo_class().of_file(found, picture) if found else picture.convert(mode)


def loaded(path: Any) -> Any:
    """Stands for torchvision's `pil_loader`."""
    with open(path, "rb") as file:
        return converted(sys.modules["PIL.Image"].open(file), "RGB")
