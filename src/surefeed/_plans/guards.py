"""What a plan takes for granted. It is checked before each batch, in a few microseconds."""

import enum
import functools
import operator
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from surefeed._objects import origins
from surefeed._objects.parts import is_atom
from surefeed._objects.reach import functions_in

MISSING = object()
_MOST_NUMBERS = 64  # in a tensor that a transform holds
# The code that may stand in the namespace of a library whose behaviour a plan copies, beside that library's own.
_TRUSTED = ("torch", "torchvision", "PIL", "numpy", "typing_extensions")


_OF_TRANSFORMS = ("torchvision.transforms.", "timm.data.")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class NotPlain(Exception):
    """An object holds more than plain settings."""


class Guards:
    def __init__(self) -> None:
        self._same: dict[tuple[Any, ...], tuple[Callable[[], Any], Any]] = {}  # each is noted only once
        self._equal: list[tuple[Callable[..., Any], tuple[Any, ...], Any]] = []
        self._namespaces: set[int] = set()

    def same(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Return `read(*arguments)`, which must go on giving that very object."""
        owner = getattr(read, "__self__", None)
        key = (id(read) if owner is None else (id(owner), read.__name__), *map(id, arguments))
        self._same[key] = functools.partial(read, *arguments), (value := read(*arguments))
        return value

    def equal(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Return `read(*arguments)`, which must go on giving an equal value."""
        self._equal.append((read, arguments, value := read(*arguments)))
        return value

    def unchanged(self, thing: Any, copy: Any) -> None:
        self._equal.append((operator.eq, (thing, copy), True))

    def hold(self) -> bool:
        try:
            for bound, value in self._same.values():
                if bound() is not value:
                    return False
            for read, arguments, value in self._equal:
                if read(*arguments) != value:
                    return False
        except Exception:  # what could be read and compared before has gone, or has become something else
            return False
        return True

    def has_plain_settings(self, thing: Any, but: str = "") -> bool:
        """Say whether the object's attributes but one are plain data, and so no hook or patch. They are guarded."""
        try:
            copy = {name: value if name == but else self._copy_of(value) for name, value in vars(thing).items()}
            self._equal.append((vars, (thing,), copy))
        except NotPlain:
            return False
        self.same(type, thing)
        return True

    def _copy_of(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._copy_of(item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(map(self._copy_of, value))
        if type(value) is torch.Tensor and value.is_cpu and value.numel() <= _MOST_NUMBERS and not value.requires_grad:
            self.equal(value.tolist)
        elif type(value) is types.FunctionType:
            if not value.__code__.co_filename.startswith(_folders("timm")) or value.__closure__:
                raise NotPlain
        elif type(value).__module__.startswith(_OF_TRANSFORMS) and not isinstance(value, enum.Enum):
            if (
                type(value).__name__ == "Lambda"
                or not self.is_unpatched(type(value))
                or not self.has_plain_settings(value)
            ):
                raise NotPlain
        elif value is not object and not is_atom(value) and not isinstance(value, (enum.Enum, torch.dtype)):
            raise NotPlain
        return value

    def is_unpatched(self, owner: Any) -> bool:
        """Say whether a library's module or class holds only that library's code. It is guarded either way."""
        namespace = dict(vars(owner))
        if id(owner) not in self._namespaces:
            self._namespaces.add(id(owner))
            self.unchanged(vars(owner), namespace)
        home = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
        folders = _folders(home.partition(".")[0])
        return all(_is_stock(name, value, folders) for name, value in namespace.items() if _is_code(value))


def _folders(package: str) -> tuple[str, ...]:
    return _folders_of(*filter(sys.modules.__contains__, (package, *_TRUSTED)))


@functools.cache
def _folders_of(*packages: str) -> tuple[str, ...]:
    modules = [sys.modules[name] for name in packages]
    paths = [path for module in modules if (path := getattr(module, "__file__", None))]
    return tuple(os.path.dirname(path) + os.sep if path.endswith("__init__.py") else path for path in paths)


def _is_pythons(path: str) -> bool:
    return path.startswith("<") or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)


def is_stock_function(function: Any, module: str) -> bool:
    """Say whether a function that stands in a library's module is compiled, or was written in that library."""
    package = module.partition(".")[0]
    if type(function) is not types.FunctionType:
        home = type(function).__module__ if not isinstance(function, type) else function.__module__
        return home.partition(".")[0] in ("builtins", "_io", package, *_TRUSTED)
    path = function.__code__.co_filename
    return path.startswith(_folders(package)) or (_is_pythons(path) and not origins.is_own_function(function))


def _is_code(value: Any) -> bool:
    return callable(value) or type(value) in (staticmethod, classmethod, property)


def _is_stock(name: str, value: Any, folders: tuple[str, ...]) -> bool:
    """Say whether a value is the library's own.

    A function of the library's that stands under another's name, as after `F.hflip = F.vflip`, is a patch too.
    """
    functions = functions_in(value)
    for function in functions:
        if function.__code__.co_filename.startswith(folders):
            sibling = function.__globals__.get(function.__name__)
            if function.__name__ != name and sibling is function and function.__globals__.get(name) is function:
                return name.startswith("_") or function.__name__.startswith("_") or name in _ALIASES
        elif origins.is_own_function(function) or not _is_pythons(function.__code__.co_filename):
            return False
    if functions or isinstance(value, type):
        return not (isinstance(value, type) and origins.is_own_class(value))
    return type(value).__module__ in ("builtins", "typing", "types", "collections.abc", "typing_extensions") or (
        type(value).__name__ == "_lru_cache_wrapper"
    )


_ALIASES = frozenset(("hflip", "vflip", "elastic_transform", "get_image_num_channels", "to_grayscale"))
