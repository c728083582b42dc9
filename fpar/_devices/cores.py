"""How many CPUs this process may use, given its affinity and its container's quota."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The most CPU lanes that fpar uses by its own choice. Each lane holds its own gradients, and all
# lanes share the GIL. Raise this only if a measurement on a large machine shows a gain.
MAX_DEFAULT_LANES = 4

_FILESYSTEM = Path("/")
# The file system type of each cgroup version, and where its CPU controller is usually mounted.
_V1, _V2 = "cgroup", "cgroup2"
_USUAL_MOUNTS = ((_V2, "/", "/sys/fs/cgroup"), (_V1, "/", "/sys/fs/cgroup/cpu"))


@functools.cache
def usable_cores() -> int:
    """Return the number of logical CPUs that this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container may see every CPU of its host, yet have time on only a few.
    return min([cores or 1, *filter(None, map(_quota, _cgroup_folders()))])


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroups and of their parents, whose limits also apply."""
    groups = {}
    for line in _read(_FILESYSTEM / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups[_V1 if controllers else _V2] = PurePosixPath(path)
    for version, root, mount in {*_USUAL_MOUNTS, *_mounts()}:
        yield (folder := _FILESYSTEM / mount.lstrip("/"))
        # A container often mounts only a subtree of the host's groups, which starts at `root`.
        group = groups.get(version, PurePosixPath())
        if group.is_relative_to(root) and ".." not in group.parts:
            for name in group.relative_to(root).parts:
                yield (folder := folder / name)


def _mounts() -> Iterator[tuple[str, str, str]]:
    """Yield the version, the topmost group and the folder of each mount with a CPU controller."""
    for line in _read(_FILESYSTEM / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        match mount, filesystem:
            case [_, _, _, root, folder, *_], [version, *_, options]:
                if version == _V2 or (version == _V1 and "cpu" in options.split(",")):
                    yield version, root, folder


def _quota(folder: Path) -> int | None:
    """Return how many CPUs one cgroup may use, rounded up, or None if it has no limit."""
    v1_files = "cpu.cfs_quota_us", "cpu.cfs_period_us"
    fields = _read(folder / "cpu.max").split() or [_read(folder / name) for name in v1_files]
    try:
        quota, period = map(int, fields)
    except ValueError:  # The files are missing, or the quota is "max".
        return None
    return math.ceil(quota / period) if quota > 0 and period > 0 else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
