"""The GRPO example and its measurements, on a toy model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from experiments import grpo, grpo_measure


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("3, 4, 5, 6, 7", 1),
        ("- 3\n- 4\n- 5", 0.5),
        ("3 4 5 6 7 8 9 10 11", 0.5),
        ("3 4 3 4 3", 0.25),
        ("7 6 5 4 3", 0),
        ("No.", 0),
    ],
)
def test_the_reward(answer, reward):
    assert grpo.reward((3, 7), answer) == reward


def test_no_held_out_task_is_trained_on():
    assert grpo.HELD_OUT and not set(grpo.HELD_OUT) & set(grpo.TRAIN)


@pytest.fixture
def config(talker, monkeypatch):
    """A random model lists no numbers, but can learn to write ASCII."""
    monkeypatch.setattr(grpo, "reward", lambda task, text: sum(map(str.isascii, text)) / 12)
    return grpo.Config(str(talker), max_new_tokens=12, learning_rate=0.02)


@pytest.mark.exhaustive
def test_it_learns_on_policy_and_resumes(config, tmp_path):
    decoder = grpo.load(config, gamma=2, mesh={})
    whole = list(grpo.train(decoder, config, 20, tmp_path / "whole"))
    rewards = [step["reward"] for step in whole]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.1
    assert max(step["gap"] for step in whole) < 1e-3

    resumed = [step for steps in (2, 4) for step in grpo.train(decoder, config, steps, tmp_path / "parts")]
    assert [[x.tokens for x in step["results"]] for step in resumed] == [
        [x.tokens for x in step["results"]] for step in whole[:4]
    ]
    with pytest.raises(SystemExit, match="another --out"):
        next(grpo.train(decoder, replace(config, seed=1), 5, tmp_path / "parts"))


@pytest.mark.exhaustive
def test_the_measurements(config, tmp_path, monkeypatch):
    load = grpo.load
    monkeypatch.setattr(grpo, "load", lambda *given, **options: load(*given, **options, mesh={}))
    for name, value in {"WARM_UP": 1, "REPEATS": {4: 1}}.items():
        monkeypatch.setattr(grpo_measure, name, value)
    monkeypatch.setitem(grpo_measure.HEAD["head"], "taps", (0, 1, 2))
    for part in grpo_measure.PARTS:
        flags = ["--model", config.model, "--max-new-tokens", "12", "--steps", "4", "--out", str(tmp_path)]
        grpo_measure.main([part, *flags])
    found = json.loads((tmp_path / "results.json").read_text())
    assert [step["compilations"] > 0 for step in found["train"]] == [True, False, False, False]
    assert all(x["same"] == 8 for part in ("plain", "history", "heads") for x in found[part])
    assert len(found["heads"]) == 4 and [x["is_same"] for x in found["times"]] == [True] * 3
