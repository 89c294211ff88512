"""`python loopback.py COMMAND...` runs a command in a network namespace that has only loopback.

Ray looks up an outside address and cloud metadata when it starts. In there, those go nowhere.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
NO_NAMESPACE = 77  # the exit status where the system allows none


def enter():
    unshare, user, group = ctypes.CDLL(None).unshare, os.getuid(), os.getgid()
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_NETWORK | _NEW_USER):
            raise PermissionError("this user may not make a network namespace")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sh22x", b"lo", 1))  # SIOCSIFFLAGS: up


def is_inside():
    return os.environ.get("ONLY_LOOPBACK") == "1"


@contextlib.contextmanager
def ray_cluster(cpus_on_node):
    """A head that runs no worker, and two nodes."""
    assert is_inside()
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        os.environ["RAY_TMPDIR"] = folder
        common = {"object_store_memory": 1 << 30, "node_ip_address": "127.0.0.1"}
        quick = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick}
        cluster = Cluster(initialize_head=True, head_node_args=common | head)
        try:
            cluster.add_worker_node = lambda: cluster.add_node(num_cpus=cpus_on_node, **common)
            cluster.add_worker_node()
            cluster.add_worker_node()
            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    try:
        enter()
    except (OSError, AttributeError) as error:
        print(error, file=sys.stderr)
        sys.exit(NO_NAMESPACE)
    quiet = {"ONLY_LOOPBACK": "1", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | quiet)
