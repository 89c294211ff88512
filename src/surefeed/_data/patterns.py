"""Glob patterns as users type them."""

import glob
import os


def local_matches(pattern: str) -> list[str]:
    """Return the paths that match, in no order. Folders that exist are taken as they are, brackets and all."""
    folder = pattern
    while folder and not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
