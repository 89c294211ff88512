"""A package that the script has used once fails in a fork, in each of the ways that the guard knows."""

import importlib
import itertools
import socketserver
import sys
import threading
import time

import pytest
import torch
from support import Calling, Sharded, Stateful, first_time, flat, noise, segfault, write

from surefeed import DataLoader, FallbackWarning, LoaderWarning, WorkerDiedError

PACKAGE = """
import os, queue, signal, socket, threading, time
_pid = _requests = None
_connections = {}
def _serve(requests):
    while reply := requests.get():
        reply.put(None)
def _ask(timeout=None):
    _requests.put(reply := queue.SimpleQueue())
    while True:
        try:
            return reply.get(timeout=timeout)
        except queue.Empty:
            pass
def use(fault, port=None):
    global _pid, _requests
    if _pid is None:
        _pid, _requests = os.getpid(), queue.SimpleQueue()
        threading.Thread(target=_serve, args=(_requests,), daemon=True).start()
    if fault in ("deadlock", "stall"):
        _ask(0.05 if fault == "stall" else None)
    elif port:
        if port not in _connections:
            _connections[port] = socket.create_connection(("127.0.0.1", port), timeout=1)
        try:
            if fault == "write":
                _connections[port].sendall(b"?")
            _connections[port].recv(1)
        except OSError:
            pass
    elif _pid != os.getpid():
        if fault == "error":
            raise RuntimeError("This class is not fork-safe")
        signal.raise_signal(signal.SIGTERM if fault == "own signal" else signal.SIGABRT)
"""
FAULTS = {
    "deadlock": "deadlocked",
    "stall": "stalled",
    "error": "raised RuntimeError: This class is not fork-safe",
    "crash": "SIGABRT",
    "own signal": "SIGTERM",
    "write": "connection of the training process (to 127.0.0.1:",
    "read": "connection of the training process",
}


class Chatter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"!" * 1000)
        while self.request.recv(100):
            pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "site-packages"
    folder.mkdir()
    write(folder / "forkshy.py", PACKAGE)
    return folder


@pytest.fixture
def failing(folder, monkeypatch):
    """Makes a sample function that uses the package from an index on, once the script has used it."""
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("forkshy")
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Chatter)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def make(fault, start=11, function=noise):
        port = server.server_address[1] if fault in ("read", "write") else None
        package.use(fault, port)
        return lambda index: (index >= start and package.use(fault, port)) or function(index)

    yield make
    package._requests.put(None)
    for connection in package._connections.values():
        connection.close()
    server.shutdown(), server.server_close()
    del sys.modules["forkshy"]


def epochs(loader, count=2):
    torch.manual_seed(0)
    return [flat(loader) for _ in range(count)]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_cured_with_torchs_own_draws_and_no_cost(failing, fault):
    options = {"batch_size": 2, "num_workers": 2, "timeout": 2 if fault == "stall" else 0}
    loader = DataLoader(Calling(failing(fault), 24), max_restarts=0, **options)
    assert epochs(loader) == epochs(torch.utils.data.DataLoader(Calling(noise, 24), **options))
    stats = loader.stats()
    assert (stats.start_method, stats.restarts) == ("fresh", 0) and FAULTS[fault] in stats.start_reason


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("error", {"max_skipped_samples": 5}),
        ("deadlock", {"concurrency": 4}),
        ("crash", {"concurrency": 4}),
        ("deadlock", {"in_order": False}),
        ("deadlock", {"persistent_workers": True}),
    ],
)
def test_with_other_options(failing, fault, options):
    loader = DataLoader(Calling(failing(fault, function=int), 24), 2, num_workers=2, **options)
    assert [sorted(epoch) for epoch in epochs(loader)] == [list(range(24))] * 2
    assert (loader.stats().start_method, loader.stats().skipped_samples) == ("fresh", 0)


@pytest.mark.parametrize("fault", ["deadlock", "error"])
@pytest.mark.parametrize("kind", [Sharded, Stateful])
def test_streams_go_on_where_they_were(failing, kind, fault):
    options = {"batch_size": 2, "num_workers": 2}
    assert epochs(DataLoader(kind(failing(fault)), **options)) == epochs(DataLoader(kind(noise), **options))


@pytest.mark.parametrize("start", [3, 23])
@pytest.mark.parametrize(("kind", "fault"), [(Sharded, "deadlock"), (Stateful, "deadlock"), (Sharded, "own signal")])
def test_a_stream_that_is_read_on_a_thread(failing, kind, fault, start):
    options = {"batch_size": 2, "num_workers": 1, "concurrency": 8, "stall_warning_seconds": 20, "max_restarts": 0}
    loader = DataLoader(kind(failing(fault, start, int), 30), **options)
    assert flat(loader) == list(range(30)) and FAULTS[fault] in loader.stats().start_reason


