"""The CPU cores and memory available to this process, and ways to measure and release memory."""

import ctypes
import gc
import math
import mmap
import os
import sys
from pathlib import Path

MB = 1 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _read_cgroup_files(controller: str, *file_names: str) -> list[list[str]]:
    """Return the words in the given files, for each of this process's cgroups and their parents.

    A cgroup that lacks one of the files is skipped. Without cgroups the result is empty.
    """
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return []
    words_by_group = []
    for line in lines:
        _, controllers, path = line.split(":", 2)  # In cgroup v2, `controllers` is empty.
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            files = [_CGROUPS / controllers / folder / name for name in file_names]
            try:
                words_by_group.append([word for file in files for word in file.read_text().split()])
            except OSError:
                continue
    return words_by_group


def count_usable_cores() -> int:
    """Return the number of cores in the affinity mask, capped by a container's CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    quotas = _read_cgroup_files("cpu", "cpu.max")  # cgroup v2.
    quotas += _read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # cgroup v1.
    # No limit is written as "max" or "-1".
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cores, *limits]))


def get_usable_memory() -> float:
    """Return the bytes of physical memory, capped by a container's limit."""
    settings = _read_cgroup_files("memory", "memory.max")  # cgroup v2.
    settings += _read_cgroup_files("memory", "memory.limit_in_bytes")  # cgroup v1.
    limits = [float(words[0]) for words in settings if words and words[0].isdigit()]
    return min([*limits, _get_physical_memory()])


def _get_physical_memory() -> int:
    if sys.platform == "win32":
        import psutil  # Only here, since it adds over a megabyte to a run's memory.

        return psutil.virtual_memory().total
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def read_peak_memory() -> int:
    """Return the peak resident memory of this process, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There `getrusage` starts from the size of the parent process.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_pages(mapping: object, *byte_range: int) -> None:
    """Drop a memory-mapped file's pages from resident memory. They are reloaded on the next read.

    `byte_range` is an optional start and length. Nothing happens if `mapping` is not an mmap.
    """
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, *byte_range)


def trim_heap() -> None:
    """Collect garbage and return freed heap memory to the system, for use between stages of a run.

    glibc otherwise keeps freed blocks of several megabytes, and they count as resident.
    """
    gc.collect()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def format_size(size: float) -> str:
    """Format a number of bytes as, for example, "512 KB", "1.5 MB" or "1,200 MB"."""
    if size < MB:
        return f"{math.ceil(size / 1024)} KB"
    if size < 10 * MB:
        return f"{size / MB:.1f} MB"
    return f"{math.ceil(size / MB):,} MB"
