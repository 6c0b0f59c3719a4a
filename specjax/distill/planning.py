"""Compiles a recipe's training step for TPUs or GPUs that are not there."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from specjax.core.protocols import PyTree
from specjax.distill.batches import Packed
from specjax.distill.config import Recipe, read_recipe
from specjax.distill.room import abstract_step_of
from specjax.distill.students.registry import choose_student, setup_for
from specjax.distill.trainer import TeacherParams, Trainer
from specjax.engine import memory
from specjax.inputs.config_files import ConfigSource
from specjax.kernels.topologies import planned_devices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingPlan:
    """Sizes are bytes on one chip."""

    title: str
    needs: dict[str, int]
    room: float

    @property
    def fits(self) -> bool:
        return sum(self.needs.values()) <= self.room


def abstract_step(recipe: Recipe, devices: Sequence[jax.Device]) -> tuple[Trainer, TeacherParams, Packed]:
    """A trainer and its step's arguments, from the models' configs alone."""
    return abstract_step_of(choose_student(recipe, setup_for(recipe, devices)))


def make_plan(config: ConfigSource, topology: str, changes: Mapping[str, Any]) -> TrainingPlan:
    chip, devices = planned_devices(topology)
    recipe = read_recipe(config, changes)
    trainer, params, batch = abstract_step(recipe, devices)
    log.info("Compiling the training step for %s", topology)
    with memory.explained_exhaustion(Trainer.SMALLER):
        step = trainer.compile(params, batch)
    analysis: PyTree = step.memory_analysis()
    needs = {
        "target weights": memory.bytes_per_device(params),
        "student weights": memory.bytes_per_device(trainer.layout[:2]),
        "optimiser": memory.bytes_per_device(trainer.layout.optimiser),
        "temporaries": analysis.temp_size_in_bytes,
        "program": analysis.generated_code_size_in_bytes,
    }
    mesh = ",".join(f"{axis}={size}" for axis, size in trainer.mesh.shape.items())
    train = recipe.train
    title = (
        f"{recipe.settings()['student']} for {recipe.target} on {topology}: compiled, not run\n"
        f"mesh {mesh}, {train.accumulation} x {train.rows} rows of {train.length:,} tokens a step"
    )
    return TrainingPlan(title, needs, chip.usable_memory)
