"""Small recipes, and the trainer's parts without the run around them."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from specjax import distill
from specjax.distill.config import read_recipe
from specjax.distill.store import Store
from specjax.distill.students.eagle import InitialiserInputs, choose_student
from specjax.distill.teacher import LoadedTeacher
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


class Parts:
    """A trainer at its start, with the teacher online."""

    def __init__(self, changes, examples=()):
        self.student = student = choose_student(recipe(changes))
        with tempfile.TemporaryDirectory() as folder:
            teacher = LoadedTeacher(student.setup, student.taps, Store(Path(folder)), 1)
        self.trainer = Trainer(student, teacher, 10)
        inputs = InitialiserInputs(teacher.weight, examples, lambda each: teacher.live_features_of(each, 64))
        self.state = self.trainer.start(student.initial(inputs))
        self.teacher = TeacherParams(teacher.top(student.model.dtype), teacher.body())

    def part(self, rows):
        return jax.tree.map(lambda field: field[0], self.trainer.batch(rows))

    def logits(self, rows):
        """[K, B, N, D], and which of them are trained."""

        @jax.jit
        def predict(state, teacher, batch):
            tapped, _ = self.trainer.teacher.split(
                teacher.top, self.trainer.teacher.read(teacher.body, batch)
            )
            output, counted = self.student.predict(
                self.student.finished(state.trained | state.frozen), batch, tapped
            )
            return output.hidden @ output.matrix.T, counted

        return jax.tree.map(np.asarray, predict(self.state, self.teacher, self.part(rows)))

    def step(self, rows):
        batch = self.trainer.batch(rows)
        self.state, report = self.trainer.compile(self.teacher, batch)(self.state, self.teacher, batch)
        return jax.device_get(report)
