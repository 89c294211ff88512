"""The stand-ins that traced code works on.

Traced code never holds an object that it could change, or through which it could act. It holds immutable values,
its own local containers, and proxies. A proxy passes each use to its `Symbol`, which records it or gives up.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from surefeed._fastpath.plan import Builder


class GaveUp(BaseException):
    """The code does something that no plan covers. It is no `Exception`, so that few handlers catch it."""


class Symbol:
    """Each method is one way to use an object. By default all of them give up."""

    def __init__(self, trace: Builder) -> None:
        self.trace = trace

    @property
    def title(self) -> str:
        return "a value"

    def give_up(self, action: str) -> NoReturn:
        raise GaveUp(f"it {action} {self.title}")

    def attribute(self, name: str) -> Any:
        self.give_up(f"uses .{name} of")

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        self.give_up("calls")

    def item(self, key: Any) -> Any:
        self.give_up("indexes")

    def operate(self, operation: Callable[..., Any], *operands: Any, in_place: bool = False) -> Any:
        self.give_up(f"applies {operation.__name__} to")

    def length(self) -> int:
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

    def __init__(self, trace: Builder, function: Callable[..., Any]) -> None:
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
            return proxy_of(use(symbol, *arguments, **keywords))
        except (Exception, GaveUp) as error:  # it is remembered, as the traced code may catch anything
            reason = str(error) if isinstance(error, GaveUp) else f"it meets {type(error).__name__}: {error}"[:120]
            symbol.trace.refusal = symbol.trace.refusal or reason
            raise GaveUp(reason).with_traceback(error.__traceback__) from None

    return method


def _operator(operation: Callable[..., Any], *, reflected: bool = False, in_place: bool = False) -> Callable[..., Any]:
    def use(symbol: Symbol, *others: Any) -> Any:
        operands = [symbol, *map(symbol_of, others)]
        return symbol.operate(operation, *(operands[::-1] if reflected else operands), in_place=in_place)

    return use


def _refusing(action: str) -> Callable[..., Any]:
    return lambda symbol, *_: symbol.give_up(action)


_USES: dict[str, Any] = {
    "getattribute": lambda symbol, name: symbol.attribute(name),
    "call": lambda symbol, /, *arguments, **keywords: symbol.call(*arguments, **keywords),
    "getitem": lambda symbol, key: symbol.item(key),
    "len": lambda symbol: symbol.length(),
    "iter": lambda symbol: iter([proxy_of(item) for item in symbol.iterate()]),
    "contains": lambda symbol, key: symbol.contains(key),
    "bool": lambda symbol: symbol.truth(),
    **dict.fromkeys("setattr delattr setitem delitem".split(), _refusing("writes to")),
    **dict.fromkeys("str repr format bytes fspath".split(), _refusing("makes text of")),
    **dict.fromkeys(
        "hash index int float complex round trunc floor ceil reversed next enter exit await aiter pos abs invert "
        "instancecheck subclasscheck".split(),
        _refusing("computes with"),
    ),
    **{name: _operator(getattr(operator, name)) for name in "neg lt le gt ge eq ne".split()},
}
for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    _operation = getattr(operator, f"__{_name}__")
    _USES[_name], _USES[f"r{_name}"] = _operator(_operation), _operator(_operation, reflected=True)
    _USES[f"i{_name}"] = _operator(_operation, in_place=True)
for _name, _use in _USES.items():
    setattr(Proxy, f"__{_name}__", _passing_on(_use))
