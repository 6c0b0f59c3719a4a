"""The cores and memory that this process may use, which in a container are less than the machine's."""

import math
import os
import platform
import re
import sys
import time
from pathlib import Path

CGROUP, PROC = Path("/sys/fs/cgroup"), Path("/proc")
_TICK = 1 / os.sysconf("SC_CLK_TCK")  # seconds


def _text(path: Path) -> str:
    """Of one of the kernel's files, which other systems lack."""
    try:
        return path.read_text("latin-1")
    except OSError:
        return ""


def _limit(*names: str) -> list[int]:
    """The numbers in a control group's files. None at all if one is missing or sets no limit."""
    words = [word for name in names for word in _text(CGROUP / name).split() or [""]]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(visible, math.ceil(quota[0] / quota[1])) if quota else visible


def memory_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")])


def _figures(path: Path, *names: str) -> list[int]:
    """From a file's lines `name number`."""
    found = dict(re.findall(r"^(\w+):?\s+(\d+)", _text(path), re.MULTILINE))
    return [int(found[name]) for name in names if name in found]


def free_bytes() -> int:
    """What can still be taken. Cached files count as free, as the system lets them go."""
    free = [memory_bytes(), *(1024 * kib for kib in _figures(PROC / "meminfo", "MemAvailable"))]
    for limit, used, stat, prefix in (
        ("memory.max", "memory.current", "memory.stat", ""),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
    ):
        if numbers := _limit(limit, used):
            cached = _figures(CGROUP / stat, f"{prefix}active_file", f"{prefix}inactive_file")
            free.append(max(numbers[0] - numbers[1] + sum(cached), 0))
    return min(free)


def room_bytes() -> int:
    """The most that this process could hold now: what it has, and what is free."""
    status = PROC / "self" / "status"
    held = _figures(status, "RssAnon") or _figures(status, "VmRSS")
    return min(memory_bytes(), free_bytes() + 1024 * sum(held))


def mappings() -> int:
    return _text(PROC / "self/maps").count("\n")


def most_mappings() -> int:
    return int(_text(PROC / "sys/vm/max_map_count") or sys.maxsize)


class CoreMeter:
    """How much of our cores' time, since it was made, was not taken by other processes."""

    def __init__(self) -> None:
        self._started, self._before = time.perf_counter(), self._offered_seconds()

    @staticmethod
    def _offered_seconds() -> float:
        """Those that we used, and those in which a core that we may use was idle. 0 if that is not known."""
        lines = re.findall(r"^cpu(\d+) (?:\d+ ){3}(\d+) (\d+)", _text(PROC / "stat"), re.MULTILINE)
        ours = os.sched_getaffinity(0) if lines else set()
        ticks = sum(int(idle) + int(waiting) for core, idle, waiting in lines if int(core) in ours)
        return ticks and ticks * _TICK + time.process_time()

    def free_share(self) -> float:
        offered, seconds = self._offered_seconds(), time.perf_counter() - self._started
        # The kernel counts in ticks, and may be one behind on each core.
        return min(((offered - self._before) / cores() + _TICK) / seconds, 1) if offered else 1


def describe() -> dict[str, object]:
    cpuinfo = _text(PROC / "cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "processor": name[1] if name else platform.machine(),
        "vectors": [flag for flag in ("avx2", "avx512f", "avx512_bf16", "asimd") if f" {flag} " in cpuinfo],
        "cores": cores(),
        "memory_gib": round(memory_bytes() / 2**30),
    }
