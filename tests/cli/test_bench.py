import json

import pytest

from specjax.benchmark import runner
from specjax.cli.main import main
from specjax.kernels.xla.backend import Backend
from specjax.models.sharding import make_mesh
from tests import tiny

pytestmark = tiny.on_cpu_only


@pytest.fixture
def bench(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))

    def run(*arguments):
        shapes = [
            "--target",
            tmp_path,
            "--draft",
            tmp_path,
            "--mesh",
            "model=1",
            "--batch",
            2,
            "--context",
            16,
        ]
        status = main(
            list(
                map(str, ["bench", *shapes, "--long-context", 40, "--out", tmp_path / "out.json", *arguments])
            )
        )
        return status, "".join(capsys.readouterr()), (tmp_path / "out.json").read_text()

    return run


@pytest.mark.exhaustive
def test_it_checks_exactness_measures_resumes_and_writes_no_path(bench, tmp_path):
    status, shown, _ = bench("--minutes", 0)
    assert status == 0 and "Exact" in shown and "Out of time" in shown
    _, shown, text = bench()
    stored = json.loads(text)
    assert shown.count("the goal on an H100") == 4 and str(tmp_path) not in text
    assert not stored["errors"] and len(stored["rows"]) == 21 and len(stored["rows"]["auto with a head"]) == 3
    assert all(value > 0 for row in stored["rows"].values() for value in row.values())


def test_nothing_is_timed_where_speculation_is_not_exact_and_no_other_run_is_overwritten(bench, monkeypatch):
    monkeypatch.setattr(runner, "inexact_modes", lambda *_: ["trees"])
    status, shown, text = bench()
    assert status == 2 and "trees differ from plain" in shown
    assert json.loads(text)["inexact"] == ["trees"] and not json.loads(text)["rows"]
    for arguments, message in [(("--batch", 3), "another --out"), (("--only", "?"), "no measurement")]:
        status, shown, later = bench(*arguments)
        assert status == 2 and message in shown and later == text


def test_a_measurement_that_fails_is_recorded_and_the_others_go_on(bench, monkeypatch):
    def plain(self, rows, context):
        if rows > 1:
            raise ValueError("out of memory at /home/me/a.py:3")
        return {"ms": context}

    monkeypatch.setattr(runner, "inexact_modes", lambda *_: [])
    monkeypatch.setattr(runner.Benchmark, "plain", plain)
    monkeypatch.setattr(runner.Benchmark, "bandwidth", 1e9)
    stored = json.loads(bench("--only", "plain")[2])
    assert (
        stored["errors"] == {"plain step, batch": "ValueError: out of memory at a.py:3"}
        and len(stored["rows"]) == 2
    )


@pytest.mark.exhaustive
def test_the_check_of_exactness_finds_a_commit_that_moves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "_move", lambda self, caches, *_: caches)
    assert runner.inexact_modes(tmp_path / "small", 16, make_mesh({"model": 2})) == ["trees"]
