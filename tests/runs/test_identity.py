"""Whatever changes a run's results makes it another run, and nothing else does."""

import json
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError, distill
from specjax.distill import runner, store
from specjax.distill.corpus import Sources
from specjax.distill.students.registry import choose_student
from specjax.distill.teacher import LoadedTeacher
from specjax.engine.request import Request
from specjax.engine.sampling_params import SamplingParams
from specjax.models.checkpoints import fingerprints
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs import manifests, parts
from specjax.study import folders, provenance
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from specjax.utils import files
from specjax.utils.user_code import import_object
from tests import distilling, tiny


@pytest.fixture
def model(tmp_path):
    """Large enough for the first release's samples to have gaps."""
    return tiny.write_model(tmp_path / "model", tokenizer=True, intermediate_size=8192)


def flip(path, offset=5000):
    """One bit, in place, with the file's time of modification put back."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def claim_experiment(folder, **keys):
    bench = Bench(read_experiment(None, {"draft": "lookup", "gamma": 2, "mesh": {}} | keys))
    return claim(folders.FORMAT, folder, provenance.inputs(bench), provenance.checkpoints(bench))


def claim_distillation(folder, **keys):
    student = choose_student(distilling.recipe(distilling.NEW_HEAD | keys))
    inputs = runner._inputs(student, Sources(student.options, student.setup.target))
    return claim(distill.results.FORMAT, folder, inputs, runner._checkpoints(student).values())


def claim(kind, folder, inputs, checkpoints):
    started = {"started": datetime.now(UTC).isoformat()}
    files.write_json(folder / "manifest.json", manifest := kind.claim(folder, inputs, started, checkpoints))
    return manifest


both = pytest.mark.parametrize("start", [claim_experiment, claim_distillation])


@given(content=st.binary(min_size=1, max_size=64), data=st.data())
def test_any_bit_changes_a_fingerprint(tmp_path, content, data):
    (path := tmp_path / "weights").write_bytes(content)
    before = fingerprints.fingerprint({}, [path])
    flip(path, data.draw(st.integers(0, len(content) - 1)))
    assert fingerprints.fingerprint({}, [path]) != before


def test_weights_are_read_once_until_they_change(model, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", 0)
    opened, open_file, weights = [], Path.open, model / "model.safetensors"
    monkeypatch.setattr(Path, "open", lambda path, *x, **y: opened.append(path) or open_file(path, *x, **y))
    first = fingerprints.fingerprint({}, [weights])
    assert fingerprints.fingerprint({}, [weights]) == first and opened.count(weights) == 1
    time.sleep(0.02)  # a tick of the file system's clock
    flip(weights)
    assert fingerprints.fingerprint({}, [weights]) != first


@both
def test_one_weight_makes_another_model(start, model, tmp_path):
    start(tmp_path, target=model)
    flip(model / "model.safetensors")
    with pytest.raises(SpecjaxError, match="other weights"):
        start(tmp_path, target=model)
    flip(model / "model.safetensors")
    assert len(start(tmp_path, target=model)["resumed"]) == 1


def test_stored_answers_and_features_are_of_one_model(model, tmp_path):
    kept, request = store.Store(tmp_path / "data"), Request([1], SamplingParams(2))

    def teacher():
        student = choose_student(distilling.recipe(distilling.NEW_HEAD | {"target": model}))
        return LoadedTeacher(student.setup, student.taps, kept, 1)

    def found():
        return kept.answer(teacher().generator.identity, request), kept.has_features(
            teacher()._reader, [1, 2]
        )

    kept.add_answer(teacher().generator.identity, request, [2], 0)
    teacher()._add_features([1, 2], np.zeros((1, 4)))
    assert found() == ([2], True)
    flip(model / "model.safetensors")
    assert found() == (None, False)


@pytest.mark.parametrize("field", [{"logit_bias": {3: -1.0}}, {"min_new_tokens": 1}, {"regex": "a"}])
def test_a_stored_answer_is_of_its_whole_request(field):
    usual = Request([1], SamplingParams(2))
    assert store._key("m", usual.with_params(**field)) != store._key("m", usual)


@both
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_run_of_the_first_release_resumes_if_its_weights_are_untouched(start, is_edited, model, tmp_path):
    manifest, checkpoint = start(tmp_path, target=model), Checkpoint(model)
    whole, sampled = checkpoint.revision(), manifests.sampled_revision(checkpoint)
    del manifest["dependencies"], manifest["fields_hash"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest).replace(whole, sampled))
    if is_edited:
        time.sleep(0.02)
        flip(model / "model.safetensors", 8000)
        assert manifests.sampled_revision(checkpoint) == sampled
        with pytest.raises(SpecjaxError, match="other weights"):
            start(tmp_path, target=model)
    else:
        resumed = start(tmp_path, target=model)
        assert whole != sampled and whole in resumed["revisions"].values() and "dependencies" in resumed


@both
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("generation_config.json", {"eos_token_id": 5}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}),
    ],
)
def test_the_files_beside_the_weights_count(start, name, change, model, tmp_path):
    start(tmp_path, target=model)
    before = json.loads((model / name).read_text()) if (model / name).exists() else {}
    (model / name).write_text(json.dumps(before | change))
    with pytest.raises(SpecjaxError, match="another tokenizer"):
        start(tmp_path, target=model)


def test_a_key_that_an_older_run_lacks_was_at_its_default(tmp_path):
    manifest = claim_experiment(tmp_path, target="toy:target")
    del manifest["config"]["target_weights"]
    files.write_json(tmp_path / "manifest.json", manifest)
    with pytest.raises(SpecjaxError, match="target_weights = 'full', not 'int8'"):
        claim_experiment(tmp_path, target="toy:target", target_weights="int8")


def test_a_messages_field_counts_if_the_template_reads_it():
    def fields(**more):
        return parts.rendered_fields(["a", [1], [{"role": "user", "content": "a"} | more]], "{{m.name}}")

    assert fields(name="Ann") != fields(name="Bob") == fields(name="Bob", time=3)


def test_the_categories_of_test_prompts_count(tmp_path):
    keys = {"eval.prompts": distilling.write_lines(tmp_path / "p.jsonl", [{"prompt": "a", "category": "x"}])}
    claim_distillation(tmp_path, **keys)
    distilling.write_lines(tmp_path / "p.jsonl", [{"prompt": "a", "category": "y"}])
    with pytest.raises(SpecjaxError, match="other categories"):
        claim_distillation(tmp_path, **keys)


PROJECT = {
    "own_part.py": """
