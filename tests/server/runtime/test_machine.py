"""Made-up machines: the cores and memory that Octavo finds in /proc and /sys, and what it installs."""

import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from octavo.server.runtime import machine

CPUS = "sys/devices/system/cpu"
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/x\n2:memory:/x"}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def cgroup(files):
    return {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def intel(performance, efficiency=0, low_power=0):
    """Each performance core has two threads. Those are numbered first."""
    threads = 2 * performance
    files = {"sys/devices/cpu_core/cpus": f"0-{threads - 1}"} if efficiency else {}
    for n in range(threads + efficiency + low_power):
        siblings = f"{n - n % 2}-{n - n % 2 + 1}" if n < threads else n
        files[f"{CPUS}/cpu{n}/topology/thread_siblings_list"] = siblings
        files[f"{CPUS}/cpu{n}/cpu_capacity"] = 1024  # as most kernels have it, even for a hybrid
        if n < threads + efficiency:
            files[f"{CPUS}/cpu{n}/cache/index3/level"] = 3
    return files


def arm(*capacities):
    return {f"{CPUS}/cpu{n}/cpu_capacity": capacity for n, capacity in enumerate(capacities)}


@pytest.mark.parametrize(
    ("files", "affinity", "threads"),
    [
        pytest.param(intel(8), range(16), 8, id="no hybrid"),
        pytest.param(intel(8, 4), range(20), 8, id="8 fast and 4 slow"),
        pytest.param(intel(6, 8), range(20), 6, id="6 fast and 8 slow"),
        pytest.param(intel(2, 8), range(12), 10, id="2 fast and 8 slow"),
        pytest.param(intel(2, 8, 2), range(14), 10, id="and 2 slower still"),
        pytest.param(intel(8, 4), range(16, 20), 4, id="held to the slow ones"),
        pytest.param(intel(2, 8) | V2 | cgroup({"pod/cpu.max": "300000 100000"}), range(12), 2, id="a quota"),
        pytest.param(arm(*[414] * 4, *[1024] * 4), range(8), 4, id="big.LITTLE"),
        pytest.param(arm(*[280] * 3, *[855] * 4, 1024), range(8), 5, id="three sizes"),
        pytest.param(arm(*[530] * 6, *[1024] * 2), range(8), 8, id="2 big and 6 little"),
        pytest.param(arm(*[980] * 10, *[1024] * 2), range(12), 12, id="2 that boost higher"),
        pytest.param({}, range(3), 3, id="no sysfs"),
        pytest.param(V2 | cgroup({"pod/cpu.max": "150000 100000"}), range(8), 1, id="cgroup v2"),
        pytest.param(
            V1 | cgroup({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}),
            range(8),
            1,
            id="cgroup v1",
        ),
    ],
)
def test_threads_on_linux(tmp_path, monkeypatch, files, affinity, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
    assert machine.usable_cores(tree(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({"Performance": 4, "Efficiency": 4}, 4),
        ({"Performance": 4, "Efficiency": 6}, 4),
        ({"Performance": 2, "Efficiency": 8}, 10),
        ({"Super": 6, "Performance": 12}, 18),
        ({}, 7),
    ],
)
def test_threads_on_macos(tmp_path, monkeypatch, levels, threads):
    script = ["#!/bin/sh", "echo hw.ncpu: 99"]
    for number, (name, count) in enumerate(levels.items()):
        fields = {"physicalcpu": count, "physicalcpu_max": count, "name": name}
        script += [f"echo hw.perflevel{number}.{field}: {value}" for field, value in fields.items()]
    tree(tmp_path, {"usr/sbin/sysctl": "\n".join(script)})
    (tmp_path / "usr/sbin/sysctl").chmod(0o755)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 7)
    assert machine.usable_cores(tmp_path) == threads


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (V2, {"pod/app/memory.max": 5000, "pod/app/memory.stat": "anon 1000\nfile 900"}),
        (V2, {"pod/app/memory.max": 9000, "pod/app/memory.high": 4000}),
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.high": "max", "pod/memory.high": 4000}),
        (V2, {"pod/memory.max": 7000, "pod/memory.stat": "anon 1000\nfile 2500\nshmem 2000"}),
        (V1, {"memory/memory.limit_in_bytes": 4000}),
        (
            V1,
            {
                "memory/x/memory.limit_in_bytes": 7000,
                "memory/x/memory.stat": "rss 9\nshmem 9\ntotal_rss 1000\ntotal_shmem 2000",
            },
        ),
    ],
)
def test_a_containers_memory_limits_count(tmp_path, groups, files):
    assert machine.available_memory(tree(tmp_path, groups | cgroup(files))) == 4000


@pytest.mark.parametrize(("limit", "counter"), [("address space", "VmSize"), ("data size", "VmData")])
def test_a_ulimit_counts_with_what_is_mapped_already(tmp_path, monkeypatch, limit, counter):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)

    def available(soft, kilobytes):
        limits = f"Max {limit:<22}{soft:<21}unlimited            bytes"
        files = {"proc/self/limits": limits, "proc/self/status": f"{counter}:\t {kilobytes} kB"}
        return machine.available_memory(tree(tmp_path, files))

    assert 2**30 < available(2**31, 0) < 2**31  # less the threads that are to come
    assert available(2**31, 0) - available(2**31, 1000) == 1_024_000
    assert available("unlimited", 2**30) > 0


@pytest.mark.parametrize(
    ("system", "processor", "newest"),
    [("darwin", "x86_64", "0.45.1"), ("darwin", "arm64", "0.46.0"), ("linux", "x86_64", "0.46.0")],
)
def test_only_an_intel_mac_is_held_to_an_older_llvmlite(system, processor, newest):
    """0.45.1 is the last release with a wheel for Intel Macs."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    environment = {"sys_platform": system, "platform_machine": processor}
    versions = ["0.45.1", "0.46.0"]
    for requirement in map(Requirement, project["dependencies"]):
        applies = requirement.marker is None or requirement.marker.evaluate(environment)
        if requirement.name == "llvmlite" and applies:
            versions = list(requirement.specifier.filter(versions))
    assert versions[-1] == newest