def test_the_time_of_a_cure_does_not_count_against_the_timeout(failing):
    class SlowToShip(Calling):
        def __reduce__(self):
            return time.sleep(3) or (Calling, (self.function, self.length))

    dataset = SlowToShip(failing("deadlock", 2, int), 6)
    dataset.lock = threading.Lock().acquire  # so that it can't be copied without its own method
    loader = DataLoader(dataset, num_workers=2, timeout=1)
    assert flat(loader) == list(range(6)) and loader.stats().start_method == "fresh"


def test_a_signal_that_is_obeyed_only_after_its_sample_has_returned(failing):
    """Python runs handlers on the main thread, which by then has an earlier batch in hand."""
    signalling = failing("own signal", 3, int)
    dataset = Calling(lambda index: time.sleep(0.2) or index if index < 3 else signalling(index))
    loader = DataLoader(dataset, num_workers=1, concurrency=4, max_restarts=0)
    assert flat(loader) == list(range(8)) and loader.stats().start_method == "fresh"


def test_a_stream_that_does_not_repeat_itself_is_never_replayed_in_silence(failing):
    import os

    loader = DataLoader(Sharded(failing("error", function=lambda _: os.urandom(4))), 2, num_workers=2)
    with pytest.raises(ValueError, match="other samples when it is read again"):
        list(loader)


def test_a_fault_in_worker_init_fn(failing):
    assert flat(DataLoader(range(4), num_workers=2, worker_init_fn=failing("deadlock", 0))) == [0, 1, 2, 3]


def test_fresh_workers_get_the_dataset_and_the_classes_of_the_epochs_start(failing):
    class Row(int):
        pass

    rows = [Row(index) for index in range(24)]
    batches = iter(
        DataLoader(Calling(failing("deadlock", 20, rows.__getitem__), 24), 2, collate_fn=list, num_workers=2)
    )
    head = next(batches)
    rows.reverse()
    found = flat([head, *batches])
    assert found == list(range(24)) and {type(row) for row in found} == {Row}


@pytest.mark.parametrize("fault", ["deadlock", "crash", "own signal", "write"])
@pytest.mark.parametrize("kind", [Calling, Sharded])
def test_the_training_process_loads_what_neither_can(failing, kind, fault):
    dataset = kind(failing(fault, 0, int), 12)
    dataset.reader = itertools.islice((line for line in "ab"), 1)
    loader = DataLoader(dataset, 2, num_workers=2)
    with pytest.warns(FallbackWarning, match=r"dataset\.reader.*PerWorker") as said:
        assert epochs(loader) == [list(range(12))] * 2
    assert len(said) == 1 and loader.stats().start_method == "none"


def test_a_sample_that_crashes_by_itself_is_never_loaded_here():
    dataset = Calling(lambda i: segfault() if i == 0 else i)
    dataset.reader = (line for line in "ab")
    with pytest.raises(WorkerDiedError, match="sample 0, twice"):
        list(DataLoader(dataset, 2, num_workers=1))


def test_fork_means_a_fork_and_no_move(failing):
    loader = DataLoader(Calling(failing("own signal", 0)), num_workers=1, multiprocessing_context="fork")
    with pytest.warns(LoaderWarning), pytest.raises(WorkerDiedError, match="SIGTERM"):
        list(loader)


@pytest.mark.filterwarnings("ignore:Skipped sample")
def test_a_sample_that_raises_is_loaded_once(tmp_path):
    def sample(index):
        with open(tmp_path / "tries", "a") as file:
            file.write(f"{index}\n")
        return 1 // (index % 4)

    loader = DataLoader(Calling(sample, 12), num_workers=1, max_skipped_samples=3)
    assert len(list(loader)) == len(list(loader)) == 9 and loader.stats().start_method == "fork"
    assert [(tmp_path / "tries").read_text().split().count(index) for index in "048"] == [2, 2, 2]
    once = DataLoader(Calling(lambda i: 1 // (not first_time(tmp_path / "once"))), num_workers=1)
    with pytest.raises(ZeroDivisionError):
        list(once)
    assert once.stats().start_method == "fork"


def test_the_datasets_own_deadlock_is_a_stall():
    never = threading.Event()
    loader = DataLoader(Calling(lambda _: never.wait()), num_workers=1, timeout=1)
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*sample 0"):
        list(loader)
    never.set()  # where other tests have left threads, the last rung has tried the sample on one of its own


def test_a_crash_that_comes_back_at_another_sample_is_cured(failing, tmp_path):
    """With `concurrency`, chance decides which sample meets the fault first."""
    crash = failing("crash", 0, int)

    def sample(index):
        return crash(index) if index == 5 or (index == 4 and not first_time(tmp_path / "once")) else index

    loader = DataLoader(Calling(sample, 8), 2, num_workers=1, max_restarts=0)
    assert flat(loader) == list(range(8)) and loader.stats().start_method == "fresh"
