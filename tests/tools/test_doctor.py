import csv
import json

import pytest
from support import run, run_apart, write

pytestmark = pytest.mark.long

SCRIPT = """
import os, random, sys, time, numpy as np, torch
from support import segfault
class Data(torch.utils.data.{base}):
    def __init__(self):
        self.table = np.zeros(500_000)
        {setup}
    def __len__(self):
        return 64
    def __getitem__(self, i):
        return {{"noise": torch.rand(2) + np.random.rand(), "label": {label}}}
    def __iter__(self):
        return iter(range(64))
for batch in torch.utils.data.DataLoader(Data(), batch_size=int(sys.argv[1]), num_workers=2):
    print("trained")
"""


def doctor(folder, *options, status, base="Dataset", setup="", label="i"):
    script = write(folder / "train.py", SCRIPT.format(base=base, setup=setup, label=label))
    out, err = run("-m", "surefeed", "doctor", *options, script, 4, status=status)
    assert len(out.splitlines()) <= 40 and "trained" not in out and "surefeed doctor: reading" in err
    return " ".join(out.split())


def test_a_sound_script_that_waits_gets_concurrency_and_a_trace(tmp_path):
    report = doctor(
        tmp_path, "--trace", tmp_path / "t.json", status=0, label="time.sleep(0.01) or np.random.default_rng().random()"
    )
    assert "batch['label'] differs from torch's, first in batch 0 of epoch 0: no seed fixes it" in report
    assert "Data.__getitem__ (train.py:10)" in report and "concurrency=8" in report.rpartition(" change ")[2]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["tid"] for event in events if event["name"] == "fetch" and event["dur"] > 40_000} == {1, 2}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"base": "IterableDataset"}, "wrong under torch's loader: it repeats samples"),
        ({"setup": "self.own = np.random.default_rng(0)", "label": "self.own.random()"}, "torch's loader: it repeats"),
        ({"label": "torch.ones(2).to_sparse()"}, "torch's loader: it fails with RuntimeError"),
        ({"label": "segfault() if i == 5 else i"}, "SIGSEGV while loading sample 5"),
        ({"label": "torch.zeros(1 + (i == 2))"}, "shape (2,) at index 2"),
    ],
)
def test_faults(tmp_path, fault, words):
    assert words in doctor(tmp_path, status=1, **fault).partition("FAULT")[2]


def test_a_script_with_no_loader(tmp_path):
    assert "without iterating" in run("-m", "surefeed", "doctor", write(tmp_path / "a.py", "pass"), status=2)[1]


def examine(folder, source, *options, status, runner=run):
    script = write(folder / "train.py", source)
    out, err = runner("-m", "surefeed", "doctor", *options, script, status=status, cwd=folder)
    assert "Traceback" not in err
    return " ".join(out.split()) or err


TWO_LOADERS = """import torch
checking = torch.utils.data.DataLoader(range(8), 2)
training = torch.utils.data.DataLoader([1 / 0.5] * 8, 4, shuffle=True)
list(checking), list(training)
"""


def test_the_training_loader_is_preferred_and_another_can_be_picked(tmp_path):
    report = examine(tmp_path, TWO_LOADERS, "--scan", status=0)
    assert "loader 2: list, built at train.py:3" in report and "--loader 1: range, built at train.py:2" in report
    assert report.startswith("loader 2")
    assert examine(tmp_path, TWO_LOADERS, "--scan", "--loader", 1, status=0).startswith("loader 1: range")
    assert "no loader 3" in examine(tmp_path, TWO_LOADERS, "--loader", 3, status=2)


LIGHTNING = """import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(64, 1), 8, num_workers=1)
    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 1), 2)
    def training_step(self, batch, _):
        return self.layer(batch).sum()
    def validation_step(self, batch, _):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False).fit(Model())
"""


def test_under_lightning_with_two_ranks(tmp_path):
    report = examine(tmp_path, LIGHTNING, status=0, runner=run_apart)
    assert "Tensor, built at train.py:7; batch_size=8" in report and "built at train.py:9" in report
    assert "surefeed's batches are torch's" in report


def test_a_shuffled_sharded_stream_is_no_fault(tmp_path):
    source = """import datasets, torch
stream = datasets.Dataset.from_dict({"x": list(range(400))}).to_iterable_dataset(8).shuffle(seed=1, buffer_size=20)
list(torch.utils.data.DataLoader(stream, 4, num_workers=2))
"""
    assert "no fault found" in examine(tmp_path, source, status=0)


DIRTY = """import surefeed, torch
from support import segfault
class Data:
    names = [f"=part {i}/a.png" for i in range(30)]
    def __len__(self): return 30
    def __getitem__(self, i):
        name = self.names[i]
        if i == 5: raise ValueError("no good,\\n'said' the file")
        if %s: segfault()
        return torch.full((3,), float("nan") if i == 11 else 0.0, dtype=torch.half if i == 13 else torch.float)
list(surefeed.DataLoader(torch.utils.data.Subset(Data(), range(2, 20)), 4, num_workers=2, max_skipped_samples=%d))
"""


@pytest.mark.parametrize("allowed", [0, 3])
def test_one_bad_sample_is_one_fault_with_advice(tmp_path, allowed):
    report = examine(tmp_path, DIRTY % (False, allowed), status=1)
    assert report.count("FAULT") == 1 and "ample 5 (=part 5/a.png" in report and "--scan" in report


