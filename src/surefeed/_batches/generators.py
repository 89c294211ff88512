"""Random generators that a dataset, a transform, a class or a library holds."""

import random
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from surefeed._batches import seeds
from surefeed._introspection import habits, origins, reach
from surefeed._introspection.bytecode import facts_of, functions_in
from surefeed._introspection.flow import is_generator
from surefeed._introspection.reach import Reached

_SEEDED_BY_US = frozenset((*sys.stdlib_module_names, "numpy", "torch", "surefeed"))
_PART_OF_A_CONCATENATION = re.compile(r".*\.datasets\[\d+\]")


def _is_held(thing: Any) -> bool:
    kind = type(thing)
    if not issubclass(kind, seeds.GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    is_global = any(thing is each for each in seeds.global_generators().values())
    return not is_global and (not issubclass(kind, torch.Generator) or thing.device.type == "cpu")


def _home(thing: Any) -> str:
    """Return the package that a module, a function, a class or an object's class comes from."""
    if issubclass(type(thing), types.ModuleType):
        module = origins.namespace_of(thing).get("__name__")
    else:
        module = (thing if issubclass(type(thing), (type, types.FunctionType)) else type(thing)).__module__
    return str(module).partition(".")[0]


def packages_reached(reached: Reached) -> set[str]:
    """Return the installed packages whose code or objects the dataset reaches, but for NumPy and torch."""
    packages = {_home(thing) for _, thing in reached.objects} - _SEEDED_BY_US
    return {name for name in packages if not origins.is_own_name(name)}


def _of_libraries(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of libraries' classes and modules, into which the walk does not go."""
    first_of_class = {id(type(thing)): (path, type(thing)) for path, thing in reversed(reached.objects)}
    for path, kind in reversed(first_of_class.values()):
        for base in kind.__mro__:
            if _home(base) not in _SEEDED_BY_US:
                yield from ((f"{path}.{name}", value) for name, value in _generators_in(vars(base)))
    packages = packages_reached(reached)
    for name in sorted(name for name in (list(sys.modules) if packages else ()) if name.partition(".")[0] in packages):
        values = origins.namespace_of(sys.modules.get(name))
        yield from ((f"{name}.{attribute}", value) for attribute, value in _generators_in(values))


def _generators_in(namespace: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in namespace.copy().items() if issubclass(type(value), seeds.GENERATORS)]


def held_generators(reached: Reached) -> dict[str, Any]:
    """Return them by their paths, which are the same in every copy of the dataset."""
    found: dict[int, tuple[str, Any]] = {}
    for path, thing in (*reached.of_kind(seeds.GENERATORS), *_of_libraries(reached)):
        if _is_held(thing):
            found.setdefault(id(thing), (path, thing))
    return dict(found.values())


def named(generators: dict[str, Any], *, with_states: bool = False) -> list[tuple[str, Any]]:
    """Give each generator the name that its seeds follow from: its path, and its state if that is asked for.

    Two that one dataset has seeded alike, as for a picture and its mask, get one name and so stay in step.
    """
    names: dict[tuple[str, int], str] = {}
    found = []
    for path, generator in generators.items():
        part, state = _PART_OF_A_CONCATENATION.match(path), seeds.state_check(generator)
        name = names.setdefault((part.group() if part else "", state), f"{path} {state}" if with_states else path)
        found.append((name, generator))
    return found


class StreamGenerators(NamedTuple):
    """A stream's generators, by what they are drawn from for. Each dict is by path."""

    of_transforms: dict[str, Any]
    per_sample: dict[str, Any]  # the stream's own, which serve single samples only
    mixed: dict[str, Any]  # its own, which decide the order once and then serve single samples
    of_order: dict[str, Any]  # its own, which may decide what the workers share out

    @property
    def own(self) -> dict[str, Any]:
        return self.per_sample | self.mixed | self.of_order


def _handles_one_sample(thing: Any) -> bool:
    """Say whether it is a transform or a map-style dataset, and no stage that shuffles a whole stream."""
    kind = type(thing)
    if issubclass(kind, (type, dict, list, tuple, types.MethodType)) or (
        hasattr(kind, "__iter__") and not callable(thing)
    ):
        return False
    calls = [thing] if kind is types.FunctionType else functions_in(getattr(kind, "__call__", None))  # noqa: B004
    shuffles = any(is_generator(call.__code__) or "shuffle" in facts_of(call.__code__).names for call in calls)
    return not shuffles and (callable(thing) or hasattr(kind, "__getitem__"))


def of_stream(reached: Reached) -> StreamGenerators:
    found, generators = StreamGenerators({}, {}, {}, {}), held_generators(reached)
    if not generators:
        return found
    walked = {path for path, _ in reached.objects}
    inside = tuple(f"{path}." for path, thing in reached.objects if path != "dataset" and _handles_one_sample(thing))
    code = habits.GeneratorUses(reached.functions)
    for path, generator in generators.items():
        uses = code.of(reach.last_name(path))
        for_order = [use for use in uses if not use.is_per_sample]
        if path.startswith(inside) or (path not in walked and not path.startswith("dataset")):
            found.of_transforms[path] = generator
        elif uses and not for_order:
            found.per_sample[path] = generator
        elif len(uses) > len(for_order) == 1 and not for_order[0].is_in_loop:
            found.mixed[path] = generator
        else:
            found.of_order[path] = generator
    return found
