"""DFlash or DSpark as the student. It drafts many blocks over each packed sequence, one at each anchor."""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.api.loading import Setup
from specjax.core import sampling
from specjax.core.protocols import PyTree, Span
from specjax.core.trees import pick
from specjax.distill import losses
from specjax.distill.batches import PackedBatch
from specjax.distill.config import DistillConfig
from specjax.distill.losses import FactoredLogits, Sums
from specjax.distill.students.base import Arrays, CardHeader, FeatureStudent, Prediction, require_fit
from specjax.distill.teacher import TeacherPass
from specjax.drafters.block.config import BlockConfig, new_config, spread_taps
from specjax.drafters.block.network import Heads, Sight
from specjax.kernels.operands import Rotation
from specjax.kernels.xla.operations import Operations, matmul, rotate
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

SIZES = {"dflash": 16, "dspark": 7}  # as published, like the two below
TAPS, MARKOV_RANK = 5, 256
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
CHUNK_SCORES = 2**26  # of attention, on each device


@struct.dataclass
class BlockLogits(FactoredLogits):
    """`hidden` is [B, A, K, H], for K drafts from each of A anchors."""

    matrix: Float[Array, "D H"]  # not trained
    before: Float32[Array, "B A K R"] | None = None  # the Markov head's embedding of the token before
    markov: Float[Array, "D R"] | None = None
    confidence: Float32[Array, "B A K"] | None = None  # logits


