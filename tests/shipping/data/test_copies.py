"""A worker's copy of an object is the object as a fork would have it, where pickle's would differ."""

import collections
import dataclasses
import statistics
import threading
import typing

import cachetools
import numpy as np
import pytest
import torch
from support import in_worker

from surefeed import FallbackWarning, LoaderWarning


def doubled(base):
    return type(f"Own{base.__name__}", (base,), {"__new__": lambda kind, value: base.__new__(kind, value + value)})


class Bounded(collections.OrderedDict):
    def __init__(self, room=2):
        self.room = room

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > self.room:
            self.popitem(last=False)


class Vocabulary(collections.defaultdict):
    def __init__(self, unknown):
        super().__init__(lambda: unknown)


class Doubling(list):
    def extend(self, items):
        super().extend(2 * item for item in items)


class Shifted(set):
    def __init__(self, items):
        super().__init__(item + 1 for item in items)


class Recent(collections.deque):
    def __init__(self):
        super().__init__([1, 2, 3], 2)


class Counts(collections.Counter):
    pass


class Point(collections.namedtuple("Point", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x + 1)


class NeedsArguments:
    def __new__(cls, value):
        made = super().__new__(cls)
        made.value = value
        return made


class Guarded:
    __slots__ = ("value",)

    def __setattr__(self, name, value):
        super().__setattr__(name, 2 * value)


def test_no_method_of_an_own_class_runs_again():
    bounded, doubling, guarded, counts = Bounded(9), Doubling(), Guarded(), Counts("aab")
    for key in "abcd":
        bounded[key] = 0
    bounded.move_to_end("a"), doubling.extend([1])
    guarded.value = counts.unknown = 1
    values = [doubled(type(value))(value) for value in (1, 0.5, "a", b"a", (1,))]
    things = [*values, bounded, doubling, Shifted([1]), Recent(), counts, Point(1)]
    vocabulary, needy = Vocabulary(3), NeedsArguments(4)
    assert in_worker(lambda: repr(things)) == repr(in_worker(lambda: things)) == repr(things)
    assert in_worker(lambda: (vocabulary["?"], needy.value, guarded.value, counts.unknown)) == (3, 4, 2, 1)


class Wrapper:
    def __init__(self, inner):
        self.inner, self.guard = inner, threading.Lock()

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_objects_in_a_batch_come_back_as_they_were():
    from rdkit import Chem

    def make():
        array, molecule = np.ones(1).view(WithUnit), Chem.MolFromSmiles("C")
        array._unit = "m"
        molecule.SetProp("label", "7")
        return Wrapper(array), molecule

    wrapper, molecule = in_worker(make)
    assert (wrapper._unit, wrapper.guard.locked(), molecule.GetProp("label")) == ("m", False, "7")
    inputs, labels = in_worker(lambda: [torch.zeros(2)] * 2)
    assert inputs is labels


class Resets:
    position = 0

    def __setstate__(self, state):
        vars(self).update(state, position=0)


class OpensOnFirstUse:
    is_open = False

    def read(self):
        if not self.is_open:
            self.handle, self.is_open = (n for n in range(5, 9)), True
        return next(self.handle)

    def __getstate__(self):
        return {"handle": None, "is_open": False}


def test_hooks_change_nothing_unless_a_handle_stays_behind():
    resets, lazy = Resets(), OpensOnFirstUse()
    resets.position = 3
    lazy.read()
    assert in_worker(lambda: (resets.position, lazy.read())) == (3, 5)


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self._unit = getattr(source, "_unit", None)


def test_attributes_that_a_librarys_pickle_drops(tmp_path):
    import pandas
    from PIL import Image

    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    frame, array = pandas.DataFrame([1]), np.ones(1).view(WithUnit)
    frame.scale, frame.guard, array._unit = 5, threading.Lock(), "m"
    with Image.open(tmp_path / "a.png") as picture:
        look = lambda: (getattr(frame, "scale", 1), frame.guard.locked(), array._unit, picture.filename)
        assert in_worker(look) == (5, False, "m", str(tmp_path / "a.png"))


def test_state_in_compiled_objects_that_their_pickle_drops():
    from rdkit import Chem
    from tokenizers import Tokenizer, models

    molecule, tokenizer = Chem.RWMol(Chem.MolFromSmiles("C")), Tokenizer(models.WordLevel({"a": 0}, "a"))
    molecule.SetProp("label", "7"), molecule.AddConformer(Chem.Conformer(1))
    molecule.GetConformer().SetAtomPosition(0, (0.1, 0, 0))
    tokenizer.encode_special_tokens = True
    view = memoryview(bytearray([1, 1, 2, 2])).cast("H")

    def look():
        x = molecule.GetConformer().GetAtomPosition(0).x
        return type(molecule), molecule.GetProp("label"), x, tokenizer.encode_special_tokens, view[1]

    assert in_worker(look) == (Chem.RWMol, "7", 0.1, True, 0x0202)


def test_a_librarys_wrapper_around_an_own_function():
    assert in_worker(lambda: remembered(2)) == 4


@cachetools.cached({})
def remembered(value):
    return 2 * value


Size = typing.NewType("Size", int)


@dataclasses.dataclass
class Quoted:
    size: "Size"


def test_the_types_that_a_dataclass_names_in_quotes():
    assert in_worker(lambda: typing.get_type_hints(Quoted)["size"].__name__) == "Size"


def test_a_picture_with_several_frames_takes_the_fallback(tmp_path):
    from PIL import Image

    first, second = (Image.new("L", (2, 2), shade) for shade in (0, 50))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    with Image.open(tmp_path / "a.tif") as stack, pytest.warns(FallbackWarning, match="stack is a picture with"):
        assert in_worker(lambda: stack.seek(1) or stack.getpixel((0, 0))) == 50


def test_code_that_depends_on_identity_takes_the_fallback():
    cells, thing = ["a", np.nan], Resets()
    labels = {id(thing): 4}
    with pytest.warns(FallbackWarning, match="tests for NaN by identity"):
        assert in_worker(lambda: [cell is np.nan for cell in cells]) == [False, True]
    with pytest.warns(FallbackWarning, match=r"labels is keyed by id\(\)"):
        assert in_worker(lambda: labels.get(id(thing))) == 4
    assert in_worker(lambda: len({id(cell) for cell in cells})) == 2


def test_a_set_whose_copy_has_another_order_gets_a_warning():
    steady, thinned, objects = set(range(9)), set(range(0, 4000, 8)), {Resets(), Resets()}
    thinned -= set(range(3900))
    assert in_worker(lambda: (list(steady), 8 in thinned)) == (list(range(9)), False)
    with pytest.warns(LoaderWarning, match="set .*thinned, whose copy in a worker has another order"):
        in_worker(lambda: list(thinned))
    with pytest.warns(LoaderWarning, match="set .*objects, whose copy"):
        in_worker(lambda: [each.position for each in objects])


def test_addresses_stay_behind_and_large_numbers_travel(monkeypatch):
    monkeypatch.setattr(statistics, "HELPERS", {"first": id(statistics)}, raising=False)
    monkeypatch.setattr(statistics, "LIMIT", 10**12, raising=False)
    assert in_worker(lambda: (hasattr(statistics, "HELPERS"), statistics.LIMIT)) == (False, 10**12)
