"""How far the student's distribution q is from the target's p, a chunk of positions at a time."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core import sampling
from specjax.kernels.protocols import TrainingOperations
from specjax.utils.errors import SpecjaxError
from specjax.utils.user_code import explained_failure

CHUNK_LOGITS = 2**23  # on each device

# Over the student's D tokens. If those are not all of the target's, p sums to less than 1.
Log = Float32[Array, "... D"]
PerPosition = Float32[Array, "..."]
Loss = Callable[[Log, Log], PerPosition]  # of the target's and the student's log-probabilities


def _kl(logp: Log, logq: Log) -> PerPosition:
    return (jnp.exp(logp) * (logp - logq)).sum(-1)


def acceptance(logp: Log, logq: Log) -> PerPosition:
    """Alpha: the chance that a token drawn from q is accepted."""
    return jnp.minimum(jnp.exp(logp), jnp.exp(logq)).sum(-1)


def forward_kl(logp: Log, logq: Log) -> PerPosition:
    return _kl(jax.nn.log_softmax(logp), logq)


def reverse_kl(logp: Log, logq: Log) -> PerPosition:
    return _kl(logq, jax.nn.log_softmax(logp))


def jensen_shannon(logp: Log, logq: Log) -> PerPosition:
    logp = jax.nn.log_softmax(logp)
    middle = jnp.logaddexp(logp, logq) - jnp.log(2)
    return (_kl(logp, middle) + _kl(logq, middle)) / 2


def total_variation(logp: Log, logq: Log) -> PerPosition:
    return 1 - acceptance(logp, logq)


def lk(logp: Log, logq: Log) -> PerPosition:
    """Total variation has little gradient while the student is far off, so KL takes its place there."""
    alpha = acceptance(logp, logq)
    blend = jnp.exp(-3 * jax.lax.stop_gradient(alpha))
    return blend * forward_kl(logp, logq) + (1 - blend) * (1 - alpha)


def cross_entropy(logp: Log, logq: Log, label: Int[Array, "..."] | None = None) -> PerPosition:
    """On the text's own token where the trainer gives it, and else on the target's first choice."""
    return -sampling.value_at(logq, sampling.argmax(logp) if label is None else label)


def dspark(logp: Log, logq: Log, label: Int[Array, "..."] | None = None) -> PerPosition:
    """DeepSpec's blend of cross-entropy and the L1 distance."""
    return 0.1 * cross_entropy(logp, logq, label) + 0.9 * 2 * total_variation(logp, logq)


LABELLED = cross_entropy, dspark
LOSSES: dict[str, Loss] = {
    loss.__name__: loss for loss in (forward_kl, reverse_kl, jensen_shannon, total_variation, lk, *LABELLED)
}


def usual_for(student: object) -> str:
    """The loss that `auto` stands for."""
    return "cross_entropy" if student == "dflash" else "dspark" if student == "dspark" else "forward_kl"


def require_value_per_position(loss: Loss, tokens: int) -> None:
    """It is traced with its gradient, over so many tokens, and not run."""
    logs = jax.ShapeDtypeStruct((3, 5, tokens), jnp.float32)
    try:
        values = jax.eval_shape(loss, logs, logs)
        is_array = hasattr(values, "shape")
        if not is_array or values.shape != logs.shape[:-1] or not jnp.issubdtype(values.dtype, jnp.floating):
            found = f"{values.dtype}{list(values.shape)}" if is_array else f"a {type(values).__name__}"
            raise SpecjaxError(
                f"train.loss gives {found} for log-probabilities of shape {list(logs.shape)}; "
                "make it give a float for each position, by reducing the last axis alone"
            )
        jax.eval_shape(jax.grad(lambda logq, logp: loss(logp, logq).sum()), logs, logs)
    except Exception as error:  # users' code can raise anything
        source = inspect.getfile(loss) if inspect.isfunction(loss) else "train.loss"
        raise explained_failure(source, error) from None


class Sums(NamedTuple):
    """Over the trained positions, for each of the K steps of an unroll."""

    loss: Float32[Array, " K"]
    alpha: Float32[Array, " K"]
    agreement: Float32[Array, " K"]  # the student's first choice is the target's
    positions: Float32[Array, " K"]


