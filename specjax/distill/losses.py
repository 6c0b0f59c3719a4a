"""How far the student's distribution q is from the target's p, a chunk of positions at a time."""

import inspect
from collections.abc import Callable
from dataclasses import replace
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
# Of the target's and the student's log-probabilities. It may also ask for `label` and `counted` by name.
Loss = Callable[..., PerPosition]


def _kl(logp: Log, logq: Log) -> PerPosition:
    return (jnp.exp(logp) * (logp - logq)).sum(-1)


def acceptance(logp: Log, logq: Log) -> PerPosition:
    """Alpha: the probability that a token drawn from q is accepted."""
    return jnp.minimum(jnp.exp(logp), jnp.exp(logq)).sum(-1)


def forward_kl(logp: Log, logq: Log) -> PerPosition:
    """KL(p, q), from the target's and the student's log-probabilities. Divergences renormalise p."""
    return _kl(jax.nn.log_softmax(logp), logq)


def reverse_kl(logp: Log, logq: Log) -> PerPosition:
    """KL(q, p)."""
    return _kl(logq, jax.nn.log_softmax(logp))


def jensen_shannon(logp: Log, logq: Log) -> PerPosition:
    """The mean of the divergences of p and of q from their mixture."""
    logp = jax.nn.log_softmax(logp)
    middle = jnp.logaddexp(logp, logq) - jnp.log(2)
    return (_kl(logp, middle) + _kl(logq, middle)) / 2


def total_variation(logp: Log, logq: Log) -> PerPosition:
    """1 - alpha, where alpha is the sum of min(p, q)."""
    return 1 - acceptance(logp, logq)


def lk(logp: Log, logq: Log) -> PerPosition:
    """w KL + (1 - w) (1 - alpha), with the constant w = exp(-3 alpha) at each position.

    Total variation has little gradient while the student is far off, so KL takes its place there.
    """
    alpha = acceptance(logp, logq)
    blend = jnp.exp(-3 * jax.lax.stop_gradient(alpha))
    return blend * forward_kl(logp, logq) + (1 - blend) * (1 - alpha)


def cross_entropy(logp: Log, logq: Log, label: Int[Array, "..."] | None = None) -> PerPosition:
    """On the text's own token where the trainer gives it, and else on the target's first choice."""
    return -sampling.value_at(logq, sampling.argmax(logp) if label is None else label)


def dspark(logp: Log, logq: Log, label: Int[Array, "..."] | None = None) -> PerPosition:
    """DeepSpec's blend of cross-entropy and the L1 distance."""
    return 0.1 * cross_entropy(logp, logq, label) + 0.9 * 2 * total_variation(logp, logq)


def dpace(
    logp: Log,
    logq: Log,
    counted: Bool[Array, "... K"],
    label: Int[Array, "... K"] | None = None,
    smoothing: float = 0.5,
) -> PerPosition:
    """D-PACE: cross-entropy, with each draft weighted by the expected length that hangs on it.

    Draft k's constant weight is the sum over j >= k of the product over i <= j of (1 + q_i) / 2, where q_i is
    the student's probability of draft i's label. It is the default of `speculators` for DFlash.
    """
    losses = cross_entropy(logp, logq, label)
    passes = jnp.where(counted, smoothing + (1 - smoothing) * jnp.exp(-losses), 1)
    weights = jax.lax.cumsum(jnp.cumprod(passes, -1) * counted, losses.ndim - 1, reverse=True)
    return jax.lax.stop_gradient(weights) * losses


LOSSES: dict[str, Loss] = {
    loss.__name__: loss
    for loss in (forward_kl, reverse_kl, jensen_shannon, total_variation, lk, cross_entropy, dspark, dpace)
}


def sees_rounds(loss: Loss) -> bool:
    """One that asks for `counted` gets a round's drafts side by side, as [..., K, D]."""
    return "counted" in inspect.signature(loss).parameters


