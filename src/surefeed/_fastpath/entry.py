"""The one way into the fast path: make a plan, check it against the dataset's own code, and run it."""

import contextlib
import logging
import operator
import os
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._base import torch_internals, worker_context
from surefeed._fastpath import gather, outputs, tables, tracer
from surefeed._fastpath.draws import Generators, draw_words, undrawn
from surefeed._fastpath.fused import Fusion
from surefeed._fastpath.guards import Guards
from surefeed._fastpath.plan import Run, Tools, Unfit
from surefeed._fastpath.symbols import GaveUp
from surefeed._fastpath.tables import Deferred
from surefeed._fastpath.values import Value

_CHECKED_SAMPLES = 4
_LARGEST_ROW_BYTES = 64 * 1024  # for a larger one the copy is all that costs, and a plan might copy it twice
_MOST_PLANS = 8  # in an epoch, for a dataset that keeps changing
_SPARE_MISSES = 3
_MISS_WEIGHT = 4  # so many batches that a plan makes win back one that it could not
_log = logging.getLogger("surefeed")

Collate = Callable[[list[Any]], Any]


class Plan:
    """Raises GaveUp. It is made only for a dataset whose code has proved to have no effect."""

    def __init__(self, dataset: Any, indices: list[Any], guards: Guards, collate: Collate, rows_only: bool) -> None:
        self.trace = trace = tracer.Trace(guards, takes_pictures=not rows_only)
        self._index_type = type(indices[0])
        guards.same(torch.get_default_dtype)
        if guards.same(torch_internals.has_modes) or self._index_type not in (int, np.int64):
            raise GaveUp("a torch mode such as a default device is active, or the indices are no integers")
        self._sample = outputs.opened(trace.sample_of(dataset, indices[0]))
        values = list(outputs.values_in(self._sample))
        self._refuse_rare_cases(values)
        trace.mark_outputs([value.number for value in values])
        self.row_bytes = sum(getattr(value.example, "nbytes", 8) for value in values)
        self.draws = bool(trace.drawing_nodes)
        self._model = self._checked_model(dataset, indices[:_CHECKED_SAMPLES], collate)
        self.is_contiguous = all(getattr(value.example, "ndim", 0) < 3 for value in values)  # in a worker or not

    def _refuse_rare_cases(self, values: list[Value]) -> None:
        trace = self.trace
        if not trace.parts:
            raise GaveUp("it reads no rows")
        if trace.unread_files or (trace.draws_in_turn and trace.drawing_nodes > 1):
            raise GaveUp("it opens a picture that it does not transform, or draws for several in turn")
        largest = max((getattr(value.example, "nbytes", 0) for value in values), default=0)
        if largest > _LARGEST_ROW_BYTES and not trace.has_pictures and not trace.is_on_gpu:
            raise GaveUp("its rows are so large that a plan would gain nothing")

    def _checked_model(self, dataset: Any, indices: list[Any], collate: Collate) -> Any:
        """Return a small batch of the dataset's own, whose containers and strides the plan's batches take on."""
        if self.trace.reads_files:  # each step then runs for real, and files are too slow to be read twice
            return collate([outputs.mapped(self._sample, lambda value: value.example)] * 2)
        indices = (indices * 2)[:_CHECKED_SAMPLES]
        with undrawn() if self.draws else contextlib.nullcontext():
            self._model = collate([dataset[index] for index in indices])
            theirs = _contents(self._model), self.draws and Generators.now()
        with undrawn() if self.draws else contextlib.nullcontext():
            ours = _contents(self.make(indices, Tools())), self.draws and Generators.now()
        if ours != theirs:
            raise GaveUp("its plan gives other values than its own code, as after a change in a library")
        return self._model

    def make(self, indices: list[Any], tools: Tools) -> Any:
        count = len(indices)
        if operator.countOf(map(type, indices), self._index_type) != count:
            raise Unfit("an index has another type")
        run = Run(indices, tools, draw_words(count, self.trace.words))
        as_array = np.fromiter(indices, np.int64, count) if self.trace.nodes[0].is_needed else None
        columns = self.trace.columns(run, as_array)
        return _assemble(self._sample, self._model, columns, count, set())


