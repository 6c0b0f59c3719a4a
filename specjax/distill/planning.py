"""Does a training step fit in memory: here, or on TPUs or GPUs that are not there?"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.core.protocols import PyTree
from specjax.distill.batches import PackedBatch
from specjax.distill.config import DistillConfig, read_distill_config
from specjax.distill.optimisers import optimiser_for
from specjax.distill.results import ELSEWHERE
from specjax.distill.students.base import Trainable
from specjax.distill.students.registry import choose_student, setup_for
from specjax.distill.teacher import Teacher, TeacherParams
from specjax.distill.trainer import Trainer
from specjax.engine import memory
from specjax.inputs.config_files import ConfigSource
from specjax.kernels.devices import shares_host_memory
from specjax.kernels.topologies import planned_devices
from specjax.utils import machine
from specjax.utils.errors import OutOfMemoryError, SpecjaxError

log = logging.getLogger(__name__)

_SMALLER = "use fewer train.rows with more train.accumulation, a shorter train.length, or more devices"
_BATCH_BYTES = 13  # for each token: its id, its label, its position, and whether it is trained
# A step that would fit even at so many times its features and its scores is compiled only when it is needed.
_FEATURE_DOUBT, _SCORE_DOUBT = 128, 16
AbstractStep = tuple[Trainer, TeacherParams, PackedBatch]


def abstract_step(config: DistillConfig, devices: Sequence[jax.Device]) -> AbstractStep:
    """A trainer and its step's arguments, from the models' configs alone."""
    return _abstract_step(choose_student(config, setup_for(config, devices)))


def _abstract_step(student: Trainable) -> AbstractStep:
    train, cached = student.options.train, student.options.data.cache_features
    trainer = Trainer(student, optimiser_for(student, train.steps or 1000))
    teacher, batch = trainer.teacher, trainer.batch([])
    features: PyTree = jax.ShapeDtypeStruct((*batch.tokens.shape, teacher.feature_width), teacher.model.dtype)
    params = TeacherParams(teacher.top_layout(student.dtype), None if cached else teacher.model.params)
    return trainer, params, replace(batch, features=features if cached else None)


def make_plan(
    source: ConfigSource, topology: str, changes: Mapping[str, Any]
) -> tuple[str, dict[str, int], float]:
    """A title, the bytes that each part of a step needs on one chip, and the bytes that the chip has."""
    (chip, devices), config = planned_devices(topology), read_distill_config(source, changes)
    trainer, params, batch = abstract_step(config, devices)
    log.info("Compiling the training step for %s", topology)
    with memory.explained_exhaustion(_SMALLER):
        analysis: PyTree = trainer.compile(params, batch).memory_analysis()
    needs = {
        "target weights": memory.bytes_per_device(params),
        "student weights": memory.bytes_per_device(trainer.layout[:2]),
        "optimiser": memory.bytes_per_device(trainer.layout.optimiser),
        "temporaries": analysis.temp_size_in_bytes,
        "program": analysis.generated_code_size_in_bytes,
    }
    mesh, train = ",".join(f"{axis}={size}" for axis, size in trainer.mesh.shape.items()), config.train
    title = (
        f"{config.settings()['student']} for {config.target} on {topology}: compiled, not run\n"
        f"mesh {mesh}, {train.accumulation} x {train.rows} rows of {train.length:,} tokens a step"
    )
    return title, needs, chip.usable_memory


def require_room(student: Trainable) -> None:
    """Before any weight is read. A step holds at least a batch's features, or one layer's attention."""
    train, mesh = student.options.train, student.setup.mesh
    teacher, room = Teacher(student.setup, student.taps), memory.room_on_each_device(mesh)
    features, tokens = teacher.feature_width * teacher.model.dtype.itemsize, train.rows * train.length
    cached, on_cpu = student.options.data.cache_features, shares_host_memory(mesh)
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
        trainer, params, batch = _abstract_step(student)
        require_room_for(trainer.compile(params, batch), mesh)


def require_room_for(step: jax.stages.Compiled, mesh: Mesh) -> None:
    """On a CPU, running out would get the process killed without a word."""
    analysis: PyTree = step.memory_analysis()
    needed = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    if needed > (room := memory.room_on_each_device(mesh)):
        raise SpecjaxError(
            f"a step needs {needed / 2**30:.1f} GiB on each device, which has {room / 2**30:.1f}; "
            f"{_SMALLER}, {ELSEWHERE}"
        )
