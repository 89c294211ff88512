"""Plan a chain of transforms on a picture.

Pixels that the dataset holds in an array are padded, cropped and flipped for the whole batch at once. Any other
known step, and the reading of a file, runs for real, sample by sample. Both ways end in one table.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, torch_internals
from surefeed._fastpath import functions, tables
from surefeed._fastpath.draws import undrawn
from surefeed._fastpath.guards import Guards
from surefeed._fastpath.moves import Move
from surefeed._fastpath.plan import Builder, Run, Unfit
from surefeed._fastpath.symbols import GaveUp, Method, Symbol, symbol_of
from surefeed._fastpath.tables import Deferred, Table
from surefeed._fastpath.values import Value

MODES = ("L", "RGB")


class Step(NamedTuple):
    """A transform that is known to have no effect but its result, and its draws from `torch` or `random`."""

    transform: Any
    # "sequence" holds other steps. "by value" maps each element by itself, or changes the type of the picture.
    kind: Literal["sequence", "by value", "by picture"]
    draws: bool = False
    # For a picture of this height and width: the same for a whole batch, or None if its settings allow none.
    moves: Callable[[int, int], list[Move] | None] | None = None
    namespaces: Sequence[Any] = ()  # the modules whose functions it calls


def step_of(guards: Guards, transform: Any) -> Step | None:
    """Return what a transform does, if it is known and nobody has changed its code."""
    step: Step | None = next(filter(None, (each.step_for(transform) for each in integrations.loaded())), None)
    if step is None:
        return None
    classes = [kind for kind in type(transform).__mro__ if kind is not object and kind is not torch.nn.Module]
    is_stock = all(map(guards.is_unpatched, (*classes, *step.namespaces)))
    if not is_stock or guards.same(torch_internals.has_global_hooks):
        return None
    return step if guards.has_plain_settings(transform, but="transforms") else None


def steps_of(trace: Builder, transform: Any) -> list[Step] | None:
    """Return the steps of a known transform, or None. Raises GaveUp for a sequence with an unknown one."""
    step = step_of(trace.guards, transform)
    if step is None or step.kind != "sequence":
        return step and [step]
    steps: list[Step] = []
    for inner in trace.guards.equal(lambda: list(transform.transforms)):
        if (found := steps_of(trace, inner)) is None:
            raise GaveUp(f"it calls the transform {getattr(inner, '__name__', type(inner).__name__)}")
        steps += found
    return steps


class Picture(Symbol):
    """A Pillow picture that `load` makes of a value: of a file's path, or of an array of bytes."""

    def __init__(self, source: Value, load: Callable[[Any], Any], example: Any) -> None:
        super().__init__(source.trace)
        self.source, self.load, self.example = source, load, example
        self._is_used = False

    @property
    def title(self) -> str:
        return "a picture"

    def attribute(self, name: str) -> Any:
        return Method(self.trace, self._convert) if name == "convert" else super().attribute(name)

    def pixels(self) -> Value:
        """Return what NumPy makes of the picture, which is the array that it was made of."""
        return self.source if self.source.is_stacked else self.give_up("makes an array of")

    def use_file(self) -> None:
        if self._is_used:  # a plan would decode the file for each use
            self.give_up("makes two views of")
        self._is_used = True
        self.trace.unread_files -= 1

    def _convert(self, mode: str) -> "Picture":
        if mode not in MODES or (self.source.is_stacked and mode != self.example.mode):
            self.give_up("changes the mode of")
        if not self.source.is_stacked:
            self.use_file()
        load = self.load
        return _counted(Picture(self.source, lambda given: load(given).convert(mode), self.example.convert(mode)))


def _counted(picture: Picture) -> Picture:
    """A file that no step reads might still raise, so such a sample gets no plan."""
    if not picture.source.is_stacked:
        picture.trace.unread_files += 1
    return picture


