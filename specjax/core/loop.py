"""Draft, verify, accept, resample, repeat: the only decoding loop. Plain decoding is this loop at width 0.

Every method is a pure function of `Params` and a `State`. Between rounds, the target's KV cache holds every
committed token but the last. Later slots are never attended to, so discarding a rejected draft takes no work.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, Key

from specjax.core import logprobs, processors, sampling, stages, trees
from specjax.core.processors import Grammar
from specjax.core.protocols import (
    Choice,
    Context,
    Draft,
    Drafter,
    Metrics,
    Model,
    Policy,
    Processor,
    PyTree,
    Round,
    Scores,
    Span,
    Verdict,
    Verifier,
)
from specjax.core.protocols.context import BoundModel
from specjax.core.protocols.model import read_chunk
from specjax.core.protocols.processor import BoundProcessors
from specjax.core.protocols.rounds import TRACE_ROUNDS, empty_trace, logged
from specjax.core.protocols.spans import PrefillSpan
from specjax.core.state import Params, Rows, State
from specjax.utils.errors import SpecjaxError

# Takes notes on a round, for the trace, from the completed draft and the target's distributions.
TraceHook = Callable[[Draft, Float32[Array, "B N V"]], PyTree]
FIXED = Choice()  # with no policy


class LoopFeatures(NamedTuple):
    """What requests may need beyond the default. Each is compiled only into the programs that need it."""

    logprobs: int = -1  # how many of the likeliest tokens are recorded too; -1 for no log-probabilities
    penalties: bool = False  # `processors.Penalties`
    grammar_size: int = 0  # entries in the table of `Grammar`
    processed_logprobs: bool = False
    trace: bool = False

    def covering(self, *others: "LoopFeatures") -> "LoopFeatures":
        return LoopFeatures._make(max(values) for values in zip(self, *others, strict=True))


NO_FEATURES = LoopFeatures()


class Progress(NamedTuple):
    """Of one call of the loop."""

    state: State
    trace: Round  # TRACE_ROUNDS stacked records
    rounds: Int[Array, ""]  # how many of those happened
    policy_params: PyTree  # with whatever the policy has learnt
    choice: Choice  # for the next round


@dataclass(frozen=True)
class Loop:
    target: Model
    drafter: Drafter
    verifier: Verifier
    width: int  # drafts in a round. With a policy, the most that it chooses
    trace_hook: TraceHook | None = None
    policy: Policy | None = None
    processors: tuple[Processor, ...] = ()
    features: LoopFeatures = NO_FEATURES
    lookup: bool | str = True  # whose guess joins a tree: lookup's, none, or that of "history"

    def round(
        self, params: Params, state: State, width: int, choice: Choice = FIXED, with_drafter: bool = True
    ) -> tuple[State, Round]:
        """Without the drafter, the drafts are the tokens that a grammar forces."""
        keys, verify_keys = stages.round_keys(state.rows, width + 1, self.verifier.shares_noise)
        context = self.context(params, state, keys, choice if with_drafter else FIXED)

        # 1. Draft: propose W tokens for each row, as a chain or a tree.
        draft, drafter = self._propose(params, state.drafter, context, width, with_drafter)
        draft, span = stages.complete(draft, context, self.target, choice._verified)

        # 2. Verify: one forward pass of the target scores the last committed token and every draft.
        hidden, tapped, cache = self.target.forward(params.target, state.cache, span, self.drafter.taps)
        logits = self.target.unembed(params.target, hidden, span.live)
        scores, finite = stages.score(hidden, logits, draft, span, context)

        # 3. Accept a path of drafts, and 4. resample the token after it.
        verdict, verifier = self._verify(params, state.verifier, context, draft, scores, verify_keys)

        # 5. Commit: each row advances by its own count, every part follows, and `run` repeats.
        rows, record = stages.commit(state.rows, draft, span, verdict, finite)
        state = State(
            rows,
            self.target.commit(cache, span, record.path, record.count),
            self._drafter_after(params, drafter, span, tapped, record),
            self.policy and self.policy.after_round(params.policy, state.policy, _seen(record, with_drafter)),
            verifier,
            context._processors
            and replace(context._processors.along(record.tokens, record.count), bound=None),
        )
        metrics = draft.metrics, self.target.pass_metrics(cache), verdict.metrics
        return state, self._annotated(record, state, draft, scores, metrics)

    def run(self, params: Params, state: State, max_rounds: Int[Array, ""] | int) -> Progress:
        """Repeats until a row finishes, the KV cache fills or `max_rounds` pass."""
        was_active = state.rows.active
        rows, capacity = state.rows.tokens.shape
        kinds = [(width, True) for width in self.widths(rows)]  # of round: its width, and `with_drafter`
        if has_forced_rounds := self._forced_width > 0 and not kinds[0][0]:
            kinds.append((self._forced_width, False))

        def unfinished(now: Progress) -> Array:
            can_go_on = now.state.rows.active & (now.state.rows.length + self.widest < capacity)
            return (now.rounds < jnp.minimum(max_rounds, TRACE_ROUNDS)) & (can_go_on == was_active).all()

        def choose(params: Params, state: State) -> Choice:
            choice, of_processors = self.choose(params, state), self.context(params, state)._processors
            if not has_forced_rounds or of_processors is None:
                return choice
            is_forced = (choice.width_index == 0) & ((of_processors.forced() >= 0) & state.rows.active).any()
            return replace(choice, width_index=jnp.where(is_forced, len(kinds) - 1, choice.width_index))

        # Jitted, so that learning a record's shapes and running the round share one tracing.
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def one_round(index: int, params: Params, state: State, choice: Choice) -> tuple[State, Round]:
            width, with_drafter = kinds[index]
            return self.round(params, state, width, choice if self.policy else FIXED, with_drafter)

        def step(index: int, now: Progress) -> Progress:
            learnt = now.policy_params
            state, record = one_round(index, params._replace(policy=learnt), now.state, now.choice)
            if self.policy and self.policy.learns:
                learnt = self.policy.learn(learnt, _seen(record, kinds[index][1]))
            choice = choose(params._replace(policy=learnt), state)
            return Progress(state, logged(now.trace, now.rounds, record), now.rounds + 1, learnt, choice)

        def each_width(now: Progress) -> Progress:
            # A loop for each, one after another. With `lax.switch`, XLA would copy every cache.
            for index in range(len(kinds)):
                now = jax.lax.while_loop(
                    lambda now, index=index: unfinished(now) & (now.choice.width_index == index),  # type: ignore[misc]
                    functools.partial(step, index),
                    now,
                )
            return now

        choice = choose(params, state)
        trace = empty_trace([one_round.eval_shape(x, params, state, choice)[1] for x in range(len(kinds))])
        body = functools.partial(step, 0) if len(kinds) == 1 else each_width
        return jax.lax.while_loop(
            unfinished, body, Progress(state, trace, jnp.int32(0), params.policy, choice)
        )

    def prefill(
        self, params: Params, state: State, chunk: Span, break_even: Float32[Array, ""] | None = None
    ) -> State:
        """With a policy's `break_even`, the drafter skips prompts that are not worth it, and stays behind."""
        span = PrefillSpan(chunk.tokens, chunk.start, chunk.count)
        _, tapped, cache = read_chunk(self.target, params.target, state.cache, span, self.drafter.taps)
        drafter = self._show_features(params, state.drafter, chunk, tapped)
        if break_even is None:
            return replace(state, cache=cache, drafter=self.drafter.prefill(params.drafter, drafter, chunk))
        is_level = ((drafter.read >= chunk.start) | (chunk.count == 0)).all()
        # A loop of one turn or none. With `lax.cond`, XLA would copy the draft's cache.
        _, drafter = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, self.drafter.prefill(params.drafter, carry[1], chunk)),
            (state.rows.draft_prefill_pays(break_even) & is_level, drafter),
        )
        return replace(state, cache=cache, drafter=drafter)

    def init(self, rows: Rows) -> State:
        shape = rows.tokens.shape
        return State(
            rows,
            self.target.init_cache(*shape),
            self.drafter.init(*shape),
            self.policy and self.policy.init(shape[0]),
            self.verifier.init(*shape),
            processors.initial_state(self._bound().processors, rows),
        )

    def initial_params(self) -> Params:
        """The weights that the parts came with. Nothing else reads a part's `params`."""
        of_policy, of_processors = self.policy and self.policy.params, [x.params for x in self.processors]
        weights = self.target.params, self.drafter.params, of_policy, self.verifier.params
        return Params(*weights, tuple(of_processors) or None)

    def widths(self, rows: int) -> tuple[int, ...]:
        widths = tuple(self.policy.round_widths(rows)) if self.policy else (self.width,)
        if not widths or list(widths) != sorted({*widths}) or widths[0] < 0 or widths[-1] > self.width:
            raise SpecjaxError(
                f"the policy's round_widths are {widths}; give rising ones, up to {self.width}"
            )
        return widths

    @property
    def widest(self) -> int:
        """The most drafts in any round."""
        return max(self.width, self._forced_width)

    def choose(self, params: Params, state: State) -> Choice:
        if self.policy is None:
            return FIXED
        rows, widths = state.rows, self.widths(len(state.rows.length))
        unread = rows.length - state.drafter.read if self.drafter.defers_prefill else 0 * rows.length
        chosen = self.policy.choose(
            params.policy, state.policy, replace(self.context(params, state), unread=unread)
        )
        if isinstance(chosen, Choice):
            return replace(chosen, width_index=jnp.clip(chosen.width_index, 0, len(widths) - 1))
        if (lengths := jnp.asarray(chosen)).ndim:
            stages.require_shape("the policy's choice", lengths, rows.active.shape, "`choose`")
        lengths = jnp.where(rows.active, lengths, 0).clip(0, self.width).astype(jnp.int32)
        too_narrow = jnp.array(widths) < lengths.max()
        return Choice(too_narrow.sum(dtype=jnp.int32), None, lengths)

    def context(
        self, params: Params, state: State, keys: Key[Array, "B N"] | None = None, choice: Choice = FIXED
    ) -> Context:
        rows, of_processors = state.rows, state.processors
        if of_processors is not None:
            whole = jax.tree.map(sampling.unsplit, of_processors.request_params)  # a draft reads them too
            of_processors = replace(of_processors, request_params=whole, bound=self._bound(params.processors))
        return Context(
            *(rows.tokens, rows.length, rows.active, rows.settings, rows.seen),
            *(keys, self.target.vocabulary, choice.effort, choice.max_drafts, rows.limit - rows.length),
            prompt_length=rows.prompt_length,
            history=params.history,
            lookup=self.lookup,
            _target=BoundModel(self.target, params.target, state.cache),
            _processors=of_processors,
            is_traced=self.features.trace,
        )

    def _bound(self, params: PyTree = None) -> BoundProcessors:
        """The user's processors, with their `params`, come after the penalties and before the grammar."""
        size, features = self.target.vocabulary, self.features
        first = [processors.Penalties(size)] if features.penalties else []
        last = [Grammar(size, features.grammar_size)] if features.grammar_size else []
        weights = [None] * len(first) + list(params or [None] * len(self.processors)) + [None] * len(last)
        return BoundProcessors((*first, *self.processors, *last), tuple(weights), size)

    @property
    def _forced_width(self) -> int:
        return max((each.forced_width for each in self._bound().processors), default=0)

    def _propose(
        self, params: Params, state: PyTree, context: Context, width: int, with_drafter: bool
    ) -> tuple[Draft, PyTree]:
        shape = len(context.length), width, context.logit_width
        if width and with_drafter:
            proposal = self.drafter.propose(params.drafter, state, context, width)
            draft, state = stages.checked_draft(proposal, shape)
        else:
            draft = Draft(context.tokens[:, :width], jnp.zeros(shape[:2], bool), steps=0)
        if width and self._forced_width and context._processors is not None:
            draft = processors.with_forced(draft, context._processors, context.logit_width)
        if draft.parents is not None and not self.verifier.takes_trees:
            raise SpecjaxError(
                "the draft is a tree, and this verifier takes chains; use the verifier 'coupled'"
            )
        if draft.parents is not None and not self.target.takes_trees:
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
        return stages.checked_verdict(given, len(keys))

    def _drafter_after(
        self, params: Params, state: PyTree, span: Span, tapped: Float32[Array, "B N F"] | None, record: Round
    ) -> PyTree:
        nodes, tapped = jax.tree.map(lambda x: trees.pick(x, record.path), (span.tokens, tapped))
        state = self._show_features(params, state, Span(nodes, span.start, record.count), tapped)
        return self.drafter.observe(params.drafter, state, Span(record.tokens, span.start + 1, record.count))

    def _show_features(
        self, params: Params, state: PyTree, span: Span, tapped: Float32[Array, "B N F"] | None
    ) -> PyTree:
        if tapped is None and self.drafter.taps:
            raise SpecjaxError("the target gave no features for the drafter's taps; mend `forward`")
        return state if tapped is None else self.drafter.read_features(params.drafter, state, span, tapped)

    def _annotated(
        self, record: Round, state: State, draft: Draft, scores: Scores, metrics: tuple[Metrics, ...]
    ) -> Round:
        if (top := min(self.features.logprobs, self.target.vocabulary)) >= 0:
            logits = scores.logp if self.features.processed_logprobs else scores.logits
            record = replace(
                record, logprobs=logprobs.along(logits, record.path, record.tokens, record.count, top)
            )
        if self.features.trace:
            record = replace(
                record, nodes=logprobs.of_drafts(scores.logits, draft.tokens, draft.parents, draft.probs)
            )
        of_policy = self.policy.metrics(state.policy) if self.policy else {}
        merged = stages.merged_metrics(len(record.count), *metrics, of_policy)
        return replace(record, notes=self.trace_hook and self.trace_hook(draft, scores.logp), metrics=merged)


def _seen(record: Round, with_drafter: bool) -> Round:
    """A round as a policy sees it. One of forced tokens says nothing about the drafter, so it looks plain."""
    if with_drafter:
        return record
    none = jnp.zeros_like(record.count)
    return replace(record, proposed=none, accepted=none, width=none, path=record.path[:, :1])
