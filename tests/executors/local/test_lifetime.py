"""Nothing is left, however a program ends."""

import gc
import os
import signal
import threading

import psutil
import pytest
import torch
from support import Calling, first_time, flat, run, started

from surefeed import DataLoader, LoaderWarning

PREAMBLE = """
import ctypes, os, signal, subprocess, sys, time, torch, surefeed
from support import Calling, flat
"""


def alive(pids):
    return [pid for pid in set(pids) if psutil.pid_exists(pid)]


def test_workers_end_with_the_epoch_a_break_or_an_error():
    loader = DataLoader(Calling(lambda i: os.getpid() + 0 // (i - 7)), num_workers=2)
    for batch in loader:  # noqa: B007
        break
    assert not alive(flat([batch]))
    pids = []
    with pytest.raises(ZeroDivisionError):
        for batch in loader:
            pids.append(int(batch))
    assert len(pids) == 7 and not alive(pids)


def test_persistent_workers_stay_until_close():
    with DataLoader(Calling(lambda _: os.getpid()), num_workers=2, persistent_workers=True) as loader:
        pids = flat(loader)
        assert flat(loader) == pids and len(alive(pids)) == 2
    assert not alive(pids) and not set(flat(loader)) & set(pids)
    loader.close()


@pytest.mark.long
def test_hundreds_of_epochs_leak_nothing(context):
    dataset, me = Calling(lambda i: torch.full((10_000,), i), 2), psutil.Process()
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context=context)

    def holdings(epochs):
        assert all(len(list(loader)) == 2 for _ in range(epochs))
        gc.collect()
        server = max(me.children(), key=psutil.Process.create_time) if context else me
        return (
            me.num_fds(),
            server.num_fds(),
            threading.active_count(),
            len(gc.get_objects()),
            len(me.memory_maps(False)),
        )

    before, after = holdings(20), holdings(1000 if context else 400)
    assert all(late <= early + slack for early, late, slack in zip(before, after, (0, 0, 0, 500, 50), strict=True))


@pytest.mark.parametrize("context", ["None", "'spawn'"])
def test_sigkill_takes_stuck_workers_and_their_children_along(context):
    program = f"""{PREAMBLE}
def stuck(index):
    subprocess.Popen(["sleep", "600"])
    os.write(1, b"stuck\\n")
    ctypes.PyDLL(None).sleep(600)
list(surefeed.DataLoader(Calling(stuck), num_workers=2, multiprocessing_context={context}))
"""
    with started("-c", program) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["stuck\n"] * 2
        assert len(process.family()) >= 5
        process.kill()


def test_exit_with_a_live_iterator_is_silent_and_output_is_flushed():
    program = f"""{PREAMBLE}
import atexit
atexit.register(lambda: print("kept", int(kept.sum())))
def sample(index):
    print("loading", index) if index < 2 else time.sleep(600)
    return torch.ones(100_000)
batches = iter(surefeed.DataLoader(Calling(sample), num_workers=1, persistent_workers=True))
kept = next(batches) + 0 * next(batches)
"""
    assert run("-c", program, seconds=60, env={"PYTHONUNBUFFERED": ""}) == ("loading 0\nloading 1\nkept 100000\n", "")


def test_ctrl_c_gives_one_traceback():
    program = f"""{PREAMBLE}
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in surefeed.DataLoader(Calling(lambda i: time.sleep(600 * i) or i), num_workers=2):
    print("running", flush=True)
"""
    with started("-c", program) as process:
        process.stdout.readline()
        # The trainer comes last, or it might end its workers before they are signalled.
        for each in sorted(process.family(), key=lambda each: each.pid == process.pid):
            each.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].count("KeyboardInterrupt") == 1


def test_a_signal_to_every_process_lets_the_handler_save_within_next(context):
    program = f"""{PREAMBLE}
import psutil, threading
def make():
    return surefeed.DataLoader(Calling(lambda i: time.sleep(1.5 * (i == 6)) or i, 12), 2, **options)
options = dict(num_workers=2, multiprocessing_context={context!r})
def signal_all():
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        if process.pid != os.getpid():  # so that all four arrive at once, and their handlers nest
            process.suspend(), time.sleep(0.05)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            process.send_signal(number)
        process.resume()
loader, saved, seen = make(), [], []
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: saved.append(loader.state_dict()))
for batch in loader:
    seen += batch.tolist()
    if len(seen) == 6:
        threading.Timer(0.2, signal_all).start()
resumed = make()
resumed.load_state_dict(saved[0])
print(seen == list(range(12)), flat(resumed), loader.stats().restarts)
"""
    assert run("-c", program) == ("True [6, 7, 8, 9, 10, 11] 0\n", "")


@pytest.mark.long
def test_many_workers_and_kept_batches_under_a_low_limit_on_descriptors():
    program = f"""{PREAMBLE}
import resource, warnings
warnings.filterwarnings("ignore", "This DataLoader")
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
data = Calling(lambda i: torch.full((10_000,), i), 5000)
kept = list(surefeed.DataLoader(data, num_workers=64))
print(all(batch.eq(i).all() for i, batch in enumerate(kept)), len(kept))
try:
    list(surefeed.DataLoader(data, num_workers=400))
except RuntimeError as error:
    print("ulimit -n" in str(error), "1024" in str(error))
print(len(list(surefeed.DataLoader(range(3), num_workers=2))))
"""
    assert run("-c", program) == ("True 5000\nTrue True\n3\n", "")


@pytest.mark.long
def test_a_batch_over_2_gib():
    program = f"""{PREAMBLE}
(batch,) = surefeed.DataLoader(Calling(lambda i: torch.full((1 << 28,), i, dtype=torch.uint8), 9), 9, num_workers=1)
print(batch.nbytes > 1 << 31, batch[:, 0].tolist() == batch[:, -1].tolist() == list(range(9)))
"""
    assert run("-c", program) == ("True True\n", "")


def test_a_loader_in_a_daemon_and_torch_in_a_forked_child():
    program = f"""{PREAMBLE}
import multiprocessing, warnings
warnings.simplefilter("ignore", DeprecationWarning)
torch.set_num_threads(2)
def work():
    print(int(torch.rand(1000, 1000).lt(2).sum()), flat(surefeed.DataLoader(range(3), num_workers=2)), flush=True)
work()
theirs = iter(surefeed.DataLoader(range(9), num_workers=1))
child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start(), child.join()
print(child.exitcode, len(list(theirs)), torch.get_num_threads())
"""
    assert run("-c", program, seconds=90) == ("1000000 [0, 1, 2]\n" * 2 + "0 9 2\n", "")


def test_a_sigterm_for_one_worker_ends_it_and_other_signals_do_not(context, tmp_path):
    def sample(index):
        if index in (1, 3) and first_time(tmp_path / str(index)):
            os.kill(os.getpid(), signal.SIGUSR1 if index == 1 else signal.SIGTERM)
        return os.getpid()

    loader = DataLoader(Calling(sample, 5), num_workers=1, multiprocessing_context=context)
    with pytest.warns(LoaderWarning, match="SIGTERM"):
        pids = flat(loader)
    assert len(set(pids[:3])) == len(set(pids[3:])) == 1 and pids[2] != pids[3]
