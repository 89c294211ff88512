"""How `surefeed run` reaches a script, and every Python process that the script starts.

The environment carries the flags, and a folder on PYTHONPATH whose `sitecustomize` calls `arm`.
Nothing here imports torch: the script may yet set the variables that torch reads at import.
"""

import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import _system

VARIABLE = "SUREFEED_INSTALL"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

# The doctor sets this. It gets each loader that is about to be iterated.
before_iterating: Callable[[Any], None] | None = None


def environment(given: dict[str, Any]) -> dict[str, str]:
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = os.pathsep.join(dict.fromkeys([_STARTUP, *folders]))
    secret = {"PYTHONHASHSEED": _system.new_hash_seed()}  # one that workers can share
    return {**secret, **os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(flags() | given)}


def flags() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE) or "{}"))


def arm() -> None:
    sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """Waits for the import of torch's loader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        loader = spec.loader

        class Loader:
            def create_module(self, _: Any) -> None:
                return None

            def exec_module(self, module: Any) -> None:
                spec.loader = module.__loader__ = loader
                loader.exec_module(module)
                for method in ("__iter__", "check_worker_number_rationality"):
                    setattr(module.DataLoader, method, _installing(getattr(module.DataLoader, method)))

        spec.loader = Loader()
        return spec


def _installing(method: Any) -> Any:
    """torch is only half imported now, so the engine is installed when a loader is first built or used."""

    @functools.wraps(method)
    def wrapper(loader: Any) -> Any:
        installer = importlib.import_module("surefeed._tools.install")
        if installer.options is None:
            installer.install()
            return getattr(sys.modules[method.__module__].DataLoader, method.__name__)(loader)
        if before_iterating and method.__name__ == "__iter__":
            before_iterating(loader)
        return method(loader)

    return wrapper
