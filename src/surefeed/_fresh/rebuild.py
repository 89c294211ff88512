"""The steps that a payload is made of. Each runs in a fresh worker, while the payload is unpickled."""

import abc
import builtins
import contextlib
import functools
import importlib
import importlib.util
import marshal
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from surefeed._base import processes
from surefeed._base.errors import Unshippable
from surefeed._base.memory import Descriptor
from surefeed._base.processes import Received
from surefeed._objects import pickler
from surefeed._objects.origins import namespace_of

# Pieces that the reducers build a payload from.


class Call:
    """Unpickles as `function(*arguments)`, at its place in the stream."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Later:
    """Unpickles as a list that is worked out only when the pickler gets here."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return list, (self._make(),)


def same(thing: Any) -> Any:
    """Return the argument, for an object that unpickles as another one does."""
    return thing


def ignore(*_: Any) -> None:
    """Do nothing. This is the state setter for a state that does its work by being unpickled."""


# The descriptors that travel with a payload, on both sides.


def received() -> Received:
    """Stand as a placeholder in a dump. The unpickler puts the worker's `Received` in its place."""
    raise RuntimeError("only a worker's unpickler can open a payload")


RECEIVED = Call(received)


def descriptor(received: Received, number: int) -> int:
    return received.descriptors[number]


class Packing(Protocol):
    """The `Packer`, as far as the reducers of handles need it."""

    @property
    def sent(self) -> "SentDescriptors": ...


class SentDescriptors:
    """With `remote`, the payload goes to another machine, and nothing can be shared with it."""

    def __init__(self, remote: bool, imports: set[str]) -> None:
        """`imports` gathers the libraries that the server is to import ahead."""
        self.remote, self.imports = remote, imports
        self.descriptors: list[int] = []
        self._numbers: dict[int, int] = {}
        self._owners: list[Any] = []

    def share(self, culprit: Any, what: str) -> None:
        """Raise if the payload goes to another machine. Call this for everything that is shared and not copied."""
        if self.remote:
            raise Unshippable(culprit, f"{what}, which can't cross machines")

    def borrow(self, fd: int, owner: Any, what: str) -> Call:
        """Send a descriptor that stays open for as long as `owner` lives."""
        self.share(owner, what)
        return self.send(fd, owner)

    def send(self, fd: int, owner: Any) -> Call:
        """Do as `borrow` does, for memory through which the loop can't steer the dataset."""
        if fd not in self._numbers:
            self._numbers[fd] = len(self.descriptors)
            self.descriptors.append(fd)
            self._owners.append(owner)
        return Call(descriptor, RECEIVED, self._numbers[fd])

    def duplicate(self, fd: int, culprit: Any, what: str) -> Call:
        """Send a descriptor that the user may close meanwhile."""
        self.share(culprit, what)
        return Call(descriptor, RECEIVED, self.enclose(fd))

    def enclose(self, fd: int) -> int:
        """Send a copy of a descriptor, and give its place among the payload's."""
        if fd not in self._numbers:
            copy = Descriptor(os.dup(fd))
            self.send(copy.fd, copy)
            self._numbers[fd] = self._numbers[copy.fd]
        return self._numbers[fd]


# Rebuild the user's modules, classes and functions, without running their source.
#
# Everything here may be asked twice for one thing, by a later payload or by a cycle. The first wins.

_shells: dict[int, types.ModuleType] = {}
_filled: set[int] = set()
_kept: list[Any] = []


