"""MONAI: a random transform draws from `R`, which is its own or that of its base class."""

from collections.abc import Iterator
from typing import Any

from surefeed._base.integrations import Integration, is_instance


class Support(Integration):
    def augmenting_generators(self, things: list[Any]) -> Iterator[Any]:
        for thing in things:
            if is_instance(thing, "monai.transforms", "Randomizable") and callable(thing):
                yield thing.R
