"""A seeded soak of a busy program: loaders are read from several threads, beside threads that write files and fork.

Usage: busy_host.py SECONDS [SEED]. Every batch and every file is checked.
"""

import faulthandler
import os
import random
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch

import surefeed

SECONDS, SEED = float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
warnings.simplefilter("ignore")
warnings.simplefilter("error", surefeed.LoaderWarning)
faulthandler.dump_traceback_later(SECONDS + 90, exit=True)
folder, deadline, failures, done = Path(tempfile.mkdtemp()), time.monotonic() + SECONDS, [], []


class Pictures:
    def __init__(self, length, side, table, log):
        self.length, self.side, self.table, self.log = length, side, table, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.table.seek(4 * index)
        return torch.full((3, self.side, self.side), float(index)), int(self.table.read(4))


class Lines(torch.utils.data.IterableDataset):
    def __init__(self, pictures):
        self.pictures = pictures

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return map(self.pictures.__getitem__, range(info.id, len(self.pictures), info.num_workers))


def read_loader(chance, name):
    length = chance.randrange(8, 200)
    with tempfile.TemporaryFile() as table:
        table.write(b"".join(b"%04d" % index for index in range(length)))
        dataset = Pictures(length, chance.choice([2, 32, 64]), table, chance.choice(logs))
        options = {"num_workers": chance.choice([1, 2]), "persistent_workers": chance.random() < 0.3, "timeout": 60}
        with surefeed.DataLoader(chance.choice([dataset, Lines(dataset)]), chance.choice([4, 16]), **options) as loader:
            for _ in range(chance.randrange(1, 3)):
                kept, seen = [], []
                for pictures, labels in loader:
                    kept.append((pictures.add_(1), labels))
                    seen += labels.tolist()
                    if chance.random() < 0.6:
                        kept.pop(chance.randrange(len(kept)))
                    time.sleep(chance.choice([0, 0, 0.002]))
                    assert all((each == 1 + own.view(-1, 1, 1, 1)).all() for each, own in [*kept, (pictures, labels)])
                assert sorted(seen) == list(range(length))


def write_file(chance, name):
    """The datasets hold some of these files, and never use them."""
    path, mode, lines = folder / name, chance.choice(["w", "w+", "a", "a+", "wb", "w+b"]), []
    with open(path, mode) as file:
        logs[chance.randrange(len(logs))] = file
        for number in range(chance.randrange(1, 400)):
            lines.append(f"{name} {number}\n")
            file.write(lines[-1].encode() if "b" in mode else lines[-1])
            if chance.random() < 0.2:
                file.flush()
                time.sleep(0.0003)
    assert path.read_text() == "".join(lines), f"a file of mode {mode} is damaged"
    path.unlink()


def fork(chance, name):
    time.sleep(chance.random() / 10)
    if not (pid := os.fork()):
        time.sleep(chance.random() / 20)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def repeat(job, number):
    chance = random.Random(f"{SEED} {number}")
    try:
        while time.monotonic() < deadline and not failures:
            job(chance, str(number))
            done.append(job.__name__)
    except BaseException as error:
        failures.append(error)
        raise


logs = [None] * 3
jobs = [read_loader] * 3 + [write_file] * 2 + [fork]
threads = [threading.Thread(target=repeat, args=(job, number)) for number, job in enumerate(jobs)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert not failures and len(set(done)) == 3
folder.rmdir()
print("ok", {name: done.count(name) for name in set(done)})
