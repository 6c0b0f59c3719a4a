"""Which kind of student a recipe names."""

from collections.abc import Callable, Sequence

import jax

from specjax.api.loading import Setup
from specjax.distill.config import NEW_HEAD, BlockOptions, Recipe
from specjax.distill.losses import require_value_per_position
from specjax.distill.students.base import Trainable
from specjax.distill.students.block import SIZES, BlockStudent
from specjax.distill.students.custom import CustomStudent
from specjax.distill.students.eagle import HeadStudent
from specjax.distill.students.model import ModelStudent
from specjax.distill.students.mtp import MtpStudent
from specjax.drafters.mtp.config import MTP
from specjax.drafters.registry import LANGUAGE_MODEL, method_of
from specjax.models.checkpoints.shapes import Shape
from specjax.utils.errors import SpecjaxError
from specjax.utils.user_code import names_code

Kind = Callable[[Recipe, Setup], Trainable]
# For a checkpoint, by the name of its method in `drafters`; and for a new draft, by the recipe's `student`.
STUDENTS: dict[str, Kind] = {
    LANGUAGE_MODEL.name: ModelStudent,
    NEW_HEAD: HeadStudent,
    "block": BlockStudent,
    MTP: MtpStudent,
}
FROM_SCRATCH: dict[str, Kind] = {NEW_HEAD: HeadStudent, **dict.fromkeys(SIZES, BlockStudent)}


def source_of(recipe: Recipe) -> str | None:
    """The checkpoint that the student starts from, if there is one."""
    return recipe.student if isinstance(recipe.student, str) and recipe.student not in FROM_SCRATCH else None


def setup_for(recipe: Recipe, planned_devices: Sequence[jax.Device] | None = None) -> Setup:
    """For planned devices, the models are shapes alone."""
    if (draft := source_of(recipe)) in ("none", "lookup", "self"):
        raise SpecjaxError(f"student is {draft!r}, which has no weights; give a model, a head or {NEW_HEAD}")
    if names_code(recipe.target):
        raise SpecjaxError("a target of your own cannot teach a student; give a hub id or a folder")
    mesh = recipe.mesh
    if mesh is None and jax.process_count() > 1:  # the links between hosts are too slow to split a layer
        mesh = {"data": jax.process_count(), "model": jax.local_device_count()}
    where = {} if planned_devices is None else {"devices": planned_devices, "open_model": Shape}
    return Setup.with_defaults(
        target=recipe.target, draft=draft, gamma=recipe.eval.gamma, dtype=recipe.dtype, mesh=mesh, **where
    )


def choose_student(recipe: Recipe, setup: Setup | None = None) -> Trainable:
    student = _student(recipe, setup or setup_for(recipe))
    if recipe.block != BlockOptions() and not isinstance(student, BlockStudent):
        raise SpecjaxError(
            "the block.* keys are set, but not for a block draft; set student to dflash or dspark"
        )
    if "loss" in recipe.own_parts():
        ids = jax.eval_shape(student.token_ids, student.layout)
        tokens = student.setup.target.config.vocabulary if ids is None else ids.size
        require_value_per_position(recipe.train.loss, tokens)
    return student


def _student(recipe: Recipe, setup: Setup) -> Trainable:
    if not isinstance(recipe.student, str):
        return CustomStudent(recipe, setup, recipe.student)
    if source_of(recipe) is None:
        return FROM_SCRATCH[recipe.student](recipe, setup)
    setup.target.require_same_tokenizer(setup.draft)
    if (method := method_of(setup.draft.config)).name not in STUDENTS:
        raise SpecjaxError(
            f"{recipe.student!r} is {method.description}, which cannot be trained; give another"
        )
    return STUDENTS[method.name](recipe, setup)
