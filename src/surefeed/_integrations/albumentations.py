"""Albumentations: each transform and each composition holds two generators of its own."""

from collections.abc import Iterator
from typing import Any

from surefeed._base.integrations import Integration, is_instance


class Support(Integration):
    def augmenting_generators(self, things: list[Any]) -> Iterator[Any]:
        for thing in things:
            if is_instance(thing, "albumentations", "BasicTransform") or is_instance(
                thing, "albumentations", "BaseCompose"
            ):
                yield from vars(thing).values()
