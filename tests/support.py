"""Datasets and checks that many tests share."""

import contextlib
import ctypes
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import loopback
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import surefeed

PROGRAMS = Path(__file__).parent / "programs"


class Calling(Dataset):
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def fresh_loader(*arguments, **options):
    """A loader whose fresh workers are not compared with this process, so that a test sees what has reached them."""
    return unchecked(surefeed.DataLoader(*arguments, **{"multiprocessing_context": "spawn"} | options))


def unchecked(loader):
    loader._loader_state.start.note_checked()
    return loader


def in_worker(function, workers=1, checked=False):
    options = {"collate_fn": lambda x: x, "num_workers": workers, "multiprocessing_context": "spawn"}
    loader = surefeed.DataLoader(Calling(lambda _: function()), None, **options)
    if not checked:
        unchecked(loader)
    return next(iter(loader))


def noise(index):
    return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


def own_share(length):
    info = get_worker_info()
    return range(info.id, length, info.num_workers) if info else range(length)


class Sharded(IterableDataset):
    def __init__(self, function=int, length=20):
        self.function, self.length = function, length

    def __iter__(self):
        return (self.function(index) for index in own_share(self.length))


class Stateful(Sharded):
    done = resumed_at = 0

    def __iter__(self):
        self.done, self.resumed_at = self.resumed_at, 0
        for index in own_share(self.length)[self.done :]:
            sample = self.function(index)
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.resumed_at = state["done"]


def flat(batches):
    return [value for batch in batches for value in (batch.tolist() if hasattr(batch, "tolist") else batch)]


def segfault():
    ctypes.string_at(0)


def first_time(marker):
    """True once, whichever process asks."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, torch.Tensor):
        assert one.requires_grad == other.requires_grad
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    elif isinstance(one, np.ndarray):
        np.testing.assert_array_equal(one, other, strict=True)
    elif isinstance(one, Mapping):
        assert list(one) == list(other)
        assert_same(list(one.values()), list(other.values()))
    elif isinstance(one, (list, tuple)):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    else:
        assert one == other


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    """A Python program in a session of its own. On leaving, none of its processes may live on."""
    mark = uuid.uuid4().hex
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True} | options
    paths = os.pathsep.join(filter(None, [str(PROGRAMS.parent), os.environ.get("PYTHONPATH")]))
    own = {"TEST_PROGRAM": mark, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1"}
    environment = os.environ | own | (env or {})
    line = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(line, env=environment, start_new_session=True, **options) as program:
        program.family = lambda: _marked(mark)
        try:
            yield program
            deadline = time.monotonic() + 10
            while _marked(mark) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not [process.cmdline() for process in _marked(mark)]
        finally:
            for process in _marked(mark):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)


def _marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and process.environ().get("TEST_PROGRAM") == mark:
                found.append(process)
    return found


def _where_it_hangs(program):
    """Return the end of the program's output, with the stack of each of its Python processes."""
    for process in program.family():
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGABRT)
    out, err = program.communicate(timeout=30)
    return f"{out[-2000:]}\n{err[-20000:]}"


def run(*arguments, status=0, input=None, seconds=220, **options):
    with started(*arguments, **options) as program:
        try:
            out, err = program.communicate(input, timeout=seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"It has not ended after {seconds} s.\n{_where_it_hangs(program)}", pytrace=False)
    assert program.returncode == status, f"{out[-4000:]}\n{err[-6000:]}"
    return out, err


def run_apart(*arguments, **options):
    """For Ray and torch.distributed, which listen on every address: in a namespace that has only loopback."""
    if subprocess.run([sys.executable, loopback.__file__, "true"]).returncode == loopback.NO_NAMESPACE:
        pytest.skip("this system allows no network namespace")
    return run(loopback.__file__, sys.executable, *arguments, **options)


def write(path, text):
    path.write_text(textwrap.dedent(text))
    return path
