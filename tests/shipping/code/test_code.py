"""The user's code reaches workers as the training process has it now."""

import abc
import collections
import dataclasses
import enum
import functools
import importlib.util
import pickle
import re
import sys
import threading
import types
import typing

import numpy as np
import pytest
from support import Calling, flat, fresh_loader, run, write

import surefeed


def in_worker(function, Loader=fresh_loader, **options):
    (value,) = Loader(
        Calling(lambda _: function(), 1), batch_size=None, collate_fn=lambda x: x, num_workers=1, **options
    )
    return value


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules, and imports the first."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def make(**sources):
        for name, source in sources.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            write(path, source)
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(sources)).replace("__", ".", 1))

    yield make
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.mark.parametrize("how", ["-c", "stdin"])
def test_a_program_with_no_file(how):
    program = """if 1:
        import surefeed
        scale = 3
        class Numbers:
            __len__ = lambda self: 3
            __getitem__ = lambda self, i: i * scale
        options = {"num_workers": 2, "multiprocessing_context": "spawn"}
        print(list(surefeed.DataLoader(Numbers(), 3, collate_fn=lambda s: s, **options)))"""
    assert (run("-c", program) if how == "-c" else run("-", input=program)) == ("[[0, 3, 6]]\n", "")


def test_a_module_is_not_run_again_and_later_edits_do_not_count(Loader, modules, tmp_path):
    data = modules(
        data=f"""
        import argparse
        ARGS = argparse.ArgumentParser().parse_args([])
        with open({str(tmp_path / "runs")!r}, "a") as log:
            log.write("x")
        def value():
            return ARGS.scale
        """
    )
    data.ARGS.scale = 5
    write(tmp_path / "data.py", "syntax error here")
    assert in_worker(data.value, Loader) == 5 and (tmp_path / "runs").read_text() == "x"


def test_configuration_however_it_is_reached(Loader, modules):
    user = modules(
        pack__user="""
        import importlib, sys
        from . import config
        from .config import TABLE
        def values():
            from pack.config import LATE
            import pack.config
            name = "COMP" + "UTED"
            return [config.A, TABLE["k"](), LATE, pack.config.B, getattr(config, name)[0], globals()["own" + "_"](),
                    importlib.import_module("pack.other").C, eval("ANSWER"), sys.modules[__name__].ANSWER]
        def own_():
            return 6
        """,
        pack__config="A = B = LATE = 0\nTABLE = {}",
        pack__other="C = 0",
    )
    config, other = user.config, importlib.import_module("pack.other")
    config.A, config.TABLE["k"], config.LATE, config.B, config.COMPUTED = 1, lambda: 2, 3, 4, np.array([5])
    other.C, user.ANSWER = 7, 8
    assert in_worker(user.values, Loader) == user.values() == [1, 2, 3, 4, 5, 6, 7, 8, 8]


def test_a_module_from_a_path_or_made_by_hand(tmp_path):
    spec = importlib.util.spec_from_file_location(
        "by_path", write(tmp_path / "x.py", "N = 1\nclass C:\n  f = lambda s: N")
    )
    module, made = importlib.util.module_from_spec(spec), types.ModuleType("made")
    spec.loader.exec_module(module)
    module.N, made.M = 2, 3
    assert in_worker(lambda: (module.C().f(), made.M)) == (2, 3)
    assert type(in_worker(module.C)) is module.C


def test_a_module_first_imported_in_the_worker_sees_todays_others(modules):
    config = modules(settings_now="SCALE = 1", late="import settings_now\nVALUE = 2 * settings_now.SCALE")
    config.SCALE = 21
    assert in_worker(lambda: importlib.import_module("late").VALUE) == 42


Index = typing.NewType("Index", int)
T = typing.TypeVar("T")
Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


class Mode(enum.Flag):
    A = enum.auto()
    B = enum.auto()


class Base(abc.ABC, typing.Generic[T]):
    registry = {}

    def __init_subclass__(cls, key=None, **keywords):
        super().__init_subclass__(**keywords)
        cls.registry[key] = cls

    @abc.abstractmethod
    def value(self, index: Index): ...


class Child(Base[int], key="child"):
    __slots__ = ("slot",)

    def value(self, index: Index):
        return super().value(index) or self.doubled

    @functools.cached_property
    def doubled(self):
        return 2 * self.slot


@dataclasses.dataclass(frozen=True)
class Record:
    colour: Colour
    tags: list = dataclasses.field(default_factory=list)


class Typed(typing.NamedTuple):
    mode: Mode


@functools.singledispatch
def describe(value):
    return "other"


@describe.register
def _(value: Record):
    return "record"


@functools.lru_cache(maxsize=4)
def table(name):
    return {}


