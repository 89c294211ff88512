"""Tell which of a dataset's variables have changed, by assignment or in place.

The variables are the attributes of the user's own objects, of torch's datasets and of transforms, and the globals
and closure variables of the user's code. Any other object, and any container or array, counts as one value.
A value's contents are the identities of the objects inside it, and a hash of each array's bytes.
"""

import array
import dataclasses
import gc
import itertools
import mmap
import operator
import os
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from surefeed._base import torch_internals
from surefeed._base.seeds import GENERATORS, global_generators, state_check
from surefeed._objects import origins, parts, reach
from surefeed._objects.parts import CONTAINERS, attributes_of, is_atom
from surefeed._objects.reach import Variable

# What looking is taken to cost. These are estimates and no measurements, so the same dataset is always judged alike.
_PART_SECONDS, _ARRAY_SECONDS, _BYTE_SECONDS = 1e-7, 2e-6, 1e-10
LOOK_SECONDS = 0.04
_MOST_PARTS = 4_000_000  # of one value, whatever the time, as each takes memory
# Of a value that is too large, this many evenly spaced objects of each level count, and blocks of each array.
_SAMPLED, _BLOCK_BYTES, _SAMPLED_LEVELS = 256, 1024, 16
_MOST_OBJECTS, _ITEMS = 1000, 128
_ARRAYS = (np.ndarray, torch.Tensor, bytearray, array.array)
_CLASS_FURNITURE = frozenset("__dict__ __weakref__ __slotnames__ _abc_impl __annotations__".split())


class _Contents(NamedTuple):
    parts: list[Any]  # they are kept, so that no identity is used again
    hashes: list[Any]

    def is_same(self, other: "_Contents") -> bool:
        has_same_shape = len(self.parts) == len(other.parts) and self.hashes == other.hashes
        return has_same_shape and all(map(operator.is_, self.parts, other.parts))


@dataclasses.dataclass
class _Entry:
    variable: Variable
    sampled: _Contents
    whole: _Contents | None  # None if the value is too large


def _within(variables: Collection[str], paths: Collection[str]) -> set[str]:
    """Return those of the paths that name one of these variables, or something inside its value."""
    starts = tuple(variable + step for variable in variables for step in ".[")
    return {path for path in paths if f"{path}.".startswith(starts)}


def _has_variables(thing: Any) -> bool:
    """Say whether the object's attributes are compared, and sent, one by one."""
    kind = type(thing)
    if parts.is_class_or_function(thing):
        return True
    if issubclass(kind, (*CONTAINERS, *_ARRAYS, types.MethodType)) or reach.is_closed(kind):
        return False
    package = str(kind.__module__).partition(".")[0]
    is_dataset = torch.utils.data.Dataset in kind.__mro__ and package in ("torch", "torchvision")
    is_transform = callable(thing) and type(kind.__call__) is types.FunctionType
    return is_dataset or (is_transform and package != "surefeed") or any(map(origins.is_own_class, kind.__mro__))


def _memory_of(thing: Any) -> np.ndarray | None:
    """Return the bytes of an array or a tensor, or None if workers have the same memory or it can't change."""
    if isinstance(thing, torch.Tensor):
        if thing.layout != torch.strided or thing.is_nested or not thing.is_cpu or thing.is_shared():
            return None
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(thing.untyped_storage()).numpy()
        start = thing.storage_offset() * thing.element_size()
        return memory[start : start + thing.nbytes] if thing.is_contiguous() else memory
    if not isinstance(thing, np.ndarray):
        return np.frombuffer(thing, np.uint8)
    root: Any = thing
    compact = None
    while root is not None and not isinstance(root, (mmap.mmap, bytes, torch.Tensor)):
        if compact is None and isinstance(root, np.ndarray) and (root.flags.c_contiguous or root.flags.f_contiguous):
            compact = root
        root = root.obj if isinstance(root, memoryview) else getattr(root, "base", None)
    is_shared = isinstance(root, mmap.mmap) and getattr(thing, "mode", "") != "c"
    if is_shared or type(root) is bytes or (isinstance(root, torch.Tensor) and root.is_shared()):
        return None
    if compact is None and isinstance(root, torch.Tensor):
        return _memory_of(root)
    return np.asarray(thing if compact is None else compact).ravel("K").view(np.uint8)


def _holds_objects(thing: Any) -> bool:
    return isinstance(thing, np.ndarray) and thing.dtype.hasobject


