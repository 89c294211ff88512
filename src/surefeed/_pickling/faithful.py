"""Reducers for objects that pickle would change or refuse, on the way to a worker and on the way back."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from surefeed._base import integrations
from surefeed._pickling import direct

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reducer_for(kind: type, is_own: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """`is_own` tells the user's classes and functions from a library's."""
    if any(kind is lock for lock in _LOCKS):
        return lambda _: (_LOCKS[kind], ())
    for library in integrations.loaded():
        if reducer := library.faithful_reducer(kind):
            return reducer
    if issubclass(kind, np.ndarray) and is_own(kind) and kind.__reduce__ is np.ndarray.__reduce__:
        return _reduce_array if kind.__dictoffset__ else None
    return direct.reduce if direct.confuses_pickle(kind, is_own) else None


def _reduce_array(array: np.ndarray) -> Any:
    """NumPy's pickle has none of a subclass's attributes."""
    return np.ndarray.view, (np.asarray(array), type(array)), vars(array), None, None, direct.put_attributes
