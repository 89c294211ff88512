"""How `surefeed run` reaches a script, and every Python process that the script starts.

The environment carries the flags, and a folder on PYTHONPATH whose `sitecustomize` calls `arm`.
Nothing here imports torch: the script may yet set the variables that torch reads at import.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

Hook = Callable[[Any], Any] | None


def arm(before_iterating: Hook = None, once_built: Hook = None) -> None:
    """Install the engine once torch's loader is imported.

    The first hook gets each loader that is about to be iterated, and the second each one that is built.
    """
    sys.meta_path.insert(0, _Watcher(before_iterating, once_built))


class _Watcher:
    """Waits for the import of torch's loader."""

    def __init__(self, before_iterating: Hook, once_built: Hook) -> None:
        self._hooks = before_iterating, once_built

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        loader, (before_iterating, once_built) = spec.loader, self._hooks

        class Loader:
            def create_module(self, _: Any) -> None:
                return None

            def exec_module(self, module: Any) -> None:
                spec.loader = module.__loader__ = loader
                loader.exec_module(module)
                kind = module.DataLoader
                kind.__iter__ = _installing(kind.__iter__, before_iterating)
                kind.check_worker_number_rationality = _installing(kind.check_worker_number_rationality, once_built)
                module._MultiProcessingDataLoaderIter.__new__ = _installing_for_iterator

        spec.loader = Loader()
        return spec


def _installing(method: Any, before: Hook) -> Any:
    """Wrap a loader's method so that its first call installs the engine, as torch is only half imported now."""

    @functools.wraps(method)
    def wrapper(loader: Any) -> Any:
        from surefeed._cli import install

        if not install.installation.is_active:
            install.install()
            return getattr(sys.modules[method.__module__].DataLoader, method.__name__)(loader)
        if before:
            before(loader)
        return method(loader)

    return wrapper


def _installing_for_iterator(kind: Any, *arguments: Any, **keywords: Any) -> Any:
    """Install the engine for a program that builds one of torch's iterators, and no loader."""
    from surefeed._cli import install

    install.install()
    return kind.__new__(kind, *arguments, **keywords)
