"""What a worker needs to finish a stream's epoch that was saved in format 3."""

import itertools
import re
import zlib
from typing import Any

import numpy as np

from surefeed._base.generator_states import state_check
from surefeed._batches import collate, samples
from surefeed._batches.digests import ReplayCheck
from surefeed._introspection.objects import is_atom

_PART_OF_A_CONCATENATION = re.compile(r".*\.datasets\[\d+\]")
# That format does not say how a worker began. These are tried in turn, until its replay agrees with the saved check.
# Each says whether it shuffled as worker 0 did, and whether its own generators were seeded apart.
STARTS = ((False, False), (True, False), (False, True), (True, True))


def _text_of(part: Any) -> bytes:
    if collate.is_ordinary(part) or (type(part) is np.ndarray and part.dtype.kind in "biuf"):
        flat = part.reshape(-1)
        numbers = flat[:: len(flat) // 32 + 1].tolist()
        return " ".join(f"{number:.3g}" if type(number) is float else str(number) for number in numbers).encode()
    if type(part) is bytes:
        return part
    return ascii(part).encode() if is_atom(part) or isinstance(part, np.generic) else b""


class SavedCheck(ReplayCheck):
    """Computes the check as that format holds it."""

    def _fields_of(self, sample: Any) -> list[int]:
        return [zlib.crc32(_text_of(part)) for _, part in itertools.islice(samples.leaves_of(sample), 16)]

    def _added(self, before: int, field: int) -> int:
        return zlib.crc32(field.to_bytes(4, "little"), before)


def names_of(generators: dict[str, Any], *, with_states: bool = False) -> dict[str, str]:
    """Return the names from which the generators' seeds followed in formats 1 to 3, by path."""
    first: dict[tuple[str, int], str] = {}
    names = {}
    for path, generator in generators.items():
        part, state = _PART_OF_A_CONCATENATION.match(path), state_check(generator)
        names[path] = first.setdefault(
            (part.group() if part else "", state), f"{path} {state}" if with_states else path
        )
    return names
