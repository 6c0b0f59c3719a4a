"""Sweeps of any key and of the user's own parts. Most run on a target that is a table."""

import gc
import json
import re
import weakref
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import study
from specjax.models.model import LanguageModel
from specjax.study import plots, runner, tables

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("small_tables")


class Counts(specjax.Model):
    """Counts up modulo 8, in steps of `step`. Its second choice is one more."""

    vocabulary, context = 8, 64

    def __init__(self, step):
        self.step = step
        self.params = sum((9 - i) * np.roll(np.eye(8, dtype="f"), step + i, 1) for i in (0, 1))

    def logits(self, params, tokens):
        return params[tokens]


class AddsTwo(specjax.Drafter):
    def propose(self, params, state, context, width):
        tokens = (context.last(1) + 2 * jnp.arange(1, width + 1)) % 8
        return specjax.Draft(tokens, metrics={"first": tokens[:, 0], "width": 7}), state


class Always(specjax.Policy):
    max_gamma = 1

    def choose(self, params, state, context):
        return jnp.ones_like(context.length)


class KeepsFirst(specjax.Verifier):
    def __init__(self):
        self.drafts = 1

    def verify(self, draft, logp, keys):
        return specjax.Verdict(jnp.full(len(logp), self.drafts), logp[:, self.drafts].argmax(-1))


def ablation(prompts):
    keys = {
        "target": {"ones": Counts(1), "twos": Counts(2)},
        "draft": AddsTwo(),
        "gamma": {"always": Always()},
    }
    keys |= {"verifier": {"exact": "token", "lossy": KeepsFirst()}, "max_new_tokens": (4, 6)}
    return keys | {"prompts": prompts, "mesh": {}}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "p.jsonl").write_text(
        '{"prompt": [0], "answer": 1}\n{"prompt": [3], "answer": 0}\n{"prompt": [5]}'
    )
    return study.run(None, folder / "run", **ablation(folder / "p.jsonl"), score=lambda text, answer: answer)


def test_each_cell_has_the_baseline_of_its_own_target_and_length(swept):
    summary = swept.summary().set_index(["target", "max_new_tokens", "verifier"])
    assert len(summary) == 2 * 2 * 3 and swept.manifest["format_version"] == 4
    assert (summary.new_tokens == 3 * summary.index.get_level_values("max_new_tokens")).all()
    same = summary.same_tokens.dropna()
    assert same[same != 1].to_dict() == {("ones", 4, "lossy"): 0, ("ones", 6, "lossy"): 0}
    assert summary.xs("exact", level="verifier").tokens_per_round.tolist() == [1, 1, 2, 2]
    assert set(summary.policy) == {"none", "always"} and set(summary["target.step"]) == {1, 2}


def test_names_and_settings_reach_the_manifest_the_tables_and_the_plots(swept):
    assert swept.manifest["parts"]["verifier"]["lossy"] == {"kind": "KeepsFirst", "settings": {"drafts": 1}}
    label, printed = "ones (step=1), lossy (drafts=1), max_new_tokens 4", tables.overview([swept])
    assert label in printed and label in (swept.folder / "report.html").read_text()
    assert label in [
        text.get_text().replace("\n", " ") for text in plots.acceptance(swept).legends[0].get_texts()
    ]
    assert "'lossy' is inexact" in printed and list(swept.verdict["inexact"]) == ["lossy"]


def test_a_parts_own_numbers_are_columns_of_the_rounds(swept):
    rounds = swept.rounds.query("target == 'twos' and max_new_tokens == 6 and prompt_id == 1")
    assert rounds[rounds.verifier == "exact"]["first"].tolist() == [2, 6, 2]
    assert set(rounds[rounds.gamma != 0]["metrics.width"]) == {7}
    assert rounds[rounds.gamma == 0]["first"].isna().all()


def test_an_ended_run_is_scored_again_but_refuses_other_settings(swept, monkeypatch):
    reports = []
    monkeypatch.setattr(runner, "write_report", lambda runs, path: reports.append(path))
    keys, stored = ablation(swept.folder.parent / "p.jsonl"), (swept.folder / "results.jsonl").read_bytes()
    assert swept.prompts.answer.tolist() == [1, 0, None] and set(swept.summary().accuracy) == {0.5}
    with pytest.raises(specjax.SpecjaxError, match=r"on prompt 2 .* ZeroDivisionError"):
        study.run(None, swept.folder, **keys, score=lambda text, answer: 1 / answer)
    assert reports
    again = study.run(None, swept.folder, **keys, score=lambda text, answer: answer + 1)
    assert set(again.summary().accuracy) == {1.5} and (swept.folder / "results.jsonl").read_bytes() == stored
    keys["verifier"]["exact"] = "block"
    with pytest.raises(specjax.SpecjaxError, match="other settings for a part"):
        study.run(None, swept.folder, **keys)


@pytest.mark.exhaustive
def test_a_lossy_verifier_is_reported_when_sampling_too(swept, tmp_path):
    keys = ablation(swept.folder.parent / "p.jsonl") | {"target": Counts(1), "max_new_tokens": 32, "gamma": 2}
    keys["verifier"] |= {"own": specjax.TokenVerifier()}
    assert list(study.run(None, tmp_path, **keys, temperature=1).verdict["inexact"]) == ["lossy"]


@pytest.mark.exhaustive
def test_a_target_is_let_go_before_the_next_is_loaded(tmp_path, monkeypatch):
    held, alive, load = [], [], LanguageModel.load_weights

    def counted(model, read):
        alive.append(sum(each() is not None for each in held))
        held.append(weakref.ref(model))
        load(model, read)

    monkeypatch.setattr(LanguageModel, "load_weights", counted)
    keys = {"target": ("toy:target", "toy:draft"), "draft": "lookup", "temperature": 0, "mesh": {}}
    gc.disable()  # so that nothing rests on when it happens to run
    try:
        run = study.run(ROOT / "configs" / "smoke.py", tmp_path, **keys, categories=[["math"], ["code"]])
    finally:
        gc.enable()
    assert alive == [0, 0] and run.summary().same_tokens.dropna().tolist() == [1] * 4
    assert run.prompts.prompt_set.tolist() == [f"categories {json.dumps([x])}" for x in ("math", "code")]


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/experiments.md").read_text(), re.DOTALL)
    config, reading, ablating = blocks
    monkeypatch.chdir(ROOT)
    exec(f"{config}\nassert get_config().gamma == (2, 4)\n{reading}", {})
    assert "translation" in capsys.readouterr().out

    monkeypatch.setattr(runner, "write_report", lambda runs, path: None)
    small = {"target": "toy:target", "draft": "lookup", "mesh": {}, "max_new_tokens": 8, "top_p": 1.0}
    run = study.run
    monkeypatch.setattr(
        study, "run", lambda config, out, **keys: run(config, tmp_path, **keys | small), False
    )
    exec(ablating, names := {})
    summary = names["run"].summary()
    assert set(summary["verifier.margin"].dropna()) == {1, 3} and summary.accuracy.notna().all()
    assert names["run"].rounds.gap.max() > 0
