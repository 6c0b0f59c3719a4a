"""Processors and grammars through the real engine, against exact enumeration."""

import functools
import itertools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from specjax import LookupDrafter, ModelDrafter, Processor, SamplingParams, SpecjaxError
from specjax.api.grammars.automata import TokenBytes, automaton_of
from specjax.core import processors
from specjax.core.loop import Loop, LoopFeatures
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.lookup import NoDrafter
from specjax.engine.controller import Controller
from specjax.engine.request import Request, chunk_of, request_params, rows_of
from tests.toy import CAUGHT, FALSE_ALARM, enumerate_exactly, p_value, random_table

TARGET, DRAFT, PROMPT, END, BUDGET, ROWS = random_table(0, 4), random_table(1, 4), [0, 1, 2, 0, 1], 3, 4, 4000
TEXTS, REGEX = [b"a", b"b", b"ab", b""], "(a|bb)(ab)?b?"
MATCHES = ["".join(parts) for parts in itertools.product(["a", "bb"], ["", "ab"], ["", "b"])]


class FollowsTheSum(Processor):
    """Forbids the token that the whole text's sum names, and favours the one after it."""

    params = np.float32(1.5)

    def init(self, prompts):
        return jnp.where(prompts.live, prompts.tokens, 0).sum(1)

    def update(self, params, state, token):
        return state + token + 1

    def process(self, params, state, logits):
        distance = (jnp.arange(4) - state[:, None]) % 4
        return jnp.where(distance == 0, -jnp.inf, logits + params * (distance == 1))


def by_hand(request, has_own, text):
    """The processed logits, written out for one text."""
    logits, answer = TARGET.next_logits(text).copy(), text[len(PROMPT) :]
    params = request.params
    for token in range(4):
        logits[token] += (params.logit_bias or {}).get(token, 0) - params.frequency_penalty * answer.count(
            token
        )
        logits[token] -= params.presence_penalty * (token in answer)
        spelt = b"".join(TEXTS[x] for x in [*answer, token]).decode()
        if params.regex and not any(x == spelt if token == END else x.startswith(spelt) for x in MATCHES):
            logits[token] = -np.inf
    if len(answer) < (params.min_new_tokens or 0):
        logits[END] = -np.inf
    if has_own:
        logits[(sum(text) + len(answer)) % 4] = -np.inf
        logits[(sum(text) + len(answer) + 1) % 4] += 1.5
    return logits


def request_with(settings=(), regex=None, **options):
    automaton = regex and automaton_of(regex, token_bytes(), (END,))
    settings = {"temperature": 1.0} | dict(settings)
    params = SamplingParams(BUDGET, eos_token_ids=(END,), regex=regex, **settings, **options)
    return Request(PROMPT, params, automaton=automaton)


token_bytes = functools.cache(lambda: TokenBytes(TEXTS))
ADJUSTED = [
    {"logit_bias": {0: 1.0, 1: -np.inf}},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.7},
    {"min_new_tokens": 2, "settings": {"top_k": 2}},
]
GUIDED = [{"regex": REGEX}, {"regex": REGEX, "settings": {"top_k": 2, "temperature": 0.7}}]
LOOPS = {
    "plain": Loop(TARGET, NoDrafter(), VERIFIERS["coupled"], 0),
    "block": Loop(TARGET, ModelDrafter(DRAFT), VERIFIERS["block"], 2),
    "token": Loop(TARGET, ModelDrafter(DRAFT), VERIFIERS["token"], 3),
    "lookup": Loop(TARGET, LookupDrafter(), VERIFIERS["token"], 2),
    "trees": Loop(TARGET, ModelDrafter(DRAFT), VERIFIERS["coupled"], 5, policy=Controller(6 * ROWS, True)),
}


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(processors, "MOST_STATES", 16)


def sampler(loop, cases, own=()):
    """One program for all the cases. It gives each one's p-value, and its first round."""
    requests = [request_with(**case) for case in cases]
    features = LoopFeatures().covering(*(request.features for request in requests))
    loop = replace(
        loop, processors=own, features=features._replace(grammar_size=features.grammar_size and 128)
    )

    @jax.jit
    def answer(rows, rules, chunk):
        state = loop.init(rows)
        state = replace(state, processors=replace(state.processors, request_params=rules))
        state = loop.prefill(loop.initial_params(), state, chunk)

        def go_on(carry):
            state, trace, *_ = loop.run(loop.initial_params(), carry[0], TRACE_ROUNDS)
            return state, carry[1] + trace.accepted.sum()

        state, accepted = jax.lax.while_loop(lambda x: x[0].rows.active.any(), go_on, (state, 0))
        return state.rows.tokens, state.rows.length, accepted

    for request in requests:
        rows = rows_of([request] * ROWS, 16, 4)
        rows.seed[:] = np.random.default_rng(0).integers(2**32, size=(ROWS, 2))
        rules = request_params([request] * ROWS, jax.eval_shape(loop.init, rows).processors.request_params)
        tokens, lengths, accepted = jax.device_get(answer(rows, rules, chunk_of([PROMPT[:-1]] * ROWS, 0, 4)))
        answers = [tuple(text[len(PROMPT) : n]) for text, n in zip(tokens.tolist(), lengths, strict=True)]
        following = functools.partial(by_hand, request, bool(own))
        exact = enumerate_exactly(following, PROMPT, BUDGET, END, **request.params.filters)
        yield p_value(answers, exact), accepted / sum(map(len, answers))


