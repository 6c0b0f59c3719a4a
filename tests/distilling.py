"""Small configs, and the trainer's parts without the run around them."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from specjax import distill
from specjax.distill.checkpoints import Checkpoints
from specjax.distill.config import read_distill_config
from specjax.distill.folders import MetricsLog
from specjax.distill.optimisers import optimiser_for
from specjax.distill.store import Store
from specjax.distill.students.registry import choose_student
from specjax.distill.teacher import LoadedTeacher
from specjax.distill.trainer import Trainer
from tests import tiny

PLAIN_HEAD, NORMED_HEAD = tiny.REFERENCE / "head-plain", tiny.REFERENCE / "head-normed"
SMALL = {
    "target": "toy:target",
    "student": "toy:draft",
    "dtype": "float32",
    "mesh": {},
    "data.count": 12,
    "data.max_new_tokens": 12,
    "train.length": 64,
    "train.dtype": "float32",
    "train.steps": 6,
    "train.learning_rate": 3e-3,
    "eval.held_out": 4,
    "eval.max_new_tokens": 12,
    "eval.times": 2,
}
NEW_HEAD = {"student": "eagle3", "head.taps": (0, 1, 2), "head.vocabulary": 24, "head.unroll": 2}


def recipe(changes=None):
    return read_distill_config(None, SMALL | (changes or {}))


def run(out, changes=None):
    return distill.run(None, out, **SMALL | (changes or {}))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def flags(changes=None):
    return [f"--config.{key}={value}" for key, value in (SMALL | (changes or {})).items()]


class Killed(BaseException):
    pass


def after_step(monkeypatch, step, act):
    """Once, when that step's metrics have been written."""
    add, pending = MetricsLog.add, [act]

    def add_and_act(self, kind, number, **values):
        add(self, kind, number, **values)
        if number == step and pending:
            pending.pop()()

    monkeypatch.setattr(MetricsLog, "add", add_and_act)


def kill():
    raise Killed


def trainer_for(changes, optimiser=None):
    student = choose_student(recipe(changes))
    return Trainer(student, optimiser or optimiser_for(student, 10))


def stored_state(folder, step, changes):
    layout = trainer_for(changes).layout
    state, progress = Checkpoints(folder / "checkpoints").restore(step, layout)
    return [np.asarray(leaf) for leaf in jax.tree.leaves(state)], progress


def untimed(folder):
    return distill.load(folder).metrics.drop(columns=["time", "seconds"])


class Parts:
    """A trainer at its start, with the teacher online."""

    def __init__(self, changes, examples=(), optimiser=None):
        self.trainer = trainer_for(changes, optimiser)
        self.student = student = self.trainer.student
        with tempfile.TemporaryDirectory() as folder:
            self.loaded = LoadedTeacher(student.setup, student.taps, Store(Path(folder)), 1)
        self.state = self.trainer.start(student.initial(self.loaded, examples))
        self.teacher = self.loaded.params(student.dtype, is_online=True)

    def part(self, rows):
        return jax.tree.map(lambda field: field[0], self.trainer.batch(rows))

    def logits(self, rows):
        """[K, B, N, D], and which of them are trained."""

        @jax.jit
        def predict(state, teacher, batch):
            target = self.trainer.teacher(teacher, batch)
            output, counted = self.student.predict(state.trained | state.frozen, batch, target)
            logits = output.finish(output.hidden @ output.matrix.T)
            return logits.transpose(2, 0, 1, 3), counted.transpose(2, 0, 1)

        return jax.tree.map(np.asarray, predict(self.state, self.teacher, self.part(rows)))

    def step(self, rows):
        batch = self.trainer.batch(rows)
        self.state, report = self.trainer.compile(self.teacher, batch)(self.state, self.teacher, batch)
        return jax.device_get(report)
