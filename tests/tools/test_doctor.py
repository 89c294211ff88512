import json
import os

import pytest
from support import run, write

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
    assert "trained" not in out and len(out.splitlines()) <= 40 and "[##" in err
    return " ".join(out.split())


def test_a_sound_script_that_waits_gets_concurrency_and_a_trace(tmp_path):
    report = doctor(
        tmp_path, "--trace", tmp_path / "t.json", status=0, label="time.sleep(0.01) or np.random.default_rng().random()"
    )
    assert "the same with workers" in report and "no seed fixes them: batch['label']" in report
    assert (
        "dataset.table 4.0 MB" in report and "time.sleep" in report and "concurrency=" in report.rpartition(" use ")[2]
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["tid"] for event in events if event["name"] == "fetch" and event["dur"] > 40_000} == {1, 2}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"label": "os.getpid()"}, "first batch['label'] of batch 0"),
        ({"setup": "self.lines = (line for line in 'ab')"}, "dataset.lines can't be pickled"),
        ({"setup": "self.own = random.Random(0)", "label": "self.own.random()"}, "generator of its own"),
        ({"base": "IterableDataset"}, "same samples"),
        ({"label": "segfault() if i == 5 else i"}, "SIGSEGV while loading sample 5"),
        ({"label": "torch.zeros(1 + (i == 2))"}, "shape (2,) at index 2"),
        pytest.param(
            {"setup": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "label": "sum(range(50_000))"},
            "Too few cores",
            marks=pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores"),
        ),
    ],
)
def test_faults(tmp_path, fault, words):
    assert words in doctor(tmp_path, status=1, **fault).partition("FAULT")[2]


def test_a_script_with_no_loader(tmp_path):
    assert "without iterating" in run("-m", "surefeed", "doctor", write(tmp_path / "a.py", "pass"), status=2)[1]
