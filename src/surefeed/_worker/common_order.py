"""One shuffle in all workers, for a stream that shuffles with a global generator and then takes its share.

Under torch each worker's generators are seeded apart, so each would take its share of another order. Here every
worker has a second, common state of the three global generators, which is worker 0's at the epoch's start. Two
kinds of draws use it, and all others stay the worker's own:

- all that the stream draws before it asks which worker it is in, if worker 0 was seen to do that;
- a shuffle before the first sample that serves a whole loop of samples, and later ones at the same place.

A generator that the stream seeds itself is left alone from then on.
"""

import functools
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from surefeed._base.errors import PACKAGE
from surefeed._batches import seeds
from surefeed._introspection import flow

_NAMES = ("torch", "numpy", "random")  # in the order of `seeds.global_state`
_SHUFFLES = {"torch": ("randperm",), "numpy": ("shuffle", "permutation", "choice"), "random": ("shuffle", "sample")}
_SEEDERS = {"torch": "manual_seed", "numpy": "seed", "random": "seed"}
_MODULES = {"torch": torch, "numpy": np.random, "random": random}

Site = tuple[types.CodeType, int]


class CommonOrder:
    """Serves one epoch of one worker. `close` takes its wrappers off the libraries' functions again."""

    def __init__(self, namespaces: Iterable[dict[str, Any]], is_counted: Callable[[], bool], *, draws_first: bool):
        """`namespaces` are the globals of the stream's code, which may have imported a shuffle by name."""
        self._is_counted, self._draws_first = is_counted, draws_first
        self._common: list[Any] = []
        self._own: list[Any] | None = None  # put aside while the global generators are in the common state
        self._sites: set[tuple[Site, Site]] = set()
        self._callers: set[Site] = set()
        self.reseeded: set[str] = set()
        self.is_before_first_sample = True
        self._undo: list[tuple[dict[str, Any], str, Any]] = []
        self._wrap(list(namespaces))

    def _wrap(self, namespaces: list[dict[str, Any]]) -> None:
        wrappers = {}
        for name, module in _MODULES.items():
            for function, call in ((_SEEDERS[name], self._seed), *((each, self._shuffle) for each in _SHUFFLES[name])):
                stock = getattr(module, function)
                wrappers[id(stock)] = functools.update_wrapper(functools.partial(call, name, stock), stock)
        for namespace in (*map(vars, _MODULES.values()), *namespaces):
            for key, value in [(key, value) for key, value in namespace.items() if id(value) in wrappers]:
                namespace[key] = wrappers[id(value)]
                self._undo.append((namespace, key, value))

    def close(self) -> None:
        for namespace, key, value in self._undo:
            namespace[key] = value
        self._undo.clear()

    def start(self, common: Any) -> None:
        """The global generators have been seeded as this worker's own."""
        self._common, self._own = list(common), None
        if self._draws_first:
            self._own = list(seeds.global_state())
            seeds.set_global_state(common)

    def change_own(self, change: Callable[[], None]) -> None:
        """Call a function that sets the worker's own generators, wherever those are at the moment."""
        if self._own is None:
            change()
            return
        common = seeds.global_state()
        change()
        self._own = list(seeds.global_state())
        seeds.set_global_state(common)

    def go_own_way(self) -> None:
        """The stream has asked which worker it is in."""
        own, self._own, self._draws_first = self._own, None, False
        if own is not None:
            self._common = list(seeds.global_state())
            states = [now if name in self.reseeded else mine for name, now, mine in zip(_NAMES, self._common, own)]
            seeds.set_global_state(tuple(states))

    def has_drawn(self) -> bool:
        """Say whether the stream has drawn from a generator that it has not seeded itself, since `start`."""
        states = zip(_NAMES, seeds.fingerprint(), seeds.fingerprint(tuple(self._common)))
        return any(now != then for name, now, then in states if name not in self.reseeded)

    def after_first_sample(self) -> None:
        self.go_own_way()
        self.is_before_first_sample = False
        if not self._sites:
            self.close()
            return
        own = seeds.global_state()  # worker 0's own draws go on from the common state, which must not repeat them
        seeds.set_global_state(tuple(self._common))
        for generator in seeds.global_generators().values():
            seeds.move_on(generator)
        self._common = list(seeds.global_state())
        seeds.set_global_state(own)

    def _seed(self, name: str, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
            self.reseeded.add(name)
        return stock(*arguments, **keywords)

    def _shuffle(self, name: str, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        replaces = stock.__name__ == "choice" and keywords.get("replace", arguments[2] if len(arguments) > 2 else True)
        is_global = name not in self.reseeded and keywords.get("generator") is None
        if replaces or not is_global or not self._decides_order(sys._getframe(1)) or self._own is not None:
            return stock(*arguments, **keywords)
        place, own = _NAMES.index(name), list(seeds.global_state())
        is_in_step = seeds.fingerprint(tuple(own))[place] == seeds.fingerprint(tuple(self._common))[place]
        seeds.set_global_state(tuple(self._common))
        try:
            return stock(*arguments, **keywords)
        finally:
            self._common = list(seeds.global_state())
            if is_in_step:  # as worker 0 is, which so keeps the draws that it has under torch
                own[place] = self._common[place]
            seeds.set_global_state(tuple(own))

    def _decides_order(self, frame: types.FrameType) -> bool:
        caller = frame.f_code, frame.f_lasti
        if not self.is_before_first_sample and caller not in self._callers:
            return False
        while frame.f_back and not _is_the_streams(frame.f_code):
            frame = frame.f_back
        code, offset = site = frame.f_code, frame.f_lasti
        if not self.is_before_first_sample:
            return (caller, site) in self._sites
        if flow.is_generator(code):
            # Workers that go through all of the data again and again are right to shuffle it apart.
            decides = flow.precedes_loop_of_yields(code, offset) and (self._is_counted() or flow.can_return(code))
        else:
            decides = code.co_name == "_start"  # within `iter(dataset)`, and not within `next`
        if decides:
            self._sites.add((caller, site))
            self._callers.add(caller)
        return decides


def _is_the_streams(code: types.CodeType) -> bool:
    """Say whether this is a generator that yields samples, or the loader's own call of the stream."""
    return code.co_filename.startswith(PACKAGE) or flow.is_generator(code)
