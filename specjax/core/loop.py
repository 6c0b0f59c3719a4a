"""Draft, verify, accept, resample, repeat: the only decoding loop. Plain decoding is this loop at width 0.

Between rounds, the target's cache holds every committed token but the last. Whatever lies in later slots is
never attended to, so discarding a rejected draft takes no work.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int, Key, UInt32

from specjax.core import sampling, trees
from specjax.core.protocols import (
    Choice,
    Context,
    Draft,
    Drafter,
    Effort,
    Model,
    Policy,
    PyTree,
    Span,
    TreeSpan,
    Verdict,
    Verifier,
)
from specjax.utils.errors import SpecjaxError

TRACE_ROUNDS = 64  # the most rounds in one call of `run`

# Takes notes on a round, for the trace, from the completed draft and the target's distributions.
TraceHook = Callable[[Draft, Float32[Array, "B N V"]], PyTree]


class Params(NamedTuple):
    target: PyTree
    drafter: PyTree
    policy: PyTree = None


@struct.dataclass
class Rows:
    """Each row's request, and how far it has got."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    limit: Int[Array, " B"]  # the length at which the row stops
    active: Bool[Array, " B"]
    seed: UInt32[Array, "B 2"]
    settings: sampling.Settings
    is_end: Bool[Array, "B V"]
    seen: Bool[Array, "B V"]  # for the repetition penalty

    def context(self, keys: Key[Array, "B N"], vocabulary: int, effort: Effort | None = None) -> Context:
        return Context(
            self.tokens, self.length, self.active, self.settings, self.seen, keys, vocabulary, effort
        )


@struct.dataclass
class State:
    """Every array leads with B, so that a new request can replace a finished row."""

    rows: Rows
    cache: PyTree
    drafter: PyTree
    policy: PyTree = None


@struct.dataclass
class Round:
    """What a round did. Nothing past a row's end is counted, except in `scored`."""

    tokens: Int[Array, "B N"]
    count: Int[Array, " B"]
    proposed: Int[Array, " B"]
    accepted: Int[Array, " B"]
    scored: Int[Array, " B"]  # nodes that the target read
    failed: Bool[Array, " B"]  # the target's logits were not finite
    steps: Any = None  # [B]: the drafter's passes
    width: Any = None  # [B]: as the policy chose
    at_leaf: Any = None  # [B]: in a tree, nothing was drafted after the last accepted node
    notes: PyTree = None
    metrics: dict[str, Float32[Array, " B"]] = struct.field(default_factory=dict)  # the parts' own


class _Carry(NamedTuple):
    state: State
    trace: Round
    done: Int[Array, ""]
    choice: Choice


