"""From logits to a distribution, and from a distribution to a token. Target and draft share this code.

A distribution is float32 log-probabilities up to a constant, so `softmax` gives its probabilities. Leaving
the constant out keeps a long sum, whose rounding could depend on the batch, out of every draw.
Each device reduces its own part of the vocabulary, which is never gathered from a mesh.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int, Key, PyTree, Shaped

# That top-k and top-p settle in each pass over the vocabulary. It does not change the result. An accelerator
# pays for each pass, and a CPU for each sum in a pass.
DIGIT_BITS = {"cpu": 2, "default": 5}


@struct.dataclass
class SamplingArrays:
    """Those of each row's `SamplingParams` that every program applies."""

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


def by_device(values: Shaped[Array, "*batch V"], padding: float) -> Shaped[Array, "*batch devices part"]:
    """The vocabulary in the parts that a mesh would split it into. Work along `part` needs no collective."""
    devices = jax.typeof(values).sharding.mesh.shape.get("model", 1)
    missing = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % devices)]
    return jnp.pad(values, missing, constant_values=padding).reshape(*values.shape[:-1], devices, -1)


def unsplit(values: Shaped[Array, "B *rest"]) -> Shaped[Array, "B *rest"]:
    """Stops the target's split of the vocabulary from spreading to a draft that every device holds whole."""
    mesh = jax.typeof(values).sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes:
        return values
    return lax.with_sharding_constraint(
        values, NamedSharding(mesh, PartitionSpec(PartitionSpec.UNCONSTRAINED))
    )


def top(
    scores: Float[Array, "B *nodes V"], count: int
) -> tuple[Float[Array, "B *nodes K"], Int[Array, "B *nodes K"]]:
    """As `lax.top_k`. Each device offers its own best, and only those are gathered."""
    mesh = jax.typeof(scores).sharding.mesh
    if mesh.size <= 1:
        best, tokens = lax.top_k(scores, count)
        return best, tokens
    parts = by_device(scores, -jnp.inf)
    devices, size = parts.shape[-2:]
    rows = "data" if len(scores) % mesh.shape["data"] == 0 else None
    spec = PartitionSpec(rows, *[None] * (scores.ndim - 2), "model")
    # Left to the partitioner, `top_k` gathers every axis.
    own_best = jax.shard_map(
        lambda x: lax.top_k(x, min(count, size)), mesh=mesh, in_specs=spec, out_specs=spec
    )
    best, places = own_best(parts)
    tokens = (places + size * jnp.arange(devices)[:, None]).reshape(*scores.shape[:-1], -1)
    best, chosen = lax.top_k(best.reshape(tokens.shape), count)
    return best, jnp.take_along_axis(tokens, chosen, -1)


def _keep_best(
    scores: Float32[Array, "B N V"],
    weights: Int[Array, "B N V"],
    share: ArrayLike | None = None,
    count: ArrayLike | None = None,
) -> Float32[Array, "B N V"]:
    """Keeps the fewest top scores whose weights reach `count` or a `share` of all, and any ties.

    Scores are at most 0, so their magnitudes order like their bits, and the cut is found digit by digit.
    30 bits span the magnitudes from 2^-118 to 2^10. Any greater one has no probability in float32.
    """
    bits = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)
    depth = 2 * jnp.clip(bits - (9 << 23), 0, 2**30 - 1)  # even, so that the last middle lies between two
    searches = {chip: functools.partial(_cut, digit_bits=size) for chip, size in DIGIT_BITS.items()}
    cut = lax.platform_dependent(by_device(depth, 0), by_device(weights, 0), share, count, **searches)
    return jnp.where(depth < cut[..., None], scores, -jnp.inf)


