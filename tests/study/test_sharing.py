"""A copy for sharing has every figure, and nothing that was asked or answered."""

import json
import shutil

import pandas as pd
import pytest

import specjax
from specjax import study
from specjax.cli.main import main
from specjax.study import report, tables
from tests import tiny, wrong
from tests.distilling import write_lines

SECRET = "zebra"
FIGURES = ["speedup", "speedup_low", "same_tokens", "alpha", "tokens_per_round", "failures", "latency_p95"]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "_images", lambda runs: [])


def all_text(folder):
    return "".join(path.read_text() for path in folder.rglob("*"))


def assert_same_figures(copy, run):
    pd.testing.assert_frame_equal(copy.summary("category")[FIGURES], run.summary("category")[FIGURES])
    assert copy.rounds.accepted.tolist() == run.rounds.accepted.tolist()
    assert copy.verdict["outcome"] == run.verdict["outcome"] and copy.prompts.empty
    assert not copy.requests[["text", "reasoning", "tokens", "piece_lengths"]].map(len).any(axis=None)


def test_no_file_of_the_copy_has_a_prompt_an_answer_or_a_path(tmp_path):
    (home := tmp_path / SECRET).mkdir()
    rows = [{f"{SECRET} question": f"{SECRET} {n}" * n, "answer": SECRET} for n in (1, 2, 40)]
    verifier = wrong.KeepsFirstDraft()
    verifier.hint, verifier.ids, verifier.margin = SECRET, [4321], 2
    keys = {
        "target": tiny.write_model(home / "model", tokenizer=True),
        "draft": "random:toy:draft",
        "gamma": 2,
    }
    keys |= {"prompts": write_lines(home / "p.jsonl", rows), "column": f"{SECRET} question", "system": SECRET}
    keys |= {"stop": [[SECRET], [SECRET * 2]], "chat_template_kwargs": {SECRET: SECRET}, "max_new_tokens": 8}
    keys |= {
        "verifier": verifier,
        "verdict.exact": True,
        "score": lambda text, answer, hint=SECRET: len(text),
    }
    run = study.run(None, home / f"{SECRET}-run", **keys, mesh={}, dtype="float32")
    (run.folder / "notes.txt").write_text(SECRET)
    assert run.requests.error.count() and "in place of" in all_text(run.folder)

    copy = study.share(run.folder, tmp_path / "copy")
    text = all_text(copy.folder)
    answers = [
        x for answer in run.requests.text if len(answer) > 4 for x in (answer, json.dumps(answer)[1:-1])
    ]
    for private in [SECRET, str(tmp_path), "in place of", "[4321]", run.manifest["prompts_hash"], *answers]:
        assert private not in text
    assert answers and copy.manifest["config"]["target"] == "model"
    assert_same_figures(copy, run)
    assert copy.summary().accuracy.tolist() == run.summary().accuracy.tolist()
    assert "is inexact" in tables.overview([copy]) and copy.verdict["outcome"] == "reject"
    with pytest.raises(specjax.SpecjaxError, match="is a copy for sharing"):
        study.run(None, copy.folder, **keys, mesh={}, dtype="float32")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v3"])
def test_a_run_of_any_format_is_shared_and_reported(name, tmp_path):
    run = specjax.load_run(tiny.REFERENCE / name)
    assert main(["share", str(run.folder), "--out", str(tmp_path / "copy")]) == 0
    assert_same_figures(specjax.load_run(tmp_path / "copy"), run)
    assert main(["report", str(tmp_path / "copy"), str(run.folder), "--out", str(tmp_path / "r.html")]) == 0


def test_format_3_opens_whole():
    assert_same_figures(*(specjax.load_run(tiny.REFERENCE / name) for name in ("run-v3", "run-v2")))


def test_a_hub_id_is_kept_and_the_path_of_a_part_that_wraps_it_is_not(tmp_path):
    folder = shutil.copytree(tiny.REFERENCE / "run-v1", tmp_path / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["config"]["target"] = "org/model"
    manifest["revisions"] = dict.fromkeys(["org/model", f"inside /{SECRET}/mine.py:Mine"], "a" * 40)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    copy = study.share(folder, tmp_path / "copy")
    assert copy.manifest["revisions"] == {"org/model": "a" * 40} and SECRET not in all_text(copy.folder)
    assert copy.manifest["config"]["target"] == "org/model"


def test_nothing_is_overwritten(tmp_path):
    folder = shutil.copytree(tiny.REFERENCE / "run-v1", tmp_path / "run")
    with pytest.raises(specjax.SpecjaxError, match="give a new folder"):
        study.share(folder, folder)
    assert all_text(folder) and (folder / "prompts.jsonl").exists()