_FIXED = Choice(0, None, True)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Loop:
    target: Model
    drafter: Drafter
    verifier: Verifier
    width: int  # with a policy, the most that it chooses
    trace_hook: TraceHook = lambda draft, logp: None
    policy: Policy | None = None

    def round(self, params: Params, state: State, width: int, choice: Choice = _FIXED) -> tuple[State, Round]:
        rows = state.rows
        draft_keys, verify_keys = _keys(rows, width + 1, self.verifier.shares_noise)

        # 1. Draft: propose W tokens for each row, as a chain or a tree.
        context = rows.context(draft_keys, self.target.vocabulary, choice.effort)
        draft, drafter_state = self._propose(params, state.drafter, context, width)
        draft, span = _complete(draft, context, self.target, choice.verified)

        # 2. Verify: one pass of the target scores the last committed token and every draft.
        hidden, features, cache = self.target.forward(params.target, state.cache, span, self.drafter.taps)
        logp, finite = _distributions(self.target.unembed(params.target, hidden, span.live), span, rows)

        # 3. Accept a path of drafts, and 4. resample the token after it.
        verdict = self.verifier.verify(draft, logp, verify_keys) if width else _drawn(logp, verify_keys)
        path, accepted = _path(span, verdict)

        # 5. Commit: each row advances by its own count, and `run` repeats.
        nodes, finite, features = jax.tree.map(lambda x: trees.pick(x, path), (span.tokens, finite, features))
        rows, record = _commit(rows, nodes, span.count, accepted, verdict.token, finite)
        cache = self.target.commit(cache, span, path, record.count)
        drafter_state = self._show(params, drafter_state, Span(nodes, span.start, record.count), features)
        committed = Span(record.tokens, state.rows.length, record.count)
        drafter_state = self.drafter.observe(params.drafter, drafter_state, committed)
        policy = self.policy and self.policy.update(
            state.policy, width, path[:, 1:], draft.steps, span.count - 1
        )
        return State(rows, cache, drafter_state, policy), self._traced(record, draft, logp, path)

    def run(
        self, params: Params, state: State, max_rounds: Int[Array, ""]
    ) -> tuple[State, Round, Int[Array, ""]]:
        """Repeats until a row finishes, the cache fills or `max_rounds` pass.

        Returns the state, a trace of TRACE_ROUNDS stacked rounds, and how many of those happened.
        """
        was_active = state.rows.active
        rows, capacity = state.rows.tokens.shape
        widths = self.widths(rows)

        def unfinished(carry: _Carry) -> Array:
            now = carry.state.rows
            can_go_on = now.active & (now.length + self.width < capacity)
            return (carry.done < jnp.minimum(max_rounds, TRACE_ROUNDS)) & (can_go_on == was_active).all()

        def choose(state: State) -> Choice:
            return (
                self.policy.choose(params.policy, state.policy, state.rows.active) if self.policy else _FIXED
            )

        def step(width: int, carry: _Carry) -> _Carry:
            state, record = self.round(params, carry.state, width, carry.choice if self.policy else _FIXED)
            trace = jax.tree.map(lambda past, new: _logged(past, carry.done, new), carry.trace, record)
            return _Carry(state, trace, carry.done + 1, choose(state))

        def each_width(carry: _Carry) -> _Carry:
            # A loop for each, one after another. With `lax.switch`, XLA would copy every cache.
            for index, width in enumerate(widths):
                carry = jax.lax.while_loop(
                    lambda now, index=index: unfinished(now) & (now.choice.width_index == index),  # type: ignore[misc]
                    functools.partial(step, width),
                    carry,
                )
            return carry

        blank = jax.eval_shape(lambda: self._empty_round(rows, widths[-1]))
        trace = jax.tree.map(lambda field: jnp.zeros((TRACE_ROUNDS, *field.shape), field.dtype), blank)
        body = each_width if self.policy else functools.partial(step, self.width)
        return jax.lax.while_loop(unfinished, body, _Carry(state, trace, jnp.int32(0), choose(state)))[:3]

    def widths(self, rows: int) -> tuple[int, ...]:
        return self.policy.widths(rows) if self.policy else (self.width,)

    def _propose(self, params: Params, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        if not width:
            return Draft(context.tokens[:, :0], steps=0), state
        proposal = self.drafter.propose(params.drafter, state, context, width)
        draft, state = _checked(proposal, (len(context.length), width, self.target.logit_width))
        if draft.parents is not None and not self.verifier.takes_trees:
            raise SpecjaxError(
                "the draft is a tree, and this verifier takes chains; use the verifier 'coupled'"
            )
        return draft, state

    def _traced(
        self, record: Round, draft: Draft, logp: Float32[Array, "B N V"], path: Int[Array, "B N"]
    ) -> Round:
        steps, width = (jnp.full_like(record.count, x) for x in (draft.steps, draft.tokens.shape[1]))
        at_leaf = jnp.zeros_like(record.failed)
        if draft.parents is not None and draft.valid is not None:
            at_leaf = ~((draft.parents == path.max(1, keepdims=True)) & draft.valid).any(1)
        return replace(record, steps=steps, width=width, at_leaf=at_leaf, notes=self.trace_hook(draft, logp))

    def _empty_round(self, rows: int, width: int) -> Round:
        count, nodes = jnp.zeros(rows, jnp.int32), jnp.zeros((rows, width + 1), jnp.int32)
        logp = sampling.certain(nodes, self.target.logit_width)
        draft = Draft(nodes[:, 1:], nodes[:, 1:] > 0, logp[:, 1:])
        return self._traced(Round(nodes, count, count, count, count, count > 0), draft, logp, nodes)

    def prefill(self, params: Params, state: State, chunk: Span) -> State:
        _, features, cache = self.target.forward(params.target, state.cache, chunk, self.drafter.taps)
        path = jnp.broadcast_to(jnp.arange(chunk.tokens.shape[1]), chunk.tokens.shape)
        cache = self.target.commit(cache, chunk, path, chunk.count)
        drafter_state = self._show(params, state.drafter, chunk, features)
        return replace(state, cache=cache, drafter=self.drafter.prefill(params.drafter, drafter_state, chunk))

    def _show(
        self, params: Params, state: PyTree, span: Span, features: Float32[Array, "B N F"] | None
    ) -> PyTree:
        return (
            state if features is None else self.drafter.read_features(params.drafter, state, span, features)
        )

    def init(self, rows: Rows) -> State:
        shape = rows.tokens.shape
        policy = self.policy and self.policy.init(shape[0])
        return State(rows, self.target.init_cache(*shape), self.drafter.init(*shape), policy)

    def restart(self, used: State, rows: Rows) -> State:
        """As `init`, in the memory of a state that is no longer needed."""
        return replace(self.init(rows), cache=self.target.reset(used.cache))

    @property
    def params(self) -> Params:
        return Params(self.target.params, self.drafter.params, self.policy and self.policy.params)


def _logged(past: Array, index: Int[Array, ""], new: Array) -> Array:
    """A narrow round fills the low corner of its place."""
    missing = [(0, room - size) for room, size in zip(past.shape[1:], new.shape, strict=True)]
    return past.at[index].set(jnp.pad(new, missing))


def _keys(rows: Rows, nodes: int, shared: bool) -> tuple[Key[Array, "B N"], Key[Array, "B N"]]:
    """Keys for the draft and for the verifier. A row's length names its round, as it grows in every one."""

    def for_row(seed: Array, length: Array) -> tuple[Array, Array]:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if shared:
            by_position = jax.vmap(lambda node: jax.random.fold_in(key, length + node))(jnp.arange(nodes))
            return by_position, by_position
        # Noise keyed by position would come back after a rejection, which biases the output.
        fresh = jax.random.split(jax.random.fold_in(key, length), (2, nodes))
        return fresh[0], fresh[1]

    return jax.vmap(for_row)(rows.seed, rows.length)


def _checked(proposal: tuple[Draft, PyTree], shape: tuple[int, int, int]) -> tuple[Draft, PyTree]:
    if not isinstance(proposal, tuple) or len(proposal) != 2 or not isinstance(proposal[0], Draft):
        raise SpecjaxError(f"`propose` gave a {type(proposal).__name__}; make it return (Draft, state)")
    for name, wanted in {
        "tokens": shape[:2],
        "valid": shape[:2],
        "parents": shape[:2],
        "logq": shape,
    }.items():
        if (field := getattr(proposal[0], name)) is not None and field.shape != wanted:
            raise SpecjaxError(f"the draft's {name} has shape {field.shape}, not {wanted}; mend `propose`")
    if jnp.ndim(proposal[0].steps):
        raise SpecjaxError("the draft's steps is an array; give one number for all the rows")
    return proposal


def _complete(draft: Draft, context: Context, target: Model, verified: Array) -> tuple[Draft, Span]:
    """Fills in a draft's optional fields, disarms a broken one, and lays it out after the last token."""
    valid = (draft.tokens >= 0) & (draft.tokens < target.vocabulary) & context.active[:, None]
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
        return Draft(tokens, valid, logq, steps=draft.steps), Span(nodes, start, count)
    parents = jnp.where(valid, draft.parents, 0).astype(jnp.int32)
    span = TreeSpan(nodes, start, count, start, trees.ancestry(parents))
    return Draft(tokens, valid, logq, parents, draft.steps), span


def _distributions(
    logits: Float32[Array, "B N V"], span: Span, rows: Rows
) -> tuple[Float32[Array, "B N V"], Bool[Array, "B N"]]:
    """The target's distribution after each node, and whether its logits were finite."""
    finite = jnp.isfinite(logits)
    ancestor_mask = span.branches[1] if span.branches else jnp.tri(logits.shape[1], dtype=bool)
    on_path = jnp.where(ancestor_mask, span.tokens[:, None], -1)
    logp = sampling.distribution(jnp.where(finite, logits, 0), rows.settings, rows.seen, on_path)
    return logp, finite.all(-1)


def _drawn(logp: Float32[Array, "B 1 V"], keys: Key[Array, "B 1"]) -> Verdict:
    """A round with no draft only draws, so no verifier has to cope with an empty one."""
    return Verdict(jnp.zeros(len(logp), jnp.int32), sampling.draw(logp[:, 0], keys[:, 0]))


def _path(span: Span, verdict: Verdict) -> tuple[Int[Array, "B N"], Int[Array, " B"]]:
    """The root and the accepted nodes, followed by zeros, and how many drafts that makes."""
    if span.branches and verdict.last is None:
        raise SpecjaxError("the draft is a tree, and the verdict does not name a node; set Verdict.last")
    last = verdict.accepted if verdict.last is None else verdict.last
    last, node = jnp.clip(last, 0, jnp.maximum(span.count - 1, 0)), jnp.arange(span.tokens.shape[1])
    path = (
        trees.path_to(last, span.branches[1]) if span.branches else jnp.where(node <= last[:, None], node, 0)
    )
    return path.astype(jnp.int32), (path > 0).sum(1, dtype=jnp.int32)


def _commit(
    rows: Rows,
    nodes: Int[Array, "B N"],
    scored: Int[Array, " B"],
    accepted: Int[Array, " B"],
    token: Int[Array, " B"],
    finite: Bool[Array, "B N"],
) -> tuple[Rows, Round]:
    """Appends the accepted drafts and the verifier's token, as far as an end token or the row's limit."""
    node, proposed = jnp.arange(finite.shape[1]), jnp.maximum(scored - 1, 0)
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
    proposed = jnp.where(ended, jnp.minimum(proposed, count), proposed)
    return rows, Round(tokens, count, proposed, jnp.minimum(accepted, count), scored, failed)
