"""How far the student's distribution q is from the target's p, a chunk of positions at a time."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import PyTree
from specjax.core.trees import pick
from specjax.kernels.xla.training import TrainingOperations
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
    """Alpha: the probability that a token drawn from q is accepted."""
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
    """Over the trained positions, for each of the K depths of a draft."""

    loss: Float32[Array, " K"]
    alpha: Float32[Array, " K"]
    agreement: Float32[Array, " K"]  # the student's first choice is the target's
    positions: Float32[Array, " K"]


@struct.dataclass
class FactoredLogits:
    """Logits, before the output layer's matmul. A student's have K drafts at each position."""

    hidden: Float32[Array, "B N *K H"]
    matrix: Float[Array, "V H"]
    # All that follows the matmul in its model, such as a soft cap.
    finish: Callable[[Array], Array] = struct.field(pytree_node=False, default=lambda logits: logits)


def sum_in_chunks(
    score: Callable[[PyTree, PyTree, PyTree], tuple[PerPosition, PerPosition, Bool[Array, "B N K"]]],
    arguments: tuple[PyTree, PyTree, PyTree],
    counted: Bool[Array, "B N K"],
    depth_weights: Float32[Array, " K"],
    logits_per_position: float,  # on each device
) -> tuple[Sums, PyTree, PyTree]:
    """Sums the loss, alpha and agreement that `score(weights, inputs, wanted)` gives for a chunk.

    `inputs` and `wanted` lead with [B, N]. Also gives the gradients of `depth_weights @ sums.loss` in the
    first two. Each chunk's is taken while its logits are at hand, so none is kept or computed twice.
    """
    (weights, *by_position), (rows, length, depth) = arguments, counted.shape
    chunks = -(-length // max(1, int(CHUNK_LOGITS / (logits_per_position * rows))))
    size = -(-length // chunks)
    # Trained positions go first, so that whole chunks of prompts and padding can be skipped.
    order = jnp.argsort(~counted.any(-1), axis=1)

    def split(x: Array) -> Array:
        x = jnp.pad(pick(x, order), [(0, 0), (0, chunks * size - length), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def joined(x: Array) -> Array:
        return pick(x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:]), jnp.argsort(order, axis=1))

    def weighted(weights: PyTree, inputs: PyTree, wanted: PyTree, mask: Array) -> tuple[Array, Sums]:
        sums = Sums(*(jnp.where(mask, x, 0.0).sum((0, 1)) for x in (*score(weights, inputs, wanted), 1)))
        return depth_weights @ sums.loss, sums

    def add(total: PyTree, chunk: PyTree) -> tuple[PyTree, PyTree]:
        (of_weights, of_inputs), sums = jax.grad(weighted, (0, 1), has_aux=True)(weights, *chunk)
        return jax.tree.map(jnp.add, total, (sums, of_weights)), of_inputs

    def skip(total: PyTree, chunk: PyTree) -> tuple[PyTree, PyTree]:
        return total, jax.tree.map(jnp.zeros_like, chunk[0])

    (sums, of_weights), of_inputs = jax.lax.scan(
        lambda total, chunk: sampling.if_any(chunk[-1], add, skip, total, chunk),
        (Sums(*jnp.zeros((4, depth))), optax.tree.zeros_like(weights, jnp.float32)),
        jax.tree.map(split, (*by_position, counted)),
    )
    return sums, optax.tree.cast_like(of_weights, weights), jax.tree.map(joined, of_inputs)


def compare(
    ops: TrainingOperations,
    loss: Loss,
    student: FactoredLogits,
    teacher: FactoredLogits,
    counted: Bool[Array, "B N K"],
    depth_weights: Float32[Array, " K"],
    ids: Int[Array, " D"] | None = None,
    temperature: float = 1.0,
) -> tuple[Sums, FactoredLogits]:
    """The sums, and the gradient of their weighted loss with respect to `student`.

    `ids` are the student's tokens among the target's, if they are not the first so many.
    """
    teacher_matmul = ops.multiplier(teacher.matrix)

    def score(matrix: Array, hidden: Array, teacher_hidden: Array) -> tuple[Array, Array, Array]:
        wanted = teacher.finish(teacher_matmul(teacher_hidden))[:, :, None] / temperature
        best, total = wanted.max(-1), jax.nn.logsumexp(wanted, -1, keepdims=True)
        wanted = wanted[..., : len(matrix)] if ids is None else jnp.take(wanted, ids, -1, mode="clip")
        logits = student.finish(ops.multiplier(matrix)(hidden)) / temperature
        logp, logq = wanted - total, jax.nn.log_softmax(logits)
        agrees = jnp.where(logits == logits.max(-1, keepdims=True), wanted, -jnp.inf).max(-1) == best
        return jax.vmap(loss, (None, 2), 2)(logp[:, :, 0], logq), acceptance(logp, logq), agrees

    widest = max(len(teacher.matrix), len(depth_weights) * len(student.matrix))
    arguments = student.matrix, student.hidden, teacher.hidden
    sums, matrix, hidden = sum_in_chunks(score, arguments, counted, depth_weights, widest / ops.mesh.size)
    return sums, FactoredLogits(hidden, matrix, student.finish)
