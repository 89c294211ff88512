"""The stand-ins that traced code works on, and the rewriting of its bytecode that lets them see every operation."""

import dis
import functools
import inspect
import itertools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from surefeed._objects.reach import nested_code, steps_of

if TYPE_CHECKING:
    from surefeed._plans.tracer import Trace

# The stand-ins that traced code works on.
#
# Traced code never holds an object that it could change, or through which it could act. It holds immutable values,
# its own local containers, and proxies. A proxy passes each use to its `Symbol`, which records it or gives up.


class GaveUp(BaseException):
    """The code does something that no plan covers. It is no `Exception`, so that no library's handler catches it."""


class Symbol:
    """Each method is one way to use an object. By default all of them give up."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace

    @property
    def title(self) -> str:
        return "a value"

    def give_up(self, action: str) -> NoReturn:
        raise GaveUp(f"it {action} {self.title}")

    def as_argument(self) -> Any:
        """Return the node or the literal that stands for it in a recorded call."""
        self.give_up("passes on")

    def attribute(self, name: str) -> Any:
        self.give_up(f"uses .{name} of")

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        self.give_up("calls")

    def item(self, key: Any) -> Any:
        self.give_up("indexes")

    def set_item(self, key: Any, item: Any) -> None:
        self.give_up("writes to")

    def operate(self, operation: Callable[..., Any], *operands: Any) -> Any:
        return self.trace.call(operation, *operands)

    def length(self) -> Any:
        """Return a number, or a value that stands for one."""
        self.give_up("takes the length of")

    def iterate(self) -> Iterator[Any]:
        self.give_up("loops over")

    def contains(self, key: Any) -> bool:
        self.give_up("searches")

    def truth(self) -> bool:
        self.give_up("branches on")

    def kind(self) -> type:
        """Return the class of the real object."""
        self.give_up("asks for the type of")


class Method(Symbol):
    """A function of ours, which gets the arguments as the traced code gave them."""

    def __init__(self, trace: "Trace", function: Callable[..., Any]) -> None:
        super().__init__(trace)
        self._function = function

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)


class Proxy:
    __slots__ = ("symbol",)
    __array_ufunc__ = None  # so that a NumPy scalar leaves arithmetic to the proxy

    def __init__(self, symbol: Symbol) -> None:
        object.__setattr__(self, "symbol", symbol)


def symbol_of(thing: Any) -> Any:
    """Return the symbol behind a proxy. Anything else is returned as it is."""
    return object.__getattribute__(thing, "symbol") if type(thing) is Proxy else thing


def proxy_of(thing: Any) -> Any:
    return Proxy(thing) if type(thing) is not Proxy and isinstance(thing, Symbol) else thing


def _passing_on(use: Callable[..., Any]) -> Callable[..., Any]:
    def method(proxy: Proxy, /, *arguments: Any, **keywords: Any) -> Any:
        symbol = symbol_of(proxy)
        try:
            symbol.trace.count_use()
            return proxy_of(use(symbol, *arguments, **keywords))
        except (Exception, GaveUp) as error:  # it is remembered, as compiled code on the way may clear it
            reason = str(error) if isinstance(error, GaveUp) else f"it makes an unusual use of {symbol.title}"
            symbol.trace.refusal = symbol.trace.refusal or reason
            raise GaveUp(reason).with_traceback(error.__traceback__) from None

    return method


def _operator(operation: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def use(symbol: Symbol, *others: Any) -> Any:
        operands = [symbol, *map(symbol_of, others)]
        return symbol.operate(operation, *(operands[::-1] if is_reflected else operands))

    return use


def _refusing(action: str) -> Callable[..., Any]:
    return lambda symbol, *_: symbol.give_up(action)


OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_USES: dict[str, Any] = {
    "getattribute": lambda symbol, name: symbol.attribute(name),
    "call": lambda symbol, /, *arguments, **keywords: symbol.call(*arguments, **keywords),
    "getitem": lambda symbol, key: symbol.item(key),
    "setitem": lambda symbol, key, item: symbol.set_item(key, item),
    "iter": lambda symbol: iter([proxy_of(item) for item in symbol.iterate()]),
    "contains": lambda symbol, key: symbol.contains(key),
    "bool": lambda symbol: symbol.truth(),
    "enter": lambda symbol: symbol.attribute("__enter__").call(),
    "exit": lambda symbol, *details: symbol.attribute("__exit__").call(*details),
    **dict.fromkeys("setattr delattr delitem".split(), _refusing("writes to")),
    **dict.fromkeys("str repr format bytes fspath".split(), _refusing("makes text of")),
    **dict.fromkeys(
        "hash index int float complex round trunc floor ceil reversed next await aiter instancecheck "
        "subclasscheck".split(),
        _refusing("needs a plain number or key in place of"),
    ),
    **{name: _operator(getattr(operator, name)) for name in "neg pos abs invert lt le gt ge eq ne".split()},
}
for _name in OPERATORS:
    _operation = getattr(operator, f"__{_name}__")
    _USES[_name], _USES[f"r{_name}"] = _operator(_operation), _operator(_operation, is_reflected=True)
    _USES[f"i{_name}"] = _operator(getattr(operator, f"i{_name}"))
for _name, _use in _USES.items():
    setattr(Proxy, f"__{_name}__", _passing_on(_use))


# Prepare a function's bytecode for a trace.
#
# The copy has no exception handlers, so that it can't go on after the trace has given up. And where Python would
# insist on real text or a real number, as in an f-string, the copy calls a function of ours that takes proxies too.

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
    prefix = [dis.EXTENDED_ARG, argument >> 8] if is_wide or argument > 255 else []
    return bytes([*prefix, opcode, argument & 255])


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
def prepared_code(code: types.CodeType, file_name: str) -> types.CodeType:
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
                where = f"{code.co_name} of {os.path.basename(file_name)}"
                raise GaveUp(f"it has an import or a match statement in {where}")
            if step.opname == "SETUP_FINALLY":
                raise GaveUp(f"it has a try statement in {code.co_name}, for which a plan needs Python 3.11")
    return _rewritten(code) if sys.version_info >= (3, 11) else code
