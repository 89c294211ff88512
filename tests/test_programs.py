"""Whole programs, run as a user runs them. Each prints "ok" on every rank, with no warning of surefeed's."""

import os

import pytest
from support import PROGRAMS, run, run_apart

pytestmark = [pytest.mark.long, pytest.mark.timeout(420)]


def check(folder, *arguments, ranks=1):
    out, err = (run if ranks == 1 else run_apart)(*arguments, cwd=folder, seconds=400, env={"OMP_NUM_THREADS": "1"})
    assert out.replace("\n", "").endswith("ok" * ranks), out + err
    assert "LoaderWarning" not in err and "FallbackWarning" not in err, err


@pytest.mark.parametrize("name", ["tensorstore_in_parent", "dask_and_sparse"])
def test_with_torchs_own_import_under_run(tmp_path, name):
    check(tmp_path, "-m", "surefeed", "run", PROGRAMS / f"{name}.py")


@pytest.mark.parametrize(
    "name", ["graphs_and_scans", "hugging_face", "accelerate_and_trainer", "notebook", "compiled_readers"]
)
def test_frameworks(tmp_path, name):
    check(tmp_path, PROGRAMS / f"{name}.py")


@pytest.mark.skipif("IPYKERNEL_6" not in os.environ, reason="needs IPYKERNEL_6, a folder with that release")
def test_a_notebook_under_ipykernel_6(tmp_path):
    check(tmp_path, PROGRAMS / "notebook.py", os.environ["IPYKERNEL_6"])


def test_run_reaches_fastai_and_torchdata_and_says_what_it_did_not(tmp_path):
    out, err = run("-m", "surefeed", "run", PROGRAMS / "other_loaders.py", cwd=tmp_path)
    assert out == "ok\n" and err.endswith("surefeed never served the workers of: DataLoader.\n")


def test_many_ranks(tmp_path):
    for ranks in (3, 2):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        check(tmp_path, *torchrun, PROGRAMS / "many_ranks.py", ranks=ranks)


def test_library_settings(tmp_path):
    check(tmp_path, PROGRAMS / "library_settings.py")


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(tmp_path, ranks):
    check(tmp_path, PROGRAMS / "lightning_fit.py", ranks, ranks=ranks)


def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    check(tmp_path, *torchrun, "-m", "surefeed", "run", PROGRAMS / "two_ranks.py", ranks=2)


@pytest.mark.parametrize("starter", ["spawn", "lightning"])
def test_run_reaches_the_ranks_that_a_script_starts(tmp_path, starter):
    out, _ = run_apart("-m", "surefeed", "run", PROGRAMS / "ranks_of_a_script.py", starter, cwd=tmp_path)
    assert sorted(out.splitlines()) == ["0 surefeed [0, 1, 2]", "1 surefeed [0, 1, 2]"]


@pytest.mark.parametrize(
    ("name", "words"), [("train", "accuracy"), ("forecast", "held-out error 0.0"), ("clips", "(32, 10, 64, 64)")]
)
def test_examples(tmp_path, name, words):
    out, err = run(PROGRAMS.parent.parent / "examples" / f"{name}.py", cwd=tmp_path)
    assert words in out and "Warning" not in err


def test_the_language_model_is_killed_on_two_ranks_and_goes_on_with_three(tmp_path):
    out, _ = run_apart(PROGRAMS.parent.parent / "examples" / "language_model.py", cwd=tmp_path)
    assert "killed by SIGKILL" in out and "sums: 60% of 160" in out


def test_the_example_on_dirty_images_gets_through_and_the_scan_finds_the_same_files(tmp_path):
    script = PROGRAMS.parent.parent / "examples" / "dirty_images.py"
    out, _ = run(script, cwd=tmp_path)
    assert "last loss" in out and out.count("skipped sample") == 2 and "/8.jpg" in out and "/12.jpg" in out
    run("-m", "surefeed", "doctor", "--scan", script, cwd=tmp_path, status=1)
    _, grey, corrupt = (tmp_path / "surefeed-scan.csv").read_text().splitlines()
    assert (
        "/12.jpg" in grey
        and "shape (32, 32), and the others" in grey
        and "/8.jpg,Unident" in corrupt.replace('"', "").replace("PIL.", "")
    )


def test_the_script_for_torchs_own_tests_gives_them_our_loader(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "test_dataloader.py").write_text(
        "from torch.utils.data import DataLoader\ndef test_it(): assert DataLoader(range(2)).stats().batches == 0"
    )
    script = PROGRAMS.parent.parent / "scripts" / "torch_tests.py"
    assert "1 passed" in run(script, tmp_path, cwd=tmp_path, env={"PYTEST_ADDOPTS": ""})[0]
