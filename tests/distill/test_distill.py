"""Whole runs of `specjax distill`: what they leave, and how they stop and go on."""

import functools
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import specjax
from specjax import SpecjaxError, distill
from specjax.cli.main import main
from specjax.distill import sweeps
from specjax.distill.answers import Generator
from specjax.distill.checkpoints import Checkpoints
from specjax.distill.losses import LOSSES
from specjax.distill.store import Store
from specjax.models.checkpoints.names import open_model
from specjax.utils import termination
from tests import tiny
from tests.distilling import (
    NEW_HEAD,
    Killed,
    after_step,
    flags,
    kill,
    run,
    stored_state,
    untimed,
    write_lines,
)

ROOT = Path(__file__).parents[2]


def test_the_smoke_config_leaves_a_better_draft_and_its_records(tmp_path, capsys):
    arguments = [
        "distill",
        str(ROOT / "configs/distill_smoke.py"),
        "--out",
        str(tmp_path),
        "--config.mesh={}",
    ]
    assert main(arguments) == 0
    shown, finished = capsys.readouterr().out, distill.load(tmp_path)
    assert "The draft got better" in shown and finished.table().gain_low.item() > 1
    held_out = finished.metrics.query("kind == 'held_out'").set_index("step").tokens_per_round
    assert held_out.index.tolist() == [0, 75, 150] and finished.results["best_step"] == held_out.idxmax()
    assert Checkpoints(tmp_path / "checkpoints").steps() == sorted({held_out.idxmax(), 150})

    card = (finished.draft / "README.md").read_text()
    assert all(
        part in card for part in ("toy:target", "96 answers by the target", f"{finished.table().gain[0]:.3f}")
    )
    rounds = [
        sum(
            each.stats.rounds
            for each in specjax.load(
                open_model("toy:target")._files.folder, draft, gamma=4, mesh={}
            ).generate(list("abcdefgh"), 64)
        )
        for draft in (open_model("toy:draft")._files.folder, finished.draft)
    ]
    assert rounds[1] < rounds[0]

    raw, losses = next((tmp_path / "tensorboard").iterdir()).read_bytes(), []
    while raw:
        (size,) = struct.unpack("<Q", raw[:8])
        event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        losses += [value.simple_value for value in event.summary.value if value.tag == "train/loss"]
    np.testing.assert_allclose(losses, finished.metrics.loss.dropna(), rtol=1e-6)
    assert len(distill.plots.curves(finished)._repr_png_()) and len(
        distill.plots.positions(finished)._repr_png_()
    )

    assert main(arguments) == 0
    again = capsys.readouterr()
    assert again.out == shown and "already ended" in again.err
    assert main([*arguments, "--config.train.loss=lk"]) == 2
    assert "holds a run with train.loss = 'forward_kl', not 'lk'" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_run_that_is_killed_and_terminated_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    given = write_lines(tmp_path / "given.jsonl", [{"question": f"{i}", "answer": "so"} for i in range(6)])
    mix = {"data.student_share": 0.5, "data.refresh": 9, "data.temperature": 1.0, "data.given": given}
    run(tmp_path / "whole", mix)
    broken = tmp_path / "broken"

    add_answer, answers = Store.add_answer, []
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(
            Store, "add_answer", lambda *each: (add_answer(*each), answers.append(1), answers[24:] and kill())
        )
        run(broken, mix)
    after_step(monkeypatch, 3, kill)
    with pytest.raises(Killed):
        run(broken, mix)
    after_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(termination.Terminated):
        run(broken, mix)
    assert Checkpoints(broken / "checkpoints").steps()[-1] == 4 and "not ended" in repr(distill.load(broken))
    lines = (broken / "data/answers.jsonl").read_text().count("\n")
    finished = run(broken, mix | {"data.folder": tmp_path / "moved"})

    (ours, progress), (theirs, expected) = (
        stored_state(tmp_path / name, 6, mix) for name in ("broken", "whole")
    )
    assert progress == expected and progress.position.block > 1
    assert all(np.array_equal(*pair) for pair in zip(ours, theirs, strict=True))
    assert untimed(broken).equals(untimed(tmp_path / "whole")) and all(finished.results["data"].values())
    assert lines == (tmp_path / "whole/data/answers.jsonl").read_text().count("\n")


