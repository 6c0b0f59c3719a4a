"""What `gamma="auto"` carries from one request to the next, and when it spares the draft a prompt."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

from specjax.api.requests import requests_for
from specjax.core.protocols import Round
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.model import ModelDrafter
from specjax.engine import prefill
from specjax.engine.controller import TYPICAL, Acceptance, Controller, Costs, Estimates
from specjax.engine.request import idle_rows
from tests import tiny

DEAR = TYPICAL._replace(step=np.float32([0.3, 0.3]))
PROMPTS = tiny.random_prompts(*[40] * 10)


@functools.cache
def _loaded():
    with mock.patch("specjax.api.loading.cost_table", lambda *_: (DEAR, np.inf)):
        return tiny.decoder.__wrapped__(
            tiny.LLAMA, tiny.LLAMA, gamma="auto", draft_weights="full", batch_size=1, prefix_cache=0
        )


@pytest.fixture
def decoder(monkeypatch):
    """The target drafts for itself at a high price, and has learnt nothing."""
    monkeypatch.setattr("specjax.api.loading.cost_table", lambda *_: (DEAR, np.inf))
    return _loaded().using(draft=ModelDrafter(_loaded().drafter.model))


def spoil_draft(decoder):
    decoder.drafter.params = jax.tree.map(lambda x: x[::-1], decoder.params.drafter)


def read_by_draft(decoder, prompt, budget):
    runner, (request,) = decoder._runner, requests_for(decoder._target, [prompt], max_new_tokens=budget)
    runner.prepare(1)
    return int(runner.prefilled([request], runner.capacity_for(len(prompt))).drafter.read[0])


def drafting_rounds(results):
    return [each.stats.rounds - each.stats.plain_rounds for each in results]


def test_a_useless_draft_is_tried_once_and_then_spared_the_prompts(decoder):
    spoil_draft(decoder)
    assert read_by_draft(decoder, PROMPTS[0], 30) == 39
    results = decoder.generate(PROMPTS, 12)
    assert [each.tokens for each in results] == tiny.tokens(tiny.decoder(batch_size=1), PROMPTS, 12)
    assert drafting_rounds(results)[0] > 0 and not any(drafting_rounds(results)[4:])
    assert read_by_draft(decoder, PROMPTS[0], 30) == 0


def test_a_draft_that_was_given_up_is_taken_back_and_reads_the_prompt_late(decoder):
    good = decoder.params.drafter
    spoil_draft(decoder)
    decoder.generate(PROMPTS[:4], 12)
    decoder.drafter.params = good
    assert read_by_draft(decoder, PROMPTS[0], 60) == 0
    results = decoder.generate(PROMPTS * 2, 60)
    assert [each.tokens for each in results] == tiny.tokens(tiny.decoder(batch_size=1), PROMPTS * 2, 60)
    back = next(each.stats for each in results if each.stats.proposed)
    assert back.accepted > 0 and results[-1].stats.plain_rounds == 0


def test_a_good_draft_reads_a_prompt_unless_the_answer_is_too_short_to_repay_it(decoder):
    decoder.generate(PROMPTS[:2], 60)
    assert [read_by_draft(decoder, PROMPTS[0], budget) for budget in (60, 2)] == [39, 0]
    (short,) = decoder.generate(PROMPTS[:1], 2)
    assert short.stats.plain_rounds == 2


def test_a_draft_catches_up_on_a_snapshot_that_it_was_spared():
    hybrid = tiny.REFERENCE / "qwen3_5"
    decoder = tiny.decoder.__wrapped__(hybrid, tiny.LLAMA, gamma="auto", batch_size=1)
    runner, (request,) = decoder._runner, requests_for(decoder._target, tiny.random_prompts(200))
    request, read = request.with_params(n=2), []
    for break_even in (-1, -1, np.inf):
        runner.break_even = np.array(break_even, np.float32)
        state, hit = prefill.prefilled(runner, request, 0, runner.capacity_for(200))
        read.append((hit.cached, int(state.drafter.read[0])))
    assert read == [(0, 0), (199, 0), (199, 199)]


def test_a_long_rest_lets_one_good_probe_bring_the_draft_back():
    def record(path, steps, scored):
        return Round(*[None] * 4, np.array([path]), np.array([scored]), None, np.array([steps]), None, None)

    controller = Controller(12, True, learns=True)
    fresh, learn = controller.init(1), jax.jit(controller.learn)
    params = Estimates(DEAR, fresh._replace(uncertainty=0 * fresh.uncertainty, weight=50 * fresh.weight))
    chosen = []
    for rest in (0, 500):
        for _ in range(rest):
            params = learn(params, record([0], 0, 1))
        probed = learn(params, record([0, 1, 2, 0, 0], 3, 4))
        chosen.append(bool(short_prompt().draft_prefill_pays(controller.break_even(probed, 1))))
    assert chosen == [False, True]


def short_prompt():
    rows = idle_rows(1, 256, 5)
    rows.length[:], rows.limit[:], rows.active[:] = 100, 228, True
    return rows


def test_a_runner_apart_starts_blank_and_teaches_the_first_nothing(decoder):
    spoil_draft(decoder)
    decoder.generate(PROMPTS[:4], 12)
    first = decoder._runner
    apart = first.using()
    for runner in (first, apart):
        runner.prepare(1)
    assert np.isinf(apart.break_even) and first.break_even < 0


def test_widths_that_change_the_sample_learn_nothing_so_a_seed_repeats():
    policy = _loaded().using(verifier="block").policy
    assert not policy.learns and policy.params.history is None and policy.break_even(policy.params, 1) is None


def test_one_dull_stretch_does_not_narrow_a_draft_that_is_usually_worth_its_width():
    def record(wide_adds):
        means = np.float32([[[2, 3, 4], [wide_adds, 1, 4]]])
        return Acceptance(means, np.zeros((1, 2)), np.full((1, 2), 10.0), np.zeros((1, 2), int))

    def choose(history):
        context = tiny.context_of(np.ones(1, bool))
        return Controller(12, True).choose(Estimates(TYPICAL, history), record(0.2), context)

    assert [choose(usual).width_index for usual in (None, record(0.2), record(1))] == [1, 1, 2]


def test_a_prompt_is_weighed_against_its_answer_and_idle_rows_do_not_count():
    rows = idle_rows(2, 2048, 5)
    rows.length[:], rows.limit[:], rows.active[0] = (100, 2000), (120, 2001), True
    assert [bool(rows.draft_prefill_pays(break_even)) for break_even in (np.inf, 5.0, 4.9, -1.0)] == [
        1,
        1,
        0,
        0,
    ]


def test_a_subclass_is_spared_prompts_unless_it_prefills_in_its_own_way():
    members = {}, {"propose": None}, {"prefill": None}, {"prefill": None, "defers_prefill": True}
    assert [type("Own", (ModelDrafter,), x).defers_prefill for x in members] == [True, True, False, True]
    assert not LookupDrafter.defers_prefill


@pytest.mark.parametrize(
    ("accepted", "rounds", "is_kept"), [(0.4, 8, True), (0.4, 100, False), (0, 8, False)]
)
def test_a_few_unlucky_rounds_do_not_put_a_draft_to_rest(accepted, rounds, is_kept):
    """Much as SmolLM2 had after a poor start, with a draft that then gave 2.4 tokens a round."""
    costs = Costs(*np.float32([[1.08, 1.12], [0.07, 0.07], [0.13, 0.17]]))
    means, uncertainty = np.float32([[[accepted, 2.1, 2.4], [0, 0, 0]]]), np.float32([[0.08, 0.08]])
    history = Acceptance(means, uncertainty, np.float32([[rounds, 1]]), np.zeros((1, 2), np.int32))
    assert (Controller(12, True, learns=True).break_even(Estimates(costs, history), 1) > 0) == is_kept
