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
from jaxtyping import Array, Bool, Float32, Int, Key

from specjax.core import grammars, logprobs, policies, processors, sampling, stages, trees, validation
from specjax.core.extras import NO_EXTRAS, Extras
from specjax.core.policies import FIXED
from specjax.core.protocols import (
    BatchPolicy,
    CausalModel,
    Choice,
    Context,
    Draft,
    Drafter,
    Metrics,
    Policy,
    Processor,
    PyTree,
    Scores,
    Span,
    Steering,
    Verdict,
    Verifier,
)
from specjax.core.protocols.context import BoundModel
from specjax.core.protocols.drafter import may_defer
from specjax.core.protocols.model import metrics_of, read_chunk, takes_trees
from specjax.core.protocols.processor import BoundProcessors
from specjax.core.protocols.verifier import uses_context
from specjax.core.state import Params, Round, Rows, State
from specjax.core.trace import TRACE_ROUNDS, empty_trace, logged
from specjax.utils.errors import SpecjaxError

# Takes notes on a round, for the trace, from the completed draft and the target's distributions.
TraceHook = Callable[[Draft, Float32[Array, "B N V"]], PyTree]
_Kind = tuple[int, int]  # of a round: `width` and `forced`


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
    processors: tuple[Processor, ...] = ()
    extras: Extras = NO_EXTRAS

    def round(
        self, params: Params, state: State, width: int, choice: Choice = FIXED, forced: int = 0
    ) -> tuple[State, Round]:
        """At width 0, a grammar may still draft up to `forced` tokens."""
        keys, verify_keys = stages.round_keys(state.rows, (width or forced) + 1, self.verifier.shares_noise)

        # 1. Draft: propose W tokens for each row, as a chain or a tree.
        context = self.context(
            params, state.rows, keys, FIXED if forced else choice, state.cache, state.steering
        )
        draft, drafter = self._propose(params, state.drafter, context, width, forced)
        draft, span = stages.complete(draft, context, self.target, choice.verified)

        # 2. Verify: one pass of the target scores the last committed token and every draft.
        hidden, features, read = self.target.forward(params.target, state.cache, span, self.drafter.taps)
        logits = self.target.unembed(params.target, hidden, span.live)
        steering = context._steering and processors.at_nodes(context._steering, draft)
        scores, finite = stages.score(hidden, logits, span, state.rows, steering)

        # 3. Accept a path of drafts, and 4. resample the token after it.
        verdict, verifier = self._verify(params, state.verifier, context, draft, scores, verify_keys)
        path = stages.accepted_path(span, verdict)

        # 5. Commit: each row advances by its own count, every part follows, and `run` repeats.
        rows, record = stages.commit(state.rows, draft, span, path, verdict.token, finite)
        cache = self.target.commit(read, span, path, record.count)
        drafter = self._follow(params, drafter, context, span, features, path, record)
        steering = processors.committed(steering, path, record)
        policy, experience, own = policies.update(
            self.policy, params.policy, state, record, path, draft, width
        )

        of_parts = draft.metrics, metrics_of(self.target, read), verdict.metrics, own
        record = self._noted(record, draft, scores, path, of_parts)
        return State(rows, cache, drafter, policy, verifier, steering, experience), record

    def run(
        self, params: Params, state: State, max_rounds: Int[Array, ""]
    ) -> tuple[State, Round, Int[Array, ""]]:
        """Repeats until a row finishes, the cache fills or `max_rounds` pass.

        Returns the state, a trace of TRACE_ROUNDS stacked rounds, and how many of those happened.
        """
        was_active = state.rows.active
        rows, capacity = state.rows.tokens.shape
        # A plain round has a second kind, for when a grammar forces some row's next tokens.
        kinds = [(width, 0) for width in self.widths(rows)]
        if has_forced_rounds := bool(self.extras.table_size) and not kinds[0][0]:
            kinds.append((0, grammars.FORCED_WIDTH))

        def unfinished(carry: _Carry) -> Array:
            now = carry.state.rows
            can_go_on = now.active & (now.length + self.widest < capacity)
            return (carry.done < jnp.minimum(max_rounds, TRACE_ROUNDS)) & (can_go_on == was_active).all()

        def choose(state: State) -> Choice:
            choice = self.choose(params, state)
            if not has_forced_rounds or state.steering is None:
                return choice
            is_forced = (choice.width_index == 0) & (
                grammars.is_forced(state.steering) & state.rows.active
            ).any()
            return choice._replace(width_index=jnp.where(is_forced, len(kinds) - 1, choice.width_index))

        # Jitted, so that learning a record's shapes and running the round share one tracing.
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def one_round(kind: _Kind, params: Params, state: State, choice: Choice) -> tuple[State, Round]:
            return self.round(params, state, kind[0], FIXED if self.policy is None else choice, kind[1])

        def step(kind: _Kind, carry: _Carry) -> _Carry:
            state, record = one_round(kind, params, carry.state, carry.choice)
            return _Carry(state, logged(carry.trace, carry.done, record), carry.done + 1, choose(state))

        def each_width(carry: _Carry) -> _Carry:
            # A loop for each, one after another. With `lax.switch`, XLA would copy every cache.
            for index, kind in enumerate(kinds):
                carry = jax.lax.while_loop(
                    lambda now, index=index: unfinished(now) & (now.choice.width_index == index),  # type: ignore[misc]
                    functools.partial(step, kind),
                    carry,
                )
            return carry

        choice = choose(state)
        trace = empty_trace([one_round.eval_shape(kind, params, state, choice)[1] for kind in kinds])
        body = functools.partial(step, kinds[0]) if len(kinds) == 1 else each_width
        return jax.lax.while_loop(unfinished, body, _Carry(state, trace, jnp.int32(0), choice))[:3]

    def choose(self, params: Params, state: State) -> Choice:
        unread = state.rows.length - state.drafter.read if may_defer(self.drafter) else 0
        return policies.choose(self.policy, params.policy, state, self.context(params, state.rows), unread)

    def widths(self, rows: int) -> tuple[int, ...]:
        return (self.width,) if self.policy is None else policies.widths(self.policy, rows)

    @property
    def widest(self) -> int:
        """The most drafts in any round."""
        return max(self.width, grammars.FORCED_WIDTH if self.extras.table_size else 0)

    def context(
        self,
        params: Params,
        rows: Rows,
        keys: Key[Array, "B N"] | None = None,
        choice: Choice = FIXED,
        cache: PyTree = None,
        steering: Steering | None = None,
    ) -> Context:
        if steering is not None:
            rules = jax.tree.map(sampling.unsplit, steering.rules)  # a draft reads them too
            steering = replace(steering, rules=rules, bound=self._bound(params.processors))
        context = rows.context(keys, self.target.vocabulary, choice.effort)
        target = BoundModel(self.target, params.target, cache)
        return replace(context, max_drafts=choice.max_drafts, _target=target, _steering=steering)

    def _bound(self, params: PyTree) -> BoundProcessors:
        return processors.in_order(self.processors, params, self.extras, self.target.vocabulary)

    def _propose(
        self, params: Params, state: PyTree, context: Context, width: int, forced: int
    ) -> tuple[Draft, PyTree]:
        shape = len(context.length), width or forced, context.logit_width
        if width:
            proposal = self.drafter.propose(params.drafter, state, context, width)
            draft, state = validation.checked_draft(proposal, shape)
        else:
            draft = Draft(context.tokens[:, :forced], jnp.zeros(shape[:2], bool) if forced else None, steps=0)
        if shape[1] and self.extras.table_size and context._steering is not None:
            draft = grammars.with_forced(draft, context._steering, context.logit_width)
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

    def _follow(
        self,
        params: Params,
        state: PyTree,
        context: Context,
        span: Span,
        features: Float32[Array, "B N F"] | None,
        path: Int[Array, "B N"],
        record: Round,
    ) -> PyTree:
        nodes, features = jax.tree.map(lambda x: trees.pick(x, path), (span.tokens, features))
        state = self._show(params, state, Span(nodes, span.start, record.count), features)
        return self.drafter.observe(params.drafter, state, Span(record.tokens, context.length, record.count))

    def _noted(
        self,
        record: Round,
        draft: Draft,
        scores: Scores,
        path: Int[Array, "B N"],
        metrics: tuple[Metrics, ...],
    ) -> Round:
        if (top := min(self.extras.logprobs, self.target.vocabulary)) >= 0:
            record = replace(
                record, logprobs=logprobs.along(scores.logits, path, record.tokens, record.count, top)
            )
        merged = validation.merged_metrics(len(path), *metrics)
        return replace(record, notes=self.trace_hook(draft, scores.logp), metrics=merged)

    def prefill(
        self, params: Params, state: State, chunk: Span, with_draft: Bool[Array, ""] | None = None
    ) -> State:
        """`with_draft` is for a drafter that may defer its reading. Once behind, it stays so."""
        _, features, cache = read_chunk(self.target, params.target, state.cache, chunk, self.drafter.taps)
        drafter = self._show(params, state.drafter, chunk, features)
        if with_draft is None:
            return replace(state, cache=cache, drafter=self.drafter.prefill(params.drafter, drafter, chunk))
        # A loop of one turn or none. With `lax.cond`, XLA would copy the draft's cache.
        _, drafter = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, self.drafter.prefill(params.drafter, carry[1], chunk)),
            (with_draft & ((drafter.read >= chunk.start) | (chunk.count == 0)).all(), drafter),
        )
        return replace(state, cache=cache, drafter=drafter)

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
        cache, steering = self.target.init_cache(*shape), processors.start(self._bound(None), rows)
        return State(rows, cache, self.drafter.init(*shape), policy, verifier, steering)

    def restart(self, used: State, rows: Rows) -> State:
        """As `init`, in the memory of a state that is no longer needed."""
        return replace(self.init(rows), cache=self.target.reset(used.cache))

    @property
    def params(self) -> Params:
        policy = None if self.policy is None else self.policy.params
        verifier = self.verifier.params if uses_context(self.verifier) else None
        of_processors = tuple(processor.params for processor in self.processors) or None
        return Params(self.target.params, self.drafter.params, policy, verifier, of_processors)
