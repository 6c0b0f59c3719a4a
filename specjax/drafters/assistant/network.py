"""An assistant's layers and output. Attribute names follow transformers' checkpoints."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32

from specjax.core.protocols import PyTree, Span
from specjax.drafters.assistant.config import AssistantConfig
from specjax.kernels.xla.backend import Backend
from specjax.kernels.xla.operations import Operations
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.layers.blocks import Hidden, SandwichBlock
from specjax.models.layers.linear import AbstractWeight, Embedding, FullLinear, Linear, Sizes, project
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at
from specjax.models.network import Network, WeightFormat
from specjax.utils.errors import SpecjaxError

ORDERING = "masked_embedding.token_ordering"


class Clusters(nnx.Module):
    """Scores only the tokens of the likeliest clusters. The others get the lowest score less 1."""

    def __init__(self, config: AssistantConfig, sizes: Sizes) -> None:
        self.centroids = FullLinear(sizes, "clusters", "hidden")
        self.token_ordering: nnx.Param = nnx.Param(AbstractWeight(("ordering",)))  # float32 holds any id
        self.top = config.top_clusters

    def __call__(
        self, ops: Operations, hidden: Hidden, live: Bool[Array, "B N"], table: Embedding
    ) -> Float32[Array, "B N V"]:
        ordering, nodes = self.token_ordering.get_value(), hidden.shape[:2]
        chosen = jax.lax.top_k(project(ops, hidden, live, self.centroids)[0], self.top)[1]
        ids = ordering.reshape(self.centroids.outputs, -1)[chosen].astype(jnp.int32).reshape(*nodes, -1)
        rows = table.rows(ops, ids.reshape(len(ids), -1)).reshape(*ids.shape, -1)
        scores = (rows * hidden[:, :, None]).sum(-1)

        def spread(ids: Array, scores: Array) -> Array:
            return jnp.full(len(ordering), scores.min() - 1).at[ids].set(scores, unique_indices=True)

        return jax.vmap(jax.vmap(spread))(ids, scores)


class Assistant(nnx.Module):
    def __init__(self, config: AssistantConfig, sizes: Sizes) -> None:
        self.pre_projection = Linear(sizes, "hidden", "pair")
        self.layers = nnx.List([SandwichBlock(config, layer, sizes) for layer in config.layers])
        self.norm, self.post_projection = Norm(config), Linear(sizes, "target", "hidden")
        self.masked_embedding = Clusters(config, sizes) if config.clusters else None
        self.lm_head = (Embedding if config.clusters else Linear)(sizes, "vocabulary", "hidden")
        self.config = config

    def __call__(
        self, ops: Operations, pair: Float32[Array, "B N pair"], caches: Sequence[PyTree], span: Span
    ) -> tuple[Float32[Array, "B N V"], Float32[Array, "B N T"]]:
        """From a token's embedding beside the state that chose it, to logits and the next state."""
        x = project(ops, pair, span.live, self.pre_projection)[0]
        for layer, block in zip(self.config.layers, self.layers, strict=True):
            assert layer.keys_from is not None
            x = block(ops, x, caches[layer.keys_from], span, rotation_at(layer.frequencies, span))[0]
        x = self.norm(ops, x)
        state = project(ops, x, span.live, self.post_projection)[0]
        if self.masked_embedding is not None and isinstance(self.lm_head, Embedding):
            return self.masked_embedding(ops, x, span.live, self.lm_head), state
        return project(ops, x, span.live, self.lm_head)[0], state


class AssistantModel(Network[Assistant]):
    """Always split like the target, whose caches it reads. Its own embedding is only an output layer."""

    config: AssistantConfig

    def __init__(
        self, config: AssistantConfig, dtype: str, backend: Backend, split: bool, weight_format: WeightFormat
    ) -> None:
        super().__init__(config, dtype, backend, True, weight_format)

    def _build(self, sizes: Sizes) -> Assistant:
        return Assistant(self.config, sizes)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().stored_shapes()
        shapes[EMBEDDING] = shapes.pop(OUTPUT) if self.config.tied else shapes[OUTPUT]
        return shapes

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        if self.config.clusters and not np.array_equal(np.sort(read(ORDERING)), np.arange(self.vocabulary)):
            raise SpecjaxError(f"{ORDERING} does not have each token once; fetch the weights again")
        super().load_weights(lambda name: read(EMBEDDING if name == OUTPUT and self.config.tied else name))
