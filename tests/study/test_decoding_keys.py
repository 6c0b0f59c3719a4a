"""The config's keys for chats, constraints, processors and reuse."""

import json
import shutil

import pytest

import specjax
from specjax import SpecjaxError, study
from specjax.study import folders
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from tests.frames import STORED
from tests.study.test_runs import SMOKE


def test_each_key_reaches_the_requests():
    changes = {"mesh": {}, "system": "Be brief.", "regex": "a+", "logit_bias": {97: 2}, "min_new_tokens": 3}
    changes |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "chat_template_kwargs": {"x": 1}}
    bench = Bench(read_experiment(SMOKE, changes))
    request = next(bench.first_turns(bench.experiment.cells[0]))
    assert bytes(request.prompt[:16]) == b"system:Be brief."
    assert (request.params.regex, request.params.logit_bias, request.params.min_new_tokens) == (
        "a+",
        {97: 2},
        3,
    )
    assert (request.params.presence_penalty, request.params.frequency_penalty) == (0.5, 0.25)


@pytest.mark.parametrize("command", [study.check, study.audit])
def test_what_reads_plain_logits_refuses_the_keys_that_change_them(command):
    with pytest.raises(SpecjaxError, match="does not take regex"):
        command(SMOKE, mesh={}, regex="a+")


def test_a_run_from_before_these_keys_resumes_only_without_them(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    config = json.loads((run / "manifest.json").read_text())["config"]
    defaults = {key: read_experiment(SMOKE, {})[key] for key in folders.FORMAT.implied}
    # As a run records them, where they make no difference.
    defaults |= {"use_generation_config": False, "separate_reasoning": False}
    defaults |= {"lookup": True}  # as `run` gives it for such a folder
    assert folders.FORMAT.claim(run, {"config": config | defaults}, {})["resumed"]
    with pytest.raises(SpecjaxError, match="system = None, not 'Hi'"):
        folders.FORMAT.claim(run, {"config": config | {"system": "Hi"}}, {})


class NoB(specjax.Processor):
    def process(self, params, state, logits):
        return logits.at[..., ord("b")].set(-1e9)


@pytest.mark.exhaustive
def test_a_run_is_constrained_processed_and_reuses_only_a_cells_own_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("specjax.study.runner.write_report", lambda runs, path: None)
    (prompts := tmp_path / "prompts.json").write_text(json.dumps([{"turns": ["x" * 200, "And?"]}]))
    options = {"mesh": {}, "prompts": prompts, "temperature": 1, "seed": (0, 1), "verdict.exact": True}
    run = study.run(SMOKE, tmp_path / "run", **options, regex="[a-d]{6}", processors=NoB(), prefix_cache=0.1)
    requests = run.requests
    assert requests.text.str.fullmatch("[acd]{6}").all() and len(requests) == 8
    assert (requests.cached_tokens > 100).equals(requests.turn == 2)
    assert (
        run.verdict["outcome"] == "inconclusive" and run.manifest["config"]["processors"][0]["kind"] == "NoB"
    )
