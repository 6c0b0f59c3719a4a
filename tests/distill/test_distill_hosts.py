"""`specjax distill` as two real processes, with two devices each, against one process."""

import json
import signal

import numpy as np
import pytest

from specjax import distill
from specjax.distill.checkpoints import Checkpoints
from tests.distilling import NEW_HEAD, flags, run, stored_state, untimed, write_lines

exhaustive = pytest.mark.exhaustive
RECIPES = {
    "model": {},
    "head": NEW_HEAD | {"data.cache_features": True},
    "on-policy": {"data.student_share": 0.5, "data.refresh": 6, "data.temperature": 1.0},
}


@pytest.fixture
def start(two_hosts, tmp_path):
    def start(changes=None, second=()):
        return two_hosts(
            "distill", "--out", tmp_path / "two", *flags({"mesh": None} | (changes or {})), second=second
        )

    return start


def outcomes(processes):
    """Exit statuses, standard outputs and standard errors."""
    texts = [process.communicate(timeout=600) for process in processes]
    return [process.returncode for process in processes], *zip(*texts, strict=True)


@exhaustive
def test_sigterm_on_one_host_stops_both_and_one_process_goes_on_from_there(start, tmp_path, monkeypatch):
    monkeypatch.setenv("AT_STEP", "4:SIGTERM")
    statuses, _, errors = outcomes(start(RECIPES["head"]))
    assert statuses == [143, 143] and Checkpoints(tmp_path / "two/checkpoints").steps()[-1] == 4, errors
    assert_alike(*(run(tmp_path / name, RECIPES["head"]) for name in ("two", "one")), RECIPES["head"])


@exhaustive
@pytest.mark.parametrize(
    ("name", "event"), [("model", "SIGKILL"), ("head", "SIGTERM"), ("on-policy", "error")]
)
def test_two_hosts_that_are_stopped_and_resumed_end_as_one(start, tmp_path, monkeypatch, name, event):
    changes = RECIPES[name]
    if name == "head":  # its features are not from generating, and it is split over the hosts
        chats = [{"question": f"{i}", "answer": "so"} for i in range(6)]
        changes = changes | {"data.given": write_lines(tmp_path / "given.jsonl", chats)}
    with monkeypatch.context() as patch:
        patch.setenv("AT_STEP", f"4:{event}")
        processes = start(changes | {"mesh": {"model": 4}} if name == "head" else changes)
    if event == "SIGKILL":
        assert processes[1].wait(600) == -signal.SIGKILL, processes[1].stderr.read()
        processes[0].kill()  # rather than wait for it to miss the other's heartbeat
    statuses, _, errors = outcomes(processes)
    saved = Checkpoints(tmp_path / "two/checkpoints").steps()[-1]
    if event == "SIGTERM":
        assert (statuses, saved) == ([143, 143], 4), errors
    elif event == "error":
        assert statuses == [2, 2] and all("a file cannot be read" in each for each in errors), errors
    else:
        assert saved == 3

    statuses, shown, errors = outcomes(start(changes))
    assert statuses == [0, 0] and f"Resuming from step {saved} of 6" in errors[0], errors
    two, one = distill.load(tmp_path / "two"), run(tmp_path / "one", changes)
    assert shown == (f"{one}\n", "") and not errors[1]
    assert two.manifest["resumed"][0]["hardware"]["mesh"] == {"data": 2, "model": 2}
    assert {path.name for path in two.folder.glob("checkpoints/6/default/ocdbt.*")} == {
        "ocdbt.process_0",
        "ocdbt.process_1",
    }
    assert_alike(two, one, changes)


def assert_alike(two, one, changes):
    assert answers(two.folder) == answers(one.folder) and two.results["prompts"] == one.results["prompts"]
    np.testing.assert_allclose(*(untimed(each.folder).drop(columns="kind") for each in (two, one)), rtol=2e-3)
    (ours, progress), (theirs, expected) = (stored_state(each.folder, 6, changes) for each in (two, one))
    assert progress == expected
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-4)


def answers(folder):
    records = map(json.loads, (folder / "data/answers.jsonl").read_text().splitlines())
    return sorted((record["key"], record["tokens"]) for record in records)


@exhaustive
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("--out={}/elsewhere", "put --out on a shared file system"),
        ("--config.data.folder={}/elsewhere", "put data.folder on a shared file system"),
        ("--config.seed=1", "given different configs"),
        ("--config.data.prompts={}/nowhere.jsonl", "cannot be read"),
    ],
)
def test_a_mistake_on_one_host_stops_both_with_its_cause(start, tmp_path, second, message):
    statuses, _, errors = outcomes(start(second=[second.format(tmp_path)]))
    assert statuses == [2, 2] and all(message in each and each.count("\n") == 1 for each in errors), errors
    assert not (tmp_path / "elsewhere").exists() and not list(tmp_path.glob("two/**/.shared-*"))


@exhaustive
def test_a_host_that_loses_the_other_exits_with_an_error(start, monkeypatch):
    monkeypatch.setenv("AT_STEP", "1:SIGKILL")
    statuses, _, errors = outcomes(start())
    assert statuses[0] and statuses[1] == -signal.SIGKILL and "Traceback" not in errors[0]
