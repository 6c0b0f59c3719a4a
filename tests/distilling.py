"""Small recipes, and the trainer's parts without the run around them."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from specjax import distill
from specjax.distill.checkpoints import Checkpoints
from specjax.distill.config import read_recipe
from specjax.distill.metrics import MetricsLog
from specjax.distill.store import Store
from specjax.distill.students.base import InitialiserInputs
from specjax.distill.students.registry import choose_student
from specjax.distill.teacher import LoadedTeacher, Teacher
from specjax.distill.trainer import TeacherParams, Trainer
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
    return read_recipe(None, SMALL | (changes or {}))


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


def stored_state(folder, step, changes):
    student = choose_student(recipe(changes))
    layout = Trainer(student, Teacher(student.setup, student.taps), 1).layout
    state, progress = Checkpoints(folder / "checkpoints").restore(step, layout)
    return [np.asarray(leaf) for leaf in jax.tree.leaves(state)], progress


def untimed(folder):
    return distill.load(folder).metrics.drop(columns=["time", "seconds"])


class Parts:
    """A trainer at its start, with the teacher online."""

    def __init__(self, changes, examples=()):
        self.student = student = choose_student(recipe(changes))
        with tempfile.TemporaryDirectory() as folder:
            teacher = LoadedTeacher(student.setup, student.taps, Store(Path(folder)), 1)
        self.trainer = Trainer(student, teacher, 10)
        inputs = InitialiserInputs(teacher.weight, examples, lambda each: teacher.live_features_of(each, 64))
        self.state = self.trainer.start(student.initial(inputs))
        self.teacher = TeacherParams(teacher.top(student.dtype), teacher.body())

    def part(self, rows):
        return jax.tree.map(lambda field: field[0], self.trainer.batch(rows))

    def logits(self, rows):
        """[K, B, N, D], and which of them are trained."""

        @jax.jit
        def predict(state, teacher, batch):
            target = self.trainer.teacher.finish(teacher.top, self.trainer.teacher.read(teacher.body, batch))
            output, counted = self.student.predict(state.trained | state.frozen, batch, target)
            return output.finish(output.hidden @ output.matrix.T), counted

        return jax.tree.map(np.asarray, predict(self.state, self.teacher, self.part(rows)))

    def step(self, rows):
        batch = self.trainer.batch(rows)
        self.state, report = self.trainer.compile(self.teacher, batch)(self.state, self.teacher, batch)
        return jax.device_get(report)
