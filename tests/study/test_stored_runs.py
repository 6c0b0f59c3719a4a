"""reference/ has a run in each format. They stay as they are, and every release must open them."""

import json
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.runs.figures import FEW_ROUNDS
from specjax.study import plots, runner, tables
from specjax.utils import files
from tests.frames import STORED

SWEPT, RESULTS = STORED.with_name("run-v2"), STORED.parents[2] / "experiments" / "results"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def test_format_1_opens_whole():
    run = specjax.load_run(STORED)
    lines = [json.loads(line) for line in (STORED / "results.jsonl").read_text().splitlines()]
    for line, row in zip(lines, run.requests.to_dict("records"), strict=True):
        assert all(row[name] == value for name, value in line.items() if value is not None)
    assert len(run.rounds) == sum(line.get("rounds", 0) for line in lines)
    assert (len(run.prompts), run.verdict["outcome"]) == (3, "inconclusive")
    assert run.summary().failures.tolist() == [1, 1] and len(run.acceptance()) == 4


def test_format_2_opens_whole_and_beside_format_1():
    run = specjax.load_run(SWEPT)
    lines = [json.loads(line) for line in (SWEPT / "results.jsonl").read_text().splitlines()]
    for line, row in zip(lines, run.requests.to_dict("records"), strict=True):
        assert all(row[name] == value for name, value in line.items() if value is not None)
    assert len(run.rounds) == run.requests.rounds.sum() and run.requests.score.count() == 24
    both = tables.stacked([specjax.load_run(STORED), run], specjax.Run.summary)
    assert set(both.max_new_tokens) == {4, 6, 16} and len(set(tables.labels(both))) == len(both) == 14
    assert not any("lookup" in label for label in tables.labels(both))  # neither could draft a tree


def test_an_unfinished_run_of_format_1_resumes_though_its_prompts_have_answers(copy, monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda runs, path: None)
    monkeypatch.chdir(copy.parent)
    whole, manifest = specjax.load_run(STORED), json.loads((copy / "manifest.json").read_text())
    whole.prompts[["category", "turns"]].assign(answer=1).to_json("p.jsonl", orient="records", lines=True)
    manifest["config"]["mesh"] = {}  # it ran on one device, and the tests have eight
    (copy / "manifest.json").write_text(json.dumps(manifest))
    (copy / "verdict.json").unlink()
    kept = "".join((copy / "results.jsonl").read_text().splitlines(keepends=True)[:3])
    (copy / "results.jsonl").write_text(kept)
    run = runner.run(manifest["config"], copy)
    assert (copy / "results.jsonl").read_text().startswith(kept) and run.manifest["format_version"] == 1
    assert (len(run.requests), run.verdict["chosen"]) == (len(whole.requests), whole.verdict["chosen"])


def test_a_cell_keeps_its_colour_and_a_point_that_few_rounds_reached_is_hollow():
    run = specjax.load_run(RESULTS / "gamma_by_temperature")

    def colours(figure):
        return {line.get_gid(): line.get_color() for line in figure.axes[0].lines if line.get_gid()}

    by_position, latency = plots.acceptance(run), colours(plots.latency(run))
    assert colours(by_position) == colours(plots.categories(run)) and len(set(latency.values())) == 8
    assert colours(by_position).items() < latency.items()
    hollow = [line for line in by_position.axes[0].lines if line.get_fillstyle() == "none"]
    assert (
        sum(len(line.get_xdata()) for line in hollow)
        == run.acceptance().reached.between(1, FEW_ROUNDS - 1).sum()
        > 0
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "folder", [x.parent for x in sorted(RESULTS.glob("*/results.jsonl"))], ids=lambda x: x.name
)
def test_each_shipped_run_opens_whole(folder):
    run = specjax.load_run(folder)
    assert len(run.rounds) == run.requests.rounds.sum() and "Spec-Bench" in tables.overview([run])


def test_a_run_that_an_editor_saved_reads_the_same(copy):
    for path in copy.glob("*.json*"):
        text = path.read_text().replace("\n", "\r\n\r\n").replace('"category"', '"Category"')
        path.write_bytes(text.rstrip().encode("utf-8-sig"))
    for name in ("requests", "rounds", "prompts"):
        pd.testing.assert_frame_equal(*(getattr(specjax.load_run(each), name) for each in (copy, STORED)))


def test_numbers_that_were_saved_as_text_read_the_same(copy):
    rows = [row for _, row in files.read_records(copy / "results.jsonl")]
    as_text = [row | {key: str(row[key]) for key in ("gamma", "rounds") if key in row} for row in rows]
    (copy / "results.jsonl").write_text("".join(map(files.as_line, as_text)))
    pd.testing.assert_frame_equal(specjax.load_run(copy).requests, specjax.load_run(STORED).requests)


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        ("manifest.json", '"format_version": 1', '"format_version": 99', "upgrade specjax"),
        ("manifest.json", "specjax-run", "other", "something other than a run"),
        ("manifest.json", "{", "[" * 100_000, "cannot be read"),
        ("results.jsonl", '"gamma"', "gamma", "line 1 cannot be read"),
        ("results.jsonl", '"gamma"', '"length"', "line 1 has no 'gamma'"),
        ("results.jsonl", '"gamma":0', '"gamma":"four"', "has been changed"),
        ("results.jsonl", '"temperature":1.0', '"temperature":null', "has no temperature 'nan'"),
        ("results.jsonl", '"block"', '"Block"', "has no verifier 'Block'"),
        ("results.jsonl", '"decode_seconds"', '"other"', "lacks some of its figures"),
    ],
    ids=lambda text: text[:20],
)
def test_damage_is_named(copy, name, old, new, message):
    (copy / name).write_text((copy / name).read_text().replace(old, new, 1))
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.load_run(copy)


@given(texts=st.lists(st.text(), min_size=1, max_size=4), data=st.data())
def test_a_kill_at_any_byte_loses_at_most_the_line_being_written(tmp_path, texts, data):
    path, lines = tmp_path / "log.jsonl", [files.as_line({"text": text}) for text in texts]
    kept = "".join(lines)[: data.draw(st.integers(0, sum(map(len, lines))))]
    path.write_text(kept)
    files.mend_ending(path)
    files.append_record(path, {"text": "next"})
    *old, new = (record["text"] for _, record in files.read_records(path))
    assert new == "next" and old == texts[: len(old)] and len(old) >= kept.count("\n")
