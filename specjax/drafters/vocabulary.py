"""A draft network whose output layer may cover only some of the target's tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from specjax.models.config import ModelConfig
from specjax.models.network import Module, Network, Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError


class ReducedNetwork(Network[Module]):
    """Beside the weights, `params` has `columns`: each target token's place among the draft's, or -1."""

    def _lay_out(self, config: ModelConfig) -> None:
        super()._lay_out(config)
        everywhere = sharding(self.mesh, ())
        self.params["columns"] = jax.ShapeDtypeStruct((self.vocabulary,), jnp.int32, sharding=everywhere)
        self._covered = config.extra_axes["draft_vocabulary"]
        self.is_reduced = self._covered != self.vocabulary

    def stored_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """`d2t` holds offsets: the draft's token i is the target's i + d2t[i]."""
        offsets = jax.ShapeDtypeStruct((self._covered,), jnp.int32, sharding=sharding(self.mesh, ()))
        return super().stored_layout() | ({"d2t": offsets} if self.is_reduced else {})

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        own = np.arange(self._covered)
        ids = own + read("d2t").astype(np.int64) if self.is_reduced else own
        if ids.min() < 0 or ids.max() >= self.vocabulary or len(np.unique(ids)) < len(ids):
            raise SpecjaxError(
                "the head's d2t does not give distinct tokens of the target; store offsets in it"
            )
        columns = np.full(self.vocabulary, -1, np.int32)
        columns[ids] = own
        super().load_weights(read)
        everywhere = sharding(self.mesh, ())
        self.params["columns"] = jax.make_array_from_callback(columns.shape, everywhere, columns.__getitem__)

    def over_target(self, params: Weights, logits: Float32[Array, "*rows D"]) -> Float32[Array, "*rows V"]:
        """Tokens that the draft lacks have no probability."""
        if not self.is_reduced:
            return logits[..., : self.vocabulary]
        columns = params["columns"]
        return jnp.where(columns >= 0, jnp.take(logits, columns, -1, mode="clip"), -jnp.inf)
