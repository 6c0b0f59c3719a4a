"""The loop's own share of each stage, and its checks of what the parts give, which cost nothing to run."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int, Key, Shaped

from specjax.core import processors, sampling, trees
from specjax.core.protocols import (
    Context,
    Draft,
    Metrics,
    Model,
    PyTree,
    Round,
    Scores,
    Span,
    TreeSpan,
    Verdict,
)
from specjax.core.state import Rows
from specjax.utils.errors import SpecjaxError


def round_keys(rows: Rows, nodes: int, shared: bool) -> tuple[Key[Array, "B N"], Key[Array, "B N"]]:
    """Keys for the draft and for the verifier. They fold in the row's length, which each round raises."""

    def for_row(seed: Array, length: Array) -> tuple[Array, Array]:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if shared:
            by_position = jax.vmap(lambda node: jax.random.fold_in(key, length + node))(jnp.arange(nodes))
            return by_position, by_position
        # Noise keyed by position would come back after a rejection, which biases the output.
        fresh = jax.random.split(jax.random.fold_in(key, length), (2, nodes))
        return fresh[0], fresh[1]

    return jax.vmap(for_row)(rows.seed, rows.length)


def complete(
    draft: Draft, context: Context, target: Model, verified: Bool[Array, ""] | bool
) -> tuple[Draft, Span]:
    """Fills in a draft's optional fields, disarms a broken one, and lays it out after the last token."""
    valid = (draft.tokens >= 0) & (draft.tokens < target.vocabulary) & context.active[:, None]
    if context.max_drafts is not None:
        valid &= jnp.arange(valid.shape[1]) < context.max_drafts[:, None]
    if draft.parents is not None:
        valid &= (draft.parents >= 0) & (draft.parents <= jnp.arange(valid.shape[1]))
    valid = jnp.cumprod(valid if draft.valid is None else valid & draft.valid, axis=1).astype(bool)
    tokens = jnp.where(valid, draft.tokens, 0).astype(jnp.int32)
    logq = sampling.certain(tokens, target.logit_width)
    if draft.logq is not None:
        # Treating a token as a fixed proposal is exact however it came about.
        given = draft.logq.astype(jnp.float32)
        usable = (given < jnp.inf).all(-1) & (sampling.value_at(given, tokens) > -jnp.inf)
        logq = jnp.where(usable[..., None], given, logq)
    nodes, start = jnp.concatenate([context.last(1), tokens], axis=1), context.length - 1
    count = jnp.where(context.active & verified, 1 + valid.sum(1, dtype=jnp.int32), 0)
    if draft.parents is None:
        return replace(draft, tokens=tokens, valid=valid, logq=logq), Span(nodes, start, count)
    parents = jnp.where(valid, draft.parents, 0).astype(jnp.int32)
    ancestor_mask = trees.ancestry(parents)
    span = TreeSpan(nodes, start, count, start, ancestor_mask, ancestor_mask.sum(-1) - 1)
    return replace(draft, tokens=tokens, valid=valid, logq=logq, parents=parents), span


def score(
    hidden: Shaped[Array, "B N H"],
    logits: Float[Array, "..."],
    draft: Draft,
    span: Span,
    context: Context,
) -> tuple[Scores, Bool[Array, "B N"]]:
    """The target's distribution after each node, and whether it had finite logits and a token to give."""
    require_shape("the target's logits", logits, (*span.tokens.shape, context.logit_width), "it")
    finite = jnp.isfinite(logits)
    logits = jnp.where(finite, logits, 0).astype(jnp.float32)
    ancestor_mask = span.branches[1] if span.branches else jnp.tri(logits.shape[1], dtype=bool)
    on_path = jnp.where(ancestor_mask, span.tokens[:, None], -1)
    changed, finite = logits, finite.all(-1)
    if context._processors is not None:
        changed, is_usable = processors.processed(context._processors, draft, logits)
        finite &= is_usable
    logp = sampling.distribution(changed, context._settings, context._seen, on_path)
    return Scores(logp, logits, jnp.where(span.live[..., None], hidden, 0)), finite


def drawn(logp: Float32[Array, "B 1 V"], keys: Key[Array, "B 1"]) -> Verdict:
    """A round with no draft only draws, so no verifier has to cope with an empty one."""
    return Verdict(jnp.zeros(len(logp), jnp.int32), sampling.draw(logp[:, 0], keys[:, 0]))