def test_classes_of_every_kind_go_and_come_back_as_themselves(Loader):
    child = Child()
    child.slot, table("a")["filled"] = 4, True

    def work():
        record = dataclasses.replace(Record(Colour["RED"]), colour=Colour(2))
        again = pickle.loads(pickle.dumps(record))
        facts = Base.registry == {"child": Child}, child.value(Index(0)), describe(again), table("a")
        return record, Point(1, 2), Typed(Mode.A | Mode.B), facts

    assert in_worker(work, Loader) == work()
    record, point, typed, _ = in_worker(work, Loader)
    assert (type(record), type(point), type(typed)) == (Record, Point, Typed) and record.colour is Colour.BLUE


COUNT = 0


def test_functions_share_their_globals_and_cells():
    cell = 0

    def start(_):
        global COUNT
        nonlocal cell
        COUNT, cell = 5, 6

    assert in_worker(lambda: (COUNT, cell), worker_init_fn=start) == (5, 6)


def test_what_getstate_drops_is_still_there():
    class Dropping(Calling):
        def __getstate__(self):
            return {**vars(self), "table": None}

        def __getitem__(self, index):
            return self.table[index]

    dataset = Dropping(None, 2)
    dataset.table = [7, 8]
    assert flat(fresh_loader(dataset, num_workers=1)) == [7, 8]


def test_wrappers_and_attribute_dicts():
    class Wrapper:
        __slots__ = ("__dict__", "inner")

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Dotted(dict):
        __getattr__ = dict.__getitem__

    class Itself(dict):
        def __init__(self):
            self.__dict__ = self

    wrapper, dotted, itself = Wrapper(), Dotted(rate=2), Itself()
    wrapper.inner, wrapper.own = dotted, itself

    def work():
        wrapper.own["late"] = 3
        return wrapper.rate, itself.late

    assert in_worker(work) == (2, 3)


def test_a_librarys_sentinel_keeps_its_identity():
    missing = functools._NOT_FOUND
    assert in_worker(lambda: missing is functools._NOT_FOUND)


# A secret that workers can't share is the one that Python picks when PYTHONHASHSEED is not set.
HASHING = """
import warnings, surefeed
from support import Calling, flat
class Labels(Calling):
    def __getitem__(self, index):
        return list(self.function).index("cat")
for dataset in (Labels({"cat", "dog"}), Calling(lambda _: hash("a"))):
    with warnings.catch_warnings(record=True) as said:
        values = flat(surefeed.DataLoader(dataset, num_workers=2, multiprocessing_context="spawn"))
    print(len(set(values)), *(each.message for each in said))
"""


def test_string_hashes_and_the_order_of_a_set_get_a_warning_unless_the_secret_is_shared():
    order, hashed = run("-c", HASHING, env={"PYTHONHASHSEED": "random"})[0].splitlines()
    assert re.match(r"1 .*(the set dataset.function|order of a set)", order) and re.match(
        r"1 .*(calls hash|does not travel)", hashed
    )
    assert run("-c", HASHING, env={"PYTHONHASHSEED": "7"})[0] == "1\n1\n"


UNUSED = (line for line in "a generator can't be pickled")


def test_globals_that_the_dataset_never_uses_stay_behind():
    assert not in_worker(lambda: "UNUSED" in getattr(sys._getframe(), "f_" + "globals"))
    local = threading.local()
    local.value = 3
    assert in_worker(lambda: local.value + COUNT) == 3


def test_the_hash_of_numbers_gets_no_warning():
    assert flat(fresh_loader(Calling(lambda i: hash((i, 1.5)), 2), num_workers=1)) == [hash((0, 1.5)), hash((1, 1.5))]


@pytest.mark.timeout(60)
def test_caches_and_hooks_that_lead_to_each_other():
    """Each part that may stay behind is tried out once, and not again on every path to it."""

    class Lazy:
        def __getstate__(self):
            return {}

    things = [Lazy() for _ in range(30)]
    caches = [functools.lru_cache(lambda n=n: things[n]) for n in range(30)]
    for number, thing in enumerate(things):
        thing.number, thing.others = number, [*things, *caches]
        caches[number]()
    assert flat(fresh_loader(Calling(lambda i: caches[i]().others[i + 1].number, 2), num_workers=1)) == [1, 2]


def test_a_read_only_view_of_a_dict_stays_one():
    table = {}
    view = types.MappingProxyType(table)
    assert flat(fresh_loader(Calling(lambda i: table.update(n=i) or view["n"], 2), num_workers=1)) == [0, 1]


def test_a_global_that_is_fetched_late_has_the_value_of_the_epochs_start(modules):
    config = modules(late_values="import numpy\nlevel, table, big = numpy.ones(2), [numpy.int8(1)], numpy.ones(10**6)")

    def load(name):
        batches = iter(
            fresh_loader(Calling(lambda i: i > 5 and getattr(config, name.lower())[0] * 1), None, num_workers=1)
        )
        config.level[0], config.table, config.big[0] = 2, [2], 2
        return list(batches)[-1]

    assert load("LEVEL") == 1
    with pytest.warns(surefeed.LoaderWarning, match="late_values.big by a computed name"):
        assert load("BIG") == 2
