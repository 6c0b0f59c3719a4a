"""The optimisers that a config names or gives, as optax transformations."""

import re

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree
from specjax.distill.config import OPTIMISER, OWN, TrainOptions
from specjax.distill.students.base import Trainable
from specjax.engine.identity import _closed_over, explained_faults
from specjax.kernels.xla.training import TrainingOperations
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import digest

COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_SIZE = 0.2  # the usual size of AdamW's updates, so that one learning rate serves both (Liu et al., 2025)


def orthogonalised(
    matrix: Float32[Array, "O K"], ops: TrainingOperations, dtype: DTypeLike
) -> Float32[Array, "O K"]:
    """Newton-Schulz iteration, which takes every singular value to about 1."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], COEFFICIENTS

    def times_transposed(left: Array, right: Array) -> Array:
        return ops.multiplier(right.astype(dtype))(left)

    def iterate(_: Array, x: Array) -> Array:
        square = times_transposed(x, x)
        return a * x + times_transposed(b * square + c * times_transposed(square, square), x.T)

    wide = (matrix.T if is_tall else matrix) / (jnp.linalg.norm(matrix) + 1e-8)
    wide = jax.lax.fori_loop(0, ITERATIONS, iterate, wide)
    return (wide.T if is_tall else wide) * ADAM_SIZE * max(matrix.shape) ** 0.5


def muon(
    schedule: optax.Schedule, decay: float, ops: TrainingOperations, dtype: DTypeLike
) -> optax.GradientTransformation:
    """For matrices (Jordan et al., 2024). optax's has XLA's float32 matmuls: on a CPU, half of a step."""
    return optax.chain(
        optax.trace(0.9, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: orthogonalised(update, ops, dtype)),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(schedule),
    )


def _traced_update(optimiser: optax.GradientTransformationExtraArgs, student: Trainable) -> PyTree:
    def update(weights: PyTree, loss: Array) -> PyTree:
        return optimiser.update(weights, optimiser.init(weights), weights, value=loss)

    trained = {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in student.layout.items() if student.is_trained(k)
    }
    try:
        return jax.make_jaxpr(update)(trained, jax.ShapeDtypeStruct((), jnp.float32))
    except Exception as error:  # users' code can raise anything
        raise SpecjaxError(
            f"the optimiser failed with {type(error).__name__}: {brief(error)}; give one that needs no more "
            "than the gradient, the weights (a flat dict) and the loss's `value`"
        ) from error


def checked_optimiser(optimiser: object, student: Trainable) -> optax.GradientTransformationExtraArgs:
    if not isinstance(optimiser, OPTIMISER):
        raise SpecjaxError(
            f"the optimiser is {optimiser!r:.80}; give one of optax, such as optax.adamw(1e-4)"
        )
    _traced_update(checked := optax.with_extra_args_support(optimiser), student)  # type: ignore[arg-type]
    return checked


def learning_rate(train: TrainOptions, steps: int) -> optax.Schedule:
    if callable(train.learning_rate):
        return train.learning_rate
    warm, peak = round(train.warmup * steps), train.learning_rate
    decay = optax.cosine_decay_schedule(peak, max(steps - warm, 1), alpha=0.05)
    return optax.join_schedules([optax.linear_schedule(peak / (warm + 1), peak, warm), decay], [warm])


def optimiser_for(student: Trainable, steps: int) -> optax.GradientTransformationExtraArgs:
    """Checkpoints name the state by its place in this structure."""
    train, schedule = student.options.train, learning_rate(student.options.train, steps)

    def matrices(weights: PyTree, but: tuple[str, ...] = ()) -> PyTree:
        return {name: getattr(x, "ndim", 0) == 2 and name not in but for name, x in weights.items()}

    rule = optax.adamw(schedule, b2=0.95, weight_decay=train.weight_decay, mask=matrices)
    if not isinstance(own := train.optimiser, str):
        if callable(own):
            with explained_faults():
                own = own(learning_rate=schedule) if train.takes_rate else own()
        rule = checked_optimiser(own, student)
    elif own == "muon":
        rules: PyTree = {True: muon(schedule, train.weight_decay, student.ops, student.dtype), False: rule}
        rule = optax.partition(rules, lambda weights: matrices(weights, but=student.tables))
    return optax.chain(optax.clip_by_global_norm(train.clip), rule)


def fingerprint(student: Trainable) -> str | None:
    """A user's optimiser or schedule hides its settings in closures, so it is known by what it computes."""
    if OWN not in map(student.options.settings().get, ("train.optimiser", "train.learning_rate")):
        return None
    traced = _traced_update(optimiser_for(student, 1000), student)
    return digest([re.sub(r" at 0x\w+", "", str(traced)), list(_closed_over(traced))])
