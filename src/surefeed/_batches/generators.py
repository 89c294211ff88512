"""Random generators that a dataset, a transform, a class or a library holds."""

import itertools
import random
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from surefeed._base import integrations, seeds
from surefeed._base.seeds import GENERATORS, global_generators, state_check
from surefeed._objects import origins
from surefeed._objects.parts import is_class_or_function
from surefeed._objects.reach import Reached

_SEEDED_BY_US = frozenset((*sys.stdlib_module_names, "numpy", "torch", "surefeed"))
_MOST_CHECKS = 2000  # of generators that wait for their first draw; each takes some microseconds
_found_in_libraries: "weakref.WeakKeyDictionary[Reached, list[tuple[str, Any]]]" = weakref.WeakKeyDictionary()


def is_held(thing: Any) -> bool:
    kind = type(thing)
    if not issubclass(kind, GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    shared = global_generators()
    is_global = any(thing is each for each in (*shared.values(), shared["numpy"]._bit_generator))
    return not is_global and (not issubclass(kind, torch.Generator) or thing.device.type == "cpu")


def _home(thing: Any) -> str:
    """Return the package that a module, a function, a class or an object's class comes from."""
    if issubclass(type(thing), types.ModuleType):
        module = origins.namespace_of(thing).get("__name__")
    else:
        module = (thing if is_class_or_function(thing) else type(thing)).__module__
    return str(module).partition(".")[0]


def packages_reached(reached: Reached) -> set[str]:
    """Return the installed packages whose code or objects the dataset reaches, but for NumPy and torch."""
    code = reached.of_kind((types.ModuleType, type, types.FunctionType))
    packages = {_home(thing) for _, thing in (*code, *reached.first_of_each_class)} - _SEEDED_BY_US
    return {name for name in packages if not origins.is_own_name(name)}


def _of_libraries(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of libraries' classes and modules, into which the walk does not go."""
    for path, thing in reached.first_of_each_class:
        for base in type(thing).__mro__:
            if _home(base) not in _SEEDED_BY_US:
                yield from ((f"{path}.{name}", value) for name, value in _generators_in(vars(base)))
    packages = packages_reached(reached)
    for name in sorted(name for name in (list(sys.modules) if packages else ()) if name.partition(".")[0] in packages):
        values = origins.namespace_of(sys.modules.get(name))
        yield from ((f"{name}.{attribute}", value) for attribute, value in _generators_in(values))


def _generators_in(namespace: Any) -> list[tuple[str, Any]]:
    values = namespace.copy()
    are_generators = map(issubclass, map(type, values.values()), itertools.repeat(GENERATORS))
    return list(itertools.compress(values.items(), are_generators))


def find_in_libraries(reached: Reached) -> list[tuple[str, Any]]:
    """Return the generators that libraries hold. Call it before a fork, or each worker copies their pages."""
    if reached not in _found_in_libraries:
        _found_in_libraries[reached] = list(_of_libraries(reached))
    return _found_in_libraries[reached]


class Held(NamedTuple):
    """A dataset's generators, by their paths, which are the same in every copy of it."""

    every: dict[str, Any]
    augmenting: set[str]  # those of an augmentation library's transforms, which decide nothing but single samples
    of_libraries: set[str]  # those, and the ones that a library's class or module holds

    def to_seed(self, *, is_stream: bool) -> dict[str, Any]:
        """Return the generators to seed. A stream's own are left alone, as they may decide the workers' shares."""
        return {path: each for path, each in self.every.items() if not is_stream or path in self.augmenting}


def held_generators(reached: Reached) -> Held:
    own = reached.of_kind(GENERATORS)
    found: dict[int, tuple[str, Any]] = {}
    for path, thing in (*own, *find_in_libraries(reached)):
        if is_held(thing):
            found.setdefault(id(thing), (path, thing))
    if not found:
        return Held({}, set(), set())
    things = [thing for _, thing in reached.objects]
    marked = {id(each) for library in integrations.loaded() for each in library.augmenting_generators(things)}
    augmenting = {found[key][0] for key in marked & found.keys()}
    unwalked = {found[key][0] for key in found.keys() - {id(thing) for _, thing in own}}
    return Held(dict(found.values()), augmenting, augmenting | unwalked)


class Apart:
    """Gives one worker's copies of the generators new states, each derived from that generator's own.

    So equal seeds stay in step, and other seeds stay apart. A generator is left as it is until a sample has drawn
    from it, because that sample may build something which all workers must share, such as a split.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[Any, int, bytes]] = []  # a generator, the checksum of its state, and its purpose
        self._checks = 0

    def add(self, generator: Any, purpose: bytes, *, at_once: bool) -> None:
        """`purpose` tells this worker and epoch from every other."""
        if at_once:
            _derive(generator, purpose)
        else:
            self.waiting.append((generator, state_check(generator), purpose))

    def after_sample(self) -> None:
        waiting, self.waiting = self.waiting, []
        self._checks += len(waiting)
        for generator, check, purpose in waiting:
            if self._checks > _MOST_CHECKS or state_check(generator) != check:
                _derive(generator, purpose)
            else:
                self.waiting.append((generator, check, purpose))


def _derive(generator: Any, purpose: bytes) -> None:
    seeds.seed_held([("", generator)], state_check(generator), 0, 0, purpose)
