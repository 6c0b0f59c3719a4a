"""The backbone of every block draft: Qwen3 layers over an anchor and masks, which also attend to keys and
values that are made from the target's features.

DSpark adds the Markov and confidence heads, and DFlash 2 the convolutions and the selector.
Attribute names follow their checkpoints.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import PyTree, Span
from specjax.drafters.block.config import BlockConfig
from specjax.drafters.vocabulary import ReducedNetwork
from specjax.kernels.operands import Rotation
from specjax.kernels.xla.operations import Operations
from specjax.models.layers.attention import Attention
from specjax.models.layers.blocks import Hidden
from specjax.models.layers.linear import AbstractWeight, Embedding, Linear, Sizes, project
from specjax.models.layers.mlp import Mlp
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at

Heads = Float32[Array, "B N heads D"]


class Sight(NamedTuple):
    """What a layer's slots attend to."""

    window: int  # of the context; 0 is all of it
    from_anchor: bool  # the window ends there, and not at each slot
    causal: bool  # within the block


# Decoding has a cache and one block for each row; training has whole sequences and many blocks.
Attend = Callable[
    [Operations, tuple[Heads, Heads, Heads], Rotation | None, PyTree, Span, Sight],
    tuple[Float[Array, "B N heads D"], PyTree],
]


class MarkovHead(nnx.Module):
    """A bias on the logits, of low rank, from the token before."""

    def __init__(self, sizes: Sizes) -> None:
        self.markov_w1 = Embedding(sizes, "vocabulary", "rank")
        self.markov_w2 = Linear(sizes, "draft_vocabulary", "rank")


class _Row(Linear):
    role = "vector"  # one output is not worth a kernel


class ConfidenceHead(nnx.Module):
    def __init__(self, config: BlockConfig, sizes: Sizes) -> None:
        self.proj, self.with_markov = _Row(sizes, "one", "evidence", True), config.confidence_with_markov

    def __call__(self, hidden: Float32[Array, "*rows H"], before: Float32[Array, "*#rows R"] | None) -> Array:
        """The logit of a draft's acceptance, if those before it are accepted. It never sees the draft."""
        weight, width = self.proj.weight.get_value()[0], hidden.shape[-1]
        logit = (hidden * weight[:width]).sum(-1, keepdims=True)
        if self.with_markov:
            logit = logit + (before * weight[width:]).sum(-1, keepdims=True)
        return self.proj.biased(logit)[..., 0]


class Convolution(nnx.Module):
    """Filters a sublayer's input and output along the block, with kernels that its input adjusts."""

    def __init__(self, config: BlockConfig, sizes: Sizes) -> None:
        self.base_kernel: nnx.Param = nnx.Param(AbstractWeight(("sides", "lags", "hidden")))
        self.kernel_projection = Linear(sizes, "kernels", "hidden")
        self.lags, self.group = config.conv_kernel_size, config.conv_group_size

    def kernels(self, ops: Operations, x: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "2 B N lags H"]:
        changes = project(ops, x, live, self.kernel_projection)[0].reshape(*x.shape[:2], 2, self.lags, -1)
        return jnp.moveaxis(self.base_kernel.get_value() + changes.repeat(self.group, -1), 2, 0)


def filtered(x: Hidden, kernel: Float32[Array, "B N lags H"]) -> Hidden:
    """Each row is one block, with zeros before it."""
    lagged = [jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, : x.shape[1]] for lag in range(kernel.shape[2])]
    return (jnp.stack(lagged, 2) * kernel).sum(2)


class Selector(nnx.Module):
    """Scores a slot's best few tokens again, by how each follows the token before."""

    def __init__(self, sizes: Sizes) -> None:
        self.predecessor_codebook: nnx.Param = nnx.Param(AbstractWeight(("vocabulary", "rank"), "table"))
        self.successor_codebook: nnx.Param = nnx.Param(AbstractWeight(("vocabulary", "rank"), "table"))
        self.hidden_projection = Linear(sizes, "rank", "hidden")

    def __call__(
        self,
        ops: Operations,
        projected: Float32[Array, "B 1 R"],
        before: Int[Array, "B K"],
        candidates: Int[Array, "B C"],
    ) -> Float32[Array, "B K C"]:
        rank = projected.shape[-1]
        queries = ops.embed(self.predecessor_codebook.get_value(), before, rank) * projected
        keys = ops.embed(self.successor_codebook.get_value(), candidates, rank)
        return (queries[:, :, None] * keys[:, None]).sum(-1)


