"""The environment through which `surefeed run` gives its flags to a script and to all that it starts."""

import json
import os
from typing import Any

from surefeed._base import system

VARIABLE = "SUREFEED_INSTALL"
SUMMARY = "SUREFEED_SUMMARY"  # whether each loader gets a line at the end


_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def with_flags(given: dict[str, Any]) -> dict[str, str]:
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = os.pathsep.join(dict.fromkeys([_STARTUP, *folders]))
    secret = {"PYTHONHASHSEED": system.new_hash_seed()}  # one that workers can share
    return {**secret, **os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(flags() | given)}


def flags() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE) or "{}"))
