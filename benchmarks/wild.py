"""Datasets as public repositories write them, timed as the tidy recipes are."""

from collections.abc import Iterator

from . import recipes


def run() -> Iterator[str]:
    return recipes.run("wild_datasets")
