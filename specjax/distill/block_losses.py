"""A block draft's loss and its gradient, a chunk of anchors at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import PyTree
from specjax.distill import losses
from specjax.distill.anchors import at
from specjax.distill.losses import Loss, Output, Sums
from specjax.kernels.protocols import TrainingOperations


@struct.dataclass
class BlockOutput(Output):
    """`hidden` is [B, A, K, H], for K drafts from each of A anchors. `matrix` is not trained."""

    before: Float32[Array, "B A K R"] | None = None  # the Markov head's embedding of the token before
    markov: Float[Array, "D R"] | None = None
    confidence: Float32[Array, "B A K"] | None = None  # logits


class Wanted(NamedTuple):
    places: Int[Array, "B A K"]  # where the teacher predicts the same token
    labels: Int[Array, "B A K"]  # the text's tokens, among the student's; -1 for one that it lacks
    counted: Bool[Array, "B A K"]


def compare(
    ops: TrainingOperations,
    loss: Loss,
    student: BlockOutput,
    teacher: Output,
    wanted: Wanted,
    step_weights: Float32[Array, " K"],
    temperature: float = 1.0,
) -> tuple[Sums, BlockOutput]:
    """As `losses.compare`. The teacher has only the student's tokens, so that its logits cost no more.

    Where the text has a token that the student lacks, only the confidence learns: that the draft fails.
    """
    rows, anchors, steps = wanted.counted.shape
    fitting = losses.CHUNK_LOGITS * ops.mesh.size // (rows * steps * len(student.matrix))
    chunks = -(-anchors // max(1, fitting))
    size = -(-anchors // chunks)
    teacher_products, products = ops.multiplier(teacher.matrix), ops.multiplier(student.matrix)

    def score(slots: PyTree, markov: Array | None, wanted: Wanted) -> tuple[Array, Sums]:
        hidden, before, confidence = slots
        logits = student.finish(products(hidden))
        logits = logits if markov is None else logits + ops.multiplier(markov)(before)
        theirs = teacher.finish(teacher_products(at(teacher.hidden, wanted.places)))
        logp, logq = jax.nn.log_softmax(theirs / temperature), jax.nn.log_softmax(logits / temperature)
        is_covered = wanted.labels >= 0
        value = loss(logp, logq, *[wanted.labels] * (loss in losses.LABELLED))
        value, alpha = (jnp.where(is_covered, x, 0) for x in (value, losses.acceptance(logp, logq)))
        if confidence is not None:
            value += optax.sigmoid_binary_cross_entropy(confidence, jax.lax.stop_gradient(alpha))
        agrees = is_covered & (sampling.argmax(logq) == sampling.argmax(logp))
        sums = Sums(*(jnp.where(wanted.counted, x, 0.0).sum((0, 1)) for x in (value, alpha, agrees, 1)))
        return step_weights @ sums.loss, sums

    def visit(total: PyTree, chunk: tuple[PyTree, Wanted]) -> tuple[PyTree, PyTree]:
        (slots, markov), sums = jax.grad(score, (0, 1), has_aux=True)(chunk[0], student.markov, chunk[1])
        return jax.tree.map(jnp.add, total, (sums, markov)), slots

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, chunks * size - anchors), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def whole(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :anchors]

    nothing = Sums(*jnp.zeros((4, steps))), jax.tree.map(lambda x: jnp.zeros(x.shape), student.markov)
    parts = jax.tree.map(in_chunks, ((student.hidden, student.before, student.confidence), wanted))
    (sums, markov), slots = jax.lax.scan(visit, nothing, parts)
    hidden, before, confidence = jax.tree.map(whole, slots)
    markov = jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), markov, student.markov)
    return sums, BlockOutput(
        hidden, jnp.zeros_like(student.matrix), student.finish, before, markov, confidence
    )
