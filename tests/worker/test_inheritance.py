"""What a forked worker inherits, and must neither share nor repeat."""

import contextlib
import fcntl
import multiprocessing
import tempfile
import threading
import time

import numpy as np
import pytest
import torch
from support import Calling, first_time, flat, run

import surefeed
from surefeed import DataLoader, LoaderWarning

pytestmark = pytest.mark.parametrize("context", [None, "fork"])


def load(function, context, length=8, **options):
    options = {"num_workers": 2, "timeout": 20, "multiprocessing_context": context, "collate_fn": list} | options
    return flat(DataLoader(Calling(function, length), **options))


@pytest.mark.parametrize(("ending", "locked"), [(b"-", False), (b"\n", False), (b"-", True)])
def test_a_file_that_is_open_for_both_has_an_offset_for_each_worker(context, ending, locked):
    with tempfile.TemporaryFile() as file:
        file.write(b"".join(b"%09d" % i * 1000 + ending for i in range(400)))
        if locked:
            fcntl.flock(file, fcntl.LOCK_EX)

        def read(index):
            if locked:
                fcntl.flock(file, fcntl.LOCK_SH)
            file.seek(index * 9001), time.sleep(0.0001)
            return file.read(9000) == b"%09d" % index * 1000

        assert load(read, context, 400) == [True] * 400 and file.tell() == 400 * 9001


def test_a_lock_is_found_among_many_open_files(context):
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(250)]
        fcntl.flock(files[7], fcntl.LOCK_EX)
        assert load(lambda index: fcntl.flock(files[7], fcntl.LOCK_EX | fcntl.LOCK_NB) or index, context) == [*range(8)]


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
@pytest.mark.parametrize("head", [[], ["start"]])
def test_every_line_of_a_log_is_written_once(tmp_path, context, mode, head):
    with open(tmp_path / "log", mode) as log:
        log.writelines(f"{line}\n" for line in head)
        load(lambda index: log.write(f"{index}\n"), context, 4)
        log.write("end\n")
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1", "2", "3", "end", *head]


def test_output_that_python_or_c_has_not_flushed_is_written_once(context):
    program = f"""
import ctypes, surefeed, threading, time
from support import Calling
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
c = ctypes.CDLL(None)
print("python"), c.printf(b"c\\n")
def sample(index):
    return print("worker") or c.printf(b"worker's c\\n")
list(surefeed.DataLoader(Calling(sample, 2), num_workers=2, multiprocessing_context={context!r}))
"""
    lines = run("-c", program, env={"PYTHONUNBUFFERED": ""})[0].splitlines()
    assert sorted(lines) == ["c", "python", "worker", "worker", "worker's c", "worker's c"]


def test_a_program_that_reads_the_terminal_gets_its_end(context):
    program = f"""
import os, pty, subprocess, surefeed
from support import Calling, flat
out = os.dup(1)
pid, terminal = pty.fork()
if not pid:
    read = Calling(lambda _: len(subprocess.check_output(["cat"])), 2)
    loader = surefeed.DataLoader(read, num_workers=1, timeout=9, multiprocessing_context={context!r})
    os.write(out, b"%a" % flat(loader))
    os._exit(0)
os.waitpid(pid, 0)
"""
    assert run("-c", program)[0] == "[0, 0]"


def test_a_kept_batch_that_a_later_worker_changes_stays_as_it_was(context):
    kept = list(DataLoader(Calling(lambda i: torch.full((20_000,), i)), num_workers=1))
    assert load(lambda index: int(kept[index].add_(100).max()), context) == list(range(100, 108))
    assert [int(batch.max()) for batch in kept] == list(range(8))


def test_a_replacement_has_the_state_of_the_epochs_start(tmp_path, context):
    import os

    rows = list(range(12))

    def sample(index):
        if index == 9 and first_time(tmp_path / "once"):
            os._exit(1)
        return rows[index], torch.is_autocast_enabled("cpu")

    batches = iter(DataLoader(Calling(sample, 12), None, num_workers=1, multiprocessing_context=context))
    rows.reverse()
    with torch.autocast("cpu"), pytest.warns(LoaderWarning, match="replaced"):
        assert list(batches) == [[index, False] for index in range(12)]


def test_what_multiprocessing_shares_stays_shared(context):
    fork = multiprocessing.get_context("fork")
    count, waiting, (ours, theirs) = fork.Value("i", 0), fork.Queue(), fork.Pipe()

    def sample(index):
        with count.get_lock():
            count.value += 1
            theirs.send(index)
        waiting.put(index)
        return multiprocessing.parent_process() is not None

    assert load(sample, context) == [True] * 8 and count.value == 8
    assert sorted(waiting.get(timeout=5) for _ in range(8)) == sorted(ours.recv() for _ in range(8)) == list(range(8))


def test_a_batch_sampler_may_fill_one_list_again_and_again(context):
    def batches(batch=[]):  # noqa: B006
        for start in range(0, 12, 2):
            batch[:] = start, start + 1
            yield batch

    loader = DataLoader(np.arange(12), batch_sampler=batches(), num_workers=2, multiprocessing_context=context)
    assert flat(loader) == list(range(12))


def test_a_text_log_and_a_bystander_thread_are_no_reason_against_a_fork(tmp_path, context):
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        with open(tmp_path / "log", "w") as log:
            log.write("once\n")
            loader = surefeed.DataLoader(range(4), 4, num_workers=2, max_restarts=0, multiprocessing_context=context)
            assert next(iter(loader)).tolist() == [0, 1, 2, 3] and loader.stats().start_method == "fork"
    finally:
        done.set()
        thread.join()
    assert (tmp_path / "log").read_text() == "once\n"