@pytest.mark.exhaustive
def test_a_head_resumes_on_another_mesh_and_cached_features_train_as_live_ones(tmp_path, monkeypatch, caplog):
    head = NEW_HEAD | {"data.folder": tmp_path / "data", "train.optimiser": "muon"}
    cached = head | {"data.cache_features": True}
    after_step(monkeypatch, 4, kill)
    with pytest.raises(Killed):
        run(tmp_path / "moved", cached)
    assert "features take up to 0.00 GB" in caplog.text
    monkeypatch.setattr(Generator, "_generate", None)  # everything is stored by now
    moved = run(tmp_path / "moved", cached | {"mesh": {"data": 2, "model": 3}})
    online = run(tmp_path / "online", head)
    for ours, theirs in zip(
        *(stored_state(each.folder, 6, head)[0] for each in (moved, online)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    assert moved.results["prompts"] == online.results["prompts"]
    assert json.loads((moved.draft / "config.json").read_text())["speculators_model_type"] == "eagle3"


def test_a_full_disk_and_then_a_diverging_loss_leave_the_last_checkpoint(tmp_path, monkeypatch, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step(monkeypatch, 6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1])))
    try:
        with pytest.raises(
            SpecjaxError, match=r"step 6 cannot be written .File too large.; step 3 is intact"
        ):
            run(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} <= {"0", "3"}
    assert "Traceback" not in caplog.text

    with (
        monkeypatch.context() as patch,
        pytest.raises(SpecjaxError, match=r"not finite at step 4, .* step 3 is intact"),
    ):
        diverging = functools.wraps(distill.forward_kl)(lambda logp, logq: logq.sum(-1) * np.nan)
        patch.setitem(LOSSES, "forward_kl", diverging)
        run(tmp_path)
    assert all(np.isfinite(leaf).all() for leaf in stored_state(tmp_path, 3, {})[0])
    assert run(tmp_path).metrics.query("kind == 'train'").step.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_draft_that_got_no_better_is_called_so(tmp_path):
    finished = run(tmp_path, {"train.learning_rate": 0.0, "train.steps": 1})
    assert (
        "The draft got no better" in repr(finished)
        and "got no better" in (finished.draft / "README.md").read_text()
    )
    for name in ("draft", "checkpoints"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(SpecjaxError, match="has ended, and its draft and checkpoints are gone"):
        run(tmp_path, {"train.learning_rate": 0.0, "train.steps": 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.los": "lk"}, "did you mean 'train.loss'"),
        ({"train.loss": "forward-kl"}, "did you mean 'forward_kl'"),
        ({"train.loss": lambda logp, logq: logp - logq}, r"gives float32\[3, 5, \d+\] .* for each position"),
        ({"train.loss": lambda logp, logq: (logp - logq).mean()}, r"gives float32\[\] "),
        ({"train.loss": lambda logp, logq: logq.argmax(-1)}, "gives int32"),
        ({"train.loss": lambda logp: logp}, "test_distill.py'.*TypeError"),
        ({"train.loss": "nowhere.py:loss"}, "there is no file 'nowhere.py'"),
        (NEW_HEAD | {"train.loss": lambda logp, logq: logq}, r"of shape \[3, 5, 24\]"),
        ({"train.loss": 3}, "or a function of logp and logq"),
        ({"student": 3}, r"or a Student\(\)"),
        ({"train.rows": 0}, "train.rows is 0"),
        ({"layers": [0, 3]}, "give layers from 0 to 0"),
        ({"student": "lookup"}, "has no weights"),
        ({"student": "eagle3", "head.taps": (1, 3)}, "set head.taps"),
        ({"head.unroll": 2}, "the student is a model"),
        (NEW_HEAD | {"head.kv_heads": 3}, "give a divisor of 4"),
        (
            NEW_HEAD | {"data.student_share": 0.5},
            "the student is a head; unset it, or set student to a model",
        ),
        ({"eval.focus": "qa"}, "name it in eval.prompts"),
        ({"eval.prompts": "builtin:tasks", "eval.focus": "nothing"}, "eval.focus is 'nothing'"),
        ({"data.prompts": "nowhere.jsonl"}, "cannot be read"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(SpecjaxError, match=message):
        run(tmp_path / "out", changes)
    assert not (tmp_path / "out").exists()


def test_other_work_is_never_replaced(tmp_path):
    (tmp_path / "mine" / "draft").mkdir(parents=True)
    with pytest.raises(SpecjaxError, match="files that this run would replace"):
        run(tmp_path / "mine")
    with pytest.raises(SpecjaxError, match="something other than a run of `specjax distill`"):
        run(shutil.copytree(tiny.REFERENCE / "run-v1", tmp_path / "experiment"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/distill_*.py")), ids=lambda path: path.stem)
def test_each_shipped_recipe_is_valid_and_states_its_command_and_time(path):
    assert all(cell.config.settings() for cell in sweeps.cells(path, {}, Path()))
    assert (
        f"specjax distill configs/{path.name} --out" in path.read_text()
        and " on two cores" in path.read_text()
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_goes_on_after_a_real_signal(tmp_path, number):
    keys = flags({"train.steps": 600})
    process = subprocess.Popen(tiny.command("distill", "--out", tmp_path / "broken", *keys))
    metrics = tmp_path / "broken/metrics.jsonl"
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 350):
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait() == (143 if number == signal.SIGTERM else -number)
    assert (Checkpoints(tmp_path / "broken/checkpoints").steps()[-1] > 300) == (number == signal.SIGTERM)
    for name in ("broken", "whole"):
        assert tiny.run_command("distill", "--out", tmp_path / name, *keys).returncode == 0
    ours, theirs = (stored_state(tmp_path / name, 600, {})[0] for name in ("broken", "whole"))
    assert all(np.array_equal(*pair) for pair in zip(ours, theirs, strict=True))


def test_a_position_that_few_rounds_reached_is_drawn_hollow_and_off_the_line(tmp_path):
    prompt = {"category": "a", "tokens": 72, "before": [0] * 61 + [1] * 4 + [2], "after": [1] * 36}
    manifest = {"config": {"eval.gamma": 3}}
    finished = distill.Distillation(tmp_path, manifest, None, {"prompts": [prompt]})
    frame = finished.by_position()
    assert frame.before_rounds.tolist() == [66, 5, 1] and frame.after_rounds.tolist() == [36, 36, 0]
    before, hollow, after = distill.plots.positions(finished).axes[0].lines
    np.testing.assert_allclose(before.get_ydata(), [5 / 66, np.nan, np.nan])
    np.testing.assert_allclose(after.get_ydata(), [1, 0, np.nan])
    assert hollow.get_fillstyle() == "none" and hollow.get_xydata().tolist() == [[2, 0.2], [3, 0]]