def evaluate(loss: Loss, logp: Log, logq: Log, counted: Array, label: Array | None = None) -> PerPosition:
    offered = {"counted": counted, "label": sampling.argmax(logp) if label is None else label}
    return loss(logp, logq, **{x: offered[x] for x in inspect.signature(loss).parameters if x in offered})


def require_value_per_position(loss: Loss, tokens: int, depth: int) -> None:
    """It is traced with its gradient, over so many tokens, and not run."""

    def values_of(logq: Log, logp: Log) -> PerPosition:
        return evaluate(loss, logp, logq, jnp.ones(logp.shape[:-1], bool))

    try:
        logs = jax.ShapeDtypeStruct((3, 5, *[depth] * sees_rounds(loss), tokens), jnp.float32)
        values = jax.eval_shape(values_of, logs, logs)
        is_array = hasattr(values, "shape")
        if not is_array or values.shape != logs.shape[:-1] or not jnp.issubdtype(values.dtype, jnp.floating):
            found = f"{values.dtype}{list(values.shape)}" if is_array else f"a {type(values).__name__}"
            raise SpecjaxError(
                f"train.loss gives {found} for log-probabilities of shape {list(logs.shape)}; "
                "make it give a float for each position, by reducing the last axis alone"
            )
        jax.eval_shape(jax.grad(lambda *both: values_of(*both).sum()), logs, logs)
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
    matrix: Float[Array, "V H"] | None  # None if `finish` is the whole output layer
    # All that follows the matmul in its model, such as a soft cap.
    finish: Callable[[Array], Array] = struct.field(pytree_node=False, default=lambda logits: logits)

    @property
    def width(self) -> int:
        return jax.eval_shape(self.finish, self.hidden).shape[-1] if self.matrix is None else len(self.matrix)

    def output_layer(self, ops: TrainingOperations) -> Callable[[Array], Array]:
        multiply = (lambda hidden: hidden) if self.matrix is None else ops.multiplier(self.matrix)
        return lambda hidden: self.finish(multiply(hidden))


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

    `ids` are the student's tokens among the target's, if they are not the first so many. A position's
    drafts are all guesses at one token, and so of different rounds: the target's logits serve them all.
    """
    of_teacher, depth, by_round = teacher.output_layer(ops), len(depth_weights), sees_rounds(loss)

    def score(matrix: Array, hidden: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        logits = replace(student, matrix=matrix).output_layer(ops)(hidden) / temperature
        wanted, mask = of_teacher(chunk[0]) / temperature, chunk[1]
        best, total = wanted.max(-1), jax.nn.logsumexp(wanted, -1, keepdims=True)
        wanted = wanted[..., : logits.shape[-1]] if ids is None else jnp.take(wanted, ids, -1, mode="clip")
        logp, logq = wanted - total, jax.nn.log_softmax(logits)
        agrees = jnp.where(logits == logits.max(-1, keepdims=True), wanted, -jnp.inf).max(-1) == best
        if by_round:
            return evaluate(loss, logp, logq, mask), acceptance(logp, logq), agrees
        each = jax.vmap(lambda draft: evaluate(loss, logp[:, :, 0], draft, mask), 2, 2)
        return each(logq), acceptance(logp, logq), agrees

    def shifted(drafts: Array, by: int) -> Array:
        """-1 moves each draft to the position at which its round began, and 1 moves it back."""
        if not by_round:
            return drafts
        return jnp.stack([jnp.roll(drafts[:, :, k], by * k, 1) for k in range(depth)], 2)

    wanted = shifted(teacher.hidden[:, :, None].repeat(depth if by_round else 1, 2), -1)
    widest, counted = max(wanted.shape[2] * teacher.width, depth * student.width), shifted(counted, -1)
    arguments = student.matrix, shifted(student.hidden, -1), (wanted, counted)
    sums, matrix, hidden = sum_in_chunks(score, arguments, counted, depth_weights, widest / ops.mesh.size)
    return sums, FactoredLogits(shifted(hidden, 1), matrix, student.finish)