def shell(token: int, name: str | None, basics: dict[str, Any], names: frozenset[str]) -> types.ModuleType:
    """Return a module that holds the globals that were shipped, and fetches others when they are asked for."""
    if token in _shells:
        return _shells[token]

    class Shell(types.ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            if attribute in names and attribute not in basics:
                bind(self, {attribute: processes.ask_trainer("global", (token, attribute))})
                return vars(self)[attribute]
            if attribute == "__all__":
                return [each for each in names if not each.startswith("_")]
            if "__getattr__" in names and not attribute.startswith("__"):
                return (vars(self).get("__getattr__") or Shell.__getattr__(self, "__getattr__"))(attribute)
            raise AttributeError(f"module {self.__name__!r} has no attribute {attribute!r}")

        def __dir__(self) -> list[str]:
            return sorted({*names, *vars(self)})

    module = _shells[token] = Shell(name or "unnamed")
    vars(module).update(basics, __builtins__=builtins)
    if name and name != "__main__":
        path, folders = basics.get("__file__"), basics.get("__path__")
        spec = path and importlib.util.spec_from_file_location(name, path, submodule_search_locations=folders)
        module.__spec__ = spec or importlib.machinery.ModuleSpec(name, None, is_package=folders is not None)
    if name:
        sys.modules[name] = module
    return module


def bind(module: types.ModuleType, values: dict[str, Any]) -> None:
    namespace = namespace_of(module)
    for name, value in values.items():
        namespace.setdefault(name, value)


def _first_fill(thing: Any) -> bool:
    if id(thing) in _filled:
        return False
    _filled.add(id(thing))
    return True


def _keep(thing: Any, token: str) -> Any:
    pickler.register_token(thing, token)
    _kept.append(thing)
    return thing


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(target: types.CellType, contents: tuple[Any]) -> None:
    (target.cell_contents,) = contents


def function(token: str, code: bytes, module: types.ModuleType, closure: Any) -> Any:
    known = pickler.find_by_name(token)
    return known or _keep(types.FunctionType(marshal.loads(code), namespace_of(module), None, None, closure), token)


def fill_function(target: Any, attributes: dict[str, Any]) -> None:
    if _first_fill(target):
        for name, value in attributes.items():
            setattr(target, name, value)


def set_defaults(target: Any, positional: Any, by_keyword: Any) -> None:
    target.__defaults__, target.__kwdefaults__ = positional, by_keyword


def on_demand(real: Any, module: types.ModuleType, names: list[str]) -> Any:
    """Wrap a method that workers seldom call, so that a call first fetches the globals that it uses."""

    @functools.wraps(real)
    def fetching(*arguments: Any, **keywords: Any) -> Any:
        for name in names:
            getattr(module, name)
        return real(*arguments, **keywords)

    return fetching


@contextlib.contextmanager
def _without_subclass_hooks(classes: list[type]) -> Iterator[None]:
    hooks = {kind: vars(kind)["__init_subclass__"] for kind in classes if "__init_subclass__" in vars(kind)}
    hooks = {kind: hook for kind, hook in hooks.items() if isinstance(hook, classmethod)}
    for kind in hooks:
        type.__delattr__(kind, "__init_subclass__")
    try:
        yield
    finally:
        for kind, hook in hooks.items():
            type.__setattr__(kind, "__init_subclass__", hook)


def _native(meta: type, name: str) -> Any:
    """Return the nearest `__new__` or `__init__` of a metaclass that is written in C."""
    methods = (vars(base).get(name) for base in meta.__mro__)
    return next(m for m in methods if isinstance(m, (types.BuiltinFunctionType, types.WrapperDescriptorType)))


def bare_class(token: str, meta: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    """Make an empty class. What its metaclass and its bases' hooks once did is in the attributes that follow."""
    if (known := pickler.find_by_name(token)) is not None:
        return known
    create = abc.ABCMeta.__new__ if issubclass(meta, abc.ABCMeta) else _native(meta, "__new__")
    ancestors = [ancestor for base in bases for ancestor in base.__mro__]
    try:
        with _without_subclass_hooks([kind for kind in ancestors if pickler.token_of(kind)]):
            made = create(meta, name, bases, dict(namespace))  # a library's hook may have to register it
    except Exception:  # a library's hook wants arguments that are gone; a second failure is passed on
        with _without_subclass_hooks(ancestors):
            made = create(meta, name, bases, dict(namespace))
    _native(meta, "__init__")(made, name, bases, namespace)
    return _keep(made, token)


def set_class_attributes(target: type, attributes: dict[str, Any]) -> None:
    if id(target) not in _filled:
        for name, value in attributes.items():
            _native(type(target), "__setattr__")(target, name, value)


def finish_class(target: Any, names: frozenset[str], virtual_subclasses: list[type]) -> None:
    if _first_fill(target):
        for name in vars(target).keys() - names:
            with contextlib.suppress(AttributeError, TypeError):
                type.__delattr__(target, name)
        for subclass in virtual_subclasses:
            abc.ABCMeta.register(target, subclass)


def enum_member(kind: Any, name: str | None, value: Any, base: Any, content: Any) -> Any:
    if id(kind) in _filled:
        return kind(value)
    member = object.__new__(kind) if base is object else base.__new__(kind, content)
    vars(member).update(_name_=name, _value_=value)
    return member


def fill_missing(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        vars(target).setdefault(name, value)


def cached_function(wrapped: Any, parameters: dict[str, Any]) -> Any:
    primer: list[Any] = []

    @functools.wraps(wrapped)
    def on_miss(*arguments: Any, **keywords: Any) -> Any:
        return primer.pop() if primer else wrapped(*arguments, **keywords)

    cached: Any = functools.lru_cache(**parameters)(on_miss)
    cached.__wrapped__, cached._primer = wrapped, primer
    return cached


def prime_cache(cached: Any, entries: list[tuple[tuple[Any, ...], dict[str, Any], Any]]) -> None:
    """Put back what was cached: the script may have changed it since, or what it was computed from."""
    for arguments, keywords, value in entries:
        cached._primer.append(value)
        cached(*arguments, **keywords)
        cached._primer.clear()


class LeftBehind:
    """Stands for a global that can't be shipped, in a module that code searches by name."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            f"The global {vars(self)['_name']} can't be copied to a fresh worker. Create it in worker_init_fn, "
            'or pass multiprocessing_context="fork".'
        )

    __getattr__ = __call__ = __bool__ = __iter__ = __getitem__ = __len__ = __str__ = __eq__ = _refuse  # type: ignore[assignment]
    __hash__ = object.__hash__


_alias_values: dict[Any, list[Any]] = {}


def type_alias(name: str, parameters: list[str]) -> Any:
    """Make a type alias. Only the `type` statement makes one whose value is looked up later."""
    names: dict[str, Any] = {"__name__": "__main__", "_surefeed_value": []}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = _surefeed_value[0]", names)
    _alias_values[names[name]] = names["_surefeed_value"]
    return names[name]


def fill_alias(alias: Any, value: list[Any]) -> None:
    _alias_values.pop(alias).extend(value)
