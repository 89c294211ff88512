import gc
import multiprocessing
import os
import resource
import threading
import time

import loopback
import psutil
import pytest
import torch

import surefeed

# Every process that a test starts inherits these, so a crash or a leak stays small.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (16 << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
torch.set_num_threads(1)
collect_ignore = ["programs"]


@pytest.fixture(scope="session")
def ray_nodes():
    if not loopback.is_inside():
        pytest.skip("runs from test_ray.py, in a namespace with only loopback")
    with loopback.ray_cluster(cpus_on_node=4) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster(request):
    if loopback.is_inside():
        request.getfixturevalue("ray_nodes")
        kept = surefeed.DataLoader(range(3), num_workers=3, cluster=surefeed.RayCluster())
        assert len(list(kept)) == 3  # its idle actors serve the next loader, which saves their start
        yield surefeed.RayCluster()
    else:
        yield None


@pytest.fixture(params=[None] if loopback.is_inside() else [None, "spawn"], ids=lambda name: name or "default")
def context(request):
    return request.param


@pytest.fixture
def Loader(cluster, context):
    """surefeed's loader. Tests that take it run with forked workers, with fresh ones, and on Ray."""
    made = []

    def make(*arguments, **options):
        if options.get("num_workers"):
            options = {"cluster": cluster, "multiprocessing_context": context} | options
        made.append(surefeed.DataLoader(*arguments, **options))
        return made[-1]

    yield make
    for loader in made:
        for epoch in list(loader._loader_state.epochs):
            epoch.close()
        _idle_actors.append(loader._loader_state.start.idle_actors)


_idle_actors = []
multiprocessing.set_start_method("fork", force=True)  # for torch's loader, whose results ours are compared with


def pytest_collection_modifyitems(items):
    for item in items:
        if {"Loader", "ray_nodes"} & set(item.fixturenames):
            item.add_marker("on_ray")
    items.sort(key=lambda item: not item.get_closest_marker("long"))  # so that no core idles at the end


def _leftovers():
    me = psutil.Process()
    servers = [child for child in me.children() if '["serve"' in " ".join(_command(child))]
    workers = [worker for server in servers for worker in server.children(recursive=True)]
    workers += [child for child in me.children() if _command(child) == me.cmdline()]
    actors = [child for child in me.children(recursive=True) if "ray::Relay" in " ".join(_command(child))]
    workers += [worker for actor in actors for server in _children(actor) for worker in _children(server)]
    files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    files = [name for name in files if "surefeed-payload" in name or "surefeed-record" in name]
    for _ in servers:  # each has a record of its own
        files.remove(next(name for name in files if "surefeed-record" in name))
    threads = [t.name for t in threading.enumerate() if t.name.startswith("surefeed-") and "chunks" not in t.name]
    return workers, files, threads


def _children(process):
    try:
        return process.children()
    except psutil.Error:
        return []


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    deadline = time.monotonic() + 5
    while any(left := _leftovers()) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not any(left), left
