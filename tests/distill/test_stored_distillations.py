"""reference/distill-v1 is a distillation and its data in format 1. Every release must open and resume it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import SpecjaxError, distill
from specjax.distill.answers import Generator
from tests import tiny
from tests.distilling import run

STORED = tiny.REFERENCE / "distill-v1"
CHANGES = {"target": "tests/reference/llama", "student": "tests/reference/llama", "layers": [0]}
CHANGES |= {"data.count": 8, "data.cache_features": True, "train.steps": 20, "train.learning_rate": 0.001}


@pytest.fixture
def copy(tmp_path):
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


def test_format_1_resumes_from_its_checkpoint_and_its_data(copy, monkeypatch):
    monkeypatch.chdir(tiny.REFERENCE.parents[1])
    monkeypatch.setattr(Generator, "_generate", None)
    (copy / "results.json").unlink()
    for name in ("draft", "checkpoints/20"):
        shutil.rmtree(copy / name)
    resumed = run(copy, CHANGES)
    np.testing.assert_allclose(resumed.metrics.loss, distill.load(STORED).metrics.loss, rtol=1e-3)
    ours, theirs = (load_file(folder / "draft/model.safetensors") for folder in (copy, STORED))
    assert all(np.allclose(ours[name], theirs[name], atol=1e-3) for name in theirs)


def test_a_later_format_is_refused(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(SpecjaxError, match="upgrade specjax"):
        distill.load(copy)
