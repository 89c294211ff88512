"""Prepare a function's bytecode for a trace.

The copy has no exception handlers, so that it can't go on after the trace has given up. And where Python would
insist on real text or a real number, as in an f-string, the copy calls a function of ours that takes proxies too.
"""

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from surefeed._fastpath.symbols import GaveUp, Proxy, proxy_of, symbol_of
from surefeed._introspection.bytecode import nested_code, steps_of

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CONVERSIONS = (None, str, repr, ascii)
_JUMPS = frozenset(dis.hasjrel)


def join_texts(*pieces: str) -> str:
    return "".join(pieces)


def _proxy_in(thing: Any) -> Any:
    if type(thing) is slice:
        thing = thing.start, thing.stop, thing.step
    if type(thing) in (tuple, list, dict):
        found = map(_proxy_in, thing.values() if type(thing) is dict else thing)
        return next((each for each in found if each is not None), None)
    return thing if type(thing) is Proxy else None


def _apply(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    proxy = _proxy_in((arguments, keywords))
    if proxy is None:
        return function(*arguments, **keywords)
    return proxy_of(symbol_of(proxy).trace.call(function, *arguments, **keywords))


def _formatted(conversion: Any, value: Any, specification: Any = "") -> Any:
    return _apply(format, _apply(conversion, value) if conversion else value, specification)


def _item(container: Any, key: Any) -> Any:
    if type(container) is Proxy or _proxy_in(key) is None:
        return container[key]
    return _apply(operator.getitem, container, key)


def _remainder(left: Any, right: Any) -> Any:
    return _apply(operator.mod, left, right) if type(left) is str else left % right


def _with_text_methods(thing: Any) -> Any:
    if type(thing) is not str:
        return thing

    def join(items: Any) -> Any:
        return _apply(str.join, thing, items if type(items) is Proxy else list(items))

    return types.SimpleNamespace(format=functools.partial(_apply, str.format, thing), join=join)


class _Hook:
    """`operands @ hook` calls its function. That takes the same few instructions in every version of Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __rmatmul__(self, operands: tuple[Any, ...]) -> Any:
        return self._function(*operands)


def _hook_for(step: dis.Instruction) -> tuple[Callable[..., Any], int] | None:
    """Return the function that goes in place of the instruction, and how many operands it takes from the stack."""
    name, argument = step.opname, step.arg or 0
    if name == "FORMAT_VALUE":
        return functools.partial(_formatted, _CONVERSIONS[argument & 3]), 2 if argument & 4 else 1
    if name in ("FORMAT_SIMPLE", "FORMAT_WITH_SPEC"):
        return functools.partial(_formatted, None), 1 if name == "FORMAT_SIMPLE" else 2
    if name == "CONVERT_VALUE":
        return functools.partial(_apply, _CONVERSIONS[argument]), 1  # type: ignore[arg-type]
    if name == "BUILD_STRING":
        return functools.partial(_apply, join_texts), argument
    if name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]"):
        return _item, 2
    if name in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in ("format", "join"):
        return _with_text_methods, 1
    return (_remainder, 2) if (name, step.argrepr) == ("BINARY_OP", "%") else None


def _encoded(opcode: int, argument: int, *, is_wide: bool = False) -> bytes:
    return bytes([dis.EXTENDED_ARG, argument >> 8] * (is_wide or argument > 255) + [opcode, argument & 255])


@functools.cache
def _matmul() -> bytes:
    """Return the instruction `@`, with its caches."""
    code = (lambda left, right: left @ right).__code__
    start, stop = (step.offset for step in list(dis.get_instructions(code))[-2:])
    return code.co_code[start:stop]


def _line_entries(size: int, change: int) -> bytes:
    """Return the entries of a location table for so many bytes of code, whose line is `change` below the last."""
    entries, number = bytearray(), -change << 1 | 1 if change < 0 else change << 1
    for start in range(0, size // 2, 8):
        entries.append(0xE8 | min(size // 2 - start, 8) - 1)  # the form without columns
        while number >= 64:
            entries.append(64 | number & 63)
            number >>= 6
        entries.append(number)
        number = 0
    return bytes(entries)


def _rewritten(code: types.CodeType) -> types.CodeType:
    constants = [_rewritten(each) if type(each) is types.CodeType else each for each in code.co_consts]
    steps, old = list(dis.get_instructions(code)), code.co_code
    sizes = [end - step.offset for step, end in zip(steps, [*(step.offset for step in steps[1:]), len(old)])]
    parts = []
    for step, size in zip(steps, sizes):
        part = _encoded(step.opcode, step.arg or 0, is_wide=step.opcode in _JUMPS) + bytes(size - 2)
        if hook := _hook_for(step):
            constants.append(_Hook(hook[0]))
            call = _encoded(dis.opmap["BUILD_TUPLE"], hook[1]) + _encoded(dis.opmap["LOAD_CONST"], len(constants) - 1)
            part = call + _matmul() + (part if hook[0] is _with_text_methods else b"")
        parts.append(b"" if step.opcode == dis.EXTENDED_ARG else part)
    starts = dict(zip((step.offset for step in steps), itertools.accumulate(map(len, parts), initial=0)))
    lines, line = b"", code.co_firstlineno
    for place, (step, part) in enumerate(zip(steps, parts)):
        if step.opcode in _JUMPS:
            distance = abs(starts[step.argval] - starts[step.offset] - len(part)) // 2
            parts[place] = _encoded(step.opcode, distance, is_wide=True) + part[4:]
        if part:
            now = (step.positions and step.positions.lineno) or line
            lines, line = lines + _line_entries(len(part), now - line), now
    return code.replace(
        co_code=b"".join(parts),
        co_consts=tuple(constants),
        co_linetable=lines,
        co_exceptiontable=b"",
        co_stacksize=code.co_stacksize + 1,
    )


@functools.lru_cache(maxsize=1 << 10)
def prepared(code: types.CodeType, file_name: str) -> types.CodeType:
    """Raises GaveUp for code that does what no stand-in would notice. Equal code may come from several files."""
    if code.co_flags & _NOT_PLAIN:
        raise GaveUp(f"it calls the generator or coroutine {code.co_name}")
    for each in nested_code(code):
        steps = steps_of(each)
        for before, step in zip([steps[0], *steps], steps):
            is_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
            if is_outer or step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                raise GaveUp(f"it assigns to {step.argval} in {code.co_name}")
            # Python 3.14 asks whether `tuple` is the builtin before `tuple(...)`, and calls it either way.
            is_with_none = before.opname == "LOAD_CONST" and before.argval is None
            if step.opname == "IS_OP" and not is_with_none and before.opname != "LOAD_COMMON_CONSTANT":
                raise GaveUp(f"it compares by identity in {code.co_name}")
            if step.opname.startswith(("MATCH_", "IMPORT_")):
                raise GaveUp(f"it has an import or a match statement in {code.co_name}")
            if step.opname == "SETUP_FINALLY":
                raise GaveUp(f"it has a try statement in {code.co_name}, for which a plan needs Python 3.11")
    return _rewritten(code) if sys.version_info >= (3, 11) else code