def _thinned(things: Any) -> Sequence[Any]:
    return things if len(things) <= _SAMPLED else [*things[:: len(things) // _SAMPLED + 1], things[-1]]


class _Reader:
    """Reads the contents of one value: all of them within some seconds, or with None a sample of them."""

    def __init__(self, owners: Collection[int], seconds: float | None) -> None:
        self._levels = parts.Levels(reach.is_closed, owners)
        self._seconds = seconds
        self.spent = 0.0
        self.is_whole = True

    def read(self, value: Any) -> _Contents:
        contents = _Contents([], [])
        level: Sequence[Any] = [value]
        for depth in itertools.count():
            kinds = set(map(type, level))
            arrays = list(parts.of_kinds(level, {kind for kind in kinds if issubclass(kind, _ARRAYS)}))
            arrays += [each._mask for each in arrays if type(getattr(each, "_mask", None)) is np.ndarray]  # of numpy.ma
            generators = parts.of_kinds(level, {kind for kind in kinds if issubclass(kind, GENERATORS)})
            contents.hashes.extend(state_check(each) for each in generators if each not in global_generators().values())
            contents.hashes.extend(self._hash(each) for each in arrays if not _holds_objects(each))
            holders = self._levels.holders_in(level, kinds)
            level = self._open(holders, [*filter(_holds_objects, arrays)], contents)
            contents.parts.extend(level)
            if not level:
                break
            if len(contents.parts) > _MOST_PARTS or (self._seconds is None and depth == _SAMPLED_LEVELS):
                self.is_whole = False
                break
        return contents

    def _can_spend(self, seconds: float) -> bool:
        if self._seconds is not None and self.is_whole and self.spent + seconds <= self._seconds:
            self.spent += seconds
        else:
            self.is_whole = False
        return self.is_whole

    def _open(self, holders: list[Any], object_arrays: list[np.ndarray], contents: _Contents) -> Sequence[Any]:
        """Return the next level."""
        count = sum(map(len, parts.of_kinds(holders, CONTAINERS))) + sum(each.size for each in object_arrays)
        contents.hashes.append(count)
        if self._seconds is not None:
            if not self._can_spend((count + 4 * len(holders)) * _PART_SECONDS):
                return []
            return gc.get_referents(*holders, *(each.ravel().tolist() for each in object_arrays))
        if not object_arrays and count <= _SAMPLED:
            level = gc.get_referents(*holders)
            self.is_whole = self.is_whole and len(level) <= _SAMPLED
            return _thinned(level)
        self.is_whole = False
        sequences = [*parts.of_kinds(holders, (list, tuple)), *(each.ravel() for each in object_arrays)]
        others = [each for each in holders if type(each) not in (list, tuple)]
        return _thinned(gc.get_referents(*(list(_thinned(each)) for each in sequences), *others))

    def _hash(self, thing: Any) -> Any:
        memory = _memory_of(thing)
        if memory is None:
            return torch_internals.writes_to(thing) if isinstance(thing, torch.Tensor) and thing.is_sparse else None
        if self._seconds is not None and not self._can_spend(_ARRAY_SECONDS + memory.size * _BYTE_SECONDS):
            return None
        if self._seconds is None and memory.size > _SAMPLED * _BLOCK_BYTES:
            self.is_whole = False
            stretches = memory[: memory.size - memory.size % _SAMPLED].reshape(_SAMPLED, -1)
            memory = np.concatenate([stretches[:, :_BLOCK_BYTES].ravel(), memory[-_BLOCK_BYTES:]])
        return getattr(thing, "shape", None), xxhash.xxh3_64_intdigest(memory.data)


class Snapshot:
    """Every value is sampled. Those that this does not cover are then read whole, as far as `seconds` allow."""

    def __init__(self, roots: dict[str, Any], seconds: float = LOOK_SECONDS) -> None:
        walker = reach.Walk(_ITEMS)
        objects = itertools.islice(walker.objects(roots), _MOST_OBJECTS)
        owners = [(path, thing) for path, thing in objects if _has_variables(thing)]
        self._owners = {id(thing): thing for _, thing in owners}
        self._owners_by_path = dict(owners)
        self._entries: dict[str, _Entry] = {}
        self.seconds = seconds
        found = [Variable(path, root, roots, path) for path, root in roots.items()]
        found += [each for path, owner in owners for each in walker.variables_of(owner, path)]
        for variable in found:
            if variable.name not in _CLASS_FURNITURE:
                self._entries[variable.path] = self._sampled(variable)
        for entry in self._entries.values():
            if entry.whole is None and seconds > 0:
                reader = _Reader(self._owners, seconds)
                contents = reader.read(entry.variable.value)
                entry.whole, seconds = contents if reader.is_whole else None, seconds - reader.spent

    def _sampled(self, variable: Variable) -> _Entry:
        if is_atom(variable.value) or id(variable.value) in self._owners:
            return _Entry(variable, _Contents([], []), _Contents([], []))
        reader = _Reader(self._owners, None)
        contents = reader.read(variable.value)
        return _Entry(variable, contents, contents if reader.is_whole else None)

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def variable(self, path: str) -> Variable:
        return self._entries[path].variable

    def place_of(self, path: str) -> Variable | None:
        """Return the variable at this path, or else a new attribute of the object before its last dot."""
        if path in self:
            return self.variable(path)
        before, _, name = path.rpartition(".")
        owner = self._owners_by_path.get(before)
        return None if owner is None or parts.is_class_or_function(owner) else Variable(path, None, owner, name)

    def shares_objects(self, paths: Collection[str]) -> bool:
        """Say whether these variables hold an object that another one holds too. A copy would part the two."""
        inside: set[int] = set()
        outside: set[int] = set()
        own_paths = _within(paths, self._entries)
        for path, entry in self._entries.items():
            held = map(id, (entry.variable.value, *entry.sampled.parts))
            (inside if path in own_paths else outside).update(self._owners.keys() & held)
        return not all(parts.is_class_or_function(self._owners[key]) for key in inside & outside)

    def is_assigned_since(self, earlier: "Snapshot", path: str) -> bool:
        """Say whether the variable has been made, removed, or given another value."""
        if path not in self or path not in earlier:
            return (path in self) != (path in earlier)
        now, before = self.variable(path).value, earlier.variable(path).value
        return now is not before and not (is_atom(now) and type(now) is type(before) and now == before)

    def is_changed_since(self, earlier: "Snapshot", path: str) -> bool:
        if self.is_assigned_since(earlier, path) or path not in self:
            return self.is_assigned_since(earlier, path)
        now, before = self._entries[path], earlier._entries[path]
        if now.whole and before.whole:
            return not now.whole.is_same(before.whole)
        return not now.sampled.is_same(before.sampled)

    def _holders(self) -> set[int]:
        """Return the ids of all that holds variables, or would: an object may have no attribute of its own yet."""
        attributes = [each for each in map(attributes_of, self._owners.values()) if type(each) is dict]
        return {*self._owners, *map(id, attributes), *(id(entry.variable.holder) for entry in self._entries.values())}

    def changes_since(self, earlier: "Snapshot") -> list[str]:
        """Return the paths of the variables that have changed, without those inside a value that has."""
        changed: list[str] = []
        holders = earlier._holders()
        for path, entry in self._entries.items():
            is_of_new_object = path not in earlier and id(entry.variable.holder) not in holders
            is_elsewhere = path in earlier and entry.variable.holder is not earlier.variable(path).holder
            if "." in path and (is_of_new_object or is_elsewhere):
                continue
            if self.is_changed_since(earlier, path):
                changed.append(path)
        living = self._holders()
        gone = earlier._entries.keys() - self._entries.keys()
        return changed + sorted(path for path in gone if id(earlier.variable(path).holder) in living)

    def take_over(self, later: "Snapshot", paths: Collection[str]) -> None:
        """Count these variables, and those inside their values, as they are in the later snapshot."""
        taken = _within(paths, later._entries)
        self._entries |= {path: entry for path, entry in later._entries.items() if path in taken}


# The settings of the process that loading may depend on. No environment variable can have "=" in its name.
#
# The working folder is left out, as a program that leaves it may count on its workers' relative paths.


def process_settings() -> dict[str, Any]:
    return {**os.environ, "=dtype": torch.get_default_dtype()}


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (old.get(name), new.get(name)) for name, _ in old.items() ^ new.items()}


def take_settings(changed: dict[str, tuple[Any, Any]]) -> None:
    """Make these changes in a worker, but for settings that it has changed itself."""
    own = process_settings()
    for name, (old, new) in changed.items():
        if name in own and own[name] != old:
            continue
        if name == "=dtype":
            torch.set_default_dtype(new)
        elif new is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = new
