import pytest
from support import run, write

SCRIPT = """
import sys
print(__name__, sys.argv[1:], sys.argv[0], sys.path, __spec__ and __spec__.name, "torch" in sys.modules)
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_argv_main_path_and_status_are_pythons(tmp_path, target):
    write(tmp_path / "train.py", SCRIPT)
    line = [*target, "--concurrency", "9", "-m", "--", "x y", "-h"]
    assert run("-m", "surefeed", "run", "--max-restarts", "1", *line, cwd=tmp_path, status=3) == run(
        *line, cwd=tmp_path, status=3
    )


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path / "sitecustomize.py", "print('theirs')")
    write(tmp_path / "train.py", "import sitecustomize; print(sitecustomize.__file__)")
    out, _ = run("-m", "surefeed", "run", tmp_path / "train.py", env={"PYTHONPATH": str(tmp_path)})
    assert out.split()[-2:] == ["theirs", str(tmp_path / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [(["run"], "name a script"), (["run", "none.py"], "none.py"), (["run", "--concurrency", "0", "x"], "at least 1")],
)
def test_bad_command_lines(words, complaint):
    assert complaint in run("-m", "surefeed", *words, status=2)[1]


def test_flags_reach_torchs_loaders(tmp_path):
    script = """
    import torch
    from support import Calling, flat
    print(flat(torch.utils.data.DataLoader(Calling(lambda i: 6 // i, 4))))
    """
    flags = ["--max-skipped-samples=1", "--stall-warning-seconds", "None", "--concurrency", "2"]
    out, err = run("-m", "surefeed", "run", *flags, write(tmp_path / "train.py", script))
    assert out == "[6, 3, 2]\n" and "Skipped sample 0" in err


def test_install_reaches_loaders_that_exist_and_ignores_their_other_attributes():
    program = """
import torch, surefeed
from support import Calling, flat
class Theirs(torch.utils.data.DataLoader):
    device, seed, concurrency = "no device", "no seed", "none"
    __hash__ = None
loader = Theirs(Calling(lambda i: 6 // i if i < 9 else 0, 4), sampler=[1, 2], num_workers=1, persistent_workers=True)
print(flat(loader), type(iter(loader)).__module__[:5])
surefeed.install(max_skipped_samples=1)
surefeed.install(max_skipped_samples=2)
print(flat(loader), type(iter(loader)).__module__[:8])
print(torch.utils.data.default_collate([torch.ones(1).to_sparse()] * 2).to_dense().tolist())
"""
    assert run("-c", program) == ("[6, 3] torch\n[6, 3] surefeed\n[[1.0], [1.0]]\n", "")
