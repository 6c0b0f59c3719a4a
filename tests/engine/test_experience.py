"""What `gamma="auto"` carries from one request to the next, and when it spares the draft a prompt."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from specjax.api.decoder import requests_for
from specjax.core.protocols.drafter import may_defer
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.model import ModelDrafter
from specjax.engine import reuse
from specjax.engine.controller import TYPICAL, Controller, Record, is_worth_reading
from specjax.engine.rows import idle_rows
from tests import tiny

DEAR = TYPICAL._replace(step=np.float32([0.3, 0.3]))
PROMPTS = tiny.random_prompts(*[40] * 10)


@functools.cache
def _loaded():
    return tiny.decoder.__wrapped__(tiny.LLAMA, tiny.LLAMA, gamma="auto", draft_weights="full", batch_size=1)


@pytest.fixture
def decoder():
    """The target drafts for itself at a high price, and has learnt nothing."""
    decoder = _loaded()
    decoder._engine._cost_table = lambda *_: DEAR
    decoder._engine.use(decoder._engine.params.target, decoder._engine.loop.drafter.params)
    decoder._engine.reuse_prefixes(0)
    return decoder


def spoil_draft(engine):
    """Keeps the experience."""
    learner, params = engine.learner, engine.params
    engine.use(params.target, jax.tree.map(lambda x: x[::-1], params.drafter))
    engine.learner = learner


def read_by_draft(decoder, prompt, budget):
    engine, (request,) = decoder._engine, requests_for(decoder._target, [prompt], max_new_tokens=budget)
    engine.prepare(1)
    return int(engine.prefilled(request, engine.capacity_for(len(prompt))).drafter.read[0])


def drafting_rounds(results):
    return [each.stats.rounds - each.stats.plain_rounds for each in results]


def test_a_useless_draft_is_tried_once_and_then_spared_the_prompts(decoder):
    spoil_draft(decoder._engine)
    assert read_by_draft(decoder, PROMPTS[0], 30) == 39
    results = decoder.generate(PROMPTS, 12)
    assert [each.tokens for each in results] == tiny.tokens(tiny.decoder(batch_size=1), PROMPTS, 12)
    assert drafting_rounds(results)[0] > 0 and not any(drafting_rounds(results)[4:])
    assert read_by_draft(decoder, PROMPTS[0], 30) == 0


def test_a_draft_that_was_given_up_is_taken_back_and_reads_the_prompt_late(decoder):
    engine = decoder._engine
    good = engine.params
    spoil_draft(engine)
    decoder.generate(PROMPTS[:4], 12)
    learner = engine.learner
    engine.params, engine.learner = good, learner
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
    engine, (request,) = decoder._engine, requests_for(decoder._target, tiny.random_prompts(200))
    request, read = replace(request, has_twins=True), []
    for repaid in (-1, -1, np.inf):
        engine.learner.repaid = np.array(repaid, np.float32)
        state, hit = reuse.prefilled(engine, request, 0, engine.capacity_for(200))
        read.append((hit.cached, int(state.drafter.read[0])))
    assert read == [(0, 0), (199, 0), (199, 199)]


def test_a_long_rest_lets_one_good_probe_bring_the_draft_back():
    controller = Controller(12, True)
    fresh, update = controller.init(1), jax.jit(controller.update, static_argnums=2)
    experience = fresh._replace(uncertainty=0 * fresh.uncertainty, weight=50 * fresh.weight)
    chosen = []
    for rest in (0, 500):
        for _ in range(rest):
            _, experience = update(fresh, experience, 0, np.zeros((1, 0), int), 0, np.ones(1, int))
        _, probed = update(fresh, experience, 4, np.array([[1, 2, 0, 0]]), 3, np.array([4]))
        chosen.append(bool(is_worth_reading(controller.repaid(DEAR, probed, 1), short_prompt())))
    assert chosen == [False, True]


def short_prompt():
    rows = idle_rows(1, 256, 5)
    rows.length[:], rows.limit[:], rows.active[:] = 100, 228, True
    return rows


def test_an_engine_apart_starts_blank_and_teaches_the_first_nothing(decoder):
    spoil_draft(decoder._engine)
    decoder.generate(PROMPTS[:4], 12)
    first = decoder._engine
    apart = first.apart()
    for engine in (first, apart):
        engine.prepare(1)
    assert np.isinf(apart.learner.repaid) and first.learner.repaid < 0


def test_widths_that_change_the_sample_learn_nothing_so_a_seed_repeats():
    engine = _loaded()._engine.variant(verifier=VERIFIERS["block"])
    assert engine.learner.lend(1) is None and np.isinf(engine.learner.repaid)


def test_one_dull_stretch_does_not_narrow_a_draft_that_is_usually_worth_its_width():
    def record(wide_adds):
        means = np.float32([[[2, 3, 4], [wide_adds, 1, 4]]])
        return Record(means, np.zeros((1, 2)), np.full((1, 2), 10.0), np.zeros((1, 2), int))

    choose = functools.partial(Controller(12, True).choose, TYPICAL, record(0.2), np.ones(1, bool))
    assert [choose(usual).width_index for usual in (None, record(0.2), record(1))] == [1, 1, 2]


def test_a_prompt_is_weighed_against_its_answer_and_idle_rows_do_not_count():
    rows = idle_rows(2, 2048, 5)
    rows.length[:], rows.limit[:], rows.active[0] = (100, 2000), (120, 2001), True
    assert [bool(is_worth_reading(repaid, rows)) for repaid in (np.inf, 5.0, 4.9, -1.0)] == [1, 1, 0, 0]


def test_a_users_subclass_gets_every_prompt():
    class Own(ModelDrafter):
        pass

    model = _loaded()._engine.loop.drafter.model
    assert [may_defer(each) for each in (ModelDrafter(model), Own(model), LookupDrafter())] == [1, 0, 0]