def test_a_scan_lists_each_kind_of_bad_sample_as_text(tmp_path):
    report = examine(tmp_path, DIRTY % ("i == 29", 0), "--scan", "--output", "bad.csv", status=1)
    with open(tmp_path / "bad.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert "30 samples loaded; 4 bad" in report
    assert [(row["index"], row["path"]) for row in rows] == [(str(i), f"'=part {i}/a.png") for i in (5, 11, 13, 29)]
    for row, words in zip(rows, ("no good,", "holds NaN", "has dtype torch.float16", "SIGSEGV")):
        assert words in row["error"]


def test_a_scan_of_a_stream(tmp_path):
    source = """import torch
class Data(torch.utils.data.IterableDataset):
    def __iter__(self): return iter([1.0, 2.0, float("nan"), 3.0])
list(torch.utils.data.DataLoader(Data(), 2))
"""
    assert "4 samples loaded; 1 bad" in examine(tmp_path, source, "--scan", status=1)


def test_the_report_as_json_and_a_script_that_saves_on_its_way_out(tmp_path):
    source = """import atexit, random, torch
def lookup_label(i):
    return sum(range(200_000))
class Data:
    def __len__(self): return 64
    def __getitem__(self, i): return lookup_label(i), random.random()
print("starting")
atexit.register(open, "model.pt", "w")
try:
    list(torch.utils.data.DataLoader(Data(), 4, shuffle=True, num_workers=2))
finally:
    open("model.pt", "w")
"""
    report = json.loads(examine(tmp_path, source, "--json", status=0))
    assert report["same_as_torch"] is True and not report["faults"] and len(report["speed"]) == 3
    assert (
        next(iter(report["time_shares"])) == "lookup_label (train.py:2)" and sum(report["time_shares"].values()) > 0.9
    )
    assert "at train.py:3" in report["fast_path"] and not (tmp_path / "model.pt").exists()


def test_draws_that_repeat_under_either_loader(tmp_path):
    source = """import random, torch
class Data:
    def __len__(self): return 64
    def __getitem__(self, i): return random.random()
list(torch.utils.data.DataLoader(Data(), 4, num_workers=2, worker_init_fn=random.seed))
"""
    assert "under either loader, it repeats samples or draws from epoch to epoch" in examine(tmp_path, source, status=1)


def test_control_codes_are_printed_as_text(tmp_path):
    report = examine(tmp_path, (DIRTY % (False, 0)).replace("no good", "\\x1b[2J"), "--scan", status=1)
    assert "\x1b" not in report and "\\x1b[2J" in report


def on_two_ranks(folder, source, status):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m surefeed doctor".split()
    out, err = run_apart(*launcher, write(folder / "train.py", source), status=status)
    assert status or "Traceback" not in err
    return " ".join(out.split())


@pytest.mark.parametrize(("seed", "status"), [("0", 0), ("dist.get_rank()", 1)])
def test_samples_that_two_ranks_train_on(tmp_path, seed, status):
    source = f"""import torch, torch.distributed as dist
dist.init_process_group("gloo")
sampler = torch.utils.data.DistributedSampler(range(64), seed={seed})
list(torch.utils.data.DataLoader(range(64), 4, sampler=sampler))
"""
    assert ("both train on" in on_two_ranks(tmp_path, source, status)) == bool(status)


ACCELERATE = """import accelerate, time, torch
class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(range(640))
accelerator = accelerate.Accelerator(cpu=True)
loader = torch.utils.data.DataLoader(%s)
for batch in %s:
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("range(640), 4, shuffle=True", "no fault found"),
        ("Numbers(), 4", "The ranks are not compared"),  # rank 0 reads for all
    ],
)
def test_under_accelerate_with_two_ranks(tmp_path, arguments, words):
    report = on_two_ranks(tmp_path, ACCELERATE % (arguments, "accelerator.prepare(loader)"), 0)
    assert words in report and report.count("not compared") == words.count("not compared")


def test_ranks_are_compared_where_accelerate_is_only_imported(tmp_path):
    source = """import accelerate, torch, torch.distributed as dist
dist.init_process_group("gloo")
list(torch.utils.data.DataLoader(range(64), 4, shuffle=True))
"""
    assert "both train on 64 of the 64 samples" in on_two_ranks(tmp_path, source, 1)


def test_time_goes_to_the_transform_and_never_to_what_it_calls(tmp_path):
    pytest.importorskip("albumentations")
    source = """import os
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as A, numpy as np, torch
class Data:
    transform = A.Compose([A.HorizontalFlip(p=1), A.MedianBlur(blur_limit=(9, 9), p=1)])
    picture = np.random.default_rng(0).integers(0, 256, (256, 256, 3), "u1")
    def __len__(self): return 32
    def __getitem__(self, i): return self.transform(image=self.picture)["image"][0, 0]
list(torch.utils.data.DataLoader(Data(), 4))
"""
    shares = examine(tmp_path, source, status=0).partition(" time ")[2].split()
    assert shares[1] == "MedianBlur" and "cv2" not in shares


def test_time_in_a_dataset_of_a_library_is_not_the_loaders(tmp_path):
    pytest.importorskip("datasets")
    source = """import datasets, torch
rows = datasets.Dataset.from_dict({"ids": [[1] * 64] * 256}).with_format("torch")
list(torch.utils.data.DataLoader(rows, 32))
"""
    assert "% Dataset.__getitem__ " in examine(tmp_path, source, status=0)


def test_what_torch_refuses_with_no_workers_is_a_fault(tmp_path):
    source = "import torch\nlist(torch.utils.data.DataLoader([torch.eye(2).to_sparse()] * 8, 4))"
    report = examine(tmp_path, source, status=1)
    assert "FAULT This script is wrong under torch's loader" in report and "Use surefeed's loader" in report
