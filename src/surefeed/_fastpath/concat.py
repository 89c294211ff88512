"""A `ConcatDataset`: each part gets a plan of its own, and their columns are merged."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import outputs
from surefeed._fastpath.plan import Builder, Node, Run, Tools, Unfit
from surefeed._fastpath.symbols import GaveUp, proxy_of
from surefeed._fastpath.values import Value, form_of

_MOST_PARTS = 16


def _form(value: Value) -> Any:
    strides = value.example.stride() if value.is_tensor and value.example.ndim > 2 else None
    return (
        type(value.example),
        value.is_stacked and form_of(value.example),
        strides,
        getattr(value.example, "is_cuda", 0),
    )


def sample_of(trace: Builder, dataset: Any, index: Any, new_trace: Callable[..., Any]) -> Any:
    guards = trace.guards
    parts = guards.same(getattr, dataset, "datasets")
    ends = np.array(guards.equal(lambda: list(dataset.cumulative_sizes)))
    if not isinstance(index, Value) or index.is_tensor or guards.equal(len, parts) > _MOST_PARTS:
        raise GaveUp(f"a ConcatDataset has more than {_MOST_PARTS} parts, or an unusual index")
    index, starts = index.positions(), np.array([0, *ends[:-1]])
    plans = [new_trace(guards, takes_pictures=trace.takes_pictures) for _ in parts]
    samples = [
        outputs.opened(plan.sample_of(guards.same(operator.getitem, parts, place), type(index.example)(0)))
        for place, plan in enumerate(plans)
    ]
    if len({(repr(outputs.mapped(s, _form)), plan.words, plan.draws_in_turn) for s, plan in zip(samples, plans)}) > 1:
        raise GaveUp("the parts of a ConcatDataset differ in their samples or their draws")
    first_word, words, in_turn = trace.words, plans[0].words, any(p.draws_in_turn or p.reads_files for p in plans)
    trace.take_on(plans)
    numbers = [[value.number for value in outputs.values_in(sample)] for sample in samples]

    for plan, used in zip(plans, numbers):
        plan.mark_outputs(used)

    def compute(run: Run, indices: np.ndarray) -> list[Any]:
        if indices.min() < 0 or indices.max() >= ends[-1]:
            raise Unfit("an index is negative or out of range")
        owners = np.searchsorted(ends, indices, "right")
        order = np.arange(run.count) if in_turn else np.argsort(owners, kind="stable")
        merged: list[Any] = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            part = owners[places[0]]
            tools = Tools(note_sample=lambda place, places=places: run.tools.note_sample(places[place]))  # type: ignore[misc]
            own_words = run.words[places, first_word : first_word + words] if words else None
            own = indices[places] - starts[part]
            columns = plans[part].columns(Run(own.tolist(), tools, own_words), own)
            merged = merged or [_empty_like(columns[number], run.count) for number in numbers[part]]
            for whole, number in zip(merged, numbers[part]):
                whole[places] = columns[number]
        return [whole.tolist() if getattr(whole, "dtype", None) == np.dtype(object) else whole for whole in merged]

    together = Value(trace, trace.add(Node(compute, (index.number,))), None)
    places = iter(range(len(numbers[0])))

    def merged_value(value: Value) -> Any:
        place = next(places)
        return proxy_of(together.then(lambda _, merged: merged[place], value.example))

    return outputs.mapped(samples[0], merged_value)


def _empty_like(column: Any, count: int) -> Any:
    if isinstance(column, torch.Tensor):
        return column.new_empty((count, *column.shape[1:]))
    if isinstance(column, np.ndarray):
        return np.empty((count, *column.shape[1:]), column.dtype)
    return np.empty(count, object)
