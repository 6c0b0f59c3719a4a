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
_DOUBT = 128  # a step that would fit even at this many times its features is compiled only when it is needed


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
    """The target's features for one batch are the least that a step holds."""
    train, mesh = student.recipe.train, student.setup.mesh
    teacher, room = Teacher(student.setup, student.taps), memory.room_on_each_device(mesh)
    features, tokens = teacher.feature_width * teacher.model.dtype.itemsize, train.rows * train.length
    on_device = tokens * features / mesh.size
    on_host = tokens * train.accumulation * (_BATCH_BYTES + features * student.recipe.data.cache_features)
    for needed, free in (on_device, room), (on_host / jax.process_count(), machine.free_bytes()):
        if needed > free:
            raise OutOfMemoryError(
                f"a step of {train.accumulation} x {train.rows:,} rows of {train.length:,} tokens needs over "
                f"{needed / 2**30:.1f} GiB, and {free / 2**30:.1f} is free; lower train.rows, train.length "
                "or train.accumulation"
            )
    if shares_host_memory(mesh) and jax.process_count() == 1 and on_device * _DOUBT > room:
        trainer, params, batch = abstract_step_of(student)
        trainer.require_room(trainer.compile(params, batch), room)
