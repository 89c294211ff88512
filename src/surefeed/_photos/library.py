"""Hand out the kernels, once they are compiled and have been compared with Pillow. Nobody ever waits for them."""

import dataclasses
import importlib
import importlib.util
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from surefeed._photos import machine_code

IN_USE = "Compiled kernels work on its pictures"
_LOOK_AGAIN_SECONDS = 1.0


@dataclasses.dataclass
class Library:
    """What this process has of them. Each step that has given other pixels than Pillow's is turned off."""

    kernels: Any = None
    decoder: Any = None
    resizes: bool = True
    recolours: bool = True
    remark: str = ""  # on what is missing
    is_wanted: bool = False  # workers have used them, and their successors would inherit them from this process
    file: Path | None = None
    next_look: float = 0.0


_library = Library()


def _load(library: Library) -> Any:
    """Return the kernels; or None if they may yet come; or a text that says why they won't."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "The kernels for pictures need Linux on x86-64"
    if not importlib.util.find_spec("numba") or not importlib.util.find_spec("llvmlite"):
        return "Install numba for faster pictures"
    if os.environ.get("NUMBA_BOUNDSCHECK") == "1":
        return machine_code.compiled_here()
    is_first_look, library.file = library.file is None, library.file or machine_code.cache_file(np.__version__)
    if library.file is None:
        return "Set XDG_CACHE_HOME to a folder of your own for faster pictures"
    try:
        found = machine_code.load(library.file)
    except FileNotFoundError:
        if is_first_look:
            machine_code.start_compiling(library.file)
        return None
    return f"Install a numba that fits your NumPy for faster pictures ({found})" if type(found) is str else found


def get() -> Library | None:
    library = _library
    if library.kernels is None and time.monotonic() >= library.next_look:
        library.next_look = float("inf")  # other threads go on with Pillow meanwhile
        try:
            found = _load(library)
            if found is not None and type(found) is not str:
                found = importlib.import_module("surefeed._photos.check").checked(Library(found))
        except Exception as error:  # Pillow gives the same pixels, and the summary has the cause
            found = f"The kernels for pictures can't be loaded ({type(error).__name__}: {error})"
        if found is None:
            library.remark = "The kernels for pictures are being compiled"
            library.next_look = time.monotonic() + _LOOK_AGAIN_SECONDS
        elif type(found) is str:
            library.remark = found
        else:
            library.decoder, library.resizes, library.recolours = found.decoder, found.resizes, found.recolours
            library.remark, library.kernels = found.remark, found.kernels
    return library if library.kernels else None


def summary() -> str:
    return "".join(f". {each}" for each in (_library.kernels and IN_USE, _library.remark) if each)


def note_summary(text: str) -> None:
    """A worker has said this about its plan."""
    _library.is_wanted |= IN_USE in text


def load_for_workers() -> None:
    if _library.is_wanted:
        get()
