import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.cli.main import main
from specjax.inputs import config_files
from specjax.study.config import read_experiment
from specjax.study.prompt_sets import choose_conversations

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    "override, message",
    [
        ("gama=2", "did you mean 'gamma'"),
        ("verdict.least_speedup=all", "give a number"),
        ("out=elsewhere", "has no key 'out'"),
        ("least_speedup=2", "did you mean 'verdict.least_speedup'"),
        ("verdict.exakt=true", "did you mean 'verdict.exact'"),
        ("verifier=blok", "did you mean 'block'"),
        ("verdict.measure=decoding", "did you mean 'decode'"),
        ("prompts=builtin:task", "did you mean 'builtin:tasks'"),
        ("categories=maths", "did you mean 'math'"),
        ("prompts=nowhere.jsonl", "nowhere.jsonl"),
        ("gamma=2,-1", "gamma is -1"),
        ("gamma=[]", "gamma has 0 values"),
        ("temperature=hot", "temperature is 'hot'"),
        ("rate=0", "rate is 0"),
        ("rate=1,[2,3]", "rate is [2, 3]"),
        ("draft=lookpu", "did you mean 'lookup'"),
        ("draft=mine.py", "mine.py:NAME"),
        ("raw=yes", "give True or False"),
        ("draft=none", "nothing to compare"),
        ("draft=nowhere.py:Mine", "there is no file"),
        ("verifier=math:pi", "name a specjax.Verifier"),
        ("verdict.confirmation=0.01", "one split with no prompts"),
        ("top_p=0.9,2", "top_p is 2"),
        ("gamma=mine.py", "mine.py:NAME"),
        ("verifier=block=token", "a name of its own"),
        ("draft={}", "draft has 0 values"),
        ("score=3", "give a function"),
        ("dtype=int8", "give bfloat16 or float32"),
        (f"seed={list(range(6000))}", "sweep fewer values"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_one_line_before_any_model_is_opened(override, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("specjax.study.bench.open_model", lambda name: pytest.fail("a model was opened"))
    monkeypatch.setattr("specjax.cli.options.keep_compiled_programs", lambda: None)
    status = main(["run", str(CONFIGS / "smoke.py"), "--out", str(tmp_path / "run"), f"--config.{override}"])
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "source, message",
    [
        ("x = 1", "has no get_config"),
        ("def get_config(:", "SyntaxError"),
        ("def get_config():\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config(): pass", "give a ConfigDict"),
        ("def get_config(): return {'temprature': 1}", "did you mean 'temperature'"),
    ],
)
def test_a_broken_config_file_is_explained(source, message, tmp_path):
    (tmp_path / "config.py").write_text(source)
    with pytest.raises(specjax.SpecjaxError, match=message):
        read_experiment(tmp_path / "config.py", {})


def test_a_config_with_a_bom_names_a_verifier_that_lies_beside_it(tmp_path):
    (tmp_path / "mine.py").write_text("from specjax.core.verifiers import TokenVerifier as Mine")
    source = "\ufeffdef get_config():\r\n    return {'verifier': ['block', 'mine.py:Mine'], 'gamma': (2, 3)}"
    (tmp_path / "config.py").write_bytes(source.encode())
    experiment = read_experiment(tmp_path / "config.py", {"temperature": [0, 1]})
    assert type(experiment.values["verifier"]["mine.py:Mine"]).__name__ == "TokenVerifier"
    assert (len(experiment.cells), len({cell.baseline for cell in experiment.cells})) == (8, 2)


@given(st.lists(st.integers() | st.floats(allow_nan=False, allow_infinity=False), min_size=2))
def test_numbers_between_commas_are_a_sweep(numbers):
    assert list(config_files.parse_value(",".join(map(repr, numbers)))) == numbers


@pytest.mark.parametrize(
    "text, value",
    [("token,block", ["token", "block"]), ("data=2,model=4", {"data": 2, "model": 4}), ("a/b-1", "a/b-1")],
)
def test_overrides_need_no_quotes(text, value):
    assert config_files.parse_value(text) == value


@pytest.mark.parametrize(
    "path", sorted(set(CONFIGS.glob("*.py")) - set(CONFIGS.glob("distill_*"))), ids=lambda path: path.stem
)
def test_each_shipped_config_is_valid_and_states_its_command_and_time(path):
    experiment, text = read_experiment(path, {}), path.read_text()
    assert f"specjax run configs/{path.name} --out" in text and " on two cores" in text
    is_elsewhere = experiment["prompts"] in ("question.jsonl", "suite")
    assert is_elsewhere or choose_conversations(experiment, experiment.cells[0])


def test_a_prompt_and_its_duplicates_fall_on_one_side_of_the_split(tmp_path):
    rows = [{"category": "ab"[i % 2], "prompt": f"question {i % 8}"} for i in range(24)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    experiment = read_experiment(None, {"prompts": tmp_path / "p.json", "verdict.confirmation": 0.5})
    sides = {
        (each.turns[0], each.category, each.split)
        for each in choose_conversations(experiment, experiment.cells[0])
    }
    assert len(sides) == 8
    assert sorted(category for _, category, split in sides if split == "confirmation") == list("aabb")


def test_copies_of_a_prompt_are_not_evidence_for_a_verdict(tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\n" * 4)
    experiment = read_experiment(None, {"prompts": tmp_path / "p.txt", "verdict.least_speedup": 1})
    assert [each.prompt_id for each in choose_conversations(experiment, experiment.cells[0])] == [1, 2]


@pytest.mark.parametrize(
    "key, one, several",
    [
        ("stop", ["a", "b"], [["a", "b"], []]),
        ("eos_token_ids", [1, 2], [None, [1, 2]]),
        ("categories", ["math", "code"], [["math"], None]),
        ("mesh", {"model": 1}, [{"model": 1}, {"model": 2}]),
    ],
)
def test_a_key_that_holds_a_list_or_a_dict_is_swept_by_a_list_of_them(key, one, several):
    single, swept = (read_experiment(None, {key: value}) for value in (one, several))
    assert (single[key], single.swept, len(single.cells)) == (one, {}, 1)
    assert [swept.value(cell, key) for cell in swept.cells] == swept[key] == several


def test_a_drafts_keys_share_a_baseline_and_the_targets_do_not():
    sweep = {"draft_weights": ("full", "int8"), "top_p": (0.9, 1), "dtype": ("float32", "bfloat16")}
    experiment = read_experiment(None, sweep)
    assert (len(experiment.cells), len({cell.baseline for cell in experiment.cells})) == (8, 4)
    assert [{cell.columns["dtype"] for cell in cells} for cells in experiment.by_target()] == [
        {"float32"},
        {"bfloat16"},
    ]


def test_a_parts_name_may_have_a_dot():
    config = specjax.study.default_config()
    config.verifier, config.gamma = {"slack 0.5": "token"}, {"short": 2, "auto": "auto"}
    cells = read_experiment(config, {}).cells
    assert {(x.verifier, x.gamma, x.gamma_name) for x in cells} == {
        ("slack 0.5", 2, "short"),
        ("slack 0.5", -1, "auto"),
    }
