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
SPREAD = 0.9  # of the draft's errors, in logits: softmax(logits / SPREAD) is the chance of each token
NEXT_CHANCE = 0.65  # what a step's drafts are worth, for each unit of chance that their parents have
COPY_CHANCE = (0, 0.02, 0.05, 0.1, 0.15)  # the weight of lookup's guess, by the length of its match
CLASSES = 512


class Shape(NamedTuple):
    """The bounds of a tree."""

    depth: int = 11
    beam: int = 2  # nodes of each depth that get children
    children: int = 4
    next_chance: float = NEXT_CHANCE


NARROW = Shape()  # for a network that takes a pass for each depth


class Step(NamedTuple):
    """What a network gives at K nodes, or once for all of them."""

    logits: Float32[Array, "B #K V"]
    carried: PyTree  # [B, K, ...]: for the step that reads a node's child
    cache: PyTree
    confidence: Float32[Array, "B #K"] | None = None  # its own estimate that the next draft is accepted


Advance = Callable[[Span, PyTree, PyTree], Step]  # from the span, what its parents carried, and the cache


def likeliest(
    scores: Float32[Array, "B K V"], count: int
) -> tuple[Int[Array, "B K C"], Float32[Array, "B K C"]]:
    """The best few tokens and their chances. Of tokens whose places on their devices are equal modulo
    CLASSES only the best competes, so that the vocabulary is neither sorted nor gathered from a mesh."""
    classes, parts = min(CLASSES, scores.shape[-1]), sampling.by_device(scores, -jnp.inf)
    devices, size = parts.shape[2:]
    parts = jnp.pad(parts, [(0, 0)] * 3 + [(0, -size % classes)], constant_values=-jnp.inf)
    folded = parts.reshape(*parts.shape[:3], -1, classes)
    ids = (size * jnp.arange(devices)[:, None] + jnp.arange(parts.shape[3])).reshape(folded.shape[2:])
    best = folded.max((2, 3))
    tokens = jnp.where(folded == best[:, :, None, None], ids, scores.shape[-1]).min((2, 3))
    chances, chosen = jax.lax.top_k(jax.nn.softmax(best / SPREAD), min(count, classes))
    return jnp.take_along_axis(tokens, chosen, -1), chances


def _tempered(
    chances: Float32[Array, "B #K C"], confidence: Float32[Array, "B #K"]
) -> Float32[Array, "B K C"]:
    """The best child's chance moves half way to the confidence. If it rises, the others make room."""
    best = (chances[..., :1] + confidence[..., None]) / 2
    room = jnp.minimum((1 - best) / jnp.maximum(1 - chances[..., :1], 1e-9), 1)
    return jnp.concatenate([best, chances[..., 1:] * room], -1)


def _mean(values: Float32[Array, " B"], rows: Bool[Array, " B"]) -> Float32[Array, ""]:
    return jnp.where(rows, values, 0).sum() / jnp.maximum(rows.sum(), 1)


def chain(
    advance: Advance,
    root: Step,
    slot: Int[Array, " B"],
    context: Context,
    width: int,
    depth: int | None = None,
) -> tuple[Draft, PyTree]:
    """Draws up to `depth` drafts. A row stops after an unsure one, and never drops it: only that is exact.

    A step's own confidence comes before its draw, so that may drop the draft.
    """
    effort, rows = context.effort, len(slot)

    class Grown(NamedTuple):
        draft: Draft
        chance: Float32[Array, " B"]  # that every draft so far is accepted
        carried: PyTree
        cache: PyTree

    def add(draft: Draft, chance: Array, step: Step, going: Array) -> Grown:
        index = draft.steps
        token, logq = context.draw(step.logits[:, 0], index, draft.tokens)
        if effort is not None and step.confidence is not None:
            chance *= step.confidence[:, 0]
            going &= chance >= effort.least_node
        elif effort is not None:
            chance *= likeliest(jnp.nan_to_num(step.logits, posinf=1e30, neginf=-1e30), 1)[1][:, 0, 0]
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
    grown = jax.lax.while_loop(lambda x: (x.draft.steps < (depth or width)) & goes_on(x).any(), extend, first)
    return grown.draft, grown.cache


class _Candidates(NamedTuple):
    """The W likeliest nodes of each depth, in falling order. The first K of a depth are its beam."""

    tokens: Int[Array, "B *depth W"]
    chances: Float32[Array, "B *depth W"]  # that the whole path to each is accepted; -1 where there is none
    parents: Int[Array, "B *depth W"]  # in the beam before


class _Beam(NamedTuple):
    """The nodes of one step."""

    chances: Float32[Array, "B K"]
    is_copy: Bool[Array, "B K"]  # the path to it is the one that lookup gives
    ancestor_mask: Bool[Array, "B K slots"]
    paths: Int[Array, "B K depth"] | None  # the drafts that lead to it, if processors will ask


