"""Pillow: registered formats, pictures whose copy would lose frames, and what the fast path knows."""

import importlib
import pickle
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from surefeed._base.integrations import Integration, is_instance
from surefeed._fastpath import table
from surefeed._pickling import direct
from surefeed._shipping.steps import Unshippable

table.functions("PIL.Image", "open", reads_file=True)
table.functions("PIL.Image", "fromarray")
table.functions("PIL.Image", "new merge blend", is_new="always")
table.functions("PIL.ImageOps", "exif_transpose expand fit flip grayscale invert mirror pad")
table.methods(
    "PIL.Image", "Image", "convert copy crop getchannel reduce resize rotate split transpose", is_new="always"
)
table.methods("PIL.Image", "Image", "size width height mode", is_attribute=True)
# A picture is decoded when it is first used, so these two must keep their turn.
table.methods("PIL.Image", "Image", "__enter__ __exit__ close load", reads_file=True)


class Support(Integration):
    whole_tables = tuple(f"PIL.Image:{name}" for name in ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS"))

    def reduce_for_cache(self, thing: Any) -> Any:
        if not is_instance(thing, "PIL.Image", "Image"):
            return None
        if getattr(thing, "format", None) != "MPO" and getattr(thing, "is_animated", False):
            raise TypeError("A cached picture would keep only one of its frames. Return a list of the frames.")
        if hasattr(thing, "tag_v2"):
            thing.getexif()  # a TIFF reads it from the file, which decoding closes
        pixels = pickle.PickleBuffer(thing.tobytes())
        palette = thing.palette and (thing.getpalette(thing.palette.mode), thing.palette.mode)
        arguments = type(thing), thing.mode, thing.size, pixels, palette
        return _picture, arguments, _attributes(thing), None, None, direct.put_attributes

    def check_copy(self, thing: Any, names: Collection[str]) -> None:
        if not _READS_FRAMES.isdisjoint(names):
            _refuse_if_animated(thing)


_READS_FRAMES = frozenset(("seek", "n_frames", "Iterator", "all_frames"))


def _refuse_if_animated(thing: Any) -> None:
    pillow = sys.modules.get("PIL.ImageFile")
    if pillow and issubclass(type(thing), pillow.ImageFile):
        try:
            animated = getattr(thing, "is_animated", False)
        except (OSError, ValueError):  # it is closed
            return
        if animated:
            raise Unshippable(thing, "a picture with several frames, of which a copy keeps one; open it on first use")


# What a decoded picture no longer needs, or gets from its pixels.
_OF_THE_DECODER = frozenset("fp _fp im _im palette map png pyaccess readonly _exclusive_fp _exif _decoder".split())


def _attributes(picture: Any) -> dict[str, Any]:
    """Return what the picture knows beside its pixels: its tags, its file's name, a JPEG's tables."""
    kept = {name: value for name, value in vars(picture).items() if name not in _OF_THE_DECODER}
    if hasattr(picture, "tag_v2") or vars(picture).get("_exif"):  # else it is read from `info` on demand
        kept["_exif"] = _Exif(picture.getexif().tobytes())
    return kept


class _Exif(NamedTuple):
    data: bytes

    def __reduce__(self) -> Any:
        return _exif, (self.data,)


def _exif(data: bytes) -> Any:
    exif = importlib.import_module("PIL.Image").Exif()
    exif.load(data)
    exif._loaded = True
    return exif


def _picture(kind: type, mode: str, size: tuple[int, int], pixels: Any, palette: tuple[list[int], str] | None) -> Any:
    picture = importlib.import_module("PIL.Image").new(mode, size, None)
    if 0 not in size:
        picture.frombytes(pixels)
    if palette:
        picture.putpalette(*palette)
    if kind is not type(picture):  # the class of its format, as a picture is whose file has been closed
        picture.__class__ = kind
        vars(picture).update(fp=None, _fp=None, png=None, map=None, _exclusive_fp=False)
    return picture
