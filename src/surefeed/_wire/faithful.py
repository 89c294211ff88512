"""Reducers for objects that pickle would change or refuse, on the way to a worker and on the way back."""

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from . import direct

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reducer_for(kind: type, is_own: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """`is_own` tells the user's classes and functions from a library's."""
    if any(kind is lock for lock in _LOCKS):
        return lambda _: (_LOCKS[kind], ())
    if issubclass(kind, getattr(sys.modules.get("rdkit.Chem.rdchem"), "Mol", ())):
        return _reduce_molecule
    if issubclass(kind, np.ndarray) and is_own(kind) and kind.__reduce__ is np.ndarray.__reduce__:
        return _reduce_array if kind.__dictoffset__ else None
    return direct.reduce if direct.confuses_pickle(kind, is_own) else None


def _reduce_array(array: np.ndarray) -> Any:
    """NumPy's pickle has none of a subclass's attributes."""
    return np.ndarray.view, (np.asarray(array), type(array)), vars(array), None, None, direct.put_attributes


def _reduce_molecule(molecule: Any) -> Any:
    """RDKit's pickle drops properties, and rounds coordinates to single precision."""
    keep = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    content = molecule.ToBinary(keep.AllProps | keep.CoordsAsDouble)
    return _molecule, (type(molecule), content), vars(molecule), None, None, direct.put_attributes


def _molecule(kind: Any, content: bytes) -> Any:
    chemistry, molecule = importlib.import_module("rdkit.Chem"), kind.__new__(kind)
    (chemistry.RWMol if issubclass(kind, chemistry.RWMol) else chemistry.Mol).__init__(molecule, content)
    return molecule
