"""The memory that is free, on a stand-in for the kernel's files."""

import pytest

from specjax.utils import machine

MIB = 2**20
VERSION_2 = {"memory.max": 100 * MIB, "memory.current": 90 * MIB, "memory.stat": f"inactive_file {20 * MIB}"}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 90 * MIB,
    "memory/memory.stat": f"active_file 1\ntotal_active_file {5 * MIB}",
}


@pytest.mark.parametrize(
    ("group", "free"), [({}, 50), (VERSION_2, 30), (VERSION_2 | {"memory.max": "max"}, 50), (VERSION_1, 15)]
)
def test_free_memory_is_the_least_of_the_machines_and_the_containers(tmp_path, monkeypatch, group, free):
    system = {"meminfo": "MemFree: 1 kB\nMemAvailable:   51200 kB", "self/status": "RssAnon:\t 2048 kB"}
    for name, content in (system | group).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    assert (machine.free_bytes(), machine.room_bytes()) == (free * MIB, (free + 2) * MIB)
