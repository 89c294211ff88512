"""Plan a chain of transforms on a picture.

Pixels that the dataset holds in an array are padded, cropped and flipped for the whole batch at once. Any other
known step, and the reading of a file, runs for real, sample by sample. Both ways end in one table.
"""

import contextlib
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, torch_internals
from surefeed._plans import floats, graph
from surefeed._plans.floats import Deferred, Table
from surefeed._plans.graph import Batched, Entry, Node, Unfit
from surefeed._plans.guards import Guards
from surefeed._plans.recorder import Value
from surefeed._plans.run import Run, undrawn
from surefeed._plans.symbols import GaveUp, proxy_of, symbol_of

if TYPE_CHECKING:
    from surefeed._plans.tracer import Trace

# Padding, crops and flips for a whole batch of pixels, as an array of (samples, channels, height, width).
#
# A move that draws gets the 32-bit words that torch's generator would have given each sample, and makes of them what
# `torch.randint` and `torch.rand` do.


class Move(NamedTuple):
    apply: Callable[[np.ndarray, Any], np.ndarray]
    words: int = 0
    fills: bool = False  # it brings in values of its own, so the pixels must still be the picture's bytes


def pad(left: int, top: int, right: int, bottom: int, mode: Any, fill: tuple[int, ...]) -> Move:
    def apply(pixels: np.ndarray, _: Any) -> np.ndarray:
        if mode != "constant":
            return np.pad(pixels, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)
        count, channels, height, width = pixels.shape
        padded = np.empty((count, channels, top + height + bottom, left + width + right), pixels.dtype)
        padded[:] = np.array(fill, pixels.dtype)[:, None, None]
        padded[:, :, top : top + height, left : left + width] = pixels
        return padded

    return Move(apply, fills=mode == "constant")


def crop(top: int, left: int, height: int, width: int) -> Move:
    return Move(lambda pixels, _: pixels[:, :, top : top + height, left : left + width])


def random_crop(height: int, width: int, *, draws_top: bool, draws_left: bool) -> Move:
    def apply(pixels: np.ndarray, words: Any) -> np.ndarray:
        places = np.lib.stride_tricks.sliding_window_view(pixels, (height, width), (2, 3))
        tops = words[:, 0] % places.shape[2] if draws_top else 0
        lefts = words[:, -1] % places.shape[3] if draws_left else 0
        cropped: np.ndarray = places[np.arange(len(pixels)), :, tops, lefts]
        return cropped

    return Move(apply, draws_top + draws_left)


def random_flip(axis: int, chance: float) -> Move:
    def apply(pixels: np.ndarray, words: Any) -> np.ndarray:
        drawn = (words[:, 0] & 0xFFFFFF).astype(np.float32) / np.float32(1 << 24)
        chosen, flipped = drawn < np.float32(chance), pixels.copy()
        flipped[chosen] = np.flip(flipped[chosen], axis)
        return flipped

    return Move(apply, 1)


# The steps of a chain, and their plan.

MODES = ("L", "RGB")


class Step(NamedTuple):
    """A transform that is known to have no effect but its result, and its draws from `torch` or `random`."""

    transform: Any
    # "sequence" holds other steps. "by value" maps each element by itself, or changes the type of the picture.
    # "unknown" is a step of a sequence that is traced like any other call.
    kind: Literal["sequence", "by value", "by picture", "unknown"]
    draws: bool = False
    # For a picture of this height and width: the same for a whole batch, or None if its settings allow none.
    moves: Callable[[int, int], list[Move] | None] | None = None
    namespaces: Sequence[Any] = ()  # the modules whose functions it calls
    writes: bool = False  # to a tensor that it is given
    on_photo: Callable[[Any], Any] | None = None  # the same for a `Photo`, where that would not put the work off itself
    gains: bool = False  # it is faster on a `Photo`
    erases: bool = False  # it only writes over a part of a tensor, or of its copy, whatever the strides
    inner: Any = None  # the function that an unknown step calls, if it is only a wrapper

    def apply(self, picture: Any) -> Any:
        """Apply the step to a picture. The result may be a `Photo`."""
        picture = floats.put_off(picture) if self.gains else picture
        if not floats.is_photo(picture):
            return self.transform(picture)
        if self.on_photo:
            return self.on_photo(picture)
        return self.transform(picture if self.gains or self.moves else picture.real())


