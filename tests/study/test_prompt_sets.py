"""What an experiment's config says about reading its prompts."""

import pytest

from specjax import SpecjaxError
from specjax.study.config import read_experiment
from specjax.study.prompt_sets import choose_conversations
from tests.distilling import write_lines
from tests.inputs.test_prompt_files import ANSWER, HI, SYSTEM, turn


def test_a_sweep_reads_its_column_once_and_counts_what_it_skips(tmp_path, caplog):
    (path := tmp_path / "p.csv").write_text("Frage;id\nWer?;1\n;2\nWo?;3\n")
    keys = {"prompts": path, "column": "{frage} Be brief", "per_category": [1, 2]}
    experiment = read_experiment(None, keys)
    with pytest.raises(SpecjaxError, match=r'line 3: .*on_error="skip"'):
        choose_conversations(experiment, experiment.cells[0])
    experiment = read_experiment(None, keys | {"on_error": "skip"})
    chosen = [[x.turns[0] for x in choose_conversations(experiment, cell)] for cell in experiment.cells]
    assert chosen == [["Wer? Be brief"], ["Wer? Be brief", "Wo? Be brief"]]
    assert caplog.text.count("skipped 1 of 3") == caplog.text.count("field(s) 'id'") == 1


def test_a_later_turn_keeps_the_system_message_and_the_tools(tmp_path):
    row = {"turns": [SYSTEM, HI, "More"], "tools": [{"name": "f"}]}
    experiment = read_experiment(None, {"prompts": write_lines(tmp_path / "p.jsonl", [row])})
    (each,) = choose_conversations(experiment, experiment.cells[0])
    assert each.prompt_after([ANSWER])["messages"] == [SYSTEM, HI, ANSWER, turn("user", "More")]
    assert each.prompt_after([]) == {"messages": [SYSTEM, HI], "tools": row["tools"]}


@pytest.mark.parametrize("key", ["least_speedup", "least_category_speedup", "most_p95_ratio", "confirmation"])
@pytest.mark.parametrize("value", ["all", float("nan"), True, "1.2x"])
def test_a_threshold_that_is_no_number_is_refused(key, value):
    with pytest.raises(SpecjaxError, match=f"verdict.{key} is .*; give a number"):
        read_experiment(None, {f"verdict.{key}": value})
