"""Refuses a training step that cannot fit in memory, before any weight is read or answer generated."""

from dataclasses import replace

import jax

from specjax.distill.batches import Packed
from specjax.distill.students.base import Trainable
from specjax.distill.teacher import Teacher
from specjax.distill.trainer import TeacherParams, Trainer
from specjax.engine import memory
from specjax.kernels.devices import shares_host_memory
from specjax.utils import machine
from specjax.utils.errors import OutOfMemoryError

_BATCH_BYTES = 9  # for each token: its id, its position, and whether it is trained
# A step that would fit even at so many times its features and its scores is compiled only when it is needed.
_FEATURE_DOUBT, _SCORE_DOUBT = 128, 16


def abstract_step_of(student: Trainable) -> tuple[Trainer, TeacherParams, Packed]:
    """A trainer and its step's arguments, from the models' configs alone."""
    recipe, teacher = student.recipe, Teacher(student.setup, student.taps)
    trainer, cached = Trainer(student, teacher, recipe.train.steps or 1000), recipe.data.cache_features
    params = TeacherParams(teacher.top_layout(student.dtype), None if cached else teacher.model.params)
    batch = trainer.batch([])
    if cached:
        shape = (*batch.tokens.shape, teacher.feature_width)
        batch = replace(batch, features=jax.ShapeDtypeStruct(shape, teacher.model.dtype))  # type: ignore[arg-type]
    return trainer, params, batch


def require_room(student: Trainable) -> None:
    """The target's features for one batch are the least that a step holds, with one layer's attention."""
    train, mesh = student.recipe.train, student.setup.mesh
    teacher, room = Teacher(student.setup, student.taps), memory.room_on_each_device(mesh)
    features, tokens = teacher.feature_width * teacher.model.dtype.itemsize, train.rows * train.length
    cached, on_cpu = student.recipe.data.cache_features, shares_host_memory(mesh)
    scores = 4 * teacher.config.heads * train.length * on_cpu  # a GPU's kernel never holds them
    on_device = tokens * max(features, 0 if cached else scores) / mesh.size
    on_host = tokens * train.accumulation * (_BATCH_BYTES + features * cached)
    for needed, free in (on_device, room), (on_host / jax.process_count(), machine.free_bytes()):
        if needed > free:
            raise OutOfMemoryError(
                f"a step of {train.accumulation} x {train.rows:,} rows of {train.length:,} tokens needs over "
                f"{needed / 2**30:.1f} GiB, and {free / 2**30:.1f} is free; lower train.rows, train.length "
                "or train.accumulation"
            )
    at_worst = tokens * (features * _FEATURE_DOUBT + scores * _SCORE_DOUBT) / mesh.size
    if on_cpu and jax.process_count() == 1 and at_worst > room:
        trainer, params, batch = abstract_step_of(student)
        trainer.require_room(trainer.compile(params, batch), room)
