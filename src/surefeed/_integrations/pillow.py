"""Pillow: registered formats, and pictures whose copy would lose frames."""

import importlib
import pickle
import sys
from collections.abc import Collection
from typing import Any

from surefeed._base.integrations import Integration, is_instance
from surefeed._pickling import direct
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    whole_tables = tuple(f"PIL.Image:{name}" for name in ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS"))

    def reduce_for_cache(self, thing: Any) -> Any:
        if not is_instance(thing, "PIL.Image", "Image"):
            return None
        if getattr(thing, "format", None) != "MPO" and getattr(thing, "is_animated", False):
            raise TypeError("A cached picture would keep only one of its frames. Return a list of the frames.")
        pixels = pickle.PickleBuffer(thing.tobytes())
        palette = thing.palette and (thing.getpalette(thing.palette.mode), thing.palette.mode)
        return (
            _picture,
            (thing.mode, thing.size, pixels, palette),
            {"info": thing.info, "format": thing.format},
            None,
            None,
            direct.put_attributes,
        )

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


def _picture(mode: str, size: tuple[int, int], pixels: Any, palette: tuple[list[int], str] | None) -> Any:
    picture = importlib.import_module("PIL.Image").new(mode, size, None)
    if 0 not in size:
        picture.frombytes(pixels)
    if palette:
        picture.putpalette(*palette)
    return picture
