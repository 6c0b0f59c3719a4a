"""What a model's own files ask for: a thought before its answer, and tokens that it must not write."""

import json
import shutil

import pytest

from specjax import SpecjaxError, study
from specjax.distill.corpus import Sources
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.study import report
from specjax.study.auditing import Auditor
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from tests import distilling, tiny
from tests.api.test_reasoning import thinker  # noqa: F401 (a fixture)
from tests.runs.test_identity import claim_experiment

KEYS = {"draft": "lookup", "gamma": 2, "mesh": {}, "dtype": "float32", "max_new_tokens": 8}


@pytest.mark.exhaustive
def test_a_thought_is_stored_shown_and_passed_to_the_next_turn(thinker, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(report, "_images", lambda runs: [])
    template = (target := shutil.copytree(thinker, tmp_path / "model")) / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    )
    prompts = distilling.write_lines(tmp_path / "p.jsonl", [{"turns": ["a", "b"], "answer": "Ok"}])
    keys = KEYS | {"target": target, "prompts": prompts, "score": str.__eq__, "verdict.exact": True}
    run = study.run(None, tmp_path / "run", **keys)
    assert set(zip(run.requests.reasoning, run.requests.text, run.requests.score.fillna(1), strict=True)) == {
        ("Hm", "Ok", 1)
    }
    assert "<pre>Hm</pre>" in (run.folder / "report.html").read_text()
    (first,), (second,) = (set(run.requests[run.requests.turn == x].prompt_tokens) for x in (1, 2))
    assert second - first == len("assistant:HmOk") + len("user:b") + 2

    results = run.folder / "results.jsonl"
    results.write_text(results.read_text().splitlines(keepends=True)[0])
    assert study.run(None, run.folder, **keys).requests.prompt_tokens.tolist() == [first, second] * 2
    assert not study.share(run.folder, tmp_path / "copy").requests.reasoning.any()


@pytest.mark.exhaustive
def test_requests_that_end_in_a_thought_are_counted(thinker, tmp_path, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr(report, "_images", lambda runs: [])
    prompts = distilling.write_lines(tmp_path / "p.jsonl", [{"prompt": "a"}])
    study.run(
        None, tmp_path / "run", **KEYS | {"target": thinker, "prompts": prompts, "max_new_tokens": (2, 8)}
    )
    assert "2 of 4 requests ended in a thought" in caplog.text


def test_a_run_that_kept_thoughts_in_its_text_resumes_only_so(thinker, tmp_path):  # noqa: F811
    manifest = claim_experiment(tmp_path, target=thinker)
    del manifest["config"]["separate_reasoning"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(SpecjaxError, match="separate_reasoning = False, not True"):
        claim_experiment(tmp_path, target=thinker)
    assert claim_experiment(tmp_path, target=thinker, separate_reasoning=False)["resumed"]
    bench = Bench(read_experiment(None, KEYS | {"target": thinker, "separate_reasoning": False}))
    assert next(bench.first_turns(bench.experiment.cells[0])).thought_marks is None


def test_experiments_follow_the_generation_config_and_audits_and_distillations_do_not(tmp_path):
    target = tiny.write_model(tmp_path / "model", tokenizer=True)
    (target / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7]}))
    for follows in (True, False):
        bench = Bench(read_experiment(None, KEYS | {"target": target, "use_generation_config": follows}))
        (cell,) = bench.experiment.cells
        assert (7 in next(bench.first_turns(cell)).params.logit_bias) == follows
        assert not next(Auditor(bench)._first_turns(cell)).params.logit_bias
    with pytest.raises(SpecjaxError, match="does not take use_generation_config"):
        study.audit(**KEYS, target=target, use_generation_config=True)
    recipe = distilling.recipe({"target": target, "data.prompts": "builtin:tasks", "train.length": 128})
    assert not any(each.params.logit_bias for each in Sources(recipe, Checkpoint(target)).split().for_target)
