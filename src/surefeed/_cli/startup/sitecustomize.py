"""Python runs this at start under `surefeed run`. It then gives way to any other `sitecustomize`."""

import contextlib
import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if "SUREFEED_INSTALL" in os.environ and importlib.util.find_spec("surefeed"):  # not another Python's
        importlib.import_module("surefeed._cli.inherit").arm()
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_start()
