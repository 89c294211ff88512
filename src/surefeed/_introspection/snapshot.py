"""Tell which attributes of a dataset have changed, in place or by assignment, and set them in another copy.

A snapshot has one digest for each attribute of the dataset's own objects, and for each global and closure
variable of its code. A library's object, a container or an array counts as one value.
"""

import contextlib
import ctypes
import functools
import gc
import marshal
import mmap
import pickle
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from surefeed._introspection import origins, reach
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import attributes_of, is_atom, slots_of
from surefeed._introspection.records import GENERATORS, is_resource

# Each step says how to get from an object to one of its parts. The first one names a root.
Steps = tuple[tuple[str, Any], ...]
# What looking is taken to cost. These are estimates and no measurements, so the same dataset is always judged alike.
_OBJECT_SECONDS, _BYTE_SECONDS, _RECORD_BYTE_SECONDS = 2e-6, 6e-10, 5e-9
_SAMPLED_RECORDS, _MAX_DEPTH = 16, 100
_METHOD_PARTS = {types.MethodType: ("__self__", "__func__"), staticmethod: ("__func__",), classmethod: ("__func__",)}


class TooLarge(Exception):
    """Looking at all of the dataset would cost more than was allowed."""


def _is_owner(thing: Any) -> bool:
    """Say whether the object's parts are set one by one, so that a worker keeps those that have not changed."""
    kind = type(thing)
    if kind is types.FunctionType or kind in _METHOD_PARTS or kind is property:
        return True
    if issubclass(kind, types.ModuleType):
        return origins.is_own_name(origins.namespace_of(thing).get("__name__"))
    if issubclass(kind, type):
        return origins.is_own_class(thing)
    is_dataset = torch.utils.data.Dataset in kind.__mro__ and kind.__module__.startswith(("torch.", "torchvision."))
    is_own = any(map(origins.is_own_class, kind.__mro__))
    return (is_dataset or is_own) and not issubclass(kind, (dict, list, tuple, set, np.ndarray, torch.Tensor))


def _parts(owner: Any) -> Iterator[tuple[tuple[str, Any], Any]]:
    kind = type(owner)
    if kind is types.FunctionType:
        yield from ((("cell", at), origins.cell_contents(cell)) for at, cell in enumerate(owner.__closure__ or ()))
        if origins.is_own_function(owner):
            facts, home = facts_of(owner.__code__), owner.__globals__
            for name in sorted(facts.globals & home.keys()):
                yield ("global", name), home[name]
                module = origins.namespace_of(home[name]) if _is_owner(home[name]) else {}
                yield from ((("member", (name, each)), module[each]) for each in sorted(facts.names & module.keys()))
    elif kind in _METHOD_PARTS or kind is property:
        yield from ((("attribute", name), getattr(owner, name)) for name in _METHOD_PARTS.get(kind, ("fget",)))
    elif issubclass(kind, type):
        members = vars(owner).copy().items()
        yield from ((("attribute", name), value) for name, value in members if name not in _CLASS_FURNITURE)
        yield from ((("base", at), base) for at, base in enumerate(owner.__bases__))
    elif not issubclass(kind, types.ModuleType):
        yield from ((("attribute", name), value) for name, value in dict(attributes_of(owner)).items())
        for name in slots_of(kind):
            with contextlib.suppress(AttributeError):  # the slot is empty
                yield ("attribute", name), object.__getattribute__(owner, name)
        yield ("class", None), kind


_CLASS_FURNITURE = frozenset("__init__ __dict__ __weakref__ __slotnames__ _abc_impl __annotations__".split())


