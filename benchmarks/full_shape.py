"""One epoch over 256,000 clips (21 GB when decoded)."""

import tempfile
from collections.abc import Iterator

from . import clips, measure


def run() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        rate, decodes, _, megabytes = clips.epochs(clips.write(folder, 256_000), 1)
    row = [measure.number(value) for value in (256_000 / rate, rate, decodes, megabytes)]
    yield measure.table("One epoch of 256,000 clips", ["seconds", "clips/s", "decodes a chunk", "memory (MB)"], [row])