def tree(
    advance: Advance, root: Step, slot: Int[Array, " B"], context: Context, width: int, shape: Shape = NARROW
) -> tuple[Draft, PyTree]:
    """Reads the likeliest nodes of each depth, and keeps the likeliest of all their children.

    With a narrow beam that is EAGLE-2's tree (Li et al., 2024), and with one of `width` it is DDTree (Ringel
    and Romano, 2026). Here lookup adds its guess, and the depth varies.
    """
    effort, rows, depth, beam_size = (
        context.effort,
        len(slot),
        min(shape.depth, width),
        min(shape.beam, width),
    )
    assert effort is not None
    copied, matched = longest_copy(context, depth)

    def children(beam: _Beam, step: Step, index: Array | int) -> _Candidates:
        if beam.paths is None:
            scores = context.preferences(step.logits, index)
        else:
            logits = jnp.broadcast_to(step.logits, (*beam.chances.shape, step.logits.shape[2]))
            scores = context.preferences(logits, index, beam.paths)
        tokens, chances = likeliest(scores, shape.children)
        chances = chances if step.confidence is None else _tempered(chances, step.confidence)
        tokens = jnp.broadcast_to(tokens, (*beam.chances.shape, tokens.shape[2]))
        guess = jnp.broadcast_to(copied[:, index, None, None], (*beam.chances.shape, 1))
        weight = jnp.array(COPY_CHANCE).at[jnp.where(matched > 0, matched + index, 0)].get(mode="clip")
        weight, agrees = (weight[:, None] * beam.is_copy)[..., None], tokens == guess
        mixed = [(1 - weight) * chances + weight * agrees, weight * ~agrees.any(-1, keepdims=True)]
        chances = (jnp.concatenate(mixed, -1).clip(max=1) * beam.chances[..., None]).reshape(rows, -1)
        spare = (0, 0), (0, max(width - chances.shape[1], 0))
        chances, chosen = jax.lax.top_k(jnp.pad(jnp.where(chances > 0, chances, 0), spare), width)
        tokens = jnp.concatenate([tokens, guess], -1)
        chances = jnp.where(chances > 0, chances, -1)
        return _Candidates(pick(tokens.reshape(rows, -1), chosen), chances, chosen // tokens.shape[2])

    def pays(carry: tuple) -> Array:
        steps, found = carry[:2]
        newest = found.chances[:, steps - 1, :beam_size]
        weakest = jax.lax.top_k(found.chances.reshape(rows, -1), width)[0][:, -1:]
        gain = jnp.maximum(newest * shape.next_chance - jnp.maximum(weakest, effort.least_node), 0).sum(1)
        return (steps < depth) & (_mean(gain, context.active) >= effort.least_step)

    def deepen(carry: tuple) -> tuple:
        steps, found, beam, carried, cache = carry
        last = steps - 1
        tokens, chances, parents = (field[:, last, :beam_size] for field in found)
        is_own = jnp.arange(beam.ancestor_mask.shape[2]) == last * beam_size + jnp.arange(beam_size)[:, None]
        is_live = context.active[:, None] & (chances * shape.next_chance >= effort.least_node)
        is_copy = pick(beam.is_copy, parents) & (tokens == copied[:, last, None])
        paths = None if beam.paths is None else pick(beam.paths, parents).at[..., last].set(tokens)
        beam = _Beam(chances * is_live, is_copy, pick(beam.ancestor_mask, parents) | is_own, paths)
        count, depths = is_live.sum(1, dtype=jnp.int32), jnp.full_like(tokens, last)
        span = TreeSpan(tokens, slot + last * beam_size, count, slot, beam.ancestor_mask, depths)
        step = advance(span, jax.tree.map(lambda x: pick(x, parents), carried), cache)
        found = jax.tree.map(lambda old, new: old.at[:, steps].set(new), found, children(beam, step, steps))
        return steps + 1, found, beam, step.carried, step.cache

    one, unseen = jnp.ones((rows, 1)), jnp.zeros((rows, 1, depth * beam_size), bool)
    paths = jnp.full((rows, 1, depth), -1, jnp.int32) if context.has_processors else None
    beam, later = _Beam(one, one > 0, unseen, paths), ((0, 0), (0, depth - 1), (0, 0))
    found = jax.tree.map(lambda x: jnp.pad(x[:, None], later, constant_values=-1), children(beam, root, 0))
    beam, carried = jax.tree.map(lambda x: x.repeat(beam_size, 1), (beam, root.carried))
    steps, found, *_, cache = jax.lax.while_loop(
        pays, deepen, (jnp.int32(1), found, beam, carried, root.cache)
    )

    # No child is likelier than its parent, and a tie goes to the earlier, so parents come first.
    places = found.parents + (jnp.arange(depth)[:, None] - 1) * width  # negative for the root
    chances, chosen = jax.lax.top_k(found.chances.reshape(rows, -1), width)
    is_parent = pick(places.reshape(rows, -1), chosen)[..., None] == chosen[:, None]
    parents = sampling.argmax(jnp.pad(is_parent, ((0, 0), (0, 0), (1, 0))).astype(jnp.float32))
    tokens = pick(found.tokens.reshape(rows, -1), chosen)
    return Draft(tokens, chances >= effort.least_node, parents=parents, steps=steps), cache