class BlockStudent(FeatureStudent):
    config: BlockConfig
    tables = (MARKOV_IN, MARKOV_OUT, "confidence_head.proj.weight")
    # XLA's own GPU matmuls take in the transposes around attention, and then cannot tile a block of 7.
    compiler_options = MappingProxyType({"xla_gpu_enable_triton_gemm": False})

    def __init__(self, options: DistillConfig, setup: Setup) -> None:
        self.is_new = options.student in SIZES
        taken = ("block.",) if self.is_new else ("block.anchors", "block.decay")
        options.require_keys_for("a block draft" + " that has its shape already" * (not self.is_new), *taken)
        super().__init__(options, setup, _new(options, setup) if self.is_new else setup.draft.raw)
        if self.config.selector_rank:
            cause = f"{options.student!r} is a DFlash 2, which cannot be trained"
            raise SpecjaxError(f"{cause}; give dflash or dspark")
        self.taps, self.depth = self.config.taps, self.config.drafts
        name = "DSpark" if self.config.markov_rank else "DFlash"
        library = "speculators" if self.config.layout == "speculators" else "transformers"
        self.card = CardHeader(f"A {name} draft", library, (name.lower(),))

    @property
    def borrowed(self) -> tuple[str, ...]:
        """Only DeepSpec stores what is the target's."""
        if self.config.layout == "DeepSpec":
            return ()
        return (EMBEDDING,) if "d2t" in self.layout else (EMBEDDING, OUTPUT)

    @property
    def depth_weights(self) -> Float32[Array, " K"]:
        decay, train = self.options.block.decay, self.options.train
        if not decay and (train.decay is not None or losses.sees_rounds(train.loss)):
            return super().depth_weights
        return jnp.exp(
            -jnp.arange(self.depth) / (decay or np.interp(self.config.size, (8, 10, 16), (4, 5, 7)))
        )

    def _drawn(self, name: str, scale: Float[np.ndarray, " F"]) -> np.ndarray:
        """The text reaches a block only through attention, so each head starts by favouring what is near.

        Queries and keys get one bias, in RoPE's fastest channels, and it lines up less as they lie apart.
        """
        shape, dim = self.layout[name].shape, self.config.head_dim
        if re.search("[qk]_proj.bias", name):
            return 3.0 * (np.arange(shape[0]) % dim < 3 * dim / 16)
        if re.search("[qk]_norm", name):
            return np.full(shape, 1.3 * (64 / dim) ** 0.25)
        if re.search("bias|o_proj|down_proj|markov_w2|confidence", name):
            return np.zeros(shape)
        if len(shape) == 1:
            return np.ones(shape)
        return self._random(name) * (shape[1] ** 0.5 if name == MARKOV_IN else 1)

    def completed(self, batch: PackedBatch, seeds: Sequence[Sequence[int]]) -> PackedBatch:
        return anchored(batch, min(self.options.block.anchors, batch.tokens.shape[1]), seeds)

    def predict(self, weights: Weights, batch: PackedBatch, teacher: TeacherPass) -> Prediction:
        """The Markov and confidence heads get the sequence's own token before each draft."""
        module, ops, size = self.module(weights), self.ops, self.config.size
        places, counted = drafted_places(batch, self.depth)
        rotation, dtype = module.rotation(batch.span), ops.sequences(batch.positions, self.dtype).dtype
        contexts = [
            AnchoredContext(rotate(k, rotation).astype(dtype), v.astype(dtype), places[..., 0])
            for k, v in module.context(ops, teacher.features, batch.span.live)
        ]
        tokens, start = _at(batch.tokens, places), pick(batch.positions, places[..., 0]).ravel()
        span = Span(module.block_of(tokens[..., 0].ravel()), start, jnp.full_like(start, size))
        hidden = module(ops, attend, contexts, span, self.options.train.remat)[0]
        hidden = hidden[:, size - self.depth :].reshape(*places.shape, -1)
        before = markov = confidence = None
        if module.markov_head is not None:
            before, markov = weights[MARKOV_IN][tokens], weights[MARKOV_OUT].astype(self.dtype)
        if module.confidence_head is not None:
            confidence = module.confidence_head(hidden, before)
        matrix, finish = weights[OUTPUT].astype(self.dtype), self.model.module({}).finished_logits
        return BlockLogits(hidden, matrix, finish, before, markov, confidence), counted

    def compare(
        self, own: BlockLogits, counted: Array, teacher: FactoredLogits, batch: PackedBatch, frozen: Weights
    ) -> tuple[Sums, BlockLogits]:
        """The teacher has only the student's tokens, so that its logits cost no more.

        Where the label is a token that the student lacks, only the confidence learns: that the draft fails.
        """
        ops, train, labels = self.ops, self.options.train, batch.labels
        if (ids := self.token_ids(frozen)) is not None:
            teacher = replace(teacher, matrix=jnp.asarray(teacher.matrix)[ids])
            labels = jnp.full(self.config.vocabulary, -1).at[ids].set(jnp.arange(len(ids)))[labels]
        of_teacher, of_student = teacher.output_layer(ops), own.output_layer(ops)

        def score(markov: Array | None, inputs: PyTree, chunk: PyTree) -> tuple[Array, Array, Array]:
            places, mask = chunk
            (hidden, before, confidence), label = inputs, _at(labels, places)
            logits = of_student(hidden) + (0 if markov is None else ops.multiplier(markov)(before))
            wanted = of_teacher(_at(teacher.hidden, places))
            logp, logq = (jax.nn.log_softmax(x / train.temperature) for x in (wanted, logits))
            loss = losses.evaluate(train.loss, logp, logq, mask & (label >= 0), label)
            loss, alpha = (jnp.where(label >= 0, x, 0) for x in (loss, losses.acceptance(logp, logq)))
            if confidence is not None:
                loss += optax.sigmoid_binary_cross_entropy(confidence, jax.lax.stop_gradient(alpha))
            return loss, alpha, (label >= 0) & (sampling.argmax(logq) == sampling.argmax(logp))

        arguments = (
            own.markov,
            (own.hidden, own.before, own.confidence),
            (drafted_places(batch, self.depth)[0], counted),
        )
        sums, markov, (hidden, before, confidence) = losses.sum_in_chunks(
            score, arguments, counted, self.depth_weights, self.depth * len(own.matrix) / ops.mesh.size
        )
        return sums, BlockLogits(hidden, jnp.zeros_like(own.matrix), own.finish, before, markov, confidence)

    def published(self, weights: Arrays) -> Arrays:
        return super().published({name: x for name, x in weights.items() if name not in self.borrowed})


def _new(config: DistillConfig, setup: Setup) -> Json:
    options, kind, target = config.block, str(config.student), setup.target.config
    layers = len(target.layers)
    taps = options.taps or sorted({min(tap, layers - 1) for tap in spread_taps(max(layers, 4), TAPS)})
    require_fit("block", target, taps, options.kv_heads)
    # The last id is padding or the rarest token, and its embedding only has to differ from the anchors'.
    mask_token = target.vocabulary - 1 if options.mask_token is None else options.mask_token
    if mask_token >= target.vocabulary:
        raise SpecjaxError(f"block.mask_token is {mask_token}; give an id below {target.vocabulary:,}")
    if options.markov_rank and kind != "dspark":
        raise SpecjaxError("block.markov_rank is set, and DFlash has no Markov head; set student to dspark")
    return new_config(
        setup.target,
        taps=list(taps),
        layers=options.layers,
        mlp=options.mlp or target.mlp,
        kv_heads=options.kv_heads,
        size=options.size or SIZES[kind],
        mask_token=mask_token,
        vocabulary=min(options.vocabulary or target.vocabulary, target.vocabulary),
        markov_rank=(options.markov_rank or MARKOV_RANK) if kind == "dspark" else 0,
    )


