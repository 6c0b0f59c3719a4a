"""`specjax run` as two real processes, with two devices each."""

import time
from pathlib import Path

import pandas as pd
import pytest

import specjax
from specjax import study
from tests.frames import KEY

SMOKE = Path(__file__).parents[2] / "configs" / "smoke.py"
# Arrivals about as far apart as a round takes, so that what is admitted rests on the clock.
KEYS = {"draft": "lookup", "verifier": "coupled", "dtype": "float32", "temperature": 1.0, "per_category": 2}
KEYS |= {"batch_size": 2, "rate": 20, "verdict.confirmation": 0.5, "verdict.least_speedup": 1000}


def command(**changes):
    keys = KEYS | {"mesh": {"data": 2, "model": 2}} | changes
    return ["run", SMOKE, *(f"--config.{key}={value}" for key, value in keys.items())]


def outcomes(processes):
    return [(*process.communicate(timeout=600), process.returncode) for process in processes]


def answers(run):
    return run.requests.sort_values(KEY, ignore_index=True)[[*KEY, "split", "tokens", "rounds", "accepted"]]


@pytest.mark.exhaustive
def test_two_processes_that_are_killed_resume_and_give_the_tokens_of_one(two_hosts, tmp_path):
    out, results = tmp_path / "run", tmp_path / "run" / "results.jsonl"

    def start():  # the second has no sight of the first's disk
        return two_hosts(*command(), "--out", out, second=["--out", str(tmp_path / "unused")])

    first, second = start()
    while first.poll() is None and (not results.exists() or results.read_bytes().count(b"\n") < 3):
        time.sleep(0.005)
    assert first.poll() is None, "\n".join(errors for _, errors, _ in outcomes([first, second]))
    second.kill()
    assert outcomes([first])[0][2] not in (0, 3) and specjax.load_run(out).verdict is None
    kept = results.read_bytes()

    (printed, errors, status), other = outcomes(start())
    assert (status, other) == (3, ("", "", 3)), errors
    assert "Verdict: reject" in printed and not (tmp_path / "unused").exists()
    run = specjax.load_run(out)
    assert results.read_bytes().startswith(kept) and len(run.manifest["resumed"]) == 1
    assert run.manifest["hardware"]["hosts"] == 2
    alone = study.run(SMOKE, tmp_path / "alone", **KEYS, mesh={})
    pd.testing.assert_frame_equal(answers(run), answers(alone))


@pytest.mark.exhaustive
def test_two_processes_audit_together(two_hosts, tmp_path):
    changes = {"draft": "toy:draft", "temperature": (0, 1), "per_category": 1, "rate": None}
    changes |= {"verdict.exact": True, "verdict.confirmation": 0, "verdict.least_speedup": None}
    (printed, errors, status), other = outcomes(two_hosts(*command(**changes), "--out", tmp_path))
    assert (status, other) == (0, ("", "", 0)), errors
    assert "pass: greedy output equals" in printed and "sampled tokens against" in printed


@pytest.mark.parametrize(
    "second, message",
    [
        ([], "would replace"),
        pytest.param(["--config.prompts=nowhere.txt"], "nowhere.txt", marks=pytest.mark.exhaustive),
        pytest.param(["--config.seed=1"], "different configs", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mistake_on_one_process_ends_both(two_hosts, tmp_path, second, message):
    (tmp_path / "results.jsonl").write_text("mine")
    for _, errors, status in outcomes(two_hosts(*command(), "--out", tmp_path, second=second)):
        assert status == 2 and message in errors.splitlines()[-1]
