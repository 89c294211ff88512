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


def test_with_one_seed_each_loader_has_its_own_order_and_a_resume_keeps_them(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import sys, torch
        from torch.utils.data import DataLoader

        for epoch in range(2 if "resume" in sys.argv else 0, 4):
            loader = DataLoader(range(16), 16, shuffle=True)
            if epoch == 2 and "resume" in sys.argv:
                loader.load_state_dict(torch.load(sys.argv[1]))
            elif epoch == 2:
                torch.save(loader.state_dict(), sys.argv[1])
            print(next(iter(loader)).tolist())
        """,
    )
    line = "-m", "surefeed", "run", "--seed", "0", script, tmp_path / "state.pt"
    orders = run(*line)[0].splitlines()
    assert len(set(orders)) == 4 and run(*line, "resume")[0].splitlines() == orders[2:]


def test_each_loader_that_has_worked_gets_a_line(tmp_path):
    script = """import torch
train = torch.utils.data.DataLoader(torch.arange(1024), 64)
list(train), next(iter(torch.utils.data.DataLoader(range(9))))
print(train.stats().samples)
del train
"""
    out, err = run("-m", "surefeed", "run", write(tmp_path / "train.py", script))
    assert out == "1024\n" and err.startswith("surefeed: Tensor of 1,024: 1,024 samples, no workers, planned; waited")
    assert err.count("\n") == 1 and "Set num_workers" not in err
    assert run("-m", "surefeed", "run", "--quiet", tmp_path / "train.py") == (out, "")


def test_a_loader_whose_module_has_patched_torchs_iterator_keeps_that(tmp_path):
    library = """
    from torch.utils.data import dataloader

    stock = dataloader._BaseDataLoaderIter.__init__

    def skipping(iterator, loader):
        stock(iterator, loader)
        for _ in range(getattr(loader, "skip", 0)):
            next(iterator._sampler_iter)

    dataloader._BaseDataLoaderIter.__init__ = skipping

    class Resuming(dataloader.DataLoader):
        skip = 2
    """
    script = """
    import torch
    from library import Resuming
    print(torch.cat(list(Resuming(range(4)))).tolist())
    print(type(iter(torch.utils.data.DataLoader(range(4)))).__name__)
    """
    write(tmp_path / "library.py", library)
    assert run("-m", "surefeed", "run", write(tmp_path / "train.py", script))[0] == "[2, 3]\nLoaderIterator\n"
