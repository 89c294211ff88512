"""Take on, in a persistent worker, what the training process has changed in the dataset between epochs.

A variable that the worker has changed too is the worker's own, as a cache is, and stays as it is.
"""

import pickle
import types

import numpy as np
import torch

from surefeed._base.generator_states import GENERATORS
from surefeed._batches.spec import DatasetSpec, Patch
from surefeed._introspection import origins, reach, records
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import CONTAINERS
from surefeed._introspection.reach import Variable
from surefeed._introspection.snapshot import Snapshot


class Patching:
    """Lives as long as its worker. Make it before any of the user's code has run there."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._baseline = spec.snapshot or Snapshot(spec.roots())
        self._number = 0

    def is_behind(self, patches: tuple[Patch, ...]) -> bool:
        return bool(patches) and patches[-1].number > self._number

    def apply(self, patches: tuple[Patch, ...]) -> bool:
        """Returns False if only a new worker can have the dataset as it is."""
        for patch in [each for each in patches if each.number > self._number]:
            self._number = patch.number
            if not self._apply(patch):
                return False
        return True

    def _apply(self, patch: Patch) -> bool:
        now, baseline = self._look(), self._baseline
        kept = [path for path, is_assigned in patch.assigned.items() if self._is_own(now, path, is_assigned)]
        wanted = [path for path in patch.assigned if path not in kept]
        changed_by_both = [path for path in kept if not now.is_assigned_since(baseline, path)]
        if not all(_may_be_a_cache(now.variable(path).value) for path in changed_by_both):
            return False
        if not wanted:
            return True
        try:
            values = pickle.loads(patch.values)
        except Exception:  # new workers need no pickle
            return False
        places = {path: self._place_of(now, path) for path in wanted}
        if not all(path in values and places[path] for path in wanted) or (kept and self._is_set_by_loading(wanted)):
            return False
        for path, place in places.items():
            assert place
            place.assign(values[path])
        baseline.take_over(self._look(), wanted)
        return True

    def _look(self) -> Snapshot:
        return Snapshot(self._spec.roots(), self._baseline.seconds)

    def _is_own(self, now: Snapshot, path: str, is_assigned: bool) -> bool:
        """A new value from the training process also replaces one that the worker has only changed in place."""
        if is_assigned:
            return now.is_assigned_since(self._baseline, path)
        return now.is_changed_since(self._baseline, path)

    def _place_of(self, now: Snapshot, path: str) -> Variable | None:
        if path in now:
            return now.variable(path)
        owner, _, name = path.rpartition(".")
        holder = now.attributes_at(owner)
        return None if holder is None else Variable(path, None, holder, name)

    def _is_set_by_loading(self, paths: list[str]) -> bool:
        """Such a variable may belong with one that the worker keeps, as a file's number does with its contents."""
        functions: list[types.FunctionType] = self._spec.reached.loading_functions
        stored = {name for function in functions for name in facts_of(function.__code__).stored_attributes}
        return not stored.isdisjoint(map(reach.last_name, paths))


def _may_be_a_cache(value: object) -> bool:
    """A library's object, such as a DataFrame, changes inside when it is merely read. That must hide no real change."""
    kind = type(value)
    is_data = issubclass(kind, (*CONTAINERS, *GENERATORS, np.ndarray, torch.Tensor, bytearray))
    is_standard = str(kind.__module__).partition(".")[0] in ("collections", "functools", "cachetools")
    return is_data or is_standard or records.is_resource(kind) or origins.is_own_class(kind)
