"""Describe freshly imported modules, for the training process to compare its own with."""

import pickle
import sys
from collections.abc import Iterable
from typing import Any

from surefeed._shipping.process import snapshots


def describe(names: Iterable[str]) -> dict[str, bytes]:
    """The pickled fingerprints of the loaded modules among `names`."""
    found = {}
    for name in names:
        try:
            owners = snapshots.take(sys.modules.get(name)) if snapshots.is_watched(name) else {}
            description: dict[str, Any] = {owner: snapshot.fingerprints for owner, snapshot in owners.items()}
            found[name] = pickle.dumps(description)
        except Exception:  # the training process meets the same fault in its own copy, and reports it
            found[name] = pickle.dumps({})
    return found
