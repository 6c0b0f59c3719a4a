"""Every release must open, resume and extend the stored distillations.

reference/distill-v1 is one with its data, in format 1. distill-v2 is it at 24 steps, in format 2.
sweep-v1 has a sweep's results alone.
"""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import SpecjaxError, distill
from specjax.distill.answers import Generator
from specjax.distill.folders import RunFolder
from specjax.utils import files
from tests import tiny
from tests.distilling import Killed, after_step, kill, run

STORED, EXTENDED = tiny.REFERENCE / "distill-v1", tiny.REFERENCE / "distill-v2"
CHANGES = {"target": "tests/reference/llama", "student": "tests/reference/llama", "layers": [0]}
CHANGES |= {"data.count": 8, "data.cache_features": True, "train.steps": 20, "train.learning_rate": 0.001}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.REFERENCE.parents[1])
    monkeypatch.setattr(Generator, "_generate", None)
    return shutil.copytree(STORED, tmp_path / "run")


def test_format_1_opens_whole():
    stored = distill.load(STORED)
    lines = [json.loads(line) for line in (STORED / "metrics.jsonl").read_text().splitlines()]
    for line, row in zip(lines, stored.metrics.to_dict("records"), strict=True):
        assert line.items() <= row.items()
    assert stored.results == json.loads((STORED / "results.json").read_text())
    assert f"{stored.table().after.item():.2f}" in (stored.draft / "README.md").read_text()
    prompts = tiny.random_prompts(5)
    assert tiny.tokens(tiny.decoder(tiny.LLAMA, stored.draft, gamma=2), prompts, 9) == tiny.tokens(
        tiny.decoder(batch_size=1), prompts, 9
    )


def test_format_1_resumes_from_its_checkpoint_and_its_data(copy):
    (copy / "results.json").unlink()
    for name in ("draft", "checkpoints/20"):
        shutil.rmtree(copy / name)
    resumed = run(copy, CHANGES)
    np.testing.assert_allclose(resumed.metrics.loss, distill.load(STORED).metrics.loss, rtol=1e-3)
    ours, theirs = (load_file(folder / "draft/model.safetensors") for folder in (copy, STORED))
    assert all(np.allclose(ours[name], theirs[name], atol=1e-3) for name in theirs)


def contents(folder):
    paths = [folder / "results.json", folder / "metrics.jsonl", *(folder / "draft").iterdir()]
    return {path.name: path.read_bytes() for path in paths}


def test_an_extension_outlives_kills_and_keeps_what_it_extends(copy, monkeypatch):
    longer, write_json = CHANGES | {"train.steps": 24}, files.write_json
    for name, stop in [("_reopen", lambda *_: kill()), ("write_json", lambda *x: (write_json(*x), kill()))]:
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(RunFolder if name == "_reopen" else files, name, stop)
            run(copy, longer)
        assert contents(copy) == contents(copy / "earlier/20") == contents(STORED)
        assert (distill.load(copy).results is None) == (name == "write_json")
    after_step(monkeypatch, 21, kill)
    with pytest.raises(Killed):
        run(copy, longer)

    extended = run(copy, longer)
    assert contents(copy / "earlier/20") == contents(STORED)
    assert repr(distill.load(copy / "earlier/20")) == repr(distill.load(STORED))
    manifest, metrics = extended.manifest, extended.metrics
    assert (manifest["format_version"], manifest["extended"], extended.results["steps"]) == (2, [20], 24)
    assert metrics.query("kind == 'held_out'").step.tolist() == [0, 10, 20, 22, 24]
    trained = metrics.query("kind == 'train'").set_index("step")
    assert trained.index.tolist() == list(range(1, 25))
    cosine = 1e-3 * (
        0.05 + 0.95 * (1 + np.cos(np.pi * np.arange(19, 23) / 23)) / 2
    )  # after 1 step of warm-up
    np.testing.assert_allclose(trained.learning_rate.loc[21:], cosine, rtol=1e-3)
    np.testing.assert_allclose(metrics.loss, distill.load(EXTENDED).metrics.loss, rtol=1e-3)
    assert "Extended after step 20" in (extended.draft / "README.md").read_text()


@pytest.mark.exhaustive
def test_format_2_is_extended_by_epochs(copy, tmp_path):
    longer = CHANGES | {"train.steps": None, "train.epochs": 30, "data.folder": copy / "data"}
    again = run(shutil.copytree(EXTENDED, tmp_path / "again"), longer)
    assert again.manifest["extended"] == [20, 24] and again.results["steps"] > 24
    assert again.metrics.query("kind == 'train'").step.tolist() == list(range(1, again.results["steps"] + 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.steps": 19}, "ended at step 20, and this one has 19; ask for more"),
        ({"train.steps": None, "train.epochs": 1}, r"ended at step 20, and this one has \d; ask for more"),
        ({"train.steps": 30, "seed": 1}, "holds a run with seed = 0, not 1"),
        ({"train.steps": 30}, "that checkpoint is gone"),
    ],
)
def test_what_cannot_be_extended_is_left_as_it_was(copy, changes, message):
    if "gone" in message:
        shutil.rmtree(copy / "checkpoints/20")
    with pytest.raises(SpecjaxError, match=message):
        run(copy, CHANGES | changes)
    assert contents(copy) == contents(STORED) and not (copy / "earlier").exists()
    assert (copy / "manifest.json").read_bytes() == (STORED / "manifest.json").read_bytes()


def test_a_later_format_is_refused(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(SpecjaxError, match="upgrade specjax"):
        distill.load(copy)


def test_a_sweep_of_format_1_opens_whole():
    sweep = distill.load(folder := tiny.REFERENCE / "sweep-v1")
    assert sweep.table()["train.optimiser"].tolist() == ["optimiser", "optax:adam"]
    assert sweep.table().after.tolist() == [60 / 17] * 2 and "1.000 [1.000, 1.000]" in repr(sweep)
    for each, name in zip(sweep.runs, ["optimiser-014fa1", "optax-adam-01bc9c"], strict=True):
        assert each.results == json.loads((folder / name / "results.json").read_text())
