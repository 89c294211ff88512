"""A script sets libraries up in ways that no public flag shows. Workers must see each as it does."""

import builtins
import calendar
import collections.abc
import fractions
import functools
import importlib.abc
import importlib.machinery
import inspect
import logging
import pickle
import pkgutil
import re
import signal
import sys
import time
import types
import warnings

import gin
import mpmath
import numba
import numpy as np
import pandas as pd
import polars as pl
import sklearn
import torch
import tqdm
import yaml
from support import in_worker
from torch.utils import _pytree as pytree

import surefeed

warnings.simplefilter("error", surefeed.LoaderWarning)


class Box:
    def __init__(self, content):
        self.content = content


class Virtual(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "made_by_a_hook" else None

    def exec_module(self, module):
        module.value = 5


@numba.njit(parallel=True)
def total(values):
    found = 0.0
    for i in numba.prange(len(values)):
        found += values[i]
    return found


@gin.configurable
def scaled(value, factor=1):
    return value * factor


total(np.ones(2))  # Numba now has tables of addresses, which would crash a worker
gin.parse_config("scaled.factor = 7")
collections.abc.Mapping.register(Box)
pytree.register_pytree_node(Box, lambda box: ([box.content], None), lambda parts, _: Box(*parts))
pkgutil.iter_importer_modules.register(Box, lambda box, prefix="": [box.content])
pd.api.extensions.register_dataframe_accessor("boxed")(Box)
pl.api.register_dataframe_namespace("boxed")(Box)
tqdm.tqdm.pandas(disable=True)
yaml.SafeLoader.add_constructor("!two", lambda *_: 2)
yaml.FullLoader.add_constructor("tag:yaml.org,2002:timestamp", yaml.FullLoader.construct_yaml_str)
yaml.SafeLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\de\d$"), list("123"))
torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 7)
sklearn.set_config(transform_output="pandas")
mpmath.mp.dps = 30
calendar.setfirstweekday(calendar.SUNDAY)
torch.set_printoptions(precision=2)
np.random.set_bit_generator(np.random.PCG64())
np.load.__defaults__ = (None, True, *np.load.__defaults__[2:])
np.int, np.MEAN, torch.settings = np.int32, np.ones(2), {"size": torch.ones(())}
inspect.getargspec = inspect.getfullargspec
logging.Logger.shout = lambda logger: logger.name.upper()
torch.cuda.device_count = lambda: 9
sys.modules.update(old_name=fractions, wave=None, absent_library=types.SimpleNamespace(version=4))
builtins.print = functools.partial(print, flush=True)
signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
alarms = []
sys.meta_path.append(Virtual())
old_pickle = pickle.dumps(fractions.Fraction(1, 3), 0).replace(b"fractions", b"old_name")


def can_import(name):
    try:
        return bool(__import__(name))
    except ImportError:
        return False


def rings():
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    while not alarms:
        time.sleep(0.001)
    return True


def look():
    return {
        "numba": (total(np.ones(4)), 4),
        "gin": (scaled(2), 14),
        "abstract class": (isinstance(Box(0), collections.abc.Mapping), True),
        "table keyed by a class": (pytree.tree_leaves(Box([1, 2])), [1, 2]),
        "generic function": (pkgutil.iter_importer_modules(Box(3)), [3]),
        "accessors": ((pd.DataFrame([1]).boxed.content.size, pl.DataFrame([1]).boxed.content.width), (1, 1)),
        "another library's method": (pd.Series([1]).progress_apply(str).tolist(), ["1"]),
        "a subclass's table": (yaml.safe_load("[!two x, 1e3, 0.5]"), [2, 1000.0, 0.5]),
        "the library's own code": (yaml.full_load("[2020-01-02, 0.5]"), ["2020-01-02", 0.5]),
        "private table": (torch.nn.Identity()(1), 8),
        "scikit-learn": (sklearn.get_config()["transform_output"], "pandas"),
        "mpmath": (mpmath.mp.dps, 30),
        "calendar": (calendar.monthcalendar(2020, 1)[0], [0, 0, 0, 1, 2, 3, 4]),
        "printing": (str(torch.tensor(1 / 3)), "tensor(0.33)"),
        "bit generator": (type(np.random.get_bit_generator()).__name__, "PCG64"),
        "autocast": ((torch.ones(1, 1) @ torch.ones(1, 1)).dtype, torch.bfloat16),
        "default argument": (inspect.signature(np.load).parameters["allow_pickle"].default, True),
        "added names": ((np.int.__name__, np.MEAN.sum(), torch.settings["size"].item()), ("int32", 2, 1)),
        "patches": ((inspect.getargspec(can_import).args, logging.getLogger("a").shout()), (["name"], "A")),
        "torch.cuda": (torch.cuda.device_count(), 9),
        "builtin": (print.keywords, {"flush": True}),
        "alarm": (rings(), True),
        "alias": (pickle.loads(old_pickle) * 3, 1),
        "blocked import": (can_import("wave"), False),
        "stand-in": (__import__("absent_library").version, 4),
        "import hook": (__import__("made_by_a_hook").value, 5),
    }


with torch.autocast("cpu", torch.bfloat16):
    for seen in (in_worker(look), look()):
        wrong = {name: pair for name, pair in seen.items() if pair[0] != pair[1]}
        assert not wrong, wrong
print("ok")
