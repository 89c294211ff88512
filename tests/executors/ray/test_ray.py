"""Workers on a real Ray cluster of a head and two nodes, in a network namespace that has only loopback."""

import importlib.util
import os
import tempfile
import threading
import time
import warnings
from pathlib import Path

import loopback
import numpy as np
import pytest
import torch
from support import Calling, flat, noise, run, run_apart

import surefeed
from surefeed import DataLoader, LoaderWarning, RayCluster

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@pytest.mark.long
@pytest.mark.timeout(800)
def test_every_shared_test_and_those_below_pass_on_ray():
    tests = Path(loopback.__file__).parent
    out, _ = run_apart(
        "-m",
        "pytest",
        "--verbose",
        "-m",
        "on_ray",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "no:cacheprovider",
        tests,
        seconds=780,
    )
    # Only a selected test has a line of its own. The summary also counts modules that lack an optional library.
    assert " PASSED" in out and " SKIPPED" not in out


@pytest.mark.long
def test_starts_a_local_ray_which_ends_with_the_program():
    program = """
import signal, surefeed
signal.signal(signal.SIGTERM, save := lambda *_: None)
loader = surefeed.DataLoader(range(4), 4, num_workers=1, persistent_workers=True, cluster=surefeed.RayCluster())
print("batch", *next(iter(loader)).tolist(), signal.getsignal(signal.SIGTERM) is save)
"""
    with tempfile.TemporaryDirectory() as folder:
        assert "batch 0 1 2 3 True" in run_apart("-c", program, env={"RAY_TMPDIR": folder})[0]


def test_without_ray_the_error_gives_the_command():
    program = "import sys; sys.modules['ray'] = None; import surefeed; surefeed.RayCluster()"
    assert "pip install 'surefeed[ray]'" in run("-c", program, status=1)[1]


def test_a_cluster_that_is_too_small_says_so(ray_nodes):
    with pytest.raises(RuntimeError, match="too small for num_workers=200: it has room for 8"):
        iter(DataLoader(range(4), num_workers=200, cluster=RayCluster()))


def test_a_full_cluster_says_so_and_shares_cores(ray_nodes):
    import ray

    ray_nodes.add_node(num_cpus=1, resources={"busy": 2}, node_ip_address="127.0.0.1", object_store_memory=1 << 27)
    hog = ray.remote(num_cpus=1, resources={"busy": 1})(type("Hog", (), {"ready": lambda self: True})).remote()
    assert ray.get(hog.ready.remote())
    with pytest.warns(LoaderWarning, match="no free CPU"):
        assert flat(DataLoader(range(3), num_workers=1, cluster=RayCluster(resources={"busy": 1}))) == [0, 1, 2]


def test_what_cannot_cross_is_refused_by_its_path(ray_nodes, Loader, tmp_path):
    with open(tmp_path / "log", "w") as log:
        for thing in (torch.zeros(1).share_memory_(), log, (i for i in range(3))):
            dataset = Calling(int)
            dataset.thing = thing
            with pytest.raises(RuntimeError, match=r"can't send the dataset to the cluster: dataset\.thing"):
                iter(Loader(dataset, num_workers=1))


def test_only_variables_that_the_code_names_travel(ray_nodes, Loader, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "/data")
    monkeypatch.setenv("SOME_TOKEN", "secret")
    dataset = Calling(lambda _: (os.environ["DATA_ROOT"], "secret" in os.environ.values()), 1)
    assert list(Loader(dataset, batch_size=None, num_workers=1)) == [["/data", False]]


def test_hugging_faces_set_epoch_reaches_persistent_workers(ray_nodes, Loader):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=4)

    def epochs(kind):
        loader = kind(stream, batch_size=3, num_workers=2, persistent_workers=True)
        return [stream.set_epoch(epoch) or flat(batch["n"] for batch in loader) for epoch in range(2)]

    found = epochs(Loader)
    assert found == epochs(DataLoader) and found[0] != found[1]


def test_array_dataset(ray_nodes, Loader, tmp_path):
    import zarr

    zarr.create_array(tmp_path, data=np.arange(200), chunks=(10,))
    rows = surefeed.ArrayDataset(tmp_path, cache_bytes=800)
    assert flat(Loader(rows, 8, sampler=surefeed.ChunkSampler(rows), num_workers=2)) == list(
        surefeed.ChunkSampler(rows)
    )