def each_loop(*quick):
    marked = [pytest.param(x, marks=[] if x in quick else pytest.mark.exhaustive) for x in LOOPS]
    return pytest.mark.parametrize("name", marked)


@each_loop("block")
def test_whole_answers_follow_each_built_in_processor_and_a_grammar(name):
    found = list(sampler(LOOPS[name], ADJUSTED + GUIDED))
    assert all(p > FALSE_ALARM for p, _ in found), found
    assert found[-1][1] > 0, "forced tokens are drafted even with no draft"


@each_loop("lookup")
def test_and_ones_own_processor(name):
    assert all(
        p > FALSE_ALARM
        for p, _ in sampler(LOOPS[name], [{}, {"settings": {"top_p": 0.8}}], (FollowsTheSum(),))
    )


@pytest.mark.exhaustive
def test_the_draft_is_processed_too():
    loop = replace(LOOPS["token"], drafter=ModelDrafter(TARGET), width=BUDGET)
    assert [share for _, share in sampler(loop, ADJUSTED, (FollowsTheSum(),))] == pytest.approx(
        [1] * 4, abs=1e-3
    )


@pytest.mark.exhaustive
def test_a_state_that_does_not_follow_the_drafts_is_caught(monkeypatch):
    def at_the_root(root, draft):
        nodes = draft.tokens.shape[1] + 1
        return jax.tree.map(lambda x: x[:, None].repeat(nodes, 1), root.states)

    monkeypatch.setattr(processors, "at_nodes", at_the_root)
    assert all(p < CAUGHT for p, _ in sampler(LOOPS["block"], ADJUSTED[1:] + GUIDED))
    assert all(p < CAUGHT for p, _ in sampler(LOOPS["trees"], [{}], (FollowsTheSum(),)))


@pytest.mark.exhaustive
def test_so_are_a_lost_bias_and_a_forced_token_that_replaces_a_drawn_one(monkeypatch):
    def replacing(draft, root, logit_width):
        return replace(draft, tokens=draft.tokens.at[:, 0].set(0))

    monkeypatch.setattr(processors, "with_forced", replacing)
    monkeypatch.setattr(processors.Penalties, "process", lambda self, params, state, logits: logits)
    assert all(p < CAUGHT for p, _ in sampler(LOOPS["block"], [ADJUSTED[0], GUIDED[0]]))


@pytest.mark.parametrize("method", ["process", "update"])
def test_a_processor_that_changes_shapes_is_named(method):
    broken = type("Broken", (FollowsTheSum,), {method: lambda self, params, state, x: x[..., None]})()
    loop = replace(LOOPS["plain"], processors=(broken,))
    with pytest.raises(SpecjaxError, match=re.escape(f"Broken.{method}")):
        jax.eval_shape(
            lambda rows: loop.round(loop.initial_params(), loop.init(rows), 0), rows_of([None], 16, 4)
        )


def test_logprobs_are_the_targets_own_along_the_accepted_path():
    request = request_with({"temperature": 0.8, "top_k": 3}, logprobs=2)
    loop = replace(LOOPS["block"], features=request.features)
    rows = rows_of(
        [replace(request.with_params(eos_token_ids=()), key=(seed, 0)) for seed in range(16)], 16, 4
    )
    first = jax.jit(
        lambda rows, chunk: loop.round(
            loop.initial_params(), loop.prefill(loop.initial_params(), loop.init(rows), chunk), 2
        )
    )
    record = jax.device_get(first(rows, chunk_of([PROMPT[:-1]] * 16, 0, 4))[1])
    assert set(record.count) == {1, 2, 3}
    for row, node in zip(*np.nonzero(np.arange(3) < record.count[:, None]), strict=True):
        exact = special.log_softmax(TARGET.next_logits([*PROMPT, *record.tokens[row, :node]]))
        assert record.logprobs.chosen[row, node] == pytest.approx(exact[record.tokens[row, node]], abs=1e-5)
        assert record.logprobs.top_tokens[row, node].tolist() == np.argsort(-exact).tolist()
        assert record.logprobs.top[row, node] == pytest.approx(np.sort(exact)[::-1], abs=1e-5)