@struct.dataclass
class Output:
    """Logits, before they are multiplied out."""

    hidden: Float32[Array, "*K B N H"]
    matrix: Float[Array, "V H"]
    # All that follows the product in its model, such as a soft cap.
    finish: Callable[[Array], Array] = struct.field(pytree_node=False, default=lambda products: products)


def compare(
    ops: TrainingOperations,
    loss: Loss,
    student: Output,
    teacher: Output,
    trained: Bool[Array, "K B N"],
    step_weights: Float32[Array, " K"],
    ids: Int[Array, " D"] | None = None,
    temperature: float = 1.0,
) -> tuple[Sums, Output]:
    """The sums, and the gradient of `step_weights @ sums.loss` with respect to `student`.

    `ids` are the student's tokens among the target's. Each chunk's gradient is taken while its logits are at
    hand, so they are neither kept nor computed twice.
    """
    steps, rows, length = trained.shape
    widest = max(len(teacher.matrix), steps * len(student.matrix))
    chunks = -(-length // max(1, CHUNK_LOGITS * ops.mesh.size // (widest * rows)))
    size = -(-length // chunks)
    # Trained positions go first, so that whole chunks of prompts and padding can be skipped.
    order = jnp.argsort(~trained.any(0), axis=1)

    def in_chunks(x: Array) -> Array:
        """[K, B, N, _] to [chunks, K, B, size, _]"""
        x = jnp.take_along_axis(x, order[None, :, :, None], 2)
        x = jnp.pad(x, ((0, 0), (0, 0), (0, chunks * size - length), (0, 0)))
        return jnp.moveaxis(x.reshape(len(x), rows, chunks, size, -1), 2, 0)

    teacher_products = ops.multiplier(teacher.matrix)

    def score(own: Output, theirs: Array, mask: Array) -> tuple[Array, Sums]:
        wanted = teacher.finish(teacher_products(theirs)) / temperature
        best, total = wanted.max(-1), jax.nn.logsumexp(wanted, -1, keepdims=True)
        wanted = wanted if ids is None else jnp.take(wanted, ids, -1, mode="clip")
        logits = own.finish(ops.multiplier(own.matrix)(own.hidden)) / temperature
        logp, logq = wanted - total, jax.nn.log_softmax(logits)
        agrees = jnp.where(logits == logits.max(-1, keepdims=True), wanted, -jnp.inf).max(-1) == best
        values = jax.vmap(loss, (None, 0))(logp[0], logq), acceptance(logp, logq), agrees, mask
        sums = Sums(*(jnp.where(mask, value, 0.0).sum((1, 2)) for value in values))
        return step_weights @ sums.loss, sums

    def visit(
        carry: tuple[Sums, Array], chunk: tuple[Array, Array, Array]
    ) -> tuple[tuple[Sums, Array], Array]:
        hidden, theirs, mask = chunk

        def add(sums: Sums, matrix: Array) -> tuple[tuple[Sums, Array], Array]:
            gradient, more = jax.grad(score, has_aux=True)(
                replace(student, hidden=hidden), theirs, mask[..., 0]
            )
            return (jax.tree.map(jnp.add, sums, more), matrix + gradient.matrix), gradient.hidden

        return sampling.if_any(mask, add, lambda *kept: (kept, jnp.zeros_like(hidden)), *carry)

    nothing = Sums(*jnp.zeros((4, steps))), jnp.zeros(student.matrix.shape)
    parts = in_chunks(student.hidden), in_chunks(teacher.hidden[None]), in_chunks(trained[..., None])
    (sums, matrix), hidden = jax.lax.scan(visit, nothing, parts)
    hidden = jnp.moveaxis(hidden, 0, 2).reshape(steps, rows, chunks * size, -1)
    hidden = jnp.take_along_axis(hidden, jnp.argsort(order, axis=1)[None, :, :, None], 2)
    return sums, Output(hidden, matrix.astype(student.matrix.dtype), student.finish)
