"""A transformer as the loop sees it: pure functions of a flat dict of weights, which may be stacked."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import LayerCache, Metrics, Model, PyTree, Span
from specjax.kernels.cache import Recurrent
from specjax.kernels.operands import InStack
from specjax.kernels.xla.backend import Backend
from specjax.models.config import EMBEDDING, OUTPUT, ModelConfig
from specjax.models.layers.linear import Sizes, project
from specjax.models.network import AS_STORED, Network, WeightFormat, Weights
from specjax.models.stacks import Stacks
from specjax.models.transformer import Transformer


@struct.dataclass
class Routing(LayerCache):
    """Follows the layers' caches, in a model with experts."""

    experts_read: Float32[Array, " B"]  # by the last pass


def has_output(read: Callable[[str], np.ndarray]) -> bool:
    """Is there an output layer apart from the embedding? If so, it overrules a config that ties them."""
    try:
        read(OUTPUT)
    except KeyError:
        return False
    return True


def _repeated(cache: PyTree, layers: int) -> PyTree:
    return jax.tree.map(lambda x: x[:, None].repeat(layers, 1), cache)


class LanguageModel(Network[Transformer], Model):
    takes_trees = True

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        backend: Backend,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        # An output layer that is cut cannot be the embedding too.
        self._copies_output = config.tied and weight_format.vocabulary is not None
        config = replace(config, tied=config.tied and not self._copies_output)
        super().__init__(config, dtype, backend, split, weight_format)
        self.context, self.layers = config.context, len(config.layers)

    @property
    def is_tied(self) -> bool:
        """In the checkpoint."""
        return self.config.tied or self._copies_output

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().stored_shapes()
        whole = {} if self.is_tied else {OUTPUT: shapes[EMBEDDING]}
        return {name: shape for name, shape in shapes.items() if name != OUTPUT} | whole

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        if self.is_tied and has_output(read):
            self._copies_output = False
            self._lay_out(replace(self.config, tied=False))
        super().load_weights(lambda name: read(EMBEDDING if name == OUTPUT and self.is_tied else name))

    def with_weights(self, new: Mapping[str, Any]) -> Self:
        is_copied = self._copies_output and EMBEDDING in new
        return super().with_weights({**new, OUTPUT: new[EMBEDDING]} if is_copied else new)

    def _plain_step(self) -> object:
        """Only ever traced, to learn the shapes at which kernels are checked."""
        params = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.params)
        one = jnp.ones(self.mesh.shape["data"], jnp.int32)
        span = Span(one[:, None], one, one)
        hidden, *_ = self.forward(params, self.init_cache(len(one), 1024), span)
        return self.unembed(params, hidden, span.live)

    def _build(self, sizes: Sizes) -> Transformer:
        return Transformer(self.config, sizes)

    @property
    def _stacks(self) -> Stacks:
        schemes: list[tuple] = [(layer,) for layer in self.config.layers]
        for name, place in self._places.items():
            if name.startswith("layers."):
                schemes[int(name.split(".")[1])] += (place.scheme,)
        return Stacks.of(schemes)

    def _stacked_names(self) -> dict[str, list[str]]:
        if not self.backend.stacks_layers:
            return {}
        return {
            f"stacks.{stack}.{part}": [f"layers.{layer}.{part}" for layer in members]
            for stack, members in enumerate(self._stacks.members)
            for name in self._described
            if (part := name.removeprefix(f"layers.{members[0]}.")) != name
        }

    @property
    def is_sparse(self) -> bool:
        return any(layer.is_sparse for layer in self.config.layers)

    def init_cache(self, rows: int, capacity: int) -> list[PyTree]:
        """One for each layer, or for each stack of like layers if the backend stacks them."""
        caches: list[PyTree] = super().init_cache(rows, capacity)
        if self.stacked:
            caches = [_repeated(caches[members[0]], len(members)) for members in self._stacks.members]
        return [*caches, Routing(jnp.zeros(rows, jnp.float32))] if self.is_sparse else caches

    def layer_caches(self, cache: list[PyTree]) -> list[PyTree]:
        """Each layer's, as the backend's `attend` takes it."""
        if not self.stacked:
            return cache
        return [InStack(cache[stack], index) for stack, index in self._stacks.places]

    def forward(
        self, params: Weights, cache: list[PyTree], span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[PyTree]]:
        caches, stacks = cache[: len(cache) - self.is_sparse], self._stacks if self.stacked else None
        done = self.module(params).run(self.backend, caches, span, taps, stacks=stacks)
        if done.chosen is None or not self.config.experts:
            return done.hidden, done.features, done.caches
        chosen = jnp.where(span.live[..., None], done.chosen, -1)
        is_read = (chosen[..., None] == jnp.arange(self.config.experts.count)).any((1, 2, 3))
        read = jnp.full(len(span.count), is_read.sum(dtype=jnp.float32) / len(chosen))
        return done.hidden, done.features, [*done.caches, Routing(read)]

    def pass_metrics(self, cache: list[PyTree]) -> Metrics:
        """The distinct experts that the last pass read for the whole batch, as a mean over sparse layers."""
        return {"experts_read": cache[-1].experts_read} if self.is_sparse else {}

    def commit(
        self, cache: list[PyTree], span: Span, path: Int[Array, "B N"], count: Int[Array, " B"]
    ) -> list[PyTree]:
        depth, is_chain = len(cache) - self.is_sparse, span.branches is None
        return [*self.backend.commit(cache[:depth], span.start, path, count, is_chain), *cache[depth:]]

    def reset(self, cache: list[PyTree]) -> list[PyTree]:
        """Attention never reads a slot that the new text has not written."""
        return [each.cleared() if isinstance(each, Recurrent) else each for each in cache]

    @property
    def top_names(self) -> list[str]:
        """The weights that `final_norm` and `unembed` need."""
        output = EMBEDDING if self.config.tied else OUTPUT
        return [name for name in self.params if name == output or name.startswith("norm.")]

    def final_norm(self, params: Weights, features: Float32[Array, "B N H"]) -> Float32[Array, "B N H"]:
        """From the last layer's output to what `unembed` takes."""
        return self.module(params).norm(self.backend, features)

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        module = self.module(params)
        return module.finished_logits(
            project(self.backend, hidden, live, module.output_layer)[0], self.backend
        )
