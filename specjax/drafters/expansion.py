"""Expands a chain or a tree by a network's forward passes, for as long as a pass is likely to pay.

A node's path probability estimates how likely it is that every draft on the way to it is accepted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import Context, Draft, PyTree, Span, TreeSpan
from specjax.core.trees import likeliest_nodes, pick
from specjax.drafters.history import likeliest_chain
from specjax.drafters.lookup import longest_copy
from specjax.utils.errors import SpecjaxError

# docs/how-it-works/auto.md says how these were chosen.
SPREAD = 0.9  # of the draft's errors, in logits: softmax(logits / SPREAD) estimates its acceptance
CHILD_YIELD = 0.65  # the path probability of a node's children together, as a share of its own
LOOKUP_WEIGHT = (0, 0.02, 0.05, 0.1, 0.15)  # the weight of lookup's guess, by the length of its match
HISTORY_WEIGHT = 0.25  # that of history's guess, as a share of its own estimate
CLASSES = 512
TINY = 1e-30  # the least path probability, so that no node is lost to rounding


class TreeShape(NamedTuple):
    """The bounds of a tree. The defaults are for a network that takes a pass for each depth."""

    depth: int = 11
    beam: int = 2  # nodes of each depth that get children
    children: int = 4
    child_yield: float = CHILD_YIELD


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
    """The best few tokens and their probabilities. Of tokens whose places on their devices are equal modulo
    CLASSES only the best competes, so that the vocabulary is neither sorted nor gathered from a mesh."""
    classes, parts = min(CLASSES, scores.shape[-1]), sampling.by_device(scores, -jnp.inf)
    devices, size = parts.shape[2:]
    parts = jnp.pad(parts, [(0, 0)] * 3 + [(0, -size % classes)], constant_values=-jnp.inf)
    folded = parts.reshape(*parts.shape[:3], -1, classes)
    ids = (size * jnp.arange(devices)[:, None] + jnp.arange(parts.shape[3])).reshape(folded.shape[2:])
    best = folded.max((2, 3))
    tokens = jnp.where(folded == best[:, :, None, None], ids, scores.shape[-1]).min((2, 3))
    probs, chosen = jax.lax.top_k(jax.nn.softmax(best / SPREAD), min(count, classes))
    return jnp.take_along_axis(tokens, chosen, -1), probs


def _top_k(
    logits: Float32[Array, "B K V"], count: int
) -> tuple[Int[Array, "B K C"], Float32[Array, "B K C"]]:
    """As `likeliest`, exactly and with nothing tuned."""
    probs, tokens = sampling.top(jax.nn.softmax(logits), min(count, logits.shape[-1]))
    return tokens, jnp.maximum(probs, TINY)


def _raw_probs(logits: Float32[Array, "B #K V"], tokens: Int[Array, "B K C"]) -> Float32[Array, "B K C"]:
    return sampling.value_at(jax.nn.softmax(logits.astype(jnp.float32))[:, :, None], tokens)


def _guess(context: Context, depth: int) -> tuple[Int[Array, "B D"], Float32[Array, "B D"]]:
    """The chain that `context.lookup` adds to a tree, and the weight of each of its tokens."""
    if context.lookup == "history":
        tokens, probs = likeliest_chain(context, depth)
        return tokens, HISTORY_WEIGHT * probs
    if not context.lookup:
        return jnp.zeros((len(context.length), depth), jnp.int32), jnp.zeros((len(context.length), depth))
    tokens, matched = longest_copy(context, depth)
    lengths = jnp.where(matched[:, None] > 0, matched[:, None] + jnp.arange(depth), 0)
    return tokens, jnp.array(LOOKUP_WEIGHT).at[lengths].get(mode="clip")


def _tempered(probs: Float32[Array, "B #K C"], confidence: Float32[Array, "B #K"]) -> Float32[Array, "B K C"]:
    """The best child's probability moves half way to the confidence. If it rises, the others make room."""
    best = (probs[..., :1] + confidence[..., None]) / 2
    room = jnp.minimum((1 - best) / jnp.maximum(1 - probs[..., :1], 1e-9), 1)
    return jnp.concatenate([best, probs[..., 1:] * room], -1)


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
    if effort and effort.top_k:
        raise SpecjaxError("gamma is a Tree, and this draft takes only chains; give a number or 'auto'")

    class Chain(NamedTuple):
        draft: Draft
        prob: Float32[Array, " B"]  # that every draft so far is accepted
        carried: PyTree
        cache: PyTree

    def add(draft: Draft, prob: Array, step: Step, going: Array) -> Chain:
        index = draft.steps
        token, logq = context.draw(step.logits[:, 0], index, draft.tokens)
        if effort is not None and step.confidence is not None:
            prob *= step.confidence[:, 0]
            going &= prob >= effort.least_node
        elif effort is not None:
            prob *= likeliest(jnp.nan_to_num(step.logits, posinf=1e30, neginf=-1e30), 1)[1][:, 0, 0]
        raw = _raw_probs(step.logits, token[:, None, None])[:, 0, 0] if context.is_traced else None
        columns = (draft.tokens, draft.valid, draft.logq, draft.probs), (token, going, logq, raw)
        tokens, valid, logq, raw = jax.tree.map(lambda old, new: old.at[:, index].set(new), *columns)
        return Chain(Draft(tokens, valid, logq, steps=index + 1, probs=raw), prob, step.carried, step.cache)

    def goes_on(so_far: Chain) -> Bool[Array, " B"]:
        if context.max_drafts is not None:
            return context.active & (so_far.draft.steps < context.max_drafts)
        if effort is None:
            return context.active
        return context.active & (so_far.prob * CHILD_YIELD >= effort.least_step + effort.least_node)

    def extend(so_far: Chain) -> Chain:
        last, going = so_far.draft.steps - 1, goes_on(so_far)
        span = Span(so_far.draft.tokens[:, last, None], slot + last, going.astype(jnp.int32))
        return add(so_far.draft, so_far.prob, advance(span, so_far.carried, so_far.cache), going)

    tokens = jnp.zeros((rows, width), jnp.int32)
    logq, raw = jnp.zeros((rows, width, context.logit_width)), jnp.zeros((rows, width))
    blank = Draft(tokens, tokens > 0, logq, steps=jnp.int32(0), probs=raw if context.is_traced else None)
    first = add(blank, jnp.ones(rows), root, context.active)
    so_far = jax.lax.while_loop(
        lambda x: (x.draft.steps < (depth or width)) & goes_on(x).any(), extend, first
    )
    return so_far.draft, so_far.cache


