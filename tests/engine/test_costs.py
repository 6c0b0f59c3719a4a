"""Costs are those of the sampling in use, on the machine as it is when it is quiet."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest

import specjax
from specjax.api.requests import requests_for
from specjax.engine import costs
from specjax.utils import machine
from tests import tiny


class Bench:
    """Notes each measurement, whose table is its number."""

    def __init__(self):
        self.measured, self.free_share = [], 1.0

    def measure(self, runner, rows):
        self.measured.append(costs._texts(runner, rows).settings)
        return np.full((3, 2), len(self.measured), "f"), self.free_share

    def table(self, decoder, prompts=([1],), **options):
        runner = decoder._runner.for_requests(requests_for(decoder._target, list(prompts), seed=0, **options))
        runner.prepare(1)
        return int(runner.policy_params(1).costs.base[0])


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench()
    monkeypatch.setattr(costs, "cache_folder", lambda name: tmp_path)
    monkeypatch.setattr(costs, "_measure", bench.measure)
    monkeypatch.setattr(costs, "LOOKING_SECONDS", 0)
    monkeypatch.setattr(machine.CoreMeter, "free_share", lambda _: bench.free_share)
    return bench


def load(draft="lookup"):
    return specjax.load(tiny.LLAMA, draft, mesh={"model": 1})


def test_each_kind_of_sampling_has_costs_of_its_own(bench):
    decoder = load()
    asked = [{}, {"top_k": 5}, {"temperature": 0.5}, {"temperature": 2, "top_k": 5, "logprobs": 1}, {}]
    assert [bench.table(decoder, **options) for options in asked] == [1, 1, 2, 3, 1]
    assert bench.table(decoder, [[1], [2]], temperature=[0, 1], top_p=[1, 0.5]) == 4
    used = [(x.temperature[0] > 0, x.top_k[0] > 0, x.top_p[0] < 1) for x in bench.measured]
    assert used == [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1)]
    assert bench.table(load(), temperature=1, top_k=20) == 3


def test_costs_of_a_busy_machine_serve_until_it_is_quiet(bench, monkeypatch, tmp_path):
    bench.free_share = 0.5
    assert [bench.table(decoder := load()), bench.table(load())] == [1, 1]
    bench.free_share = 1.0
    assert bench.table(decoder) == 1
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + costs.BUSY_SECONDS)
    assert bench.table(decoder) == 2
    bench.free_share = 0.5
    (path,) = tmp_path.glob("*.json")
    assert bench.table(load()) == 2 and json.loads(path.read_text())["free_share"] == 1


def test_what_changes_the_work_changes_the_name(bench, monkeypatch):
    assert [bench.table(load()), bench.table(load())] == [1, 1]
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert bench.table(load()) == 2
    monkeypatch.setattr(costs, "source_digest", lambda: "edited")
    assert bench.table(load()) == 3


@pytest.mark.parametrize(("idle", "ours", "share"), [(0, 10, 0.5), (0, 20, 1), (7, 6, 1), (1, 0, 0.1)])
def test_cores_are_free_when_they_idle_or_work_for_us(tmp_path, monkeypatch, idle, ours, share):
    def after(seconds, idle, ours):
        ticks = round((1 + idle) / machine._TICK)
        lines = [f"cpu{core} 5 0 5 {ticks} 0 0 0 0 0 0\n" for core in ("", 0, 1, 2)]
        (tmp_path / "stat").write_text("".join(lines))
        monkeypatch.setattr(
            machine, "time", SimpleNamespace(perf_counter=lambda: seconds, process_time=lambda: ours)
        )

    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {0, 2}, raising=False)
    after(0, 0, 0)
    meter = machine.CoreMeter()
    after(10, idle, ours)
    assert meter.free_share() == pytest.approx(share, abs=0.01)
