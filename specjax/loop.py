"""Draft, verify, accept, resample, repeat: the only decoding loop. Plain decoding is this loop at width 0.

Between rounds, the target's cache holds every committed token but the last. Whatever lies in later slots is
never attended to, so discarding a rejected draft takes no work.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int, Key, UInt32

from specjax import sampling
from specjax.errors import SpecjaxError
from specjax.protocols import Context, Draft, Drafter, Model, Span, Tree, Verdict, Verifier

TRACE_ROUNDS = 64  # the most rounds in one call of `run`

# Takes notes on a round, for the trace, from the completed draft and the target's distributions.
Watch = Callable[[Draft, Float32[Array, "B N V"]], Tree]


class Params(NamedTuple):
    target: Tree
    drafter: Tree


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

    def context(self, keys: Key[Array, "B N"], vocabulary: int) -> Context:
        return Context(self.tokens, self.length, self.active, self.settings, self.seen, keys, vocabulary)


@struct.dataclass
class State:
    """Every array leads with B, so that a new request can replace a finished row."""

    rows: Rows
    cache: Tree
    drafter: Tree


@struct.dataclass
class Round:
    """What a round did. Nothing past a row's end is counted, except in `scored`."""

    tokens: Int[Array, "B N"]
    count: Int[Array, " B"]
    proposed: Int[Array, " B"]
    accepted: Int[Array, " B"]
    scored: Int[Array, " B"]  # nodes that the target read
    failed: Bool[Array, " B"]  # the target's logits were not finite
    notes: Tree = None


@dataclass(frozen=True)
class Loop:
    target: Model
    drafter: Drafter
    verifier: Verifier
    width: int
    watch: Watch = lambda draft, logp: None

    def round(self, params: Params, state: State) -> tuple[State, Round]:
        rows = state.rows
        draft_keys, verify_keys = _keys(rows, self.width + 1, self.verifier.shares_noise)

        # 1. Draft: propose W tokens for each row.
        context = rows.context(draft_keys, self.target.vocabulary)
        proposal = self.drafter.propose(params.drafter, state.drafter, context, self.width)
        draft, drafter_state = _checked(proposal, (len(rows.length), self.width, self.target.logit_width))
        draft, proposed = _complete(draft, rows, self.target)

        # 2. Verify: one pass of the target scores the last committed token and every draft.
        nodes = jnp.concatenate([context.last(1), draft.tokens], axis=1)
        span = Span(nodes, start=rows.length - 1, count=jnp.where(rows.active, 1 + proposed, 0))
        hidden, features, cache = self.target.forward(params.target, state.cache, span, self.drafter.taps)
        logp, finite = _distributions(self.target.unembed(params.target, hidden, span.live), nodes, rows)

        # 3. Accept a prefix of the drafts, and 4. resample the token after it.
        verdict = self.verifier.verify(draft, logp, verify_keys)

        # 5. Commit: each row advances by its own count, and `run` repeats.
        rows, record = _commit(rows, draft, proposed, verdict, finite)
        committed = Span(record.tokens, start=state.rows.length, count=record.count)
        drafter_state = self._show(params, drafter_state, replace(span, count=record.count), features)
        drafter_state = self.drafter.observe(params.drafter, drafter_state, committed)
        return State(rows, cache, drafter_state), replace(record, notes=self.watch(draft, logp))

    def run(
        self, params: Params, state: State, max_rounds: Int[Array, ""]
    ) -> tuple[State, Round, Int[Array, ""]]:
        """Repeats until a row finishes, the cache fills or `max_rounds` pass.

        Returns the state, a trace of TRACE_ROUNDS stacked rounds, and how many of those happened.
        """
        was_active = state.rows.active
        rows, capacity = state.rows.tokens.shape

        def unfinished(carry: tuple[State, Round, Array]) -> Array:
            now, done = carry[0].rows, carry[2]
            can_go_on = now.active & (now.length + self.width < capacity)
            return (done < jnp.minimum(max_rounds, TRACE_ROUNDS)) & (can_go_on == was_active).all()

        def step(carry: tuple[State, Round, Array]) -> tuple[State, Round, Array]:
            state, trace, done = carry
            state, record = self.round(params, state)
            return state, jax.tree.map(lambda past, new: past.at[done].set(new), trace, record), done + 1

        blank = jax.eval_shape(lambda: self._blank_round(rows))
        trace = jax.tree.map(lambda field: jnp.zeros((TRACE_ROUNDS, *field.shape), field.dtype), blank)
        return jax.lax.while_loop(unfinished, step, (state, trace, jnp.int32(0)))

    def _blank_round(self, rows: int) -> Round:
        count, nodes = jnp.zeros(rows, jnp.int32), jnp.zeros((rows, self.width + 1), jnp.int32)
        logp = sampling.certain(nodes, self.target.logit_width)
        notes = self.watch(Draft(nodes[:, 1:], nodes[:, 1:] > 0, logp[:, 1:]), logp)
        return Round(nodes, count, count, count, count, count > 0, notes)

    def prefill(self, params: Params, state: State, chunk: Span) -> State:
        _, features, cache = self.target.forward(params.target, state.cache, chunk, self.drafter.taps)
        drafter_state = self._show(params, state.drafter, chunk, features)
        return State(state.rows, cache, self.drafter.prefill(params.drafter, drafter_state, chunk))

    def _show(
        self, params: Params, state: Tree, span: Span, features: Float32[Array, "B N F"] | None
    ) -> Tree:
        return (
            state if features is None else self.drafter.read_features(params.drafter, state, span, features)
        )

    def init(self, rows: Rows) -> State:
        shape = rows.tokens.shape
        return State(rows, self.target.init_cache(*shape), self.drafter.init(*shape))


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