import specjax
from own_limits import MARGIN
from own_score import score

class Mine(specjax.Drafter):
    def propose(self, params, state, context, width):
        import own_package.late
""",
    "own_limits.py": "MARGIN = 1",
    "own_score.py": "def score(text, answer): return 1",
    "own_package/late.py": "from . import deep",
    "own_package/deep.py": "",
    "own_other.py": "",
}


@pytest.mark.parametrize("edited", list(PROJECT)[1:])
def test_what_a_part_imports_counts_but_for_the_score(edited, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_package").mkdir()
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)
        sys.modules.pop(name.removesuffix(".py"), None)
    keys = {"target": "toy:target", "draft": f"{tmp_path}/own_part.py:Mine"}
    keys["score"] = import_object("own_part.py:score", tmp_path)
    claim_experiment(tmp_path, **keys)
    (tmp_path / edited).write_text(PROJECT[edited] + "\nMORE = 2")
    if edited in ("own_score.py", "own_other.py"):
        assert claim_experiment(tmp_path, **keys)["resumed"]
    else:
        with pytest.raises(SpecjaxError, match="other code or data behind a part"):
            claim_experiment(tmp_path, **keys)


NOTEBOOK = """
import dataclasses, functools, jax, numpy as np
CALLS, SETTINGS = [4], {"scale": 11}
def scaled(x):
    return x * SETTINGS["scale"] - 88
@jax.jit
def helper(x, by=1):
    return x + 5
@dataclasses.dataclass
class Inner:
    _weights: object
    @property
    def margin(self):
        return 3
class Mine:
    def __init__(self, inner, rule):
        self._inner, self.rule, self.me = inner, rule, self
    def propose(self):
        CALLS.append([scaled(x) for x in ()])
part = Mine(Inner(np.full(8, 6)), {"a": lambda x: x * 7, None: functools.partial(helper, 2)})
"""


@pytest.mark.parametrize("digit", [*"1234567", "11", "88"])
def test_a_part_from_a_notebook_is_known_by_its_code_and_what_it_holds_and_reads_but_not_by_a_tally(digit):
    def known_by(source):
        exec(source, names := {"__name__": "notebook"})
        return parts.dependencies(names["part"])

    assert known_by(NOTEBOOK) == known_by("\n\n" + NOTEBOOK + "part.propose()")
    assert (known_by(NOTEBOOK.replace(digit, "9")) == known_by(NOTEBOOK)) == (digit == "4")