def test_actors_are_released_on_close_and_a_lost_node_is_one_restart(ray_nodes):
    import ray

    def await_free(count):
        while ray.available_resources().get("doomed", 0) != count:
            time.sleep(0.1)

    def add_node():
        return ray_nodes.add_node(
            num_cpus=0, resources={"doomed": 2}, node_ip_address="127.0.0.1", object_store_memory=1 << 27
        )

    options = {"batch_size": 2, "shuffle": True, "seed": 0}
    node, where = add_node(), RayCluster(num_cpus=0, resources={"doomed": 1})
    slow = Calling(lambda index: time.sleep(0.05) or noise(index), 200)
    with DataLoader(slow, num_workers=2, max_restarts=1, cluster=where, **options) as loader:
        batches = iter(loader)
        head = [next(batches) for _ in range(10)]
        add_node()
        ray_nodes.remove_node(node, allow_graceful=False)
        with pytest.warns(LoaderWarning, match="was lost with its actor"):
            assert flat([*head, *batches]) == flat(DataLoader(Calling(noise, 200), **options))
        await_free(0)
    await_free(2)


def test_actors_end_when_the_program_is_killed(ray_nodes):
    import ray

    program = f"""
import os, surefeed
where = surefeed.RayCluster({ray_nodes.address!r}, num_cpus=0, resources={{"mine": 1}})
batches = iter(surefeed.DataLoader(range(99), num_workers=1, cluster=where))
print(int(next(batches)), flush=True)
os.kill(os.getpid(), 9)
"""
    ray_nodes.add_node(num_cpus=0, resources={"mine": 1}, node_ip_address="127.0.0.1", object_store_memory=1 << 27)
    assert run("-c", program, status=-9)[0].split()[-1] == "0"
    while not ray.available_resources().get("mine"):
        time.sleep(0.1)


def test_the_address_of_another_cluster_is_refused(ray_nodes):
    port = ray_nodes.address.rpartition(":")[2]
    assert flat(DataLoader(range(2), num_workers=1, cluster=RayCluster(f"localhost:{port}"))) == [0, 1]
    with pytest.raises(ValueError, match="another cluster"):
        iter(DataLoader(range(2), num_workers=1, cluster=RayCluster("127.0.0.1:1")))


def test_workers_are_not_put_in_the_placement_group_of_their_caller(ray_nodes):
    """Tune runs each trial in a group that captures its tasks and actors."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def trial():
        return [int(batch) for batch in DataLoader(range(3), num_workers=1, timeout=30, cluster=RayCluster())]

    group = ray.util.placement_group([{"CPU": 1}])
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    assert ray.get(ray.remote(trial).options(scheduling_strategy=strategy).remote(), timeout=100) == [0, 1, 2]
    ray.util.remove_placement_group(group)


def test_a_node_that_is_lost_while_an_actor_starts_is_one_restart(ray_nodes, tmp_path):
    def add_node():
        return ray_nodes.add_node(
            num_cpus=0, resources={"early": 1}, node_ip_address="127.0.0.1", object_store_memory=1 << 27
        )

    def read():
        rows.extend(flat(DataLoader(range(3), num_workers=1, max_restarts=1, cluster=where)))

    hook = f"import os, time\nif not os.path.exists(path := {str(tmp_path / 'starting')!r}):\n"
    (tmp_path / "sitecustomize.py").write_text(hook + "    open(path, 'w'), time.sleep(8), os._exit(0)\n")
    environment = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    where, rows, node = RayCluster(num_cpus=0, resources={"early": 1}, runtime_env=environment), [], add_node()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LoaderWarning)
        (thread := threading.Thread(target=read, daemon=True)).start()  # only the main thread can add a node
        while thread.is_alive() and not (tmp_path / "starting").exists():
            time.sleep(0.05)
        ray_nodes.remove_node(node, allow_graceful=False)
        add_node()
        thread.join(120)
    assert rows == [0, 1, 2]
    assert not thread.is_alive()