def _checked(proposal: tuple[Draft, Tree], shape: tuple[int, int, int]) -> tuple[Draft, Tree]:
    if not isinstance(proposal, tuple) or len(proposal) != 2 or not isinstance(proposal[0], Draft):
        raise SpecjaxError(f"`propose` gave a {type(proposal).__name__}; make it return (Draft, state)")
    for name, wanted in (("tokens", shape[:2]), ("valid", shape[:2]), ("logq", shape)):
        if (field := getattr(proposal[0], name)) is not None and field.shape != wanted:
            raise SpecjaxError(f"the draft's {name} has shape {field.shape}, not {wanted}; mend `propose`")
    return proposal


def _complete(draft: Draft, rows: Rows, target: Model) -> tuple[Draft, Int[Array, " B"]]:
    """Fills in a draft's optional fields, disarms a broken one, and counts each row's proposals."""
    valid = (draft.tokens >= 0) & (draft.tokens < target.vocabulary) & rows.active[:, None]
    valid = jnp.cumprod(valid if draft.valid is None else valid & draft.valid, axis=1).astype(bool)
    tokens = jnp.where(valid, draft.tokens, 0).astype(jnp.int32)
    logq = sampling.certain(tokens, target.logit_width)
    if draft.logq is not None:
        # Treating a token as a fixed proposal is exact however it came about.
        given = draft.logq.astype(jnp.float32)
        usable = (given < jnp.inf).all(-1) & (sampling.value_at(given, tokens) > -jnp.inf)
        logq = jnp.where(usable[..., None], given, logq)
    return Draft(tokens, valid, logq), valid.sum(1, dtype=jnp.int32)


def _distributions(
    logits: Float32[Array, "B N V"], nodes: Int[Array, "B N"], rows: Rows
) -> tuple[Float32[Array, "B N V"], Bool[Array, "B N"]]:
    """The target's distribution after each node, and whether its logits were finite."""
    finite = jnp.isfinite(logits)
    on_path = jnp.where(jnp.tri(nodes.shape[1], dtype=bool), nodes[:, None], -1)
    logp = sampling.distribution(jnp.where(finite, logits, 0), rows.settings, rows.seen, on_path)
    return logp, finite.all(-1)


def _commit(
    rows: Rows, draft: Draft, proposed: Int[Array, " B"], verdict: Verdict, finite: Bool[Array, "B N"]
) -> tuple[Rows, Round]:
    """Appends the accepted drafts and the verifier's token, as far as an end token or the row's limit."""
    node = jnp.arange(finite.shape[1])
    accepted = jnp.clip(verdict.accepted, 0, proposed).astype(jnp.int32)
    drafts = jnp.pad(draft.tokens, ((0, 0), (0, 1)))
    tokens = jnp.where(node < accepted[:, None], drafts, verdict.token[:, None]).astype(jnp.int32)
    positions = rows.length[:, None] + node

    is_last = (sampling.value_at(rows.is_end[:, None], tokens) > 0) | (positions + 1 >= rows.limit[:, None])
    kept = rows.active[:, None] & (node <= accepted[:, None]) & (jnp.cumsum(is_last, 1) - is_last == 0)
    count = kept.sum(1, dtype=jnp.int32)
    ended, failed = (kept & is_last).any(1), (kept & ~finite).any(1)

    scored = jnp.where(rows.active, 1 + proposed, 0)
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
