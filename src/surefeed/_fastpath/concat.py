"""A `ConcatDataset`: each part gets a plan of its own, and their columns are merged."""

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from surefeed._fastpath import columns, gather, graph, pictures
from surefeed._fastpath.draws import draw_words
from surefeed._fastpath.graph import Batched, Node, Unfit
from surefeed._fastpath.recorder import nodes_in, rebuilt
from surefeed._fastpath.run import Run, Schedule, Tools
from surefeed._fastpath.symbols import GaveUp, proxy_of
from surefeed._fastpath.values import Value

if TYPE_CHECKING:
    from surefeed._fastpath.tracer import Trace

_MOST_PARTS = 16


def _layout(part: Any) -> Any:
    """Return what must be the same in the samples of all parts."""
    if (fields := graph.fields_of(part)) is not None:
        return [(key, _layout(each)) for key, each in fields.items()]
    if (items := graph.items_of(part)) is not None:
        return part.kind, [*map(_layout, items)]
    if type(part) is not Node:
        return type(part), part
    has_strides = part.form and len(part.form[1]) > 2
    return part.kind, part.form, has_strides and columns.strides_of(part.example), getattr(part.example, "is_cuda", 0)


def _merged(pieces: list[Any], order: np.ndarray, example: Any) -> Any:
    """Return the column that has the pieces' samples, each at its place."""
    if all(isinstance(piece, columns.ARRAYS) for piece in pieces):
        join: Any = torch.cat if isinstance(pieces[0], torch.Tensor) else np.concatenate
        return join(pieces)[order]
    items = [each for piece in pieces for each in (piece if type(piece) is list else columns.unstacked(piece, example))]
    return [items[place] for place in order]


def sample_of(trace: "Trace", dataset: Any, index: Any) -> Any:
    guards, facts = trace.guards, trace.facts
    parts = guards.same(getattr, dataset, "datasets")
    ends = np.array(guards.equal(lambda: list(dataset.cumulative_sizes)))
    if (
        not isinstance(index, Value)
        or type(index.example) not in (int, np.int64)
        or guards.equal(len, parts) > _MOST_PARTS
    ):
        raise GaveUp(f"a ConcatDataset has more than {_MOST_PARTS} parts, or an unusual index")
    starts, key_type = np.array([0, *ends[:-1]]), type(index.example)
    traces = [type(trace)(guards, key_type(0), takes_pictures=trace.takes_pictures) for _ in parts]
    samples = []
    for place, own in enumerate(traces):
        try:
            part = own.stand_in(guards.same(operator.getitem, parts, place))
            samples.append(own.output_of(own.item(part, own.value(own.nodes[0]))))
        finally:
            own.close()
    draws = [(own.facts.words, any(node.draws and not node.rule for node in own.nodes)) for own in traces]
    if any(_layout(sample) != _layout(samples[0]) for sample in samples) or len(set(draws)) > 1:
        raise GaveUp("the parts of a ConcatDataset differ in their samples or their draws")
    leaves = [list(nodes_in(sample)) for sample in samples]
    for own in traces:
        pictures.put_decoding_off(own.nodes, guards)
    schedules = [Schedule(own.nodes, used) for own, used in zip(traces, leaves)]
    for name in ("reads_files", "maps_files", "is_on_gpu", "has_pictures", "has_photos"):
        setattr(facts, name, any(getattr(each.facts, name) for each in (trace, *traces)))
    facts.fewest_samples = max(facts.fewest_samples, sum(own.facts.fewest_samples for own in traces))
    words, is_in_order = draws[0][0], any(schedule.in_order for schedule in schedules)

    def compute(run: Run, indices: np.ndarray) -> tuple[Any, ...]:
        if indices.min() < 0 or indices.max() >= ends[-1]:
            raise Unfit("an index is negative or out of range")
        owners, drawn = np.searchsorted(ends, indices, "right"), draw_words(run.count, words)
        order = np.arange(run.count) if is_in_order else np.argsort(owners, kind="stable")
        pieces = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            part = owners[places[0]]
            tools = Tools(note_sample=lambda place, places=places: run.tools.note_sample(places[place]))  # type: ignore[misc]
            keys = indices[places] - starts[part]
            own = Run(schedules[part], keys.tolist() if key_type is int else list(keys), tools, words and drawn[places])
            pieces.append([own.items(node) if node.is_constant else own.column(node) for node in leaves[part]])
            run.batched += own.batched
            run.looped += own.looped
        back = gather.within(np.argsort(order), run.count)
        return tuple(_merged(list(each), back, node.example) for each, node in zip(zip(*pieces), leaves[0]))

    together = trace.by_rule("", Batched(compute, (index.node,)), (), draws=draws[0] != (0, False))
    merged = []
    for place, leaf in enumerate(leaves[0]):
        rule = Batched(lambda _, every, place=place: every[place], (together,), takes_any=True)
        merged.append(trace.by_rule("", rule, leaf.example))
    values = iter(merged)
    return rebuilt(samples[0], lambda _: proxy_of(trace.value(next(values))))
