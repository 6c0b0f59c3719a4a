"""Which kind of student a config names."""

from collections.abc import Callable, Sequence

import jax

from specjax.api.loading import Setup
from specjax.distill.config import NEW_HEAD, DistillConfig
from specjax.distill.losses import require_value_per_position
from specjax.distill.students.base import Trainable
from specjax.distill.students.block import SIZES, BlockStudent
from specjax.distill.students.custom import CustomStudent
from specjax.distill.students.heads import EagleStudent, MtpStudent
from specjax.distill.students.model import ModelStudent
from specjax.drafters.mtp.checkpoint import MTP
from specjax.drafters.registry import LANGUAGE_MODEL, method_of
from specjax.models.checkpoints.shapes import Shape
from specjax.utils.errors import SpecjaxError
from specjax.utils.user_code import names_code

Kind = Callable[[DistillConfig, Setup], Trainable]
# For a checkpoint, by the name of its method in `drafters`; and for a new draft, by the config's `student`.
STUDENTS: dict[str, Kind] = {
    LANGUAGE_MODEL.name: ModelStudent,
    NEW_HEAD: EagleStudent,
    "block": BlockStudent,
    MTP: MtpStudent,
}
FROM_SCRATCH: dict[str, Kind] = {NEW_HEAD: EagleStudent, **dict.fromkeys(SIZES, BlockStudent)}


def source_of(config: DistillConfig) -> str | None:
    """The checkpoint that the student starts from, if there is one."""
    return config.student if isinstance(config.student, str) and config.student not in FROM_SCRATCH else None


def setup_for(config: DistillConfig, planned_devices: Sequence[jax.Device] | None = None) -> Setup:
    """For planned devices, the models are shapes alone."""
    if (draft := source_of(config)) in ("none", "lookup", "self"):
        raise SpecjaxError(f"student is {draft!r}, which has no weights; give a model, a head or {NEW_HEAD}")
    if names_code(config.target):
        raise SpecjaxError(
            "a target of your own cannot teach a run; give a hub id or a folder, or use a Trainer"
        )
    mesh = config.mesh
    if mesh is None and jax.process_count() > 1:  # the links between hosts are too slow to split a layer
        mesh = {"data": jax.process_count(), "model": jax.local_device_count()}
    given: dict = {"dtype": config.dtype, "target_weights": config.target_weights}
    given |= {} if planned_devices is None else {"devices": planned_devices, "open_model": Shape}
    return Setup(target=config.target, draft=draft, gamma=config.eval.gamma, mesh=mesh, **given)


def choose_student(config: DistillConfig, setup: Setup | None = None) -> Trainable:
    setup = setup or setup_for(config)
    if not isinstance(config.student, str):
        student: Trainable = CustomStudent(config, setup, config.student)
    elif config.student in FROM_SCRATCH:
        setup._require_checkpoint(f"take a new {config.student} draft")
        student = FROM_SCRATCH[config.student](config, setup)
    else:
        setup.target.require_same_tokenizer(setup.draft)
        if (method := method_of(setup.draft.config)).name not in STUDENTS:
            cause = f"{config.student!r} is {method.description}, which cannot be trained"
            raise SpecjaxError(f"{cause}; give another")
        student = STUDENTS[method.name](config, setup)
    if "loss" in config.own_parts():
        require_value_per_position(config.train.loss, student.vocabulary, student.depth)
    return student
