"""What this process may use of the machine."""

import ctypes
import gc
import math
import mmap
import os
import sys
from pathlib import Path

import psutil

MB = 1 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_settings(controller: str, *names: str) -> list[list[str]]:
    """The words in these files, for the process's group and each one above it."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            files = [_CGROUPS / controllers / folder / name for name in names]
            try:
                found.append([word for file in files for word in file.read_text().split()])
            except OSError:
                continue
    return found


def usable_cores() -> int:
    """The cores of the affinity mask, capped by a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = _cgroup_settings("cpu", "cpu.max")
    quotas += _cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cores, *limits]))


def usable_memory() -> float:
    """Bytes of physical memory, capped by a container's limit."""
    limits = _cgroup_settings("memory", "memory.max")
    limits += _cgroup_settings("memory", "memory.limit_in_bytes")
    sizes = [float(words[0]) for words in limits if words and words[0].isdigit()]
    return min([*sizes, psutil.virtual_memory().total])


def peak_memory() -> int:
    """The most bytes that this process has held at once."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There `getrusage` starts from the size of the parent process.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_pages(mapping: object, *span: int) -> None:
    """Takes a mapped file's pages out of this process's memory; they return when read again.

    `span` is a start and a length in bytes.
    """
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, *span)


def return_free_memory() -> None:
    """After a stage: glibc keeps freed blocks of several megabytes, and they count as used."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def megabytes(size: float) -> str:
    if size < MB:
        return f"{math.ceil(size / 1024)} KB"
    return f"{size / MB:.1f} MB" if size < 10 * MB else f"{math.ceil(size / MB):,} MB"
