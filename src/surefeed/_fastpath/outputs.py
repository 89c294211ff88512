"""The shape of a traced sample: its containers, and the values in them."""

from collections.abc import Callable, Iterator
from typing import Any

from surefeed._fastpath.symbols import GaveUp, Symbol, symbol_of
from surefeed._fastpath.values import MOST_ITEMS, Value


def opened(sample: Any) -> Any:
    """Return the sample as tuples, lists and dicts of values and constants. Raises GaveUp."""
    thing = symbol_of(sample)
    if isinstance(thing, Value) and type(thing.example) in (tuple, list):
        thing = type(thing.example)(thing.iterate())
    elif isinstance(thing, Value) and type(thing.example) is dict and len(thing.example) <= MOST_ITEMS:
        thing = {key: thing.item(key) for key in thing.fact(list)}
    if type(thing) in (tuple, list) and thing:
        return type(thing)(map(opened, thing))
    if type(thing) is dict and thing and all(type(key) in (str, int) for key in thing):
        return {key: opened(item) for key, item in thing.items()}
    if isinstance(thing, Value) and (thing.is_stacked or type(thing.example) is str):
        return thing
    if type(thing) in (int, float, bool, str):
        return thing
    raise GaveUp(f"it returns {thing.title if isinstance(thing, Symbol) else type(thing).__name__}")


def values_in(sample: Any) -> Iterator[Value]:
    if type(sample) in (tuple, list, dict):
        for part in sample.values() if type(sample) is dict else sample:
            yield from values_in(part)
    elif isinstance(sample, Value):
        yield sample


def mapped(sample: Any, change: Callable[[Value], Any]) -> Any:
    """Return the same containers, with each value changed."""
    if type(sample) is dict:
        return {key: mapped(part, change) for key, part in sample.items()}
    if type(sample) in (tuple, list):
        return type(sample)(mapped(part, change) for part in sample)
    return change(sample) if isinstance(sample, Value) else sample
