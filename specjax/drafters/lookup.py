"""Drafters with no network: none at all, and prompt lookup (Saxena, 2023), which copies from the text."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.protocols import Context, Draft, Drafter, PyTree

LONGEST_MATCH = 4


def longest_copy(context: Context, width: int) -> tuple[Int[Array, "B W"], Int[Array, " B"]]:
    """What followed the longest match of the text's end, the latest of equals, and that match's length."""
    tokens, length = context.tokens, context.length[:, None]
    capacity = tokens.shape[1]
    slot = jnp.arange(capacity)
    suffix = context.last(LONGEST_MATCH)

    # matched[row, slot]: how many tokens just before `slot` equal the end of the text.
    matching, matched = slot < length, jnp.zeros_like(tokens)
    for back in range(1, LONGEST_MATCH + 1):
        matching &= (slot >= back) & (jnp.roll(tokens, back, axis=1) == suffix[:, -back, None])
        matched += matching
    best, source = jnp.divmod((matched * capacity + slot).max(1, keepdims=True), capacity)

    # A copy that reaches the end of the text goes on from its own start, which continues a repetition.
    copied = source + jnp.arange(width) % jnp.maximum(length - source, 1)
    return jnp.take_along_axis(tokens, copied, axis=1, mode="clip"), best[:, 0]


class LookupDrafter(Drafter):
    """No match, no draft."""

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        drafts, matched = longest_copy(context, width)
        return Draft(drafts, valid=jnp.broadcast_to(matched[:, None] > 0, drafts.shape)), state


class NoDrafter(Drafter):
    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return Draft(context.tokens[:, :0]), state
