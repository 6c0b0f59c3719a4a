"""A decoder's layer, in Llama's arrangement and in Gemma's.

Each is jitted, so that like layers are traced once between them.
"""

import functools

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float32

from specjax.core.protocols import PyTree, Span
from specjax.kernels.operands import Rotation, unstacked
from specjax.kernels.xla.operations import Operations
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.attention import Attention
from specjax.models.layers.delta import DeltaNet
from specjax.models.layers.linear import FullLinear, Linear, Sizes, project, scaled, vector
from specjax.models.layers.mlp import Chosen, Experts, Mlp, SparseMlp
from specjax.models.layers.norm import Norm

Hidden = Float32[Array, "B N H"]


class Block(nnx.Module):
    """Attention or a recurrence, and then an MLP or experts. A norm comes before each."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes) -> None:
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        if layer.is_recurrent:
            self.linear_attn = DeltaNet(config, sizes)
        else:
            self.self_attn = Attention(config, layer, sizes)
        self.mlp = (SparseMlp if layer.is_sparse else Mlp)(config, layer, sizes)
        self.is_recurrent, self.scale = layer.is_recurrent, config.residual_scale

    @functools.partial(jax.jit, static_argnums=1)
    def __call__(
        self, ops: Operations, x: Hidden, cache: PyTree, span: Span, rotation: Rotation | None
    ) -> tuple[Hidden, PyTree, Chosen | None]:
        """Gives its output, its cache, and any experts that each node chose."""
        mixer = self.linear_attn if self.is_recurrent else self.self_attn
        adds = self.scale == 1  # then a sublayer's last matmul adds to x itself
        normed = self.input_layernorm(ops, x, mixer.q_proj)
        y, cache = mixer(ops, x if adds else None, normed, cache, span, rotation)
        x = y if adds else x + scaled(ops, y, self.scale)
        if isinstance(self.mlp, SparseMlp):
            y, chosen = self.mlp(ops, self.post_attention_layernorm(ops, x), span.live_outputs)
            return x + scaled(ops, y, self.scale), cache, chosen
        normed = self.post_attention_layernorm(ops, x, self.mlp.up_proj)
        y = self.mlp(ops, x if adds else None, normed, span.live_outputs)
        return y if adds else x + scaled(ops, y, self.scale), cache, None


class _Router(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.proj, self.epsilon = FullLinear(sizes, "routes", "hidden"), config.epsilon
        self.scale, self.per_expert_scale = vector("hidden"), vector("routes")

    def __call__(self, ops: Operations, x: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "B N E"]:
        normed = ops.normalise(x, unstacked(self.scale.get_value()) * x.shape[2] ** -0.5, None, self.epsilon)
        return project(ops, normed, live, self.proj)[0]


class SandwichBlock(nnx.Module):
    """A norm also follows each sublayer. Any experts work beside the MLP."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes) -> None:
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = Norm(config), Norm(config)
        self.self_attn, self.mlp = Attention(config, layer, sizes), Mlp(config, layer, sizes)
        self.is_sparse = layer.is_sparse
        if layer.is_sparse:
            self.router, self.experts = _Router(config, sizes), Experts(config, sizes)
            self.post_feedforward_layernorm_1 = Norm(config)
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = Norm(config), Norm(config)
        if config.per_layer_input:
            self.per_layer_input_gate = Linear(sizes, "per_layer", "hidden")
            self.per_layer_projection = Linear(sizes, "hidden", "per_layer")
            self.post_per_layer_input_norm = Norm(config)
        self.layer_scalar = vector("one") if config.layer_scalar else None

    @functools.partial(jax.jit, static_argnums=1)
    def __call__(
        self,
        ops: Operations,
        x: Hidden,
        cache: PyTree,
        span: Span,
        rotation: Rotation | None,
        own_input: Float32[Array, "B N P"] | None = None,
    ) -> tuple[Hidden, PyTree, Chosen | None]:
        normed = self.input_layernorm(ops, x, self.self_attn.q_proj)
        y, cache = self.self_attn(ops, None, normed, cache, span, rotation)
        x, live, chosen = x + self.post_attention_layernorm(ops, y), span.live_outputs, None
        y = self.mlp(ops, None, self.pre_feedforward_layernorm(ops, x, self.mlp.up_proj), live)
        if self.is_sparse:
            logits, gains = self.router(ops, x, live), unstacked(self.router.per_expert_scale.get_value())
            mixed, chosen = self.experts(ops, self.pre_feedforward_layernorm_2(ops, x), logits, live, gains)
            y = self.post_feedforward_layernorm_1(ops, y) + self.post_feedforward_layernorm_2(ops, mixed)
        x += self.post_feedforward_layernorm(ops, y)
        if own_input is not None:
            y = ops.activate(
                self.mlp.activation, project(ops, x, live, self.per_layer_input_gate)[0], own_input
            )
            x += self.post_per_layer_input_norm(ops, project(ops, y, live, self.per_layer_projection)[0])
        if self.layer_scalar is not None:
            x = ops.activate("identity", x, unstacked(self.layer_scalar.get_value()))
        return x, cache, chosen
