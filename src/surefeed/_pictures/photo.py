"""A Pillow picture that only notes a crop, a resize, a flip and changes of colour, until its pixels are needed.

The real transforms run on it, with their own draws and rules. Code that surefeed does not know never gets one.
"""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from surefeed._pictures import pixels
from surefeed._pictures.library import Library
from surefeed._pictures.pixels import Box

_MIRROR = 0  # Pillow's FLIP_LEFT_RIGHT
_TALLEST = 100  # times the width; Pillow 12 has another order of passes beyond that


class _Work(NamedTuple):
    """What has been noted, in the order in which it is done."""

    source: Any  # a decoded Pillow picture, the bytes of a JPEG file, or an array of pixels
    source_size: tuple[int, int]
    box: Box
    size: tuple[int, int]  # to which the box is resized
    reach: int  # of the filter, or 0 if there is no resize
    window: Box  # the part of the resized box that is kept
    is_mirrored: bool = False
    colours: tuple[tuple[str, float], ...] = ()


def _whole(source: Any, size: tuple[int, int]) -> _Work:
    return _Work(source, size, (0, 0, *size), size, 0, (0, 0, *size))


class Photo(Image.Image):
    def __init__(self, library: Library, work: _Work, info: Any) -> None:
        self._library, self._work = library, work
        self._real: Image.Image | None = None
        left, top, right, bottom = work.window
        self._size, self.info = (right - left, bottom - top), info
        self.palette = self.pyaccess = self._exif = None
        self._readonly = 0

    @classmethod
    def of_picture(cls, library: Library, picture: Image.Image) -> "Photo":
        picture.load()
        return cls(library, _whole(picture, picture.size), picture.info)

    @classmethod
    def of_file(cls, library: Library, picture: Any) -> Image.Image:
        """Return what `convert("RGB")` makes of a picture that has just been opened."""
        data = pixels.read_jpeg(library.kernels, picture) if library.decoder else None
        return cls(library, _whole(data, picture.size), picture.info.copy()) if data else picture.convert("RGB")

    # What Pillow's own methods read.

    mode = _mode = "RGB"
    readonly = 0

    @property  # type: ignore[misc]
    def im(self) -> Any:
        return self.real().im

    @property
    def _im(self) -> Any:  # type: ignore[override]
        return self.real().im

    def _new(self, im: Any) -> Image.Image:
        return self.real()._new(im)

    # What is put off.

    @property
    def is_encoded(self) -> bool:
        return type(self._work.source) is bytes

    def _with(self, work: _Work, **changes: Any) -> "Photo":
        return Photo(self._library, work._replace(**changes), self.info.copy())

    def _settled(self) -> _Work:
        """Do what has been noted, as the next step can't be joined to it."""
        return _whole(self.pixels(), self.size)

    def crop(self, box: Any = None) -> Image.Image:
        is_plain = box is not None and all(type(each) is int for each in box)
        if not is_plain or not (0 <= box[0] < box[2] <= self.width and 0 <= box[1] < box[3] <= self.height):
            return self.real().crop(box)
        work = self._settled() if self._work.colours else self._work  # contrast goes by the whole picture
        left, right = (self.width - box[2], self.width - box[0]) if work.is_mirrored else (box[0], box[2])
        x, y = work.window[:2]
        return self._with(work, window=(x + left, y + box[1], x + right, y + box[3]))

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        size, reach = tuple(size), pixels.REACHES.get(resample)
        is_plain = len(size) == 2 and all(type(each) is int and each > 0 for each in size) and self._library.resizes
        if not (is_plain and reach) or box or reducing_gap or self.height > _TALLEST * self.width:
            return self.real().resize(size, resample, box, reducing_gap)
        work = self._work
        work = self._settled() if work.reach or work.is_mirrored or work.colours else work
        return self._with(work, box=work.window, size=size, reach=reach, window=(0, 0, *size))

    def transpose(self, method: Any) -> Image.Image:
        if method != _MIRROR:
            return self.real().transpose(method)
        return self._with(self._work, is_mirrored=not self._work.is_mirrored)

    @property
    def can_recolour(self) -> bool:
        return self._library.recolours

    def recoloured(self, name: str, factor: float) -> "Photo":
        return self._with(self._work, colours=(*self._work.colours, (name, factor)))

    # Doing it.

    def _region(self, box: Box) -> np.ndarray:
        source = self._work.source
        if type(source) is np.ndarray:
            return source[box[1] : box[3], box[0] : box[2]]
        if type(source) is bytes:
            found = pixels.decode_jpeg(self._library.decoder, source, self._work.source_size, box)
            if found is not None:
                return found
            source = Image.open(io.BytesIO(source)).convert("RGB")
        return pixels.from_pillow(source, box)

    def pixels(self) -> np.ndarray:
        work, kernels = self._work, self._library.kernels
        (left, top, right, bottom), window = work.box, work.window
        across = pixels.Axis(kernels, right - left, work.size[0], window[0], window[2], work.reach)
        down = pixels.Axis(kernels, bottom - top, work.size[1], window[1], window[3], work.reach)
        found = self._region((left + across.start, top + down.start, left + across.stop, top + down.stop))
        if pixels.begins_with_height((right - left, bottom - top), work.size):
            found = across.across(down.down(found), is_reversed=work.is_mirrored)
        else:
            found = down.down(across.across(found, is_reversed=work.is_mirrored))
        found = found.copy() if work.colours and found.base is not None else found
        for name, factor in work.colours:
            pixels.recolour(kernels, found, name, factor)
        return found

    def look_up(self, table: np.ndarray, out: np.ndarray) -> None:
        pixels.look_up(self._library.kernels, self.pixels(), table, out)

    def real(self) -> Image.Image:
        """Return the ordinary picture."""
        work = self._work
        if isinstance(work.source, Image.Image) and work[1:] == _whole(None, work.source_size)[1:]:
            return work.source if work.source.info is self.info else work.source.copy()
        if self._real is None:
            self._real = pixels.to_pillow(self.pixels())
            self._real.info = self.info
        return self._real


# Compare the kernels and the decoder with the Pillow that is installed, on a few generated pictures.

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
    library.decoder = pixels.find_decoder()
    if library.decoder is None:
        library.remark = "Install libjpeg-turbo 3, or the turbojpeg package, for faster JPEGs"
    elif not all(_decodes_alike(library, picture, subsampling=kind) for kind in range(3)) or not _decodes_alike(
        library, picture.convert("L")
    ):
        library.decoder, library.remark = None, "Pillow decodes JPEGs, as libjpeg-turbo gives other pixels"
    if not (library.resizes and library.recolours):
        library.remark = "This version of Pillow resizes or recolours otherwise than the kernels, and does that itself"
    return library
