"""The cores and memory that this process may use, within its own limits and its container's."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")

# Speeds are on Linux's scale for cpu_capacity. Intel and Apple state none for vector work, so theirs are
# estimates, from an efficiency core's narrower vector units and lower clock.
_FULL_SPEED = 1024
_EFFICIENCY_SPEED = 400
_LOW_POWER_SPEED = 200  # Intel's slowest cores, which are outside the L3 cache

# Address space that takes no memory, but counts against `ulimit -v` and, in part, `ulimit -d`.
_STACK_BYTES = 8 << 20
_MALLOC_ARENA_BYTES = 64 << 20  # glibc gives each thread one
_OTHER_THREADS = 8  # beside one for each core
_PROCESS_LIMITS = (  # the limit, what counts against it, and what a thread adds
    ("Max address space", "VmSize", _STACK_BYTES + _MALLOC_ARENA_BYTES),
    ("Max data size", "VmData", _STACK_BYTES),
)


def usable_cores(root: Path = ROOT) -> int:
    """Counts the physical cores that make a step faster. Two threads on one core only take turns.

    Each phase of a step ends with its slowest job. So the fastest n cores are counted as n times the slowest
    of them, and the best n is taken: slow cores are left out unless there are enough to make up for that.
    """
    speeds = _linux_speeds(root) if hasattr(os, "sched_getaffinity") else _macos_speeds(root)
    fastest = sorted(speeds, reverse=True)[: _cpu_quota(root)]
    return max(range(1, len(fastest) + 1), key=lambda count: count * fastest[count - 1])


def available_memory(root: Path = ROOT) -> int:
    """Returns the bytes that this process may still take. Cached files count as free."""
    return max(0, min([available_physical_memory(root), *_room_in_process(root)]))


def available_physical_memory(root: Path = ROOT) -> int:
    """Returns the bytes past which the process would be killed. Past a ulimit, it only gets an error."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups(root)]))


def available_address_space(root: Path = ROOT) -> int | None:
    """Returns the bytes that this process may still map, used or not, if a ulimit bounds them."""
    return min(_room_in_process(root), default=None)


def _linux_speeds(root: Path) -> list[int]:
    """Lists the speed of each physical core in this process's affinity."""
    intel_performance = _cpu_list(_read(root / "sys/devices/cpu_core/cpus"))  # only a hybrid has this file
    speeds = {}
    for number in os.sched_getaffinity(0):
        cpu = root / f"sys/devices/system/cpu/cpu{number}"
        if not intel_performance:
            speed = int(_read(cpu / "cpu_capacity") or _FULL_SPEED)
        elif number in intel_performance:
            speed = _FULL_SPEED
        else:
            speed = _EFFICIENCY_SPEED if (cpu / "cache/index3").exists() else _LOW_POWER_SPEED
        speeds[_read(cpu / "topology/thread_siblings_list") or str(number)] = speed
    return list(speeds.values())


def _macos_speeds(root: Path) -> list[int]:
    """Lists the speed of each physical core. Only Apple's own chips have performance levels."""
    listing = subprocess.run([root / "usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    speeds = []
    for level, count in re.findall(r"^hw\.(perflevel\d+)\.physicalcpu: (\d+)", listing, re.MULTILINE):
        is_efficiency = f"hw.{level}.name: Efficiency" in listing
        speeds += [_EFFICIENCY_SPEED if is_efficiency else _FULL_SPEED] * int(count)
    return speeds or [_FULL_SPEED] * (psutil.cpu_count(logical=False) or 1)


def _cpu_list(text: str) -> set[int]:
    """Parses the kernel's form, as in 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def _cpu_quota(root: Path) -> int | None:
    """Returns the tightest quota in whole cores, or None if there is none."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        limit = (
            _read(group / "cpu.max")
            or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            # Rounded down, because a step stalls for the rest of the period once the quota is spent.
            quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Yields the bytes that are left under each limit. Past memory.high, a process is slowed to a crawl."""
    for group in _cgroups(root, "memory"):
        counters = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
        # Shared memory and tmpfs are counted among the cached files, but the kernel cannot drop them.
        names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
        used = sum(int(counters.get(name, 0)) for name in names)
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / file)).isdecimal():
                yield int(limit) - used


def _room_in_process(root: Path) -> Iterator[int]:
    """Yields the bytes that are left under each ulimit, once the threads that are to come have started."""
    limits = _read(root / "proc/self/limits")
    status = _read(root / "proc/self/status")
    for name, counter, thread_bytes in _PROCESS_LIMITS:
        limit = re.search(rf"^{name} +(\d+)", limits, re.MULTILINE)
        kilobytes = re.search(rf"^{counter}:\s+(\d+)", status, re.MULTILINE)
        if limit and kilobytes:
            reserved = (usable_cores(root) + _OTHER_THREADS) * thread_bytes
            yield int(limit[1]) - 1024 * int(kilobytes[1]) - reserved


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, each of which may set a limit, in v2 or v1."""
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
