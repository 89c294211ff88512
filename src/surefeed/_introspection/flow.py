"""Questions about the order in which a function's code runs: its loops, its yields, and whether it can end."""

import collections
import dis
import gc
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from surefeed._introspection.bytecode import facts_of, functions_in, steps_of

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_COUNTERS = (itertools.count, itertools.repeat, type(iter(range(0))))


def is_generator(code: types.CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def loaded_names(step: dis.Instruction) -> tuple[Any, ...]:
    """Return the variables or the attribute that an instruction reads. Python 3.13 has some that read two."""
    if "LOAD_" not in step.opname or step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _loops(code: types.CodeType) -> list[tuple[int, int]]:
    """Return the first and the last offset of each loop."""
    ends: dict[int, int] = {}
    for step in steps_of(code):
        if step.opcode in _JUMPS and step.argval <= step.offset:
            ends[step.argval] = step.offset
    return sorted(ends.items())


def for_loops(code: types.CodeType) -> list[tuple[int, int]]:
    return [(step.offset, step.argval) for step in steps_of(code) if step.opname == "FOR_ITER"]


def _next_yield(code: types.CodeType, offset: int) -> dis.Instruction | None:
    return next((s for s in steps_of(code) if s.offset > offset and s.opname in ("YIELD_VALUE", "YIELD_FROM")), None)


def precedes_loop_of_yields(code: types.CodeType, offset: int) -> bool:
    """Say whether the next yield lies in a loop that begins after this place, so that one visit serves many samples."""
    step = _next_yield(code, offset)
    if step is None:
        return False
    return step.opname == "YIELD_FROM" or any(offset < first <= step.offset <= last for first, last in _loops(code))


def leads_to_one_yield(code: types.CodeType, offset: int) -> bool:
    """Say whether what is computed at this place goes into the next sample, which nothing can leave out."""
    step = _next_yield(code, offset)
    if step is None or precedes_loop_of_yields(code, offset):
        return False
    around = {first for first, last in _loops(code) if first <= step.offset <= last}
    between = [each for each in steps_of(code) if offset < each.offset < step.offset and each.opcode in _JUMPS]
    return not any(jump.argval > step.offset or jump.argval in around for jump in between)


def is_in_loop(code: types.CodeType, offset: int) -> bool:
    return any(first <= offset <= last for first, last in _loops(code))


def can_return(code: types.CodeType, endless_loop: int | None = None) -> bool:
    """Say whether any way leads to a return. `endless_loop` is the offset of a `for` that never runs out."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    waiting, seen = [0, *(places[entry.target] for entry in handlers)], set()
    while waiting:
        place = waiting.pop()
        if place in seen or place >= len(steps):
            continue
        seen.add(place)
        step = steps[place]
        if step.opname in _RETURNS:
            return True
        if step.opcode in _JUMPS and step.offset != endless_loop:
            waiting.append(places[step.argval])
        if step.opname not in (*_ALWAYS_JUMP, "RAISE_VARARGS", "RERAISE"):
            waiting.append(place + 1)
    return False


def _iterators_in(holder: Any) -> list[Any]:
    """Return the iterators that a suspended generator, or a wrapper such as `map`, holds."""
    parts = gc.get_referents(holder)
    parts += [inner for part in parts if type(part) in (tuple, types.FrameType) for inner in gc.get_referents(part)]
    return [part for part in parts if hasattr(type(part), "__next__")]


def _loop_iterators(generator: Any) -> Iterator[Any]:
    """Yield the iterators of the `for` loops that the generator stands in, outermost first."""
    variables = collections.Counter(map(id, generator.gi_frame.f_locals.values()))
    for iterator in _iterators_in(generator):
        variables[id(iterator)] -= 1
        if variables[id(iterator)] < 0:
            yield iterator


def is_endless(iterator: Any, depth: int = 8) -> bool:
    """Say whether the code of an iterator that has begun shows that it can't end. In doubt, the answer is no."""
    kind = type(iterator)
    if not depth:
        return False
    if kind in (itertools.count, itertools.cycle):
        return True
    if kind is itertools.repeat:
        return not _has_length_hint(iterator)
    if kind in (map, filter, zip, enumerate, itertools.starmap):
        sources = _iterators_in(iterator)
        return bool(sources) and all(is_endless(source, depth - 1) for source in sources)
    if kind is types.AsyncGeneratorType:
        return not can_return(iterator.ag_code)
    if kind is types.GeneratorType:
        return iterator.gi_frame is not None and _generator_is_endless(iterator, depth)
    methods = [each for base in kind.__mro__ for member in vars(base).values() for each in functions_in(member)]
    names = {name for method in methods for name in facts_of(method.__code__).names}
    is_python = any(method.__name__ == "__next__" for method in methods)
    return is_python and names.isdisjoint(("StopIteration", "next", "__next__", "send"))


def _has_length_hint(iterator: Any) -> bool:
    try:
        iterator.__length_hint__()
    except TypeError:
        return False
    return True


def _generator_is_endless(generator: Any, depth: int) -> bool:
    if generator.gi_yieldfrom is not None and is_endless(generator.gi_yieldfrom, depth - 1):
        return True
    here = generator.gi_frame.f_lasti
    outermost = next((first for first, last in for_loops(generator.gi_code) if first < here < last), None)
    loops_for_ever = outermost is not None and is_endless(next(_loop_iterators(generator), None), depth - 1)
    return not can_return(generator.gi_code, outermost if loops_for_ever else None)


def walks_through_data(iterator: Any, depth: int = 8) -> bool:
    """Say whether it holds a place in a list, a file or the like, and not only counts its steps."""
    if type(iterator) in (types.GeneratorType, map, filter, zip, enumerate, itertools.starmap):
        return bool(depth) and any(walks_through_data(inner, depth - 1) for inner in _iterators_in(iterator))
    return type(iterator) not in _COUNTERS and not isinstance(
        getattr(type(iterator), "__next__", None), types.FunctionType
    )