def step_of(guards: Guards, transform: Any) -> Step | None:
    """Return what a transform does, if it is known and nobody has changed its code."""
    step: Step | None = next(filter(None, (each.step_for(transform) for each in integrations.loaded())), None)
    if step is None:
        return None
    if step.inner is not None:
        return step if guards.is_unpatched(type(transform)) and guards.has_plain_settings(transform, "lambd") else None
    classes = [kind for kind in type(transform).__mro__ if kind not in (object, torch.nn.Module)]
    classes = [] if type(transform) is types.FunctionType else classes
    is_stock = all(map(guards.is_unpatched, (*classes, *step.namespaces)))
    if not is_stock or guards.same(torch_internals.has_global_hooks):
        return None
    return step if guards.has_plain_settings(transform, "transforms" if step.kind == "sequence" else "") else None


def steps_of(trace: "Trace", transform: Any) -> list[Step] | None:
    """Return the steps of a known transform, or None."""
    step = step_of(trace.guards, transform)
    if step is None or step.kind != "sequence":
        return step and [step]
    inner = trace.guards.equal(lambda: list(transform.transforms))
    return [each for part in inner for each in steps_of(trace, part) or [Step(part, "unknown")]]


def is_picture(thing: Any) -> bool:
    return integrations.is_instance(thing, "PIL.Image", "Image") and thing.mode in MODES


def _planes(thing: Any) -> Any:
    """Return the channels of a picture in any of its three types, or None if it is none of bytes."""
    if isinstance(thing, torch.Tensor):
        is_bytes = thing.dtype == torch.uint8 and thing.ndim == 3 and thing.is_cpu
        return torch.Tensor.as_subclass(thing, torch.Tensor).numpy() if is_bytes else None
    if isinstance(thing, np.ndarray):
        return np.atleast_3d(thing).transpose(2, 0, 1) if thing.dtype == np.uint8 and thing.ndim in (2, 3) else None
    return np.array(floats.planes_of(thing)) if is_picture(thing) else None


def probe_like(example: Any) -> Any:
    """Return a picture of the example's type that has every byte."""
    planes = _planes(example)
    if planes is None or len(planes) > 4:
        raise GaveUp("it transforms something that is no picture of bytes")
    probe = floats.every_byte(len(planes))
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


def transformed(trace: "Trace", steps: list[Step], *arguments: Any, **keywords: Any) -> Any:
    """Record a call of these steps. Each run of known ones becomes one node."""
    if len(arguments) != 1 or keywords:
        raise GaveUp("it gives a transform more than a picture")
    given = arguments[0]
    for is_unknown, group in itertools.groupby(steps, lambda step: step.kind == "unknown"):
        if not is_unknown:
            given = proxy_of(_chain(trace, list(group), symbol_of(given)))
            continue
        for step in group:
            inner = step.transform if step.inner is None else trace.guards.same(getattr, step.transform, "lambd")
            given = trace.stand_in(inner)(given)
    return given