@functools.partial(jax.jit, static_argnames="digit_bits", inline=True)  # so that it is traced once
def _cut(
    depth: Int[Array, "B N devices part"],
    weights: Int[Array, "B N devices part"],
    share: ArrayLike | None,
    count: ArrayLike | None,
    digit_bits: int,
) -> Int[Array, "B N"]:
    def settle_digit(_: Array, middle: Int[Array, "B N"]) -> Int[Array, "B N"]:
        """The lowest set bit of a range's middle is half its width, so one array names the range."""
        half = middle & -middle
        start, step = middle - half, half >> (digit_bits - 1)
        trials = (start + digit * step for digit in range(1, 2**digit_bits))
        below = [jnp.where(depth < trial[..., None, None], weights, 0) for trial in trials]
        *masses, total = _sums([*below, weights])
        needed = jnp.asarray(count if share is None else share * total)
        digit = sum((mass < needed).astype(jnp.int32) for mass in masses)
        return start + digit * step + (step >> 1)

    return lax.fori_loop(0, 30 // digit_bits, settle_digit, jnp.full(depth.shape[:2], 2**30, jnp.int32))


def _sums(terms: list[Int[Array, "B N devices part"]]) -> list[Int[Array, "B N"]]:
    """In one pass and one collective. A CPU is many times slower at separate sums."""
    sums = lax.reduce(terms, [jnp.int32(0)] * len(terms), lambda x, y: list(map(lax.add, x, y)), (3,))
    if terms[0].shape[2] == 1:
        return [each[..., 0] for each in sums]
    return list(jnp.stack(sums).sum(-1, dtype=jnp.int32))


def _as_integers(weights: Float32[Array, "B N V"]) -> Int[Array, "B N V"]:
    """Scales weights of at most 1 to a total of about 2^30. Integers add up alike in any order."""
    scale = jnp.float32(2**30 / weights.shape[-1])
    for _ in range(2):
        scale *= 2**30 / jnp.ceil(weights * scale).astype(jnp.int32).sum(-1, keepdims=True)
    return jnp.round(weights * scale).astype(jnp.int32)


def if_any(chosen: Bool[Array, "..."], then: Callable, otherwise: Callable, *operands: PyTree) -> PyTree:
    """As `lax.cond` on `chosen.any()`.

    The GPU's compiler gathers whatever a branch on a truth value gives. A branch on a count stays split.
    """
    return lax.switch(chosen.sum(dtype=jnp.int32), (otherwise, then), *operands)


def _in_rows(rows: Bool[Array, " B"], change: Callable[[Array], Array], scores: Array) -> Array:
    """Changes the chosen rows, and costs nothing when there are none."""
    return if_any(rows, lambda x: jnp.where(rows[:, None, None], change(x), x), lambda x: x, scores)


def distribution(
    logits: Float[Array, "B N V"],
    settings: SamplingArrays,
    seen: Bool[Array, "B V"],
    recent: Int[Array, "B #N R"],
) -> Float32[Array, "B N V"]:
    """Applies each row's settings in the order of `transformers`. Temperature 0 puts all mass on the argmax.

    The repetition penalty falls on the row's `seen` tokens and on each node's `recent` ones (-1 for none).
    """
    vocabulary = logits.shape[-1]
    sampled = settings.temperature > 0

    def penalise(x: Array) -> Array:
        penalty = settings.repetition_penalty[:, None, None]
        repeated = unsplit(seen)[:, None] | one_hot(recent, vocabulary).any(2)
        return jnp.where(repeated, x * jnp.where(x < 0, penalty, 1 / penalty), x)

    def top_k(x: Array) -> Array:
        return _keep_best(x, jnp.ones_like(x, jnp.int32), count=settings.top_k[:, None])

    def top_p(x: Array) -> Array:
        return _keep_best(x, _as_integers(jnp.exp(x)), share=settings.top_p[:, None])

    def greedy(x: Array) -> Array:
        return certain(argmax(x), vocabulary)

    def filtered(x: Array) -> Array:
        x = (x - x.max(-1, keepdims=True)) * (1 / jnp.where(sampled, settings.temperature, 1))[:, None, None]
        x = _in_rows(sampled & (settings.top_k > 0), top_k, x)
        x = _in_rows(sampled & (settings.top_p < 1), top_p, x)
        x = jnp.where(x >= jnp.log(settings.min_p)[:, None, None], x, -jnp.inf)
        return _in_rows(~sampled, greedy, x)

    scores = _in_rows(settings.repetition_penalty != 1, penalise, logits.astype(jnp.float32))
    return if_any(sampled, filtered, greedy, scores)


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
    return if_any(has_choice, with_noise, argmax, logp)
