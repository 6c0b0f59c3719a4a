"""Stage 2: what scores tokens."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols.spans import Metrics, Part, PyTree, Span
from specjax.core.trees import pick
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Model(Part):
    """A causal language model. Give `vocabulary`, and either `logits` or `init_cache` and `forward`.

    Attributes:
        vocabulary, end_tokens: The number of token ids, and those that end an answer.
    """

    vocabulary: int
    #: The longest text.
    context: int = 4096
    #: Without one, it takes and gives token ids alone.
    tokenizer: "PreTrainedTokenizerBase | None" = None
    end_tokens: tuple[int, ...] = ()
    #: If `forward` gives features, it does so for the taps from 0 to this.
    layers: int = 0
    #: Do `forward` and `commit` follow `span.branches`?
    takes_trees: bool = False

    @property
    def logit_width(self) -> int:
        """V: the vocabulary, plus any padding that a mesh needs. Padding has no probability."""
        return self.vocabulary

    def logits(self, params: PyTree, tokens: Int[Array, "B S"]) -> Float[Array, "B S V"]:
        """After each token of whole texts, which are padded at the end. It must be causal."""
        raise SpecjaxError(f"{type(self).__name__} computes nothing; define `logits` or `forward`")

    def init_cache(self, rows: int, capacity: int) -> PyTree:
        """The cache of empty rows. It grows as a drafter's state does."""
        return jnp.zeros((rows, min(capacity, self.context)), jnp.int32)

    def forward(
        self, params: PyTree, cache: PyTree, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float[Array, "B N H"], Float32[Array, "B N F"] | None, PyTree]:
        """The hidden states that `unembed` takes, the features at any `taps`, and the cache.

        By default the cache is the text, and every pass reads all of it again. With a cache of your own,
        store the span by `span.write`, and attend to no later position: those hold rejected drafts.
        """
        text = span.write(cache, span.tokens)
        if (logits := self.logits(params, text)).shape[:-1] != text.shape:
            wanted = (*text.shape, self.vocabulary)
            raise SpecjaxError(f"the target's logits have shape {logits.shape}, not {wanted}; mend `logits`")
        return pick(logits, span.positions), None, text

    def commit(self, cache: PyTree, span: Span, path: Int[Array, "B N"], count: Int[Array, " B"]) -> PyTree:
        """The cache as if only `path[:count]` had been read. A KV cache needs no change after a chain."""
        return cache

    def reset(self, cache: PyTree) -> PyTree:
        """For rows that begin a new text. One that is addressed by position needs no clearing."""
        return cache

    def can_cut_back(self, read: int, keep: int) -> bool:
        """Can a cache that has read `read` tokens continue from the first `keep` of them?"""
        return type(self).forward is Model.forward

    def final_norm(self, params: PyTree, features: Float32[Array, "B N H"]) -> Float32[Array, "B N H"]:
        """From the last layer's output to what `unembed` takes."""
        return features

    def unembed(
        self, params: PyTree, hidden: Float[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        """By default `forward` gives logits. The loop treats an infinite logit as an error."""
        return jnp.maximum(hidden.astype(jnp.float32), -1e30)

    def pass_metrics(self, cache: PyTree) -> Metrics:
        """Its own numbers about the last `forward`, from the cache that it gave, for the round's record."""
        return {}


def read_chunk(
    model: Model, params: PyTree, cache: PyTree, chunk: Span, taps: tuple[int, ...] = ()
) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, PyTree]:
    """As `forward`, with all of the chunk committed."""
    hidden, features, cache = model.forward(params, cache, chunk, taps)
    path = jnp.broadcast_to(jnp.arange(chunk.tokens.shape[1]), chunk.tokens.shape)
    return hidden, features, model.commit(cache, chunk, path, chunk.count)
