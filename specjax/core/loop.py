"""Draft, verify, accept, resample, repeat: the only decoding loop. Plain decoding is this loop at width 0.

Between rounds, the target's cache holds every committed token but the last. Whatever lies in later slots is
never attended to, so discarding a rejected draft takes no work.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, Key

from specjax.core import policies, stages, trees, validation
from specjax.core.policies import FIXED
from specjax.core.protocols import (
    BatchPolicy,
    CausalModel,
    Choice,
    Context,
    Draft,
    Drafter,
    Policy,
    PyTree,
    Scores,
    Span,
    Verdict,
    Verifier,
)
from specjax.core.protocols.context import BoundModel
from specjax.core.protocols.model import takes_trees
from specjax.core.protocols.verifier import uses_context
from specjax.core.state import Params, Round, Rows, State
from specjax.utils.errors import SpecjaxError

TRACE_ROUNDS = 64  # the most rounds in one call of `run`

# Takes notes on a round, for the trace, from the completed draft and the target's distributions.
TraceHook = Callable[[Draft, Float32[Array, "B N V"]], PyTree]


class _Carry(NamedTuple):
    state: State
    trace: Round
    done: Int[Array, ""]
    choice: Choice


@dataclass(frozen=True)
class Loop:
    target: CausalModel
    drafter: Drafter
    verifier: Verifier
    width: int  # with a policy, the most that it chooses
    trace_hook: TraceHook = lambda draft, logp: None
    policy: Policy | BatchPolicy | None = None

    def round(self, params: Params, state: State, width: int, choice: Choice = FIXED) -> tuple[State, Round]:
        draft_keys, verify_keys = stages.round_keys(state.rows, width + 1, self.verifier.shares_noise)

        # 1. Draft: propose W tokens for each row, as a chain or a tree.
        context = self.context(params, state.rows, draft_keys, choice)
        draft, drafter = self._propose(params, state.drafter, context, width)
        draft, span = stages.complete(draft, context, self.target, choice.verified)

        # 2. Verify: one pass of the target scores the last committed token and every draft.
        hidden, features, cache = self.target.forward(params.target, state.cache, span, self.drafter.taps)
        logits = self.target.unembed(params.target, hidden, span.live)
        scores, finite = stages.score(hidden, logits, span, state.rows)

        # 3. Accept a path of drafts, and 4. resample the token after it.
        verdict, verifier = self._verify(params, state.verifier, context, draft, scores, verify_keys)
        path = stages.accepted_path(span, verdict)

        # 5. Commit: each row advances by its own count, every part follows, and `run` repeats.
        rows, record = stages.commit(state.rows, draft, span, path, verdict.token, finite)
        cache = self.target.commit(cache, span, path, record.count)
        nodes, features = jax.tree.map(lambda x: trees.pick(x, path), (span.tokens, features))
        drafter = self._show(params, drafter, Span(nodes, span.start, record.count), features)
        drafter = self.drafter.observe(
            params.drafter, drafter, Span(record.tokens, context.length, record.count)
        )
        policy, metrics = policies.update(self.policy, params.policy, state.policy, record, path, draft.steps)

        metrics = validation.merged_metrics(len(path), draft.metrics, verdict.metrics, metrics)
        record = replace(record, notes=self.trace_hook(draft, scores.logp), metrics=metrics)
        return State(rows, cache, drafter, policy, verifier), record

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
            return policies.choose(self.policy, params.policy, state.policy, self.context(params, state.rows))

        # Jitted, so that learning a record's shapes and running the round share one tracing.
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def one_round(width: int, params: Params, state: State, choice: Choice) -> tuple[State, Round]:
            return self.round(params, state, width, FIXED if self.policy is None else choice)

        def step(width: int, carry: _Carry) -> _Carry:
            state, record = one_round(width, params, carry.state, carry.choice)
            return _Carry(state, _logged(carry.trace, carry.done, record), carry.done + 1, choose(state))

        def each_width(carry: _Carry) -> _Carry:
            # A loop for each, one after another. With `lax.switch`, XLA would copy every cache.
            for index, width in enumerate(widths):
                carry = jax.lax.while_loop(
                    lambda now, index=index: unfinished(now) & (now.choice.width_index == index),  # type: ignore[misc]
                    functools.partial(step, width),
                    carry,
                )
            return carry

        choice = choose(state)
        trace = _empty_trace([one_round.eval_shape(width, params, state, choice)[1] for width in widths])
        body = functools.partial(step, self.width) if self.policy is None else each_width
        return jax.lax.while_loop(unfinished, body, _Carry(state, trace, jnp.int32(0), choice))[:3]

    def widths(self, rows: int) -> tuple[int, ...]:
        return (self.width,) if self.policy is None else policies.widths(self.policy, rows)

    def context(
        self, params: Params, rows: Rows, keys: Key[Array, "B N"] | None = None, choice: Choice = FIXED
    ) -> Context:
        context = rows.context(keys, self.target.vocabulary, choice.effort)
        return replace(context, max_drafts=choice.max_drafts, _target=BoundModel(self.target, params.target))

    def _propose(self, params: Params, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        if not width:
            return Draft(context.tokens[:, :0], steps=0), state
        proposal = self.drafter.propose(params.drafter, state, context, width)
        draft, state = validation.checked_draft(proposal, (len(context.length), width, context.logit_width))
        if draft.parents is not None and not self.verifier.takes_trees:
            raise SpecjaxError(
                "the draft is a tree, and this verifier takes chains; use the verifier 'coupled'"
            )
        if draft.parents is not None and not takes_trees(self.target):
            raise SpecjaxError("the draft is a tree, and this target takes chains; draft a chain")
        return draft, state

    def _verify(
        self,
        params: Params,
        state: PyTree,
        context: Context,
        draft: Draft,
        scores: Scores,
        keys: Key[Array, "B N"],
    ) -> tuple[Verdict, PyTree]:
        if not draft.tokens.shape[1]:
            return stages.drawn(scores.logp, keys), state
        context = replace(context, _keys=keys)  # drawing with the draft's noise again would bias it
        given = self.verifier.verify_in_context(params.verifier, state, context, draft, scores, keys)
        method = "verify_in_context" if uses_context(self.verifier) else "verify"
        return validation.checked_verdict(given, len(keys), method)

    def prefill(self, params: Params, state: State, chunk: Span) -> State:
        _, features, cache = self.target.forward(params.target, state.cache, chunk, self.drafter.taps)
        path = jnp.broadcast_to(jnp.arange(chunk.tokens.shape[1]), chunk.tokens.shape)
        cache = self.target.commit(cache, chunk, path, chunk.count)
        drafter_state = self._show(params, state.drafter, chunk, features)
        return replace(state, cache=cache, drafter=self.drafter.prefill(params.drafter, drafter_state, chunk))

    def _show(
        self, params: Params, state: PyTree, span: Span, features: Float32[Array, "B N F"] | None
    ) -> PyTree:
        if features is None and self.drafter.taps:
            raise SpecjaxError("the target gave no features for the drafter's taps; mend `forward`")
        return (
            state if features is None else self.drafter.read_features(params.drafter, state, span, features)
        )

    def init(self, rows: Rows) -> State:
        shape = rows.tokens.shape
        policy = None if self.policy is None else self.policy.init(shape[0])
        verifier = self.verifier.init(*shape) if uses_context(self.verifier) else None
        return State(rows, self.target.init_cache(*shape), self.drafter.init(*shape), policy, verifier)

    def restart(self, used: State, rows: Rows) -> State:
        """As `init`, in the memory of a state that is no longer needed."""
        return replace(self.init(rows), cache=self.target.reset(used.cache))

    @property
    def params(self) -> Params:
        policy = None if self.policy is None else self.policy.params
        verifier = self.verifier.params if uses_context(self.verifier) else None
        return Params(self.target.params, self.drafter.params, policy, verifier)


def _empty_trace(shapes: list[Round]) -> Round:
    """Room for records of the last and widest shape, and for any width's metrics."""
    widest = replace(shapes[-1], metrics={name: x for each in shapes for name, x in each.metrics.items()})
    return jax.tree.map(lambda field: jnp.zeros((TRACE_ROUNDS, *field.shape), field.dtype), widest)


def _logged(trace: Round, index: Int[Array, ""], record: Round) -> Round:
    """A narrow round fills the low corner of its place. A part that was not called reports NaN."""

    def write(past: Array, new: Array) -> Array:
        missing = [(0, room - size) for room, size in zip(past.shape[1:], new.shape, strict=True)]
        return past.at[index].set(jnp.pad(new, missing))

    absent = dict.fromkeys(trace.metrics, jnp.full(record.count.shape, jnp.nan, jnp.float32))
    return jax.tree.map(write, trace, replace(record, metrics=absent | record.metrics))
