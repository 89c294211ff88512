"""What a stream takes from one epoch to the next: its count of epochs, and its own generators.

With no workers, both go on by themselves. A worker changes only its copy, so worker 0 reports them, and the
training process puts them in the original. Nothing else that a worker has changed goes back.
"""

from typing import Any

from surefeed._base import torch_internals
from surefeed._batches import generators, seeds
from surefeed._batches.spec import DatasetSpec
from surefeed._introspection import habits, reach
from surefeed._introspection.objects import attributes_of, is_python_class


def _whole_numbers(thing: Any) -> set[str]:
    kind = type(thing)
    if not is_python_class(kind) or issubclass(kind, type) or reach.is_closed(kind):
        return set()
    namespaces = attributes_of(thing), *map(vars, kind.__mro__)
    return {name for namespace in namespaces for name, value in namespace.copy().items() if type(value) is int}


class Carried:
    """The counters and generators of one copy of a stream, and their values when this was made."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._counters: dict[str, tuple[Any, str]] = {}
        self._generators: dict[str, Any] = {}
        if not torch_internals.is_pipe(spec.dataset):  # torch seeds a DataPipe for each epoch
            self._generators = generators.of_stream(spec.reached).own
            for path, thing in spec.reached.objects:
                if path.startswith("dataset") and (numbers := _whole_numbers(thing)):
                    names = habits.counters_of(type(thing), frozenset(numbers))
                    self._counters |= {f"{path}.{name}": (thing, name) for name in sorted(names)}
        self.at_start = self.values()

    def values(self) -> dict[str, Any]:
        counts = {path: getattr(owner, name) for path, (owner, name) in self._counters.items()}
        return counts | {path: seeds.generator_state(each) for path, each in self._generators.items()}

    def changes(self) -> dict[str, Any]:
        """Return the values that have moved on. A number that has done anything but rise by one counts no epochs."""
        for path, (owner, name) in list(self._counters.items()):
            value = getattr(owner, name, None)
            if type(value) is not int or value - self.at_start[path] not in (0, 1):
                del self._counters[path]
        return {path: value for path, value in self.values().items() if value != self.at_start[path]}

    def put(self, values: dict[str, Any]) -> None:
        """Set these values, but for those that the program has set itself since this was made."""
        now = self.values()
        for path, value in values.items():
            if path not in now or now[path] != self.at_start[path]:
                continue
            if path in self._counters:
                object.__setattr__(*self._counters[path], value)
            else:
                seeds.set_generator_state(self._generators[path], value)
