"""Every difference in a package that surefeed does not know is carried, harmless, or named."""

import importlib
import json
import sys

import numpy as np
import pytest
from support import in_worker, run, write

from surefeed import LoaderWarning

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
    _scale, _ready, _reader = scale, True, reader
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


def test_data_of_every_form_is_carried(install):
    kit = install(PACKAGE)
    kit.frame_count, kit.use_cache, kit.MEAN[7], kit.state.inner["size"] = 16, False, 0.5, 2
    kit.WORDS.update({f"w{i}": i for i in range(20_000)}), kit._State.depth["a"].append(np.int8(2)), kit.init(3)
    assert in_worker(lambda: kit.look()) == (16, False, 0.5, 20_000, 3, True, {"size": 2}, {"a": [1, 2]})


def test_what_cannot_be_carried_is_named(install):
    kit = install(PACKAGE)
    kit.init(3, (line for line in "ab"))
    with pytest.warns(LoaderWarning, match=rf"{kit.__name__}\._reader has been set.*worker_init_fn"):
        assert in_worker(lambda: kit.look()[4]) == 3


def test_a_flag_for_compiled_state_stays_behind_and_is_named(install):
    kit = install(f"import ctypes\n{PACKAGE}")
    kit.init(3)
    with pytest.warns(LoaderWarning, match=r"\._ready has been set"):
        assert in_worker(lambda: kit.look()[4:6]) == (3, False)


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
