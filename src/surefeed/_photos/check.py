"""Compare the kernels and the decoder with the Pillow that is installed, on a few generated pictures."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from surefeed._photos import jpeg
from surefeed._photos.library import Library
from surefeed._photos.photo import Photo

# From 40 by 48 pixels: smaller and larger, one axis alone, and both sides of the rule for the order of the passes.
_SIZES = ((17, 23), (53, 61), (40, 20), (35, 38), (35, 37), (50, 47), (9, 60))
_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
}


def _are_equal(photo: Any, picture: Image.Image) -> bool:
    return bool(photo.real().tobytes() == picture.tobytes())


def shifted(picture: Image.Image, shift: int) -> Image.Image:
    hue, *rest = picture.convert("HSV").split()
    return Image.merge("HSV", (hue.point([(value + shift) % 256 for value in range(256)]), *rest)).convert("RGB")


def _decodes_alike(library: Library, picture: Image.Image, **options: int) -> bool:
    picture.save(file := io.BytesIO(), "JPEG", **options)  # type: ignore[arg-type]
    photo, whole = Photo.of_file(library, Image.open(file)), Image.open(io.BytesIO(file.getvalue())).convert("RGB")
    return type(photo) is Photo and all(
        _are_equal(photo.crop(box), whole.crop(box)) for box in ((0, 0, 40, 48), (19, 17, 30, 33))
    )


def checked(library: Library) -> Library:
    """Turn off each step that differs."""
    picture = Image.frombytes("RGB", (40, 48), np.random.default_rng(0).bytes(3 * 40 * 48))
    photo = Photo.of_picture(library, picture)
    if not _are_equal(photo.crop((3, 5, 30, 40)), picture.crop((3, 5, 30, 40))):
        return Library(remark="The kernels for pictures do not fit this version of Pillow")
    library.resizes = all(
        _are_equal(photo.resize(size, resample), picture.resize(size, resample))
        for size in _SIZES
        for resample in (2, 3)
    )
    library.recolours = _are_equal(photo.recoloured("hue", 0.1), shifted(picture, 25)) and all(
        _are_equal(photo.recoloured(name, factor), enhancer(picture).enhance(factor))
        for name, enhancer in _ENHANCERS.items()
        for factor in (0.7, 1.3)
    )
    library.decoder = jpeg.find_decoder()
    if library.decoder is None:
        library.remark = "Install libjpeg-turbo 3, or the turbojpeg package, for faster JPEGs"
    elif not all(_decodes_alike(library, picture, subsampling=kind) for kind in range(3)) or not _decodes_alike(
        library, picture.convert("L")
    ):
        library.decoder, library.remark = None, "Pillow decodes JPEGs, as libjpeg-turbo gives other pixels"
    if not (library.resizes and library.recolours):
        library.remark = "This version of Pillow resizes or recolours otherwise than the kernels, and does that itself"
    return library
