"""RDKit: molecules keep their properties."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from surefeed._base.integrations import Integration
from surefeed._pickling import direct


class Support(Integration):
    def faithful_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        return _reduce_molecule if issubclass(kind, getattr(sys.modules.get("rdkit.Chem.rdchem"), "Mol", ())) else None


def _reduce_molecule(molecule: Any) -> Any:
    """RDKit's pickle drops properties, and rounds coordinates to single precision."""
    keep = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    content = molecule.ToBinary(keep.AllProps | keep.CoordsAsDouble)
    return _molecule, (type(molecule), content), vars(molecule), None, None, direct.put_attributes


def _molecule(kind: Any, content: bytes) -> Any:
    chemistry, molecule = importlib.import_module("rdkit.Chem"), kind.__new__(kind)
    (chemistry.RWMol if issubclass(kind, chemistry.RWMol) else chemistry.Mol).__init__(molecule, content)
    return molecule
