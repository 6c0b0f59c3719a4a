"""Drafters with no network: none at all, and prompt lookup (Saxena, 2023), which copies from the text."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.protocols import Context, Draft, Drafter, PyTree

LONGEST_MATCH = 4


def match_lengths(tokens: Int[Array, "B S"], suffix: Int[Array, "B L"]) -> Int[Array, "B S"]:
    """How many of the tokens just before each slot equal the end of `suffix`. -1 equals nothing."""
    matching, matched = jnp.ones(tokens.shape, bool), jnp.zeros_like(tokens)
    for back in range(1, suffix.shape[1] + 1):
        before = jnp.pad(tokens, ((0, 0), (back, 0)), constant_values=-1)[:, :-back]
        matching &= (before >= 0) & (before == suffix[:, -back, None])
        matched += matching
    return matched


def longest_copy(context: Context, width: int) -> tuple[Int[Array, "B W"], Int[Array, " B"]]:
    """What followed the longest match of the text's end, the latest of equals, and that match's length."""
    tokens, length = context.tokens, context.length[:, None]
    capacity = tokens.shape[1]
    slot = jnp.arange(capacity)
    matched = match_lengths(tokens, context.last(LONGEST_MATCH)) * (slot < length)
    best, source = jnp.divmod((matched * capacity + slot).max(1, keepdims=True), capacity)

    # A copy that reaches the end of the text goes on from its own start, which continues a repetition.
    copied = source + jnp.arange(width) % jnp.maximum(length - source, 1)
    return jnp.take_along_axis(tokens, copied, axis=1, mode="clip"), best[:, 0]


class LookupDrafter(Drafter):
    """What `draft="lookup"` names. It copies what followed the longest match of the text's end, if any."""

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        drafts, matched = longest_copy(context, width)
        return Draft(drafts, valid=jnp.broadcast_to(matched[:, None] > 0, drafts.shape)), state


class NoDrafter(Drafter):
    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return Draft(context.tokens[:, :0]), state