def anchored(batch: PackedBatch, count: int, seeds: Sequence[Sequence[int]]) -> PackedBatch:
    """With up to `count` anchors in each row, drawn evenly from the places that an answer's token follows."""
    anchors: PyTree = np.full((len(batch.tokens), count), -1, np.int32)
    for row, trained, seed in zip(anchors, batch.trained, seeds, strict=True):
        drawn = np.random.RandomState(seed).permutation(np.flatnonzero(trained))[:count]
        row[: len(drawn)] = np.sort(drawn)
    return replace(batch, anchors=anchors)


def drafted_places(batch: PackedBatch, depth: int) -> tuple[Int[Array, "B A K"], Bool[Array, "B A K"]]:
    """The place in its row that each draft follows, and whether that is in its anchor's answer."""
    anchors = jnp.asarray(batch.anchors)[..., None]
    places = anchors.clip(0) + jnp.arange(depth)
    positions = _at(batch.positions, places)
    is_same_sequence = positions == positions[..., :1] + jnp.arange(depth)
    return places, (anchors >= 0) & is_same_sequence & _at(batch.trained, places)


def _at(values: Array, places: Int[Array, "B A K"]) -> Array:
    return pick(values, places.reshape(len(places), -1)).reshape(*places.shape, *values.shape[2:])


class AnchoredContext(NamedTuple):
    """Takes the place of a layer's KV cache."""

    keys: Float[Array, "B N kv_heads D"]  # rotated
    values: Float[Array, "B N kv_heads D"]
    anchors: Int[Array, "B A"]


def attend(
    ops: Operations,
    heads: tuple[Heads, Heads, Heads],
    rotation: Rotation | None,
    context: AnchoredContext,
    span: Span,
    sight: Sight,
) -> tuple[Heads, AnchoredContext]:
    """The span has a row for each anchor. A block sees its own sequence before its anchor, and itself.

    Scores exist for a few anchors at a time, and are computed again for the gradient.
    """
    (rows, length, kv_heads, dim), size = context.keys.shape, span.tokens.shape[1]
    slot, dtype = jnp.arange(size), context.keys.dtype
    within = (slot <= slot[:, None]) | (not sight.causal)

    def one_block(each: tuple[Array, ...]) -> Float32[Array, "B size kv_heads G D"]:
        q, k, v, anchor, position = each
        age = anchor[:, None, None] - jnp.arange(length)
        seen = (age > 0) & (age <= position[:, None, None])
        if sight.window:
            seen &= age <= sight.window if sight.from_anchor else age + slot[:, None] < sight.window
        far = jnp.where(seen[:, None, :, None], matmul("bnhgd,bshd->bhngs", q, context.keys), -1e30)
        near = jnp.where(within[:, None], matmul("bnhgd,bshd->bhngs", q, k.astype(dtype)), -1e30)
        peak = jax.lax.stop_gradient(jnp.maximum(*(x.max(-1, keepdims=True) for x in (far, near))))
        far, near = jnp.exp(far - peak), jnp.exp(near - peak)
        mixed = matmul("bhngs,bshd->bhngd", far, context.values)
        mixed += matmul("bhngs,bshd->bhngd", near, v.astype(dtype))
        return (mixed / (far.sum(-1, keepdims=True) + near.sum(-1, keepdims=True))).swapaxes(1, 2)

    q, k, v = heads
    queries = rotate(q, rotation).reshape(len(q), size, kv_heads, -1, dim) * dim**-0.5
    fields = queries, rotate(k, rotation), v, context.anchors.ravel(), span.start
    blocks = tuple(x.reshape(rows, -1, *x.shape[1:]).swapaxes(0, 1) for x in fields)
    at_once = max(CHUNK_SCORES * ops.mesh.size // (rows * size * q.shape[2] * length), 1)
    if at_once >= len(blocks[0]):
        mixed = jax.vmap(one_block)(blocks)
    else:
        mixed = jax.lax.map(jax.checkpoint(one_block), blocks, batch_size=at_once)
    return mixed.swapaxes(0, 1).reshape(q.shape), context
