"""Pieces that the reducers build a payload from."""

from collections.abc import Callable
from typing import Any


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


def ignore(*_: Any) -> None:
    """A state setter for state that does its work by being unpickled."""


class Unshippable(Exception):
    """`culprit` would not be the same thing in a fresh worker. The message ends "it is ..."."""

    def __init__(self, culprit: Any, reason: str, *, needs_this_process: bool = False) -> None:
        super().__init__(reason)
        self.culprit, self.needs_this_process = culprit, needs_this_process


class CannotShip(Exception):
    """The message says which attribute, and why."""

    def __init__(self, text: str, needs_this_process: bool = False) -> None:
        super().__init__(text)
        self.needs_this_process = needs_this_process  # as an attribute, it survives pickling
