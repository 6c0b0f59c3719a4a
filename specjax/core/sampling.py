"""From logits to a distribution, and from a distribution to a token. Target and draft share this code.

A distribution is float32 log-probabilities up to a constant, so `softmax` gives its probabilities. Leaving
the constant out keeps a long sum, whose rounding could depend on the batch, out of every draw.
Everything here is elementwise or a reduction: the vocabulary is never sorted, nor gathered from a mesh.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int, Key, Shaped


@struct.dataclass
class Settings:
    temperature: Float32[Array, " B"]
    top_k: Int[Array, " B"]
    top_p: Float32[Array, " B"]
    min_p: Float32[Array, " B"]
    repetition_penalty: Float32[Array, " B"]


def one_hot(tokens: Int[Array, "*batch"], vocabulary: int) -> Bool[Array, "*batch V"]:
    return tokens[..., None] == jnp.arange(vocabulary)


def certain(tokens: Int[Array, "*batch"], vocabulary: int) -> Float32[Array, "*batch V"]:
    """The distribution that always gives `tokens`."""
    return jnp.where(one_hot(tokens, vocabulary), jnp.float32(0), -jnp.inf)


def value_at(values: Shaped[Array, "*#batch V"], tokens: Int[Array, "*batch"]) -> Shaped[Array, "*batch"]:
    return jnp.where(one_hot(tokens, values.shape[-1]), values, 0).sum(-1)


def argmax(scores: Float[Array, "*batch V"]) -> Int[Array, "*batch"]:
    """As `jnp.argmax`, in two plain reductions, which vectorise and shard."""
    size = scores.shape[-1]
    best = scores == scores.max(-1, keepdims=True)
    return jnp.where(best, jnp.arange(size, dtype=jnp.int32), size - 1).min(-1)


def _keep_best(
    scores: Float32[Array, "B N V"], weights: Int[Array, "B N V"], needed: Float32[Array, "B #N"]
) -> Float32[Array, "B N V"]:
    """Keeps the fewest top scores whose weights reach `needed`, and any that tie with the last.

    Scores are at most 0, so their magnitudes order like their bits: the cut is found bit by bit.
    """
    depth = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def settle_bit(step: Array, cut: Array) -> Array:
        trial = cut | (jnp.int32(1 << 30) >> step).astype(jnp.int32)
        return jnp.where(jnp.where(depth < trial[..., None], weights, 0).sum(-1) < needed, trial, cut)

    cut = lax.fori_loop(0, 31, settle_bit, jnp.zeros(scores.shape[:-1], jnp.int32))
    return jnp.where(depth <= cut[..., None], scores, -jnp.inf)


def _as_integers(weights: Float32[Array, "B N V"]) -> Int[Array, "B N V"]:
    """Scales weights of at most 1 to a total of about 2^30. Integers add up alike in any order."""
    scale = jnp.float32(2**30 / weights.shape[-1])
    for _ in range(2):
        scale *= 2**30 / jnp.ceil(weights * scale).astype(jnp.int32).sum(-1, keepdims=True)
    return jnp.round(weights * scale).astype(jnp.int32)


def _if_any(rows: Bool[Array, " B"], change: Callable[[Array], Array], scores: Array) -> Array:
    """Changes the chosen rows, and costs nothing when there are none."""
    return lax.cond(rows.any(), lambda x: jnp.where(rows[:, None, None], change(x), x), lambda x: x, scores)


def distribution(
    logits: Float[Array, "B N V"], settings: Settings, seen: Bool[Array, "B V"], recent: Int[Array, "B #N R"]
) -> Float32[Array, "B N V"]:
    """Applies each row's settings in the order of `transformers`. Temperature 0 puts all mass on the argmax.

    The repetition penalty falls on the row's `seen` tokens and on each node's `recent` ones (-1 for none).
    """
    vocabulary = logits.shape[-1]
    sampled = settings.temperature > 0

    def penalise(x: Array) -> Array:
        penalty = settings.repetition_penalty[:, None, None]
        repeated = seen[:, None] | one_hot(recent, vocabulary).any(2)
        return jnp.where(repeated, x * jnp.where(x < 0, penalty, 1 / penalty), x)

    def top_k(x: Array) -> Array:
        return _keep_best(x, jnp.ones_like(x, jnp.int32), settings.top_k[:, None].astype(jnp.float32))

    def top_p(x: Array) -> Array:
        weights = _as_integers(jnp.exp(x))
        return _keep_best(x, weights, settings.top_p[:, None] * weights.sum(-1))

    def greedy(x: Array) -> Array:
        return certain(argmax(x), vocabulary)

    def filtered(x: Array) -> Array:
        x = (x - x.max(-1, keepdims=True)) * (1 / jnp.where(sampled, settings.temperature, 1))[:, None, None]
        x = _if_any(sampled & (settings.top_k > 0), top_k, x)
        x = _if_any(sampled & (settings.top_p < 1), top_p, x)
        x = jnp.where(x >= jnp.log(settings.min_p)[:, None, None], x, -jnp.inf)
        return _if_any(~sampled, greedy, x)

    scores = _if_any(settings.repetition_penalty != 1, penalise, logits.astype(jnp.float32))
    return lax.cond(sampled.any(), filtered, greedy, scores)


def _gumbel(key: Key[Array, ""], size: int) -> Float32[Array, " V"]:
    # All 32 bits go to the upper tail, where rare tokens are decided. `jax.random.gumbel` gives it 23.
    uniform = (jax.random.bits(key, (size,), jnp.uint32).astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


def noise(keys: Key[Array, "*batch"], size: int) -> Float32[Array, "*batch V"]:
    return jax.vmap(lambda key: _gumbel(key, size))(keys.reshape(-1)).reshape(*keys.shape, size)


def draw(logp: Float32[Array, "*batch V"], keys: Key[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Samples by the Gumbel-max trick, so the same key gives target and draft the same noise."""

    def with_noise(x: Array) -> Array:
        return argmax(x + noise(keys, x.shape[-1]))

    has_choice = (logp > -jnp.inf).sum(-1) > 1
    return lax.cond(has_choice.any(), with_noise, argmax, logp)