class _Candidates(NamedTuple):
    """The W likeliest nodes of each depth, in falling order. The first K of a depth are its beam."""

    tokens: Int[Array, "B *depth W"]
    probs: Float32[Array, "B *depth W"]  # path probabilities; -1 where there is no node
    parents: Int[Array, "B *depth W"]  # in the beam before
    raw: Float32[Array, "B *depth W"] | None  # for `Draft.probs`


class _Beam(NamedTuple):
    """The nodes of one step."""

    probs: Float32[Array, "B K"]
    is_copy: Bool[Array, "B K"]  # the path to it is the one that lookup gives
    ancestor_mask: Bool[Array, "B K slots"]
    paths: Int[Array, "B K depth"] | None  # the drafts that lead to it, if processors will ask


def tree(
    advance: Advance,
    root: Step,
    slot: Int[Array, " B"],
    context: Context,
    width: int,
    shape: TreeShape | None = None,
) -> tuple[Draft, PyTree]:
    """Reads the likeliest nodes of each depth, and keeps the likeliest of all their children.

    With a narrow beam that is EAGLE-2's tree (Li et al., 2024), and with one of `width` it is DDTree (Ringel
    and Romano, 2026). Lookup may add its guess. But for a `Tree`, the depth varies and the noise is used.
    """
    effort, rows = context.effort, len(slot)
    assert effort is not None
    is_fixed = effort.top_k > 0
    shape = shape or (TreeShape(effort.depth, effort.top_k, effort.top_k) if is_fixed else TreeShape())
    depth, beam_size = min(shape.depth, width), min(shape.beam, width)
    copied, weights = _guess(context, depth)

    def children(beam: _Beam, step: Step, index: Array | int) -> _Candidates:
        logits = step.logits
        if beam.paths is not None:
            logits = jnp.broadcast_to(logits, (*beam.probs.shape, logits.shape[2]))
        scores = context.preferences(logits, index, beam.paths, raw=is_fixed)
        tokens, probs = (_top_k if is_fixed else likeliest)(scores, shape.children)
        probs = probs if step.confidence is None or is_fixed else _tempered(probs, step.confidence)
        tokens = jnp.broadcast_to(tokens, (*beam.probs.shape, tokens.shape[2]))
        guess = jnp.broadcast_to(copied[:, index, None, None], (*beam.probs.shape, 1))
        weight, agrees = (weights[:, index, None] * beam.is_copy)[..., None], tokens == guess
        mixed = [(1 - weight) * probs + weight * agrees, weight * ~agrees.any(-1, keepdims=True)]
        probs, above = jnp.concatenate(mixed, -1).clip(max=1), beam.probs[..., None]
        probs = jnp.where((probs > 0) & (above > 0), jnp.maximum(probs * above, TINY), -1).reshape(rows, -1)
        spare = (0, 0), (0, max(width - probs.shape[1], 0))
        probs, chosen = jax.lax.top_k(jnp.pad(probs, spare, constant_values=-1), width)
        tokens = jnp.concatenate([tokens, guess], -1)
        raw = pick(_raw_probs(step.logits, tokens).reshape(rows, -1), chosen) if context.is_traced else None
        return _Candidates(pick(tokens.reshape(rows, -1), chosen), probs, chosen // tokens.shape[2], raw)

    def pays(carry: tuple) -> Array:
        steps, found = carry[:2]
        newest = found.probs[:, steps - 1, :beam_size]
        weakest = jax.lax.top_k(found.probs.reshape(rows, -1), width)[0][:, -1:]
        gain = jnp.maximum(newest * shape.child_yield - jnp.maximum(weakest, effort.least_node), 0).sum(1)
        return (steps < depth) & (_mean(gain, context.active) >= effort.least_step)

    def deepen(carry: tuple) -> tuple:
        steps, found, beam, carried, cache = carry
        last = steps - 1
        tokens, probs, parents = (field[:, last, :beam_size] for field in found[:3])
        is_own = jnp.arange(beam.ancestor_mask.shape[2]) == last * beam_size + jnp.arange(beam_size)[:, None]
        is_live = context.active[:, None] & (probs * shape.child_yield >= effort.least_node)
        is_copy = pick(beam.is_copy, parents) & (tokens == copied[:, last, None])
        paths = None if beam.paths is None else pick(beam.paths, parents).at[..., last].set(tokens)
        beam = _Beam(probs * is_live, is_copy, pick(beam.ancestor_mask, parents) | is_own, paths)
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

    places = found.parents + (jnp.arange(depth)[:, None] - 1) * width
    chosen, probs, parents = likeliest_nodes(found.probs, places, width)
    tokens, raw = jax.tree.map(lambda x: pick(x.reshape(rows, -1), chosen), (found.tokens, found.raw))
    return Draft(tokens, probs >= effort.least_node, parents=parents, steps=steps, probs=raw), cache
