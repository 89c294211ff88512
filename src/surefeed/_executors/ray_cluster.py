"""RayCluster: where a loader's workers run, if not on this machine."""

import importlib
import importlib.util
import os
import signal
import socket
from typing import Any

# Each would keep actors alive or restart them behind the scheduler's back.
_OURS = ("name", "lifetime", "max_restarts", "max_task_retries", "max_concurrency", "get_if_exists")


class RayCluster:
    """Runs a loader's workers as Ray actors.

    Args:
        address: As for `ray.init`. With None, it is the Ray that is running, or else a new local one.
        **actor_options: Ray's options for each worker, such as `num_cpus` (1) and `resources`.
    """

    def __init__(self, address: str | None = None, **actor_options: Any) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ImportError("RayCluster needs Ray. Install it with: pip install 'surefeed[ray]'")
        if not isinstance(address, (str, type(None))):
            raise TypeError(f"address must be a string such as 'head:6379' or None, not {address!r}")
        if taken := [name for name in _OURS if name in actor_options]:
            raise ValueError(f"RayCluster does not take {taken[0]}: the loader starts, replaces and stops its actors.")
        self.address = address.strip().rstrip("/") if address else None
        self.actor_options = {"num_cpus": 1, **actor_options}

    def __repr__(self) -> str:
        return f"RayCluster({', '.join([repr(self.address), *(f'{k}={v!r}' for k, v in self.actor_options.items())])})"


def _hosts(name: str) -> set[str]:
    """Return the addresses of a host. All of this machine's count as one."""
    import psutil

    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(name.strip("[]"), None)}
    except socket.gaierror:
        return {name}
    return {"this machine" if address in own else address for address in found}


def _refuse_other_cluster(ray: Any, address: str | None) -> None:
    if address in (None, "auto", "local") or ray.util.client.ray.is_connected():
        return
    running = str(ray.get_runtime_context().gcs_address)
    (host, _, port), (own_host, _, own_port) = str(address).rpartition(":"), running.rpartition(":")
    if address != running and (port != own_port or "://" in host or _hosts(host).isdisjoint(_hosts(own_host))):
        raise ValueError(
            f"RayCluster({address!r}) names another cluster than the one that this process is connected to, at "
            f"{running}. Leave the address out to use that one, or call ray.shutdown() first."
        )


def connect(cluster: RayCluster) -> None:
    ray = importlib.import_module("ray")
    if ray.is_initialized():
        _refuse_other_cluster(ray, cluster.address)
    else:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        is_client = (cluster.address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://")
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(cluster.address, **({} if is_client else {"include_dashboard": False}))
        finally:  # Ray installs a handler of its own over the one that saves the user's checkpoint
            if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
                signal.signal(signal.SIGTERM, handler)