class Snapshot:
    """Raises TooLarge if it would take more than about `seconds`."""

    def __init__(self, roots: dict[str, Any], seconds: float) -> None:
        self.values: dict[Steps, Any] = {}
        self.digests: dict[Steps, int] = {}
        self._seconds_left = seconds
        self._known: dict[int, tuple[Any, int]] = {}  # it keeps each object, so that no id is used again
        self._owners: list[tuple[Steps, Any]] = []
        for name, root in roots.items():
            self._note((("root", name),), root)
        for steps, owner in self._owners:
            for step, value in _parts(owner):
                self._note((*steps, step), value)

    def _note(self, steps: Steps, value: Any) -> None:
        self.values[steps], self.digests[steps] = value, self._digest(value, steps, 0)

    def _spend(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise TooLarge

    def _digest(self, value: Any, steps: Steps | None, depth: int) -> int:
        """`steps` is None within a value that can be sent only as a whole."""
        if is_atom(value):
            return zlib.crc32(marshal.dumps(value, 2))
        if id(value) not in self._known:
            self._spend(_OBJECT_SECONDS if depth < _MAX_DEPTH else float("inf"))
            self._known[id(value)] = value, id(value)
            if steps and not reach.is_closed(type(value)) and _is_owner(value):
                self._owners.append((steps, value))
            else:
                self._known[id(value)] = value, self._contents(value, steps, depth + 1)
        return self._known[id(value)][1]

    def _contents(self, value: Any, steps: Steps | None, depth: int) -> int:
        kind = type(value)
        if issubclass(kind, GENERATORS):
            return _state_digest(value)
        if issubclass(kind, (type, types.BuiltinFunctionType)) or reach.is_closed(kind) or is_resource(kind):
            return id(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value, depth)
        if issubclass(kind, np.ndarray):
            return self._array(value, depth)
        if kind in (list, tuple, dict, set, frozenset):
            return self._container(value, steps, depth)
        parts = [part for _, part in _parts(value)] if kind is types.FunctionType else gc.get_referents(value)
        attributes = attributes_of(value)
        if attributes and type(attributes) is dict:  # until they are asked for, they may not be in a dict
            parts = [attributes, *(part for part in gc.get_referents(value) if part is not attributes)]
        return hash((id(value), *(self._digest(part, None, depth) for part in parts)))

    def _container(self, value: Any, steps: Steps | None, depth: int) -> int:
        pairs = value.items() if type(value) is dict else enumerate(value)
        if len(value) > _SAMPLED_RECORDS:
            with contextlib.suppress(ValueError):  # it holds more than plain data
                first = marshal.dumps([pair for pair, _ in zip(pairs, range(_SAMPLED_RECORDS))], 2)
                self._spend(len(value) / _SAMPLED_RECORDS * len(first) * _RECORD_BYTE_SECONDS)
                return zlib.crc32(marshal.dumps(value, 2))
        if len(value) * _OBJECT_SECONDS > self._seconds_left:
            raise TooLarge
        digests: list[int] = []
        for key, item in list(value.items() if type(value) is dict else enumerate(value)):
            has_place = steps and is_atom(key) and type(value) in (list, tuple, dict)
            inner = (*steps, ("item", key)) if steps and has_place else None
            digests += self._digest(key, None, depth), self._digest(item, inner, depth)
        return hash((type(value), *digests))

    def _tensor(self, tensor: torch.Tensor, depth: int) -> int:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return hash((id(tensor), tensor._version))
        if not tensor.is_cpu or tensor.is_shared():  # workers have the same memory, or none
            return id(tensor)
        self._spend(tensor.nbytes * _BYTE_SECONDS + 2 * _OBJECT_SECONDS)
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach().resolve_conj().resolve_neg()
        data = plain.contiguous()
        size, address = data.nbytes, data.data_ptr()
        return hash((tensor.shape, tensor.dtype, size and zlib.crc32((ctypes.c_char * size).from_address(address))))

    def _array(self, array: np.ndarray, depth: int) -> int:
        root: Any = array
        while isinstance(root, (np.ndarray, memoryview)):
            root = root.obj if isinstance(root, memoryview) else root.base
        is_shared = isinstance(root, mmap.mmap) and getattr(array, "mode", "") != "c"
        if is_shared or type(root) is bytes or (isinstance(root, torch.Tensor) and root.is_shared()):
            return id(array)
        if array.dtype.hasobject:
            self._spend(array.size * _RECORD_BYTE_SECONDS)
            return self._digest(array.tolist(), None, depth)
        self._spend(array.nbytes * _BYTE_SECONDS)
        plain = np.asarray(array)
        data = np.ascontiguousarray(plain.T if plain.flags.f_contiguous else plain).reshape(-1).view(np.uint8)
        return hash((array.shape, array.dtype, zlib.crc32(data.data), self._digest(attributes_of(array), None, depth)))

    def changes_since(self, earlier: "Snapshot") -> dict[Steps, Any] | None:
        """Return the new value of each part that has changed, or None if one was removed."""
        changed: dict[Steps, Any] = {}

        def is_within_changed(steps: Steps) -> bool:
            return any(steps[:length] in changed for length in range(1, len(steps)))

        for steps, digest in self.digests.items():
            if digest != earlier.digests.get(steps) and not is_within_changed(steps):
                changed[steps] = self.values[steps]
        removed = earlier.digests.keys() - self.digests.keys()
        return changed if all(map(is_within_changed, removed)) else None


def _state_digest(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().data)
    return id(generator) if isinstance(generator, random.SystemRandom) else zlib.crc32(pickle.dumps(generator))


def _follow(thing: Any, step: tuple[str, Any]) -> Any:
    kind, key = step
    if kind in ("root", "item"):
        return thing[key]
    if kind == "attribute":
        return vars(thing)[key] if isinstance(thing, type) else object.__getattribute__(thing, key)
    if kind == "cell":
        return thing.__closure__[key].cell_contents
    if kind == "global":
        return thing.__globals__[key]
    if kind == "member":
        return getattr(thing.__globals__[key[0]], key[1])
    return thing.__bases__[key] if kind == "base" else type(thing)


def put(roots: dict[str, Any], steps: Steps, value: Any) -> None:
    """Set one part in this process's copy of the dataset. Raises if that copy has no such place."""
    owner: Any = functools.reduce(_follow, steps[:-1], roots)
    kind, key = steps[-1]
    if kind == "attribute":
        (type if isinstance(owner, type) else object).__setattr__(owner, key, value)  # type: ignore[call-arg]
    elif kind == "cell":
        owner.__closure__[key].cell_contents = value
    elif kind == "global":
        owner.__globals__[key] = value
    elif kind == "member":
        setattr(owner.__globals__[key[0]], key[1], value)
    else:
        raise LookupError(f"a {kind} can't be replaced")