class Chain:
    """Known steps, for one picture at a time. The last run of steps that work by value is one table, if it can be."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self._stop = max((place + 1 for place, step in enumerate(steps) if step.kind == "by value"), default=0)
        before = [place + 1 for place, step in enumerate(steps[: self._stop]) if step.kind != "by value"]
        self._start = max(before, default=0)
        self.examples: list[Any] | None = []  # before and after each step, for the first picture
        self.table: Table | None = None

    def __call__(self, picture: Any) -> Any:
        if self.examples is not None:
            self.examples.append(picture)
            for step in self.steps:
                self.examples.append(step.transform(self.examples[-1]))
            return self.examples[-1]
        picture, place = self._head(picture), self._start
        if self.table and self.table.has_layout and self._is_usual(picture) and min(picture.size) > 1:
            picture, place = self.table.apply(picture), self._stop
        for step in self.steps[place:]:
            picture = step.apply(picture)
        return floats.real(picture)

    def _head(self, picture: Any) -> Any:
        for step in self.steps[: self._start]:
            picture = step.apply(picture)
        return picture

    def _is_usual(self, picture: Any) -> bool:
        return is_picture(picture) and picture.mode == self._mode

    def settle(self, examples: list[Any]) -> None:
        """Make the table, for pictures like the first."""
        middle, self.examples = examples[self._start], None
        self._mode, planes = middle.mode if is_picture(middle) else None, _planes(middle)
        if planes is not None and self._stop:
            self._shape = planes.shape
            with contextlib.suppress(GaveUp):  # the steps then run as they are
                self.table, _ = table_of(self.steps[self._start : self._stop], middle)
        self._tail = self.steps[self._stop :]
        self.has_sink = bool(self.table) and all(step.erases for step in self._tail)
        self._kind = type(examples[self._stop])
        self.saves_work = bool(self.table and self._mode)

    def sink(self, run: Run) -> tuple[Any, Callable[..., None]]:
        assert self.table
        out = _room(run, self.table, self._shape, may_defer=not self._tail)
        places = out.pixels.numpy() if type(out) is Deferred else floats.bits_of(out)
        table = self.table if type(out) is not Deferred else floats.unchanged(self._shape[0])

        def fill(place: int, picture: Any) -> None:
            picture = self._head(picture)
            if not self._mode:
                planes = _planes(picture)
                if planes is None or planes.shape != self._shape:
                    raise Unfit("a picture has another size or type")
                table.look_up_one(planes, places[place])
            else:
                if not floats.is_photo(picture) and self._is_usual(picture):
                    picture.load()  # a TIFF may be turned as it is decoded
                if not self._is_usual(picture) or (picture.height, picture.width) != self._shape[1:]:
                    raise Unfit("a picture has another size or mode")
                is_small = floats.is_photo(picture) and picture.is_encoded and not self._tail
                run.beside(functools.partial(table.look_up_picture, picture, places[place]), is_small=is_small)
            for step in self._tail:
                given = out[place].as_subclass(self._kind)
                if (erased := step.transform(given)) is not given:
                    out[place] = erased

        return out, fill


def put_decoding_off(nodes: list[Node], guards: Guards) -> None:
    """Delay the decoding of a file that only one chain uses, until the chain has said which part it needs."""
    for node in nodes:
        given = node.arguments[0] if type(node.function) is Chain else None
        if not given or not node.function.steps[0].gains or sum(given in each.inputs for each in nodes) > 1:  # type: ignore[union-attr]
            continue
        names = ("PIL.Image", "PIL.ImageFile", "PIL.JpegImagePlugin", "torchvision.datasets.folder")
        modules = [sys.modules[name] for name in names if name in sys.modules]
        classes = [
            vars(module)[name]
            for module in modules
            for name in ("Image", "ImageFile", "JpegImageFile")
            if isinstance(vars(module).get(name), type)
        ]
        if not all(map(guards.is_unpatched, (*modules, *classes))):
            return
        if given.name in ("default_loader", "pil_loader") and len(given.operands) == 1:
            if guards.equal(sys.modules["torchvision"].get_image_backend) == "PIL":
                given.function = floats.loaded
        elif given.name == "convert" and given.arguments[1:] == ("RGB",) and not given.keywords:
            given.function = floats.converted


def _refuse_writes(steps: list[Step], given: Any) -> None:
    """Give up if a step works in place, unless an earlier step has surely made the tensor that it writes to."""
    is_own = not isinstance(given, graph.ARRAYS)
    for step in steps:
        if step.writes and not is_own:
            raise GaveUp(f"its {type(step.transform).__name__} works in place")
        is_own = is_own or (type(step.transform).__name__ in ("ToTensor", "ToPILImage") and "uint8" in str(given.dtype))


def _pixels_behind(node: Node) -> Node | None:
    """Return the node of the array of bytes that a picture is, or was made of."""
    if is_picture(node.example) and node.name == "convert" and node.arguments[1:] == (node.example.mode,):
        return _pixels_behind(node.arguments[0]) if node.arguments[0].example.mode == node.example.mode else None
    if is_picture(node.example):
        array = node.arguments[0] if node.name.endswith("fromarray") and node.unary() else None
        return array if array and array.form and np.array_equal(array.example, node.example) else None
    return node if type(node.example) in graph.ARRAYS else None


def _chain(trace: "Trace", steps: list[Step], given: Any) -> Value:
    draws = any(step.draws for step in steps)
    if not isinstance(given, Value) or not (isinstance(given.example, graph.ARRAYS) or given.node.is_large):
        raise GaveUp("it gives a transform something that is no single picture")
    if not trace.takes_pictures or trace.batch_size:
        raise GaveUp("it transforms pictures")
    if draws and trace.guards.same(threading.current_thread) is not threading.main_thread():
        raise GaveUp("its transforms draw, and the loop runs beside the main thread")
    if draws and any(hasattr(trace.guards.same(getattr, torch, name), "__dict__") for name in ("rand", "randint")):
        raise GaveUp("torch's random functions have been patched")
    _refuse_writes(steps, given.example)
    chain = Chain(steps)
    name = ", ".join(
        dict.fromkeys(getattr(step.transform, "__name__", type(step.transform).__name__) for step in steps)
    )
    with undrawn() if draws else contextlib.nullcontext():
        node: Node = trace.node(name, chain, Entry(draws=draws), [given.node], {})
    examples = chain.examples or []
    chain.settle(examples)
    if not isinstance(given.example, graph.ARRAYS) and isinstance(node.example, torch.Tensor):
        node.is_new, node.roots = True, frozenset([node.number])
    source = None if node.is_in_order else _pixels_behind(given.node)
    is_batched = source and not source.is_constant and not source.is_large and _planes(source.example) is not None
    if is_batched and (not draws or torch.get_default_dtype() is torch.float32):  # `torch.rand` draws in that dtype
        with contextlib.suppress(GaveUp):  # the steps then run for each sample
            if (moves := _moves(steps, examples)) is not None and isinstance(node.example, torch.Tensor):
                table, _ = table_of([step for step in steps if step.kind == "by value"], examples[0])
                node.rule = Batched(_whole_batch(trace, moves, table), (source,))  # type: ignore[arg-type]
                node.unstacks, node.is_large, node.is_static = draws, False, True
    node.is_in_order |= draws and not node.rule
    node.sink = chain.sink if chain.has_sink and not node.is_constant else None
    trace.facts.has_pictures |= node.rule is not None or chain.saves_work
    trace.facts.has_photos |= any(step.gains and floats.is_worthwhile(each) for step, each in zip(steps, examples))
    return Value(trace, node)


def _room(run: Run, table: Table, shape: Sequence[int], *, may_defer: bool = True) -> Any:
    """Return the column, still empty."""
    node = run.node
    may_defer = may_defer and run.tools.defers_table and node.is_output and node.defers
    defers = may_defer and table.values.element_size() > 1
    dtype = torch.uint8 if defers else table.values.dtype
    memory = run.memory(shape, dtype)
    memory = torch.empty((run.count, *shape), dtype=dtype) if memory is None else memory
    return Deferred(memory, table) if defers else memory


def _whole_batch(trace: "Trace", moves: list[Move], table: Table) -> Callable[..., Any]:
    first_word = trace.facts.words
    trace.facts.words += sum(move.words for move in moves)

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
            table.look_up(pixels, floats.bits_of(out))
        return out

    return compute
