"""What the script has set up in a package travels to fresh workers, or is found to be missing there."""

import importlib
import json
import os
import sys

import pytest
from support import Calling, flat, fresh_loader, in_worker, run, write

from surefeed import FallbackWarning

PACKAGE = """
import numpy as np
frame_count, use_cache, MEAN, WORDS, _scale, _ready, _reader = 8, True, np.zeros(300), {}, 1, False, None
class _State:
    depth = {"a": [1]}
    def __init__(self):
        self.inner = {"size": 1}
state = _State()
def init(scale, reader=None):
    global _scale, _ready, _reader
    _scale = float(scale)
    _ready = True
    _reader = reader
_known = {}
def learn(word, number):
    _known[word] = number
def look(held=state):
    return frame_count, use_cache, MEAN.sum(), len(WORDS), _scale, _ready, held.inner, _State.depth
"""


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    folder, name = tmp_path / "site-packages", f"kit_{tmp_path.name[-12:]}"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def make(source, origin=None, installer="pip"):
        write(folder / f"{name}.py", source)
        if origin:
            (record := folder / f"{name}-1.dist-info").mkdir()
            files = {"direct_url.json": json.dumps(origin), "RECORD": f"{name}.py,,\n", "INSTALLER": installer}
            for file, text in files.items():
                (record / file).write_text(text)
        return importlib.import_module(name)

    yield make
    del sys.modules[name]


def test_fresh_workers_that_lack_a_setting_are_not_used(install):
    kit = install(PACKAGE)
    kit.MEAN.fill(0.5)
    with pytest.warns(FallbackWarning, match=r"in a fresh process its first sample has another value.*worker_init_fn"):
        assert in_worker(lambda: kit.look(), checked=True) == kit.look()


def test_what_the_script_can_set_travels_under_any_name_and_private_state_stays(install):
    kit = install(PACKAGE)
    kit.frame_count, kit.use_cache = 16, False
    kit.state.inner.update(size=2), kit.init(3, (line for line in "ab")), kit.learn("cat", 4)
    look = lambda: (kit.frame_count, kit.use_cache, kit.state.inner, kit._scale, kit._known, kit._ready)
    assert in_worker(look) == (16, False, {"size": 2}, 3.0, {"cat": 4}, False)


PRIVATE_OBJECTS = """
import types
_first, _second, _third = (types.SimpleNamespace(mode="plain", words={}, is_ready=False) for _ in range(3))
def start(mode):
    _first.mode = mode.lower()
    _first.is_ready = True
def learn(word):
    _first.words[word] = len(word)
def change(**settings):
    for name, value in settings.items():
        setattr(_second, name, value)
def settings():
    return _third
"""


def test_what_the_script_can_set_in_a_private_object_travels(install):
    kit = install(PRIVATE_OBJECTS)
    kit.start("BOLD"), kit.learn("cat"), kit.change(mode="wide")
    kit.settings().mode = "tall"
    look = lambda: (vars(kit._first), kit._second.mode, kit._third.mode)
    assert in_worker(look) == ({"mode": "bold", "words": {"cat": 3}, "is_ready": False}, "wide", "tall")


def test_a_setting_that_worker_init_fn_makes_is_not_missed(install):
    kit = install(PACKAGE)
    kit.MEAN.fill(0.5)
    loader = fresh_loader(Calling(lambda _: kit.look()[2]), num_workers=1, worker_init_fn=lambda _: kit.MEAN.fill(0.5))
    assert flat(loader) == [150] * 8 and loader.stats().start_method == "fresh"


def test_the_check_shows_neither_in_files_nor_in_the_dataset(tmp_path):
    def logged(index):
        with open(tmp_path / "log", "a") as file:
            return file.write(f"{index}\n")

    class Lazy(Calling):
        handle = None

        def __getitem__(self, index):
            self.handle = self.handle or (line for line in "ab")
            return os.getpid()

    list(fresh_loader(Calling(logged, 3), num_workers=1))
    assert (tmp_path / "log").read_text() == "0\n1\n2\n"
    loader = fresh_loader(Lazy(None), num_workers=1)
    assert os.getpid() not in flat(loader) + flat(loader) and loader.stats().start_method == "fresh"


@pytest.mark.parametrize(
    ("origin", "installer", "is_own"),
    [
        ({"dir_info": {}}, "pip", True),
        ({"vcs_info": {}}, "uv", True),
        ({"archive_info": {}}, "pip", False),
        ({"dir_info": {}}, "conda", False),
    ],
)
def test_a_package_from_a_folder_or_a_repository_is_the_users_own(install, tmp_path, origin, installer, is_own):
    kit = install(f"with open({str(tmp_path / 'runs')!r}, 'a') as runs: runs.write('x')\nVALUE = 1", origin, installer)
    assert in_worker(lambda: kit.VALUE) == 1 and (tmp_path / "runs").read_text() == ("x" if is_own else "xx")


def test_a_package_that_is_imported_anew_gives_its_new_settings(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "twice.py").write_text("FLAG = 0")
    program = """
import importlib, sys
from support import in_worker
sys.path.insert(0, "site-packages")
for flag in (1, 0, 2):
    sys.modules.pop("twice", None)
    (package := importlib.import_module("twice")).FLAG = flag
    print(in_worker(lambda: package.FLAG), end="")
"""
    assert run("-c", program, cwd=tmp_path)[0] == "102"
