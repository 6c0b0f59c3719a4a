"""Grows a chain or a tree from a network's steps, for as long as a step is likely to pay."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import Context, Draft, PyTree, Span, TreeSpan
from specjax.core.trees import pick
from specjax.drafters.lookup import longest_copy

# docs/auto.md says how these were chosen.
DEPTH, BEAM, CHILDREN = 8, 2, 4
SPREAD = 0.9  # of the draft's errors, in logits: softmax(logits / SPREAD) is the chance of each token
NEXT_CHANCE = 0.65  # what a step's drafts are worth, for each unit of chance that their parents have
COPY_CHANCE = (0, 0.02, 0.05, 0.1, 0.15)  # the weight of lookup's guess, by the length of its match
CLASSES = 512


class Step(NamedTuple):
    """What a network gives at K nodes."""

    logits: Float32[Array, "B K V"]
    carried: PyTree  # [B, K, ...]: for the step that reads a node's child
    cache: PyTree


Advance = Callable[[Span, PyTree, PyTree], Step]  # from the span, what its parents carried, and the cache


def likeliest(scores: Float32[Array, "B K V"]) -> tuple[Int[Array, "B K C"], Float32[Array, "B K C"]]:
    """The best few tokens and their chances. Of ids that are equal modulo CLASSES only the best competes,
    so that the vocabulary is neither sorted nor gathered from a mesh."""
    classes = min(CLASSES, scores.shape[-1])
    scores = jnp.pad(scores, ((0, 0), (0, 0), (0, -scores.shape[-1] % classes)), constant_values=-jnp.inf)
    folded = scores.reshape(*scores.shape[:2], -1, classes)
    best, ids = folded.max(2), jnp.arange(scores.shape[-1]).reshape(-1, classes)
    tokens = jnp.where(folded == best[:, :, None], ids, scores.shape[-1]).min(2)
    chances, chosen = jax.lax.top_k(jax.nn.softmax(best / SPREAD), min(CHILDREN, classes))
    return jnp.take_along_axis(tokens, chosen, -1), chances


def _mean(values: Float32[Array, " B"], rows: Bool[Array, " B"]) -> Float32[Array, ""]:
    return jnp.where(rows, values, 0).sum() / jnp.maximum(rows.sum(), 1)


def chain(
    advance: Advance, root: Step, slot: Int[Array, " B"], context: Context, width: int
) -> tuple[Draft, PyTree]:
    """Draws each draft. A row stops after an unsure one, and never drops it: only that is exact."""
    effort, rows = context.effort, len(slot)

    class Grown(NamedTuple):
        draft: Draft
        chance: Float32[Array, " B"]  # that every draft so far is accepted
        carried: PyTree
        cache: PyTree

    def add(draft: Draft, chance: Array, step: Step, going: Array) -> Grown:
        index = draft.steps
        token, logq = context.draw(step.logits[:, 0], index, draft.tokens)
        if effort is not None:
            chance *= likeliest(jnp.nan_to_num(step.logits, posinf=1e30, neginf=-1e30))[1][:, 0, 0]
        grown = zip((draft.tokens, draft.valid, draft.logq), (token, going, logq), strict=True)
        tokens, valid, logq = (old.at[:, index].set(new) for old, new in grown)  # type: ignore[union-attr]
        return Grown(Draft(tokens, valid, logq, steps=index + 1), chance, step.carried, step.cache)

    def goes_on(grown: Grown) -> Bool[Array, " B"]:
        if context.max_drafts is not None:
            return context.active & (grown.draft.steps < context.max_drafts)
        if effort is None:
            return context.active
        return context.active & (grown.chance * NEXT_CHANCE >= effort.least_step + effort.least_node)

    def extend(grown: Grown) -> Grown:
        last, going = grown.draft.steps - 1, goes_on(grown)
        span = Span(grown.draft.tokens[:, last, None], slot + last, going.astype(jnp.int32))
        return add(grown.draft, grown.chance, advance(span, grown.carried, grown.cache), going)

    tokens = jnp.zeros((rows, width), jnp.int32)
    blank = Draft(tokens, tokens > 0, jnp.zeros((rows, width, context.logit_width)), steps=jnp.int32(0))
    first = add(blank, jnp.ones(rows), root, context.active)
    grown = jax.lax.while_loop(lambda x: (x.draft.steps < width) & goes_on(x).any(), extend, first)
    return grown.draft, grown.cache


class _Candidates(NamedTuple):
    """Children of the nodes that were read, as [B, depth, those of one step]."""

    tokens: Int[Array, "B D M"]
    chances: Float32[Array, "B D M"]  # that the whole path to each is accepted; -1 where there is none
    parents: Int[Array, "B D M"]  # among the candidates, flattened; -1 for the root


class _Beam(NamedTuple):
    """The nodes of one step."""

    places: Int[Array, "B K"]  # among the candidates
    chances: Float32[Array, "B K"]
    is_copy: Bool[Array, "B K"]  # the path to it is the one that lookup gives
    ancestor_mask: Bool[Array, "B K slots"]


def tree(
    advance: Advance, root: Step, slot: Int[Array, " B"], context: Context, width: int
) -> tuple[Draft, PyTree]:
    """Reads the likeliest few nodes of each depth, and keeps the likeliest of all their children.

    Li et al. (2024) shape EAGLE-2's trees so. Here lookup adds its guess, and the depth varies.
    """
    effort, rows, depth, beam_size = context.effort, len(slot), min(DEPTH, width), min(BEAM, width)
    assert effort is not None
    copied, matched = longest_copy(context, depth)

    def children(beam: _Beam, logits: Array, index: Array | int) -> _Candidates:
        tokens, chances = likeliest(context.preferences(logits, index))
        guess = jnp.broadcast_to(copied[:, index, None, None], (*beam.places.shape, 1))
        weight = jnp.array(COPY_CHANCE).at[jnp.where(matched > 0, matched + index, 0)].get(mode="clip")
        weight, agrees = (weight[:, None] * beam.is_copy)[..., None], tokens == guess
        mixed = [(1 - weight) * chances + weight * agrees, weight * ~agrees.any(-1, keepdims=True)]
        chances = jnp.concatenate(mixed, -1) * beam.chances[..., None]
        fields = (
            jnp.concatenate([tokens, guess], -1),
            jnp.where(chances > 0, chances, -1),
            jnp.broadcast_to(beam.places[..., None], chances.shape),
        )
        spare = (0, 0), (0, beam_size - beam.places.shape[1]), (0, 0)
        return _Candidates(*(jnp.pad(x, spare, constant_values=-1).reshape(rows, 1, -1) for x in fields))

    def pays(carry: tuple) -> Array:
        steps, found = carry[:2]
        newest = jax.lax.top_k(found.chances[:, steps - 1], beam_size)[0]
        weakest = jax.lax.top_k(found.chances.reshape(rows, -1), width)[0][:, -1:]
        gain = jnp.maximum(newest * NEXT_CHANCE - jnp.maximum(weakest, effort.least_node), 0).sum(1)
        return (steps < depth) & (_mean(gain, context.active) >= effort.least_step)

    def deepen(carry: tuple) -> tuple:
        steps, found, beam, carried, cache = carry
        last, size = steps - 1, found.tokens.shape[2]
        chances, chosen = jax.lax.top_k(found.chances[:, last], beam_size)
        tokens, parents = pick(found.tokens[:, last], chosen), chosen // (size // beam_size)
        is_own = jnp.arange(beam.ancestor_mask.shape[2]) == last * beam_size + jnp.arange(beam_size)[:, None]
        is_live = context.active[:, None] & (chances * NEXT_CHANCE >= effort.least_node)
        is_copy = pick(beam.is_copy, parents) & (tokens == copied[:, last, None])
        beam = _Beam(
            last * size + chosen, chances * is_live, is_copy, pick(beam.ancestor_mask, parents) | is_own
        )
        count, depths = is_live.sum(1, dtype=jnp.int32), jnp.full_like(tokens, last)
        span = TreeSpan(tokens, slot + last * beam_size, count, slot, beam.ancestor_mask, depths)
        step = advance(span, jax.tree.map(lambda x: pick(x, parents), carried), cache)
        new = children(beam, step.logits, steps)
        found = jax.tree.map(lambda old, more: old.at[:, steps].set(more[:, 0]), found, new)
        return steps + 1, found, beam, step.carried, step.cache

    one, unseen = jnp.ones((rows, 1), jnp.int32), jnp.zeros((rows, 1, depth * beam_size), bool)
    beam = _Beam(-one, one.astype(jnp.float32), one > 0, unseen)
    later = (0, 0), (0, depth - 1), (0, 0)
    found = jax.tree.map(lambda x: jnp.pad(x, later, constant_values=-1), children(beam, root.logits, 0))
    beam, carried = jax.tree.map(lambda x: x.repeat(beam_size, 1), (beam, root.carried))
    steps, found, *_, cache = jax.lax.while_loop(
        pays, deepen, (jnp.int32(1), found, beam, carried, root.cache)
    )

    # No child is likelier than its parent, and a tie goes to the earlier, so parents come first.
    tokens, chances, parents = (field.reshape(rows, -1) for field in found)
    chances, chosen = jax.lax.top_k(chances, width)
    is_parent = pick(parents, chosen)[..., None] == chosen[:, None]
    parents = sampling.argmax(jnp.pad(is_parent, ((0, 0), (0, 0), (1, 0))).astype(jnp.float32))
    return Draft(pick(tokens, chosen), chances >= effort.least_node, parents=parents, steps=steps), cache
