"""What this machine offers: its kind, cores, memory and threads."""

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Abilities(NamedTuple):
    """The one place that says what the system can do."""

    passes_descriptors: bool  # and so can run surefeed's workers at all
    safe_fork: bool  # its own libraries survive a fork with no exec
    procfs: bool
    linux_calls: bool  # memfd_create, F_SETSIG, mremap, mallopt, and sockets that behave as Linux's do


_ABILITIES = {
    "linux": Abilities(passes_descriptors=True, safe_fork=True, procfs=True, linux_calls=True),
    "macos": Abilities(passes_descriptors=True, safe_fork=False, procfs=False, linux_calls=False),
    "windows": Abilities(passes_descriptors=False, safe_fork=False, procfs=False, linux_calls=False),
}


_told: str | None = None


def name() -> str:
    """Return the kind of system. Any other Unix counts as macOS. SUREFEED_PLATFORM forces one, for tests."""
    forced = _told or os.environ.get("SUREFEED_PLATFORM", "").lower()
    return forced if forced in _ABILITIES else {"linux": "linux", "win32": "windows"}.get(sys.platform, "macos")


def tell(system: str) -> None:
    """Set the kind of system in a process that we have started, as both ends of a channel must agree on it."""
    global _told
    _told = system


def abilities() -> Abilities:
    return _ABILITIES[name()]


def _cgroups(controller: str) -> Iterator[Path]:
    """Return the folders whose limits bind this process, under cgroup v2 or v1."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = Path("/sys/fs/cgroup", controller if controllers else "")
                own = root / path.lstrip("/")
                yield from (folder for folder in (own, *own.parents) if folder.is_relative_to(root))


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota_cores() -> float | None:
    """Return the cgroup's CPU quota, in cores."""
    quotas = []
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def usable_cores() -> int:
    return max(1, int(min(allowed_cores(), quota_cores() or 1 << 20)))


def new_hash_seed() -> str:
    """Return a value for PYTHONHASHSEED. 0 would turn the secret off."""
    return str(int.from_bytes(os.urandom(4), "little") or 1)


def string_hash() -> int:
    """Return a number that is equal in two processes if they hash strings with the same secret."""
    return hash("surefeed")


def usage_so_far() -> tuple[float, int, float]:
    """Return this process's CPU seconds, how often it has given up its core to wait, and this thread's CPU seconds."""
    if sys.platform == "win32":  # it keeps no such count, so each look counts as one
        return time.process_time(), time.perf_counter_ns(), time.thread_time()
    import resource

    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, time.thread_time()


def ranks_on_machine() -> int:
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    by_node = _slurm_tasks_by_node()
    is_step = "SLURM_STEP_TASKS_PER_NODE" in os.environ or "SLURM_STEP_ID" in os.environ  # `sbatch` alone starts one
    if is_step and by_node and max(by_node) > 1:  # one task on each node may start ranks of its own
        node = os.environ.get("SLURM_NODEID", "")
        return by_node[int(node)] if node.isdigit() and int(node) < len(by_node) else by_node[0]
    # Lightning and `torch.multiprocessing.spawn` give only the size of the world.
    distributed, world = sys.modules.get("torch.distributed"), os.environ.get("WORLD_SIZE", "")
    if distributed and distributed.is_available() and distributed.is_initialized():
        world = str(distributed.get_world_size())
    if not world.isdigit() or int(world) <= 1:
        return 1
    if by_node:
        return max(1, int(world) // len(by_node))
    if re.fullmatch(r"|localhost|127\..*|::1", os.environ.get("MASTER_ADDR", "").lower()):
        return int(world)
    gpus = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    return min(int(world), gpus or os.cpu_count() or 1)


def _slurm_tasks_by_node() -> list[int]:
    """Return the number of tasks on each node. Slurm writes "2(x3),1" for three nodes with two and one with one."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", text or os.environ.get("SLURM_NTASKS_PER_NODE", ""))
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def core_share() -> float:
    """Return this rank's share of the cores. An affinity that is narrower than the machine may be that already."""
    allowed, ranks = allowed_cores(), ranks_on_machine()
    is_own = "SLURM_CPU_BIND" in os.environ and allowed * ranks <= (os.cpu_count() or 1)
    return min(allowed / (1 if is_own else ranks), (quota_cores() or math.inf) / ranks)


def memory_bytes() -> tuple[int, int]:
    """Return (free, total) memory under the tightest limit. The page cache counts as free."""
    import psutil

    machine = psutil.virtual_memory()
    found = [(machine.available, machine.total)]
    for folder in _cgroups("memory"):
        for limit_file, used_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((folder / limit_file).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                found.append((limit - int((folder / used_file).read_text()) + cache, limit))
    return min(found)


def read_for_each_thread(process: int | str, name: str) -> dict[int, str]:
    """Return the text of the file with this name that /proc has for each thread of a process, by thread number."""
    texts, tasks = {}, f"/proc/{process}/task"
    with contextlib.suppress(OSError):  # there is no /proc, or the process has ended or forbids others to look
        for task in os.listdir(tasks):
            with contextlib.suppress(OSError), open(f"{tasks}/{task}/{name}", errors="replace") as file:
                texts[int(task)] = file.read().strip()
    return texts


def threads() -> dict[int, str]:
    """Return the name of each native thread of this process, by its number."""
    return read_for_each_thread("self", "comm")


def open_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd" if abilities().procfs else "/dev/fd")):
        try:
            found[fd] = os.fstat(fd)
        except OSError:  # it was the listing's own
            continue
    return found


def megabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{1 if size >= 1e5 else 3}f} MB"


def private_bytes() -> int:
    """Return the memory that only this process has, less what belongs to files. It takes milliseconds."""
    try:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    except OSError:  # macOS, gVisor and Linux before 4.14 have no such file
        import psutil

        return int(psutil.Process().memory_full_info().uss)
    fields = {name: int(size) for name, size, _ in map(str.split, lines)}
    return 1024 * min(fields["Private_Dirty:"], fields.get("Pss_Anon:", fields["Anonymous:"]))


def locked_inodes() -> set[int]:
    """Return the inodes of the files on which any process holds an `flock`."""
    with contextlib.suppress(OSError):
        return set(map(int, re.findall(r"FLOCK.* \w+:\w+:(\d+) ", Path("/proc/locks").read_text())))
    return set()


def is_locked(fd: int) -> bool:
    """Say whether this open file holds an `flock`."""
    with contextlib.suppress(OSError):
        return abilities().procfs and "FLOCK" in Path(f"/proc/self/fdinfo/{fd}").read_text()
    return False


# Threads of allocators, which wake no one and survive a fork.
HOUSEKEEPING_THREADS = ("jemalloc_bg_thd",)
