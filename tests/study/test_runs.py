"""Runs of toy models, from a config to a folder."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import specjax
from specjax import study
from specjax.cli.main import main
from specjax.models.model import LanguageModel
from specjax.study import provenance, runner
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from specjax.study.waves import plan
from specjax.utils import files
from tests import tiny
from tests.frames import KEY

SMOKE = Path(__file__).parents[2] / "configs" / "smoke.py"
PROMPTS = [
    {"category": "chat", "turns": ["Hello", "And then?"]},
    {"category": "chat", "prompt": "one two one two one two"},
    {"category": "long", "turns": ["x" * 9000, "And then?"]},
    {"category": "long", "prompt": "y" * 200},
]


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda runs, path: None)


def test_a_sweep_pairs_every_request_and_loads_each_model_once(tmp_path, monkeypatch, no_report):
    (prompts := tmp_path / "prompts.json").write_text(json.dumps(PROMPTS))
    filled, fill = [], LanguageModel.load_weights
    monkeypatch.setattr(LanguageModel, "load_weights", lambda model, read: filled.append(fill(model, read)))
    options = {"mesh": {}, "prompts": prompts, "per_category": None, "seed": (0, 1), "verifier": "coupled"}
    options |= {"draft": ("toy:draft", "toy:target"), "batch_size": 2, "concurrency": 3, "rate": 1e6}
    run = study.run(SMOKE, tmp_path / "run", **options)
    requests, summary = run.requests, run.summary()
    assert len(filled) == 2 and len(requests) == 3 * 2 * 2 * 2 * 6  # cells, temperatures, loads, seeds, turns

    failed, answered = requests[requests.error.notna()], requests[requests.error.isna()]
    assert set(failed.prompt_id) == {3} and set(summary.failures) == {4}
    assert set(failed[failed.turn == 2].error) == {"an earlier turn failed"}
    assert (summary[summary.gamma > 0].same_tokens == 1).all()
    assert summary[summary.draft == "toy:target"].alpha.tolist() == pytest.approx([1] * 4, abs=1e-3)
    assert summary[summary.draft == "toy:draft"].alpha.between(0.2, 0.95).all()
    assert answered[answered.prompt_id == 2].groupby("temperature").text.nunique().tolist() == [1, 2]

    first, second = (answered[(answered.prompt_id == 1) & (answered.turn == n)].iloc[0] for n in (1, 2))
    chat = f"user:Hello#assistant:{first.text}#user:And then?#>"  # a byte for each token
    assert second.prompt_tokens == len(chat.encode())
    assert (answered.queue_seconds.to_numpy() > 0).any() and set(run.rounds.rows) == {1, 2}
    inside = answered.queue_seconds + answered.prefill_seconds + answered.decode_seconds
    assert (answered.latency_seconds >= inside - 1e-6).all()
    assert run.rounds.tokens.sum() == answered.new_tokens.sum() and len(run.rounds) == answered.rounds.sum()
    assert run.manifest["revisions"].keys() == {"toy:target", "toy:draft"}
    assert {"tokenizer_hash", "prompts_hash", "code", "packages", "hardware"} <= run.manifest.keys()


def test_cells_answer_a_prompt_one_after_another_and_take_turns_at_going_first():
    bench = Bench(read_experiment(SMOKE, {"mesh": {}, "temperature": 0, "gamma": (2, 4)}))
    waves = plan(bench, bench.experiment.cells, "selection")[:9]
    assert [wave.cell.gamma for wave in waves] == [0, 2, 4, 2, 4, 0, 4, 0, 2]
    assert [len({wave.conversations[0].prompt_id for wave in waves[i : i + 3]}) for i in (0, 3, 6)] == [1] * 3


def test_a_killed_run_resumes_loses_nothing_and_then_refuses_another_config(tmp_path, capsys, no_report):
    out, results = tmp_path / "run", tmp_path / "run" / "results.jsonl"
    arguments = ["run", str(SMOKE), "--out", str(out), "--config.mesh.model=1", "--config.per_category=6"]
    arguments += ["--config.verdict.confirmation=0.5", "--config.verdict.least_speedup=1000"]
    arguments += ["--config.temperature=0"]
    same_programs = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    with subprocess.Popen(tiny.command(*arguments), env=same_programs, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and (not results.exists() or results.read_bytes().count(b"\n") < 3):
            time.sleep(0.005)
        process.kill()
    kept = results.read_bytes().rpartition(b"\n")[0]
    results.write_bytes(kept + b'\n{"draft":"toy:dr')
    assert specjax.load_run(out).verdict is None

    assert main(arguments) == 3
    run = specjax.load_run(out)
    assert results.read_bytes().startswith(kept) and len(run.manifest["resumed"]) == 1
    assert len(run.requests) == 2 * sum(map(len, run.prompts.turns))
    assert run.rounds.groupby(KEY).size().sum() == run.requests.rounds.sum()
    printed = capsys.readouterr()
    assert "Verdict: reject" in printed.out and " left" in printed.err and "already ended" not in printed.err

    before = {path: path.read_bytes() for path in out.iterdir()}
    assert main(arguments) == 3 and "already ended" in capsys.readouterr().err
    assert main([*arguments, "--config.gamma=2"]) == 2
    assert "gamma = [4], not [2]" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in out.iterdir()}


@pytest.mark.exhaustive
def test_changed_prompts_or_weights_are_another_run(parrot, tmp_path, no_report):
    target, prompts = shutil.copytree(parrot, tmp_path / "target"), tmp_path / "prompts.txt"
    prompts.write_text("Hello")
    options = {"target": target, "draft": "lookup", "prompts": prompts, "mesh": {}, "verdict.exact": True}
    assert study.run(None, tmp_path / "run", **options).verdict["outcome"] == "adopt"
    (tmp_path / "run" / "results.jsonl").unlink()
    assert len(study.run(None, tmp_path / "run", **options).requests) == 2
    prompts.write_text("Goodbye")
    with pytest.raises(specjax.SpecjaxError, match="other prompts"):
        study.run(None, tmp_path / "run", **options)
    tiny.write_model(target, seed=1)
    with pytest.raises(specjax.SpecjaxError, match="other weights"):
        study.run(None, tmp_path / "run", **options)


def test_a_drafter_from_a_notebook_is_known_by_its_code_and_its_settings():
    def revision(back, sizes):
        names = {"Drafter": specjax.Drafter, "__name__": "builtins"}  # which has no file either
        exec(f"class Mine(Drafter):\n def propose(self, context): return context.last({back})", names)
        drafter = names["Mine"]()
        drafter.sizes = sizes
        return provenance.inputs(Bench(read_experiment(SMOKE, {"draft": drafter})))["revisions"]["Mine"]

    assert revision(1, (2, 3)) == revision(1, (2, 3)) not in (revision(2, (2, 3)), revision(1, (2, 4)))


def test_a_cell_that_cannot_run_leaves_the_folder_free(tmp_path):
    class Broken(specjax.Drafter):
        def propose(self, params, state, context, width):
            return specjax.Draft(context.last(width + 1)), state

    with pytest.raises(specjax.SpecjaxError, match="mend `propose`"):
        study.run(SMOKE, tmp_path, draft=Broken(), mesh={})
    assert not list(tmp_path.glob("*.json*"))


def test_a_second_writer_and_a_folder_of_other_files_are_refused(tmp_path):
    with files.sole_writer(tmp_path), pytest.raises(specjax.SpecjaxError, match="another process"):
        study.run(SMOKE, tmp_path, mesh={})
    (tmp_path / "results.jsonl").write_text("mine")
    with pytest.raises(specjax.SpecjaxError, match="would replace"):
        study.run(SMOKE, tmp_path, mesh={})
    assert (tmp_path / "results.jsonl").read_text() == "mine"
