"""Runs on a machine that is too small for some of their cells, and on another day."""

import json
import shutil

import jax
import pytest

from specjax import SpecjaxError, study
from specjax.engine import memory
from specjax.engine.batch import Batch
from specjax.engine.runner import ModelRunner
from specjax.study import runner
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from specjax.utils import machine
from tests.study.test_runs import SMOKE

# The programs of the sweep in test_runs.py.
OPTIONS = {"mesh": {}, "verifier": "coupled", "temperature": 0, "max_new_tokens": 4}


@pytest.fixture
def run(tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.json").write_text(json.dumps([{"prompt": "one"}, {"prompt": "two"}]))
    monkeypatch.setattr("specjax.study.report._images", lambda runs: {})
    options = OPTIONS | {"prompts": prompts, "per_category": None}
    return lambda **changes: study.run(SMOKE, tmp_path / "run", **options | changes)


def test_rows_follow_the_prompts(run, monkeypatch):
    rows, start = set(), ModelRunner.empty
    monkeypatch.setattr(ModelRunner, "empty", lambda self, n, *x, **y: rows.add(n) or start(self, n, *x, **y))
    requests = run(batch_size=(1024, 65_536)).requests
    assert max(rows) == 2 and len(requests) == 8 and requests.error.isna().all()


@pytest.mark.parametrize("calls_that_work", [0, 1])  # it fails while warming up, or while serving
def test_a_cell_that_runs_out_of_memory_is_recorded_and_the_rest_run(run, monkeypatch, calls_that_work):
    admit, calls = Batch.admit, iter(range(99))

    def admit_unless_wide(batch, *outputs):
        if batch.runner.loop.width and batch.free_slots > 1 and next(calls) >= calls_that_work:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")
        admit(batch, *outputs)

    monkeypatch.setattr(Batch, "admit", admit_unless_wide)
    limits = {"exact": True, "least_speedup": 0.01, "least_category_speedup": 0.01, "most_p95_ratio": 99}
    finished = run(batch_size=(2, 1), verdict=limits)
    requests = finished.requests
    is_wide = (requests.gamma > 0) & (requests.batch_size == 2)
    assert len(requests) == 8 and requests.error.notna().equals(is_wide)
    assert finished.verdict["outcome"] == "reject"
    assert "ran out of memory" in (finished.folder / "report.html").read_text()


def test_a_run_of_which_nothing_fits_is_refused_and_leaves_the_folder_free(run, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "room_bytes", lambda: 1000)
    with pytest.raises(SpecjaxError, match="the weights need"):
        run()
    assert not list((tmp_path / "run").glob("*.json*"))


def test_a_check_of_a_batch_that_cannot_fit_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "room_on_each_device", lambda mesh: 2**30)
    monkeypatch.delattr(ModelRunner, "empty")
    with pytest.raises(SpecjaxError, match=r"65536 cache.* use a smaller batch"):
        study.check(SMOKE, **OPTIONS, batch_size=65_536)


def test_a_resumed_run_keeps_the_date_that_its_template_writes(run, parrot, tmp_path, monkeypatch):
    folder = shutil.copytree(parrot, tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}>")
    bench = Bench(read_experiment(SMOKE, OPTIONS | {"target": folder, "draft": "lookup"}))
    bench.date = "2001-02-03"
    assert bytes(next(bench.first_turns(bench.experiment.cells[0])).prompt) == b"03 Feb 2001>"

    manifest, dates = run().manifest, []
    assert manifest["date"] == Bench(bench.experiment).date
    (tmp_path / "run" / "manifest.json").write_text(json.dumps(manifest | {"date": "2001-02-03"}))
    monkeypatch.setattr(runner._Steps, "finish", lambda steps: dates.append(steps._bench.date))
    run()
    assert dates == ["2001-02-03"]
