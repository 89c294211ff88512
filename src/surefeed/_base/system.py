"""What this machine offers: its kind, cores, memory and threads."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def platform() -> str:
    """ "linux", "macos" (also any other Unix) or "windows". SUREFEED_PLATFORM forces one, for tests."""
    forced = os.environ.get("SUREFEED_PLATFORM", "").lower()
    if forced in ("macos", "windows"):
        return forced
    return {"linux": "linux", "win32": "windows"}.get(sys.platform, "macos")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders whose limits bind this process, under cgroup v2 or v1."""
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
    """The cgroup's CPU quota, in cores."""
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
    """A value for PYTHONHASHSEED. 0 would turn the secret off."""
    return str(int.from_bytes(os.urandom(4), "little") or 1)


def string_hash() -> int:
    """Equal in two processes that hash strings with the same secret."""
    return hash("surefeed")


def ranks_on_machine() -> int:
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1


def memory_bytes() -> tuple[int, int]:
    """(free, total) memory under the tightest limit. The page cache counts as free."""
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


def thread_names() -> list[str]:
    """The native threads of this process, other than its first."""
    names = []
    with contextlib.suppress(OSError):
        for task in os.listdir("/proc/self/task"):
            if int(task) != os.getpid():
                with contextlib.suppress(OSError):
                    names.append(Path("/proc/self/task", task, "comm").read_text().strip())
    return names


def open_descriptors() -> list[int]:
    """May include one that the listing itself used."""
    return [int(name) for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")]


def megabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{1 if size >= 1e5 else 3}f} MB"