class Reader(Symbol):
    """A library's function that makes a picture of a path."""

    def __init__(self, trace: Builder, load: Callable[[Any], Any]) -> None:
        super().__init__(trace)
        self._load = load

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        path = symbol_of(arguments[0])
        if len(arguments) > 1 or keywords or not isinstance(path, Value) or type(path.example) not in functions.PATHS:
            raise GaveUp("it opens a picture from something that is no path")
        if not self.trace.takes_pictures:
            raise GaveUp("it reads files")
        self.trace.reads_files = True
        self.trace.parts["picture files"] = None
        example = self._load(path.example)
        example.load()
        return _counted(Picture(path, self._load, example))


def from_array(convert: Callable[[Any], Any], given: Any) -> Picture:
    """Plan `Image.fromarray`."""
    value = symbol_of(given)
    if not isinstance(value, Value) or not value.is_stacked or not isinstance(value.example, np.ndarray):
        raise GaveUp("it makes a picture of something that is no array")
    example = convert(value.example)
    shape = (example.height, example.width, 3) if example.mode == "RGB" else (example.height, example.width)
    if value.example.dtype != np.uint8 or example.mode not in MODES or value.example.shape != shape:
        value.give_up(f"makes a picture of mode {example.mode} of")
    return Picture(value, convert, example)


def is_picture(thing: Any) -> bool:
    return integrations.is_instance(thing, "PIL.Image", "Image") and thing.mode in MODES


def _planes(thing: Any) -> Any:
    """Return the channels of a picture in any of its three types, or None if it is none of bytes."""
    if isinstance(thing, torch.Tensor):
        is_bytes = thing.dtype == torch.uint8 and thing.ndim == 3 and thing.is_cpu
        return torch.Tensor.as_subclass(thing, torch.Tensor).numpy() if is_bytes else None
    if isinstance(thing, np.ndarray):
        return np.atleast_3d(thing).transpose(2, 0, 1) if thing.dtype == np.uint8 and thing.ndim in (2, 3) else None
    return np.array(tables.planes_of(thing)) if is_picture(thing) else None


def probe_like(example: Any) -> Any:
    """Return a picture of the example's type that has every byte."""
    planes = _planes(example)
    if planes is None or len(planes) > 4:
        raise GaveUp("it transforms something that is no picture of bytes")
    probe = tables.every_byte(len(planes))
    if isinstance(example, torch.Tensor):
        return torch.from_numpy(probe).as_subclass(type(example))
    array = probe.transpose(1, 2, 0).copy()
    if isinstance(example, np.ndarray):
        return array if example.ndim == 3 else array[..., 0]
    return sys.modules["PIL.Image"].fromarray(array if len(planes) > 1 else array[..., 0])


def table_of(steps: Sequence[Step], example: Any) -> tuple[Table, torch.Tensor]:
    """Return the table for steps that work by value, and what they make of a probe."""
    probe = probe_like(example)
    shape = _planes(probe).shape
    for step in steps:
        probe = step.transform(probe)
    if not isinstance(probe, torch.Tensor) or probe.shape != shape or probe.is_complex():
        raise GaveUp("its transforms do not end in a tensor with the picture's channels")
    return Table(probe), probe


def _moves(steps: list[Step], examples: list[Any]) -> list[Move] | None:
    """Return the moves that stand for all steps that do not work by value, if there are such."""
    found: list[Move] = []
    probe = probe_like(examples[0])
    every_byte = _planes(probe)
    for step, example in zip(steps, examples):
        if step.kind == "by value":
            probe = step.transform(probe)
            continue
        if step.moves is None or not (is_picture(example) or (isinstance(example, torch.Tensor) and example.ndim == 3)):
            return None
        moves = step.moves(*(example.size[::-1] if is_picture(example) else example.shape[1:]))
        if moves is None or (any(move.fills for move in moves) and not np.array_equal(_planes(probe), every_byte)):
            return None
        found += moves
    return found


