"""The log-probabilities of given tokens, with gradients. Only a chunk of the logits is held at a time."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Model, PyTree, Span
from specjax.kernels.cache import SLOT_BLOCK
from specjax.kernels.xla.backend import Backend
from specjax.models.config import ModelConfig
from specjax.models.model import LanguageModel
from specjax.models.network import Weights
from specjax.utils.errors import ContextError, SpecjaxError

CHUNK_LOGITS = 2**23  # on each device
NARROWEST_CHUNK = 1024  # tokens of the vocabulary. With fewer, adding up gradients would outweigh the matmul

Ids = Int[Array, "B N"]


def token_logprobs(
    model: Model, weights: PyTree, tokens: Int[ArrayLike, "B T"], temperature: ArrayLike
) -> Float32[Array, "B T-1"]:
    """A built-in model's `weights` have our names and the stored shapes. Any other's are its `params`."""
    tokens = _checked(model, tokens, temperature)
    if tokens.shape[1] == 1:
        return jnp.zeros((len(tokens), 0), jnp.float32)
    inputs, labels = tokens[:, :-1].clip(0), tokens[:, 1:]
    if isinstance(model, LanguageModel):
        form = replace(model.config, tied=model.is_tied), model.dtype.name, model.backend
        found = _by_vocabulary(*form, weights, inputs, labels, temperature)
    else:
        found = _by_position(model, weights, inputs, labels, temperature)
    is_defined = (labels < model.vocabulary) & ~_follows_padding(tokens)
    return jnp.where(labels < 0, 0, jnp.where(is_defined, found, jnp.nan))


def _follows_padding(tokens: Int[Array, "B T"]) -> Bool[Array, "B T-1"]:
    return (tokens[:, 1:] >= 0) & (jnp.cumsum(tokens[:, :-1] < 0, axis=1) > 0)


def _checked(model: Model, tokens: ArrayLike, temperature: ArrayLike) -> Array:
    """Values that are traced cannot be."""
    try:
        ids = jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError):
        raise SpecjaxError("tokens are not ids in rows of one length; pad the rows on the right") from None
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise SpecjaxError(f"tokens are {ids.dtype}{list(ids.shape)}; give ids of shape [rows, length]")
    if ids.shape[1] - 1 > model.context:
        raise ContextError(f"{ids.shape[1]:,} tokens are beyond the context of {model.context:,}; give fewer")
    if not isinstance(largest := ids.max(), jax.core.Tracer) and int(largest) >= model.vocabulary:
        raise SpecjaxError(f"tokens have the id {largest}; give ids below {model.vocabulary}")
    if not isinstance(is_misplaced := _follows_padding(ids).any(), jax.core.Tracer) and is_misplaced:
        raise SpecjaxError("a token follows a negative id, which is padding; pad the rows on the right")
    is_number = isinstance(temperature, int | float | np.number | np.ndarray | jax.Array) and not np.ndim(
        temperature
    )
    if not is_number or not (
        isinstance(temperature, jax.core.Tracer) or 0 < np.asarray(temperature) < math.inf
    ):
        raise SpecjaxError(f"temperature is {temperature!r:.80}; give a number above 0")
    return ids.astype(jnp.int32)


def _span(tokens: Ids) -> Span:
    start = jnp.zeros(len(tokens), jnp.int32)
    return Span(tokens, start, start + tokens.shape[1])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_vocabulary(
    config: ModelConfig,
    dtype: str,
    backend: Backend,
    weights: Weights,
    inputs: Ids,
    labels: Ids,
    temperature: Array,
) -> Float32[Array, "B N"]:
    """Each chunk has its own rows of the output layer, so their gradients need no adding up."""
    model, span = LanguageModel(config, dtype, backend.unpacked), _span(inputs)
    module, ops = model.module(model.padded(weights)), replace(backend.training, loops=backend.on_cpu)
    hidden = module(ops, [ops.sequences(span.positions, dtype)] * len(config.layers), span, remat=True)[0]
    matrix, ways = jnp.asarray(module.output_layer.matrix.weight), backend.mesh.shape["model"]
    wanted = labels.size * len(matrix) / (CHUNK_LOGITS * backend.mesh.size)
    chunks = math.ceil(min(wanted, len(matrix) / (NARROWEST_CHUNK * ways)))

    def dealt(x: Array) -> Array:
        """Like cards, so that each device has a share of each chunk."""
        x = jnp.pad(x, [(0, -len(x) % (chunks * ways))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, chunks, *x.shape[1:]).swapaxes(0, 1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, ids = chunk[0].astype(dtype), chunk[1] - 1
        logits = module.finished_logits(ops.multiplier(rows)(hidden)) / temperature
        logits = jnp.where((ids >= 0) & (ids < config.vocabulary), logits, -1e30)
        return jnp.where(ids == labels[..., None], logits, 0).sum(-1), jax.nn.logsumexp(logits, -1)

    chosen, totals = jax.lax.map(
        score, (dealt(matrix.astype(model.buffer_dtype)), dealt(jnp.arange(len(matrix)) + 1))
    )
    return chosen.sum(0) - jax.nn.logsumexp(totals, 0)


def _by_position(model: Model, params: PyTree, inputs: Ids, labels: Ids, temperature: ArrayLike) -> Array:
    """Of a user's model, only `unembed` is known."""
    rows, length = inputs.shape
    hidden = model.forward(params, model.init_cache(rows, length + -length % SLOT_BLOCK), _span(inputs))[0]

    @jax.checkpoint
    def score(position: tuple[Array, Array]) -> Array:
        logits = model.unembed(params, position[0][:, None], jnp.ones((rows, 1), bool))[
            :, 0, : model.vocabulary
        ]
        logprobs = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
        return jnp.take_along_axis(logprobs, position[1][:, None], 1, mode="clip")[:, 0]

    at_once = max(CHUNK_LOGITS // (rows * model.vocabulary), 1)
    return jax.lax.map(score, (hidden.swapaxes(0, 1), labels.T), batch_size=at_once).T
