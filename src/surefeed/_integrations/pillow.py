"""Pillow: registered formats, and pictures whose copy would lose frames."""

import sys
from collections.abc import Collection
from typing import Any

from surefeed._base.integrations import Integration
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    whole_tables = tuple(f"PIL.Image:{name}" for name in ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS"))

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
