"""reference/run-v1 is a run in format 1. It stays as it is, and every release must open it."""

import json
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.utils import files
from tests.frames import STORED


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


def test_a_run_that_an_editor_saved_reads_the_same(copy):
    for path in copy.glob("*.json*"):
        text = path.read_text().replace("\n", "\r\n\r\n").replace('"category"', '"Category"')
        path.write_bytes(text.rstrip().encode("utf-8-sig"))
    for name in ("requests", "rounds", "prompts"):
        pd.testing.assert_frame_equal(*(getattr(specjax.load_run(each), name) for each in (copy, STORED)))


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
