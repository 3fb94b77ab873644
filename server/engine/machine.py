"""The cores and memory that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical ones: two threads on one core only take turns at its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        allowed = os.sched_getaffinity(0)
        cores = len({_read(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        limit = (
            _read(group / "cpu.max")
            or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            # Rounded down, because a step stalls for the rest of the period once the quota is spent.
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def available_memory(root: Path = ROOT) -> int:
    """In bytes. Cached files count as free, since the kernel gives them up."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            counters = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
            available = min(
                available, int(limit) - int(counters.get("anon") or counters.get("total_rss") or 0)
            )
    return max(0, available)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, each of which may set a limit, in cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
