"""The stand-ins that traced code works on.

Traced code never holds an object that it could change, or through which it could act. It holds immutable values,
its own local containers, and proxies. A proxy passes each use to its `Symbol`, which records it or gives up.
"""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from surefeed._fastpath.tracer import Trace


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