def transformed(steps: list[Step], *arguments: Any, **keywords: Any) -> Value:
    given = symbol_of(arguments[0]) if len(arguments) == 1 and not keywords else None
    if not isinstance(given, Picture) and not (isinstance(given, Value) and given.is_stacked):
        raise GaveUp("it gives a transform something that is no single picture")
    trace, draws = given.trace, any(step.draws for step in steps)
    if not trace.takes_pictures:
        raise GaveUp("it transforms pictures")
    if draws and trace.guards.same(threading.current_thread) is not threading.main_thread():
        raise GaveUp("its transforms draw, and the loop runs beside the main thread")
    if isinstance(given, Picture) and not given.source.is_stacked:
        given.use_file()
    if isinstance(given, Value):
        probe_like(given.example)  # so that no step that works in place is given the dataset's own floats
    if draws and any(hasattr(trace.guards.same(getattr, torch, name), "__dict__") for name in ("rand", "randint")):
        raise GaveUp("torch's random functions have been patched")
    examples = [given.example]
    with undrawn() if draws else contextlib.nullcontext():
        for step in steps:
            examples.append(step.transform(examples[-1]))
    trace.parts |= dict.fromkeys(type(step.transform).__name__ for step in steps)
    if draws:
        trace.drawing_nodes += 1
    source = given.source if isinstance(given, Picture) else given
    moves = _moves(steps, examples) if source.is_stacked else None
    if moves is not None:
        table, _ = table_of([step for step in steps if step.kind == "by value"], examples[0])
        compute = _whole_batch(trace, moves, table)
    else:
        trace.draws_in_turn |= draws
        compute = _sample_by_sample(given, steps, examples)
    trace.has_pictures = True
    return source.then(compute, examples[-1])


def _room(run: Run, table: Table, shape: Sequence[int]) -> Any:
    """Return the column, still empty."""
    defers = run.tools.defers_table and run.node.is_output and table.values.element_size() > 1
    dtype = torch.uint8 if defers else table.values.dtype
    memory = run.memory(shape, dtype)
    memory = torch.empty((run.count, *shape), dtype=dtype) if memory is None else memory
    return Deferred(memory, table) if defers else memory


def _whole_batch(trace: Builder, moves: list[Move], table: Table) -> Callable[..., Any]:
    first_word = trace.words
    trace.words += sum(move.words for move in moves)

    def compute(run: Run, column: Any) -> Any:
        if isinstance(column, torch.Tensor):
            pixels = column.numpy()
        else:
            pixels = column[:, None] if column.ndim == 3 else column.transpose(0, 3, 1, 2)
        word = first_word
        for move in moves:
            pixels = move.apply(pixels, run.words[:, word : word + move.words] if move.words else None)
            word += move.words
        out = _room(run, table, pixels.shape[1:])
        if type(out) is Deferred:
            out.pixels.numpy()[:] = pixels
        else:
            table.look_up(pixels, tables.bits_of(out))
        return out

    return compute


def _sample_by_sample(given: Picture | Value, steps: list[Step], examples: list[Any]) -> Callable[..., Any]:
    split = max((place + 1 for place, step in enumerate(steps) if step.kind != "by value"), default=0)
    middle, head = examples[split], [step.transform for step in steps[:split]]
    table, _ = table_of(steps[split:], middle)
    shape, is_pillow = _planes(middle).shape, is_picture(middle)
    load, decoded = None, {}
    if isinstance(given, Picture):
        load = given.load
        if not given.source.is_stacked:  # the example's file has been decoded, and its sample is the next one
            decoded = {given.source.example: given.example}
    elif not isinstance(given.example, np.ndarray) and type(given.example) is not torch.Tensor:
        given.give_up("transforms a subclass of Tensor,")

    def compute(run: Run, column: Any) -> Any:
        out = _room(run, table, shape)
        places = out.pixels.numpy() if type(out) is Deferred else tables.bits_of(out)
        for place, picture in enumerate(column):
            run.tools.note_sample(place)
            if load:
                picture = decoded.pop(picture) if decoded and picture in decoded else load(picture)
            for transform in head:
                picture = transform(picture)
            planes = tables.planes_of(picture) if is_pillow and is_picture(picture) else _planes(picture)
            if planes is None or (len(planes), *planes[0].shape) != shape or is_pillow != is_picture(picture):
                raise Unfit("a picture has another size or mode")
            if type(out) is Deferred:
                for plane, room in zip(planes, places[place]):
                    room[:] = plane
            else:
                table.look_up_one(planes, places[place])
        decoded.clear()
        return out

    return compute
