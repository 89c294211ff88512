"""Libraries that need only a few lines: mostly a setting for fresh workers, or a generator to seed."""

import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base.integrations import Integration, Setting, is_instance
from surefeed._batches.collate import stack_sparse
from surefeed._objects import pickler
from surefeed._objects.tensors import sparse_from_parts
from surefeed._plans import graph

# Abseil: the values of flags.


class AbslSupport(Integration):
    def singletons(self) -> dict[int, Any]:
        flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
        return {id(flags): (_absl_flags, (flags.flag_values_dict(), flags.is_parsed()))} if flags else {}

    def travels_with(self, module: types.ModuleType) -> list[Any]:
        return [module.FLAGS] if module is sys.modules.get("absl.flags") else []


def _absl_flags(values: dict[str, Any], parsed: bool) -> Any:
    flags = importlib.import_module("absl.flags")
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.DEFINE(flags.ArgumentParser(), name, None, "", module_name="__main__")
        flags.FLAGS[name].value = value
    if parsed:
        flags.FLAGS.mark_as_parsed()
    return flags.FLAGS


# Gin: its bindings.


class GinSupport(Integration):
    whole_tables = ("gin.config:_CONFIG",)


# Matplotlib: `rcParams`.


class MatplotlibSupport(Integration):
    def settings(self) -> Iterator[Setting]:
        plots = sys.modules["matplotlib"]
        first = dict(dict.items(plots.rcParamsOrig))  # reading them in the usual way would pick a backend
        changed = {key: value for key, value in dict.items(plots.rcParams) if value != first.get(key)}
        yield Setting("matplotlib", "", "rcParams", changed, merge=True)


# mpmath: the precision.


class MpmathSupport(Integration):
    def settings(self) -> Iterator[Setting]:
        yield Setting("mpmath", "mp", "prec=", sys.modules["mpmath"].mp.prec)


# scikit-learn: its configuration, which is kept for each thread.


class SklearnSupport(Integration):
    def settings(self) -> Iterator[Setting]:
        yield Setting("sklearn", "", "set_config()", sys.modules["sklearn"].get_config(), merge=True)


# OpenCV: settings and a generator that live in compiled code.

graph.list_functions("cv2", "imread", reads_file=True, is_new="always")
graph.list_functions(
    "cv2", "GaussianBlur copyMakeBorder cvtColor equalizeHist flip imdecode merge resize rotate", is_new="always"
)


class OpenCVSupport(Integration):
    def settings(self) -> Iterator[Setting]:
        cv2 = sys.modules["cv2"]
        yield Setting("cv2", "", "setUseOptimized()", cv2.useOptimized())
        if cv2.getNumThreads() != cv2.getNumberOfCPUs():
            yield Setting("cv2", "", "setNumThreads()", cv2.getNumThreads())

    def seed(self, number: int) -> None:
        sys.modules["cv2"].setRNGSeed(number)


# Numba: the generators that compiled functions draw from, which `random.seed` and NumPy's do not reach.


class NumbaSupport(Integration):
    def seed(self, number: int) -> None:
        """Seed through Numba's helper. The public way compiles a function, which would take each worker a second."""
        if helpers := sys.modules.get("numba._helperlib"):
            helpers.rnd_seed(helpers.rnd_get_np_state_ptr(), number)
            helpers.rnd_seed(helpers.rnd_get_py_state_ptr(), number ^ 0x55555555)


# Albumentations: each transform and each composition holds two generators of its own.


class AlbumentationsSupport(Integration):
    def augmenting_generators(self, things: list[Any]) -> Iterator[Any]:
        for thing in things:
            if is_instance(thing, "albumentations", "BasicTransform") or is_instance(
                thing, "albumentations", "BaseCompose"
            ):
                yield from vars(thing).values()


# MONAI: a random transform draws from `R`, which is its own or that of its base class.


class MonaiSupport(Integration):
    def augmenting_generators(self, things: list[Any]) -> Iterator[Any]:
        for thing in things:
            if is_instance(thing, "monai.transforms", "Randomizable") and callable(thing):
                yield thing.R


# RDKit: molecules keep their properties.


class RDKitSupport(Integration):
    def faithful_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        return _reduce_molecule if issubclass(kind, getattr(sys.modules.get("rdkit.Chem.rdchem"), "Mol", ())) else None


def _reduce_molecule(molecule: Any) -> Any:
    """Reduce a molecule whole. RDKit's pickle drops properties, and rounds coordinates to single precision."""
    keep = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    content = molecule.ToBinary(keep.AllProps | keep.CoordsAsDouble)
    return _molecule, (type(molecule), content), vars(molecule), None, None, pickler.put_attributes


def _molecule(kind: Any, content: bytes) -> Any:
    chemistry, molecule = importlib.import_module("rdkit.Chem"), kind.__new__(kind)
    (chemistry.RWMol if issubclass(kind, chemistry.RWMol) else chemistry.Mol).__init__(molecule, content)
    return molecule


# SciPy: sparse matrices as samples.


class SciPySupport(Integration):
    def collate_functions(self) -> dict[Any, Callable[..., Any]]:
        sparse = sys.modules.get("scipy.sparse")
        return {(sparse.spmatrix, getattr(sparse, "sparray", sparse.spmatrix)): _stack_scipy} if sparse else {}


def from_scipy(matrix: Any) -> torch.Tensor:
    """Return a SciPy matrix as a tensor. CSR and CSC keep their layout, and other formats become COO."""
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        stored = matrix.indptr[-1]
        layout = f"sparse_{matrix.format}"
        parts = [matrix.indptr.astype(np.int64), matrix.indices[:stored].astype(np.int64)]
        parts.append(matrix.data[:stored].copy())
    else:
        matrix, layout = matrix.tocoo(), "sparse_coo"
        coordinates = matrix.coords if hasattr(matrix, "coords") else (matrix.row, matrix.col)
        parts = [np.array(coordinates, np.int64), matrix.data.copy()]
    return sparse_from_parts(layout, matrix.shape, [torch.from_numpy(part) for part in parts])


def _stack_scipy(samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    return stack_sparse([from_scipy(s) if hasattr(s, "tocoo") else torch.as_tensor(s) for s in samples])


# torchdata: under `install`, its `StatefulDataLoader` runs on surefeed, and saves surefeed's states.


class TorchdataSupport(Integration):
    def on_install(self, installed: Any) -> None:
        kind = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
        if kind is None or "_runs_on_surefeed" in vars(kind):
            return
        stock = {name: getattr(kind, name) for name in ("__iter__", "_get_iterator", "state_dict", "load_state_dict")}
        ours = {"__iter__": torch.utils.data.DataLoader.__iter__, "_get_iterator": installed.get_iterator}
        ours |= {"state_dict": installed.state_dict, "load_state_dict": installed.load_state_dict}

        def either(name: str) -> Any:
            @functools.wraps(stock[name])
            def method(loader: Any, *arguments: Any, **keywords: Any) -> Any:
                if name == "load_state_dict":  # only torchdata can go on from a state of its own
                    (state,) = (*arguments, *keywords.values())
                    loader._runs_on_surefeed, loader._iterator = not state or "format" in state, None
                return (ours if loader._runs_on_surefeed else stock)[name](loader, *arguments, *keywords.values())

            return method

        kind._runs_on_surefeed = True
        for name in stock:
            setattr(kind, name, either(name))