class Layer(nnx.Module):
    def __init__(self, config: BlockConfig, index: int, sizes: Sizes) -> None:
        layer, convolves = config.layers[index], bool(config.conv_kernel_size)
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        self.self_attn, self.mlp = Attention(config, layer, sizes), Mlp(config, layer, sizes)
        self.attention_conv = Convolution(config, sizes) if convolves else None
        self.mlp_conv = Convolution(config, sizes) if convolves else None
        self.sight = Sight(layer.window, config.layout == "speculators", config.causal[index])
        self.head_dim = config.head_dim

    def heads(self, ops: Operations, x: Hidden, live: Bool[Array, "B N"], names: str) -> tuple[Heads, ...]:
        """Those of the queries, keys and values that are named, before their rotation."""
        projected = project(ops, x, live, *(getattr(self.self_attn, f"{name}_proj") for name in names))
        split = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in projected)
        return tuple(
            y if name == "v" else getattr(self.self_attn, f"{name}_norm")(ops, y)
            for name, y in zip(names, split, strict=True)
        )

    @functools.partial(jax.jit, static_argnums=(1, 2))  # so that like layers are traced once between them
    def __call__(
        self,
        ops: Operations,
        attend: Attend,
        x: Hidden,
        context: PyTree,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Hidden, PyTree]:
        def attention(residual: Hidden, y: Hidden) -> Hidden:
            nonlocal context
            q, k, v = self.heads(ops, y, span.live, "qkv")
            mixed, context = attend(ops, (q, k, v), rotation, context, span, self.sight)
            return self.self_attn.o_proj.add_to(ops, residual, mixed.reshape(*x.shape[:2], -1), span.live)

        for norm, convolution, add in (
            (self.input_layernorm, self.attention_conv, attention),
            (self.post_attention_layernorm, self.mlp_conv, lambda old, y: self.mlp(ops, old, y, span.live)),
        ):
            normed = norm(ops, x)
            if convolution is None:
                x = add(x, normed)
            else:
                before, after = convolution.kernels(ops, normed, span.live)
                x += filtered(add(jnp.zeros_like(x), filtered(normed, before)), after)
        return x, context


class Backbone(nnx.Module):
    def __init__(self, config: BlockConfig, sizes: Sizes) -> None:
        self.embed_tokens = Embedding(sizes, "vocabulary", "hidden")
        self.fc, self.hidden_norm = Linear(sizes, "hidden", "features"), Norm(config)
        self.layers = nnx.List([Layer(config, index, sizes) for index in range(len(config.layers))])
        self.norm, self.lm_head = Norm(config), Linear(sizes, "draft_vocabulary", "hidden")
        self.markov_head = MarkovHead(sizes) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config, sizes) if config.has_confidence else None
        self.candidate_selector = Selector(sizes) if config.selector_rank else None
        self.config = config

    def rotation(self, span: Span) -> Rotation | None:
        return rotation_at(self.config.layers[0].frequencies, span)

    def context(
        self, ops: Operations, features: Float32[Array, "B N F"], live: Bool[Array, "B N"]
    ) -> list[tuple[Heads, ...]]:
        """Each layer's keys and values for tokens that the target has read."""
        fused = self.hidden_norm(ops, project(ops, features, live, self.fc)[0])
        return [layer.heads(ops, fused, live, "kv") for layer in self.layers]

    def block_of(self, anchors: Int[Array, "*rows"]) -> Int[Array, "*rows size"]:
        return jnp.where(jnp.arange(self.config.size) == 0, anchors[..., None], self.config.mask_token)

    def __call__(
        self, ops: Operations, attend: Attend, contexts: Sequence[PyTree], span: Span, remat: bool = False
    ) -> tuple[Hidden, list[PyTree]]:
        """What `lm_head` takes, at every slot."""
        x = self.embed_tokens.rows(ops, span.tokens) * self.config.input_scale
        apply = jax.checkpoint(Layer.__call__, static_argnums=(1, 2)) if remat else Layer.__call__
        rotation, updated = self.rotation(span), []
        for layer, context in zip(self.layers, contexts, strict=True):
            x, context = apply(layer, ops, attend, x, context, span, rotation)
            updated.append(context)
        return self.norm(ops, x), updated

    def finished_logits(self, logits: Float32[Array, "*rows D"]) -> Float32[Array, "*rows D"]:
        logits, cap = logits * self.config.output_scale, self.config.output_cap
        return cap * jnp.tanh(logits / cap) if cap else logits


class BlockModel(ReducedNetwork[Backbone]):
    config: BlockConfig

    def _build(self, sizes: Sizes) -> Backbone:
        return Backbone(self.config, sizes)

    def init_cache(self, rows: int, capacity: int) -> list[PyTree]:
        """Never a ring, so that every prefix of a text stays in it."""
        dim = self.config.head_dim
        empty = self.backend.init_cache(rows, self._sizes["kv_heads"] // dim, capacity, dim, self.dtype)
        return [empty] * len(self.config.layers)