def _assemble(sample: Any, model: Any, columns: list[Any], count: int, taken: set[int]) -> Any:
    """Return the batch as default collation would. No two of its tensors share memory."""
    if type(sample) is dict:
        return {key: _assemble(part, model[key], columns, count, taken) for key, part in sample.items()}
    if type(sample) in (tuple, list):
        return [_assemble(part, like, columns, count, taken) for part, like in zip(sample, model, strict=True)]
    if type(model) in (tuple, list):  # of texts
        return type(model)(columns[sample.number] if type(sample) is Value else [sample] * count)
    if type(sample) is not Value:
        return torch.full((count,), sample, dtype=model.dtype)
    column, strides = columns[sample.number], model.stride()
    if type(column) is Deferred:
        column.strides = strides
        return column
    tensor = column if type(column) is torch.Tensor else gather.as_tensor(column)
    if tensor.requires_grad:
        raise Unfit("a tensor requires a gradient")
    if tensor.stride() != strides or tensor.data_ptr() in taken:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.stride() != strides:
        tensor = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    taken.add(tensor.data_ptr())
    return tensor


def _contents(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        bits = tables.bits_of(batch.cpu()).tobytes()
        return type(batch), batch.dtype, batch.device, batch.shape, batch.stride(), bits
    if isinstance(batch, dict):
        return type(batch), [(key, _contents(part)) for key, part in batch.items()]
    return (type(batch), [*map(_contents, batch)]) if isinstance(batch, (list, tuple)) else (type(batch), batch)


def _place_of(error: BaseException) -> str:
    """Return the line of the dataset's code at which the trace has ended."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if tracer.MARK in frame.f_globals]
    return f"at {os.path.basename(frames[-1][0].f_code.co_filename)}:{frames[-1][1]}, " if frames else ""


class FastPath:
    """Serves one copy of a dataset, in one process."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate
        self.plan: Plan | None = None
        self._guards: Guards | None = None
        self._plans = self._misses = 0
        self._refusal = ""
        self.fusion = Fusion()

    def begin_epoch(self) -> None:
        """A dataset that had no plan may have been changed into one that has."""
        self._plans = self._misses = 0
        if self.plan is None:
            self._guards = None

    def summary(self, untried: str) -> str:
        """Say what makes the batches. `untried` is the reason to give if no plan has been attempted."""
        if self.plan:
            return f"a plan makes whole batches: {', '.join(self.plan.trace.parts)}"
        fused = f". One table stands for {', '.join(names)}" if (names := self.fusion.names()) else ""
        return f"the dataset's own code runs, because {self._refusal or untried}{fused}"

    def _drop(self, reason: str) -> None:
        self.plan, self._refusal = None, reason
        _log.debug("No plan: %s", reason)

    def prepare(self, indices: list[Any], *, rows_only: bool = False) -> Plan | None:
        """Return the plan for the dataset as it is now, if there is one."""
        if self._guards is not None and (self.plan is None or self._guards.hold()):
            return self.plan
        self._guards, self._plans = Guards(), self._plans + 1
        if self._plans > _MOST_PLANS:
            self._drop("it changes again and again within an epoch")
            return None
        token = worker_context.is_checking.set(True)
        try:
            self.plan = Plan(self._dataset, indices, self._guards, self._collate, rows_only)
            _log.debug("Planned: %s", ", ".join(self.plan.trace.parts))
        except GaveUp as refusal:
            self._drop(f"{_place_of(refusal)}{refusal}")
        except Exception as error:  # the dataset's own code is about to meet it, and raises it in the usual way
            self._drop(f"its first samples meet {type(error).__name__}: {error}"[:160])
        finally:
            worker_context.is_checking.reset(token)
        if self.plan is None:
            self._guards = Guards()  # so that nothing of the dataset is kept alive
        return self.plan

    def make(self, indices: list[Any], tools: Tools) -> Any:
        """Return the batch, or None if the dataset's own code must make it. In that case nothing has been drawn."""
        plan = self.prepare(indices)
        if plan is None or len(indices) < plan.trace.fewest_samples:
            return None
        before = Generators.now() if plan.draws else None
        try:
            batch = plan.make(indices, tools)
        except Exception as error:  # the dataset's own code now meets the same sample, and raises or skips it
            if before:
                before.restore()
            self._misses += _MISS_WEIGHT
            if self._misses > _MISS_WEIGHT * _SPARE_MISSES:
                self._drop(f"in many batches {error}"[:160])
            return None
        if self._misses:
            self._misses -= 1
        return batch