def _accepted_path(span: Span, verdict: Verdict) -> Int[Array, "B N"]:
    """The root and the accepted nodes, followed by zeros."""
    if span.branches and verdict.last is None:
        raise SpecjaxError("the draft is a tree, and the verdict does not name a node; set Verdict.last")
    last = verdict.accepted if verdict.last is None else verdict.last
    last, node = jnp.clip(last, 0, jnp.maximum(span.count - 1, 0)), jnp.arange(span.tokens.shape[1])
    path = (
        trees.path_to(last, span.branches[1]) if span.branches else jnp.where(node <= last[:, None], node, 0)
    )
    return path.astype(jnp.int32)


def commit(
    rows: Rows,
    draft: Draft,
    span: Span,
    verdict: Verdict,
    finite: Bool[Array, "B N"],
) -> tuple[Rows, Round]:
    """Appends the accepted drafts and the verifier's token, as far as an end token or the row's limit."""
    path, token = _accepted_path(span, verdict), verdict.token
    nodes, finite = trees.pick(span.tokens, path), trees.pick(finite, path)
    node, accepted = jnp.arange(path.shape[1]), (path > 0).sum(1, dtype=jnp.int32)
    tokens = jnp.where(node < accepted[:, None], jnp.roll(nodes, -1, 1), token[:, None]).astype(jnp.int32)
    positions = rows.length[:, None] + node

    is_last = (sampling.value_at(rows.is_end[:, None], tokens) > 0) | (positions + 1 >= rows.limit[:, None])
    kept = rows.active[:, None] & (node <= accepted[:, None]) & (jnp.cumsum(is_last, 1) - is_last == 0)
    count = kept.sum(1, dtype=jnp.int32)
    ended, failed = (kept & is_last).any(1), (kept & ~finite).any(1)

    written = sampling.one_hot(jnp.where(kept, positions, -1), rows.tokens.shape[1])
    rows = replace(
        rows,
        tokens=jnp.where(written.any(1), (written * tokens[..., None]).max(1), rows.tokens),
        length=rows.length + count,
        active=rows.active & ~ended & ~failed,
        seen=rows.seen | sampling.one_hot(jnp.where(kept, tokens, -1), rows.seen.shape[1]).any(1),
    )
    proposed = jnp.maximum(span.count - 1, 0)
    proposed = jnp.where(ended, jnp.minimum(proposed, count), proposed)
    accepted = jnp.minimum(accepted, count)
    steps, width = (jnp.full_like(count, x) for x in (draft.steps, draft.tokens.shape[1]))
    at_leaf = jnp.zeros_like(failed)
    if draft.parents is not None and draft.valid is not None:
        at_leaf = ~((draft.parents == path.max(1, keepdims=True)) & draft.valid).any(1)
    return rows, Round(tokens, count, proposed, accepted, path, span.count, failed, steps, width, at_leaf)


def require_shape(what: str, value: ArrayLike | None, wanted: tuple[int, ...], culprit: str) -> None:
    if value is not None and jnp.shape(value) != wanted:
        raise SpecjaxError(f"{what} has shape {jnp.shape(value)}, not {wanted}; mend {culprit}")


def _require_pair(given: object, kind: type, method: str) -> None:
    if not isinstance(given, tuple) or len(given) != 2 or not isinstance(given[0], kind):
        found = given[0] if isinstance(given, tuple) and len(given) == 2 else given
        wanted = f"a {kind.__name__}" if found is not given else f"({kind.__name__}, state)"
        raise SpecjaxError(f"`{method}` gave a {type(found).__name__}; make it return {wanted}")


def checked_draft(given: tuple[Draft, PyTree], shape: tuple[int, int, int]) -> tuple[Draft, PyTree]:
    _require_pair(given, Draft, "propose")
    for name in ("tokens", "valid", "parents", "logq"):
        wanted = shape if name == "logq" else shape[:2]
        require_shape(f"the draft's {name}", getattr(given[0], name), wanted, "`propose`")
    if jnp.ndim(given[0].steps):
        raise SpecjaxError("the draft's steps is an array; give one number for all the rows")
    return given


def checked_verdict(given: tuple[Verdict, PyTree], rows: int) -> tuple[Verdict, PyTree]:
    _require_pair(given, Verdict, "verify")
    for name in ("accepted", "token", "last"):
        require_shape(f"the verdict's {name}", getattr(given[0], name), (rows,), "`verify`")
    return given


def merged_metrics(rows: int, *of_parts: Metrics) -> dict[str, Float32[Array, " B"]]:
    merged = {}
    for metrics in of_parts:
        if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
            raise SpecjaxError("a part's metrics are not named; give a dict from names to arrays")
        for name, value in metrics.items():
            if name in merged:
                raise SpecjaxError(f"two parts report the metric {name!r}; rename one")
            if jnp.ndim(value):
                require_shape(f"the metric {name!r}", value, (rows,), "the part that reports it")
            merged[name] = jnp.full(rows, value, jnp.float32)
    return merged
