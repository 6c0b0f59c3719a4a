"""A prediction head: one of the target's layers, which reads its last state together with the next token.

It is called as an EAGLE-3 head is. Attribute names follow the checkpoints of `speculators`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32

from specjax.core.protocols import PyTree, Span
from specjax.drafters.mtp.checkpoint import MtpConfig
from specjax.kernels.xla.operations import Operations
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.layers.blocks import Block, Hidden
from specjax.models.layers.linear import Embedding, Linear, Sizes, project
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at
from specjax.models.network import Network, Weights

BORROWED = EMBEDDING, "norm.weight", OUTPUT  # from the target, under the same names


class MtpLayer(Block):
    def __init__(self, config: MtpConfig, sizes: Sizes) -> None:
        super().__init__(config, config.layers[0], sizes)
        self.token_layernorm, self.hidden_layernorm = Norm(config), Norm(config)
        self.input_proj, self.final_layernorm = Linear(sizes, "hidden", "pair"), Norm(config)


class Mtp(nnx.Module):
    def __init__(self, config: MtpConfig, sizes: Sizes) -> None:
        self.embed_tokens, self.norm = Embedding(sizes, "vocabulary", "hidden"), Norm(config)
        self.mtp_layers = nnx.List([MtpLayer(config, sizes)])
        outputs = "draft_vocabulary" if "draft_vocabulary" in sizes else "vocabulary"
        self.lm_head = Linear(sizes, outputs, "hidden")
        self.frequencies = config.layers[0].frequencies

    def fuse(self, ops: Operations, features: Hidden, live: Bool[Array, "B N"]) -> Hidden:
        """The target's final norm, which a tap comes before."""
        return self.norm(ops, features)

    def __call__(
        self, ops: Operations, before: Hidden, cache: PyTree, span: Span
    ) -> tuple[Hidden, Hidden, PyTree]:
        """Its output is both what `lm_head` takes and the next step's `before`."""
        layer, embedded = self.mtp_layers[0], self.embed_tokens.rows(ops, span.tokens)
        pair = [layer.token_layernorm(ops, embedded), layer.hidden_layernorm(ops, before)]
        x = project(ops, jnp.concatenate(pair, -1), span.live, layer.input_proj)[0]
        x, cache, _ = layer(ops, x, cache, span, rotation_at(self.frequencies, span))
        final = layer.final_layernorm(ops, x)
        return final, final, cache


class WithBorrowed(NamedTuple):
    """Stands in for `StoredWeights`: the head's, and those of the target that it uses."""

    own: StoredWeights
    target: StoredWeights

    @property
    def borrowed(self) -> dict[str, str]:
        output = OUTPUT if getattr(self.target, "has_own_output", False) else EMBEDDING
        return {name: output if name == OUTPUT else name for name in BORROWED}

    def read(self, name: str) -> np.ndarray:
        return self.target.read(self.borrowed[name]) if name in BORROWED else self.own.read(name)


def _lent(target: Network, name: str) -> PyTree:
    return target.params.get(name, target.params[EMBEDDING])


class MtpModel(Network[Mtp]):
    """It holds a copy of a borrowed weight only if that is to be quantised, cut or split otherwise."""

    config: MtpConfig

    def _build(self, sizes: Sizes) -> Mtp:
        return Mtp(self.config, sizes)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in super().stored_shapes().items() if name not in BORROWED}

    def leave_to(self, target: Network) -> None:
        """While both are shapes: leaves out the weights that the target holds in a form that will do."""
        for name in BORROWED:
            ours, theirs = self._places[name], target._places.get(name, target._places[EMBEDDING])
            is_alike = ours.abstract.shape == theirs.abstract.shape and ours.scheme in (None, theirs.scheme)
            if is_alike and ours.sharding.is_equivalent_to(theirs.sharding, len(ours.sources)):
                del self._places[name], self.params[name]

    def take_from(self, target: Network) -> None:
        """Those that `leave_to` left out."""
        self.params = self.params | {
            name: _lent(target, name) for name in BORROWED if name not in self._places
        }

    def unembed(self, params: Weights, hidden: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "B N V"]:
        return project(self.backend, hidden, live, self.module(params).lm_head)[0]
