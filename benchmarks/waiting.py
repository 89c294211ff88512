"""Samples that wait for storage or a server, and samples of uneven cost."""

import asyncio
import itertools
import resource
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import surefeed

from . import measure, peers, servers
from .workloads import Sleeping

_local = threading.local()
_REQUEST = b"GET /%d HTTP/1.1\r\nHost: localhost\r\n\r\n"


class Fetching(Sleeping):
    """Keeps a connection for each thread."""

    def __init__(self, port: int) -> None:
        self.port = port

    def __getitem__(self, index: int) -> Any:
        if not hasattr(_local, "connection"):
            _local.connection = socket.create_connection(("127.0.0.1", self.port))
        _local.connection.sendall(_REQUEST % index)
        return float(_local.connection.recv(4096).split()[-1]), index


class AsyncFetching(Fetching):
    def __init__(self, port: int) -> None:
        self.port, self.idle = port, []

    async def __getitem__(self, index: int) -> Any:
        reader, writer = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(_REQUEST % index)
        reply = await reader.read(4096)
        self.idle.append((reader, writer))
        return float(reply.split()[-1]), index


class Uneven(Sleeping):
    """One batch in 20, at no fixed place, takes 20 times as long. A sample's value is the time that it took."""

    batch_size = 1

    def __getitem__(self, index: int) -> Any:
        began = time.perf_counter()
        time.sleep(0.2 if index % 20 == (index // 20 * 7 + index // 60) % 20 else 0.01)
        return began, time.perf_counter()


def _rates(title: str, loaders: dict[str, Any], check: Any, limit: int, **timing: float) -> str:
    with peers.single_threaded():
        rates = measure.interleaved(
            {n: lambda make=make: measure.steady_rate(make(), check, **timing) for n, make in loaders.items()}, 3
        )
    rows = [[name, rate, f"{rate.median / limit:.0%}"] for name, rate in rates.items()]
    return measure.table(title, ["loader", "samples/s", f"of {limit:,}"], rows)


def _busy_share(batches: Iterator[Any]) -> float:
    spans = [(float(began), float(ended)) for began, ended in itertools.islice(batches, 260)]
    first, last = spans[20][1], spans[-40][1]
    return 100 * sum(max(0, min(ended, last) - max(began, first)) for began, ended in spans) / (2 * (last - first))


def run() -> Iterator[str]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 16384),) * 2)
    sleeping = Sleeping()
    if measure.wanted(title := "10 ms of waiting in each sample"):
        loaders = {
            "surefeed, 2 workers, concurrency=32": lambda: peers.ours(sleeping, concurrency=32),
            "surefeed, no workers, concurrency=64": lambda: peers.ours(sleeping, num_workers=0, concurrency=64),
            "Grain, 2 workers of 32 threads": lambda: peers.grain(sleeping, 2, 32, by_sample=True),
            "SPDL, 64 threads": lambda: peers.spdl_pipeline(sleeping, 64),
            "torch, 2 workers": lambda: peers.torch_loader(sleeping),
        }
        yield _rates(title, loaders, sleeping.check, 6400)
    if measure.wanted(title := "Samples from a server that delays 200 ms, 1,024 in flight"):
        with servers.serving(0.2) as port:
            loaders = {
                "surefeed, async, 2 workers, concurrency=512": lambda: peers.ours(AsyncFetching(port), concurrency=512),
                "SPDL, async, concurrency=1024": lambda: peers.spdl_pipeline(AsyncFetching(port), 1024, "completion"),
                "Grain, 2 workers of 512 threads": lambda: peers.grain(Fetching(port), 2, 512, by_sample=True),
            }
            yield _rates(title, loaders, sleeping.check, 5120, warm=2, seconds=6)
    if measure.wanted(title := "Uneven samples: one batch in 20 takes 20 times as long"):
        trials = {}
        for name, make in (("surefeed", peers.ours), ("torch", peers.torch_loader)):
            for in_order, depth in ((False, 2), (True, 2), (True, 8), (True, 32))[: 4 if make is peers.ours else 2]:
                options = {"in_order": in_order, "prefetch_factor": depth}
                trials[f"{name}, in_order={in_order}, prefetch_factor={depth}"] = lambda m=make, o=options: _busy_share(
                    m(Uneven(), **o)
                )
        yield measure.table(title, ["loader", "workers busy (%)"], measure.interleaved(trials, 3).items())
    if measure.wanted(title := "Shared memory behind a slow consumer, on large (38.5 MB a batch)"):
        from .workloads import Large

        rows = []
        for depth in (1, 2, 8):
            with surefeed.DataLoader(Large(), 64, num_workers=2, prefetch_factor=depth) as loader:
                most = 0
                for _ in itertools.islice(loader, 40):
                    time.sleep(0.03)
                    most = max(most, loader.stats().shared_memory_bytes)
            rows.append([depth, measure.number(most / 1e6)])
        yield measure.table(title, ["prefetch_factor", "most in use (MB)"], rows)
