"""`fpar.devices()` has a CPU lane for each logical CPU that the container's quota allows."""

import os

import pytest

import fpar
from fpar._devices import cores

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


def process(groups, root="/", mount=V2, kind="cgroup2 cgroup2 rw"):
    mounts = f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} /{mount} rw shared:9 - {kind}\n"
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}


def process_v1(group, root="/"):
    groups = f"5:cpuset:/other\n4:cpu,cpuacct:{group}\n0::/\n"
    return process(groups, root, V1, "cgroup cgroup rw,cpu,cpuacct")


NESTED = process("0::/pod/app\n")
MACHINES = {
    "no cgroups": ({}, 64),
    "v2 without /proc": ({f"{V2}/cpu.max": "250000 100000\n"}, 3),
    "v1 without /proc": (v1(f"{V2}/cpu", 200000), 2),
    "v2 unlimited": (NESTED | {f"{V2}/pod/app/cpu.max": "max 100000\n"}, 64),
    "v2 nested": (NESTED | {f"{V2}/pod/app/cpu.max": "500000 100000\n"}, 5),
    "v2 parent": (
        NESTED | {f"{V2}/pod/cpu.max": "300000 50000", f"{V2}/pod/app/cpu.max": "900000 100000"},
        6,
    ),
    "v2 sibling": (NESTED | {f"{V2}/pod/other/cpu.max": "100000 100000\n"}, 64),
    "v2 above the CPUs": (NESTED | {f"{V2}/cpu.max": "9900000 100000\n"}, 64),
    "v2 part of a CPU": (NESTED | {f"{V2}/cpu.max": "1000 100000\n"}, 1),
    "v2 elsewhere": (process("0::/a\n", mount="groups") | {"groups/a/cpu.max": "7 1\n"}, 7),
    "v1 unlimited": (process_v1("/") | v1(V1, -1), 64),
    "v1 parent": (process_v1("/pod/app") | v1(f"{V1}/pod", 400000) | v1(f"{V1}/pod/app", -1), 4),
    "v1 other controller": (process_v1("/") | v1(f"{V1}/other", 100000), 64),
    "v1 container": (process_v1("/docker/1", root="/docker/1") | v1(V1, 800000), 8),
    "v1 in container": (process_v1("/docker/1/a", root="/docker/1") | v1(f"{V1}/a", 200000), 2),
    "malformed": (
        {"proc/self/cgroup": "?\n", "proc/self/mountinfo": "?\n", f"{V2}/cpu.max": "5 0\n"},
        64,
    ),
}


@pytest.mark.parametrize(("files", "expected"), MACHINES.values(), ids=MACHINES)
def test_cpu_lanes_respect_the_quota(files, expected, tmp_path, monkeypatch, request):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_FILESYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    cores.usable_cores.cache_clear()
    request.addfinalizer(cores.usable_cores.cache_clear)
    assert len(fpar.devices("cpu")) == expected
