"""Every drafter with every verifier, through the real loop, against exact enumeration."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Draft, Drafter, Policy, Tree, WrappedDrafter
from specjax.core import sampling
from specjax.core.loop import Loop
from specjax.core.protocols.answers import Answers
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.eagle.config import HeadConfig
from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.eagle.network import HeadModel
from specjax.drafters.history import HistoryDrafter
from specjax.drafters.lookup import LookupDrafter, NoDrafter
from specjax.drafters.model import ModelDrafter
from specjax.engine.controller import Controller
from specjax.engine.history import History
from specjax.study.simulation import TableModel, fixed_table
from tests import tiny, toy, wrong
from tests.blocks import random_block
from tests.toy import CAUGHT, FALSE_ALARM, fit, random_table

TARGET, DRAFT, PROMPT = random_table(0), random_table(1), [0, 1, 2, 0, 1]
SETTINGS = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.6, "top_k": 2},
    {"top_p": 0.8, "end": 2},
    {"temperature": 1.5, "min_p": 0.4},
]


class StopsAfterAnUnsureDraft(ModelDrafter):
    def propose(self, params, state, context, width):
        draft, state = super().propose(params, state, context, width)
        if draft.logq is None:  # a tree
            return draft, state
        sure = sampling.value_at(jax.nn.softmax(draft.logq), draft.tokens) > 0.4
        valid = jnp.pad(sure[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        # Where the controller ended the chain sooner, nothing was drawn.
        return replace(draft, valid=valid if draft.valid is None else valid & draft.valid), state


class Broken(Drafter):
    """Ids out of range, and a distribution that is not one."""

    def propose(self, params, state, context, width):
        tokens = context.last(width) * 3 - 1
        return Draft(tokens, logq=jnp.full((*tokens.shape, 3), jnp.nan)), state


class WithEarlierAnswers(HistoryDrafter):
    """Its rows are also each other's siblings."""

    def propose(self, params, state, context, width):
        (history := History()).add(PROMPT, [2, 2, 0, 1])
        answers = history.answers()
        answers = Answers(answers.keys[:1], answers.bounds[:2], answers.tokens[:16])
        context = replace(context, history=answers, prompt_length=jnp.full_like(context.length, len(PROMPT)))
        return super().propose(params, state, context, width)


def random_head():
    """It reads the table's logits as features, and lacks one of the three tokens."""
    layer = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 3, "num_attention_heads": 1}
    layer |= {"hidden_size": 4, "intermediate_size": 4, "draft_vocab_size": 2, "target_hidden_size": 3}
    model = HeadModel(replace(HeadConfig.read(layer), taps=(0,)), "float32", tiny.backend())
    random = np.random.default_rng(0)
    weights = {name: random.normal(0.2, 0.5, shape) for name, shape in model.stored_shapes().items()}
    model.load_weights((weights | {"d2t": np.array([0, 1])}).get)
    return model


DRAFTERS = {
    "head": HeadDrafter(random_head()),
    "model": ModelDrafter(DRAFT),
    "narrower model": ModelDrafter(random_table(2, vocabulary=2)),
    "wider model": ModelDrafter(random_table(3, vocabulary=5)),
    "model of NaN": ModelDrafter(TableModel(DRAFT.params * np.nan)),
    "stops when unsure": StopsAfterAnUnsureDraft(DRAFT),
    "lookup": LookupDrafter(),
    "broken": Broken(),
    "history": WithEarlierAnswers(matches=4),
}
BLOCKS = {
    "dflash": random_block("dflash", draft_vocab_size=2),
    "dspark": random_block("dspark"),
    "dflash2": random_block("dflash2"),
}
each_verifier = pytest.mark.parametrize("verifier", VERIFIERS.values(), ids=VERIFIERS)


def each_pair(*quick):
    """Every drafter with every verifier. All but the `quick` ones are left to `make test-all`."""
    pairs = [(drafter, verifier) for drafter in DRAFTERS for verifier in VERIFIERS]
    cases = [pytest.param(*pair, marks=[] if pair in quick else pytest.mark.exhaustive) for pair in pairs]
    return pytest.mark.parametrize(("drafter", "verifier"), cases)


@each_pair(*zip(list(DRAFTERS)[:-1], itertools.cycle(VERIFIERS)), *(("model", each) for each in VERIFIERS))
def test_whole_answers_follow_the_target(drafter, verifier):
    drafter, verifier = DRAFTERS[drafter], VERIFIERS[verifier]
    loop = Loop(TARGET, drafter, verifier, 2)
    for settings in SETTINGS:
        assert fit(loop, PROMPT, 4, **settings) > FALSE_ALARM, settings


def controlled(drafter, verifier):
    return Loop(
        TARGET,
        drafter,
        verifier,
        5,
        policy=Controller(6 * 20_000, verifier.takes_trees, learns=verifier.shares_noise),
    )


@each_pair(("model", "coupled"))
def test_so_do_trees_and_chains_that_stop_under_the_controller(drafter, verifier):
    loop = controlled(DRAFTERS[drafter], VERIFIERS[verifier])
    for settings in [*SETTINGS, {"repetition_penalty": 2.0}]:
        assert fit(loop, PROMPT, 4, **settings) > FALSE_ALARM, settings


@pytest.mark.exhaustive
@pytest.mark.parametrize("lookup", [False, "history"])
def test_so_do_fixed_trees(lookup):
    loop = Loop(TARGET, DRAFTERS["model"], VERIFIERS["coupled"], 4, policy=Tree(2, 2, 4), lookup=lookup)
    assert fit(loop, PROMPT, 4, 3000) > FALSE_ALARM
    assert fit(replace(loop, verifier=wrong.DrawsTwice()), PROMPT, 4, 3000) < CAUGHT


class FollowsTheText(Policy):
    max_gamma = 2

    def init(self, rows):
        return jnp.zeros(rows, int)

    def choose(self, params, state, context):
        return (context.last(1)[:, 0] + state) % 3

    def update(self, params, state, proposed, accepted):
        return state + accepted


@each_pair(("model", "block"))
def test_so_do_drafts_whose_lengths_a_policy_chooses(drafter, verifier):
    loop = Loop(TARGET, DRAFTERS[drafter], VERIFIERS[verifier], 2, policy=FollowsTheText())
    for settings in SETTINGS:
        assert fit(loop, PROMPT, 4, **settings) > FALSE_ALARM, settings


@pytest.mark.parametrize(
    ("drafter", "verifier", "is_controlled"),
    [
        ("dspark", "block", True),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                *itertools.product(BLOCKS, VERIFIERS, [False]),
                *((x, "coupled", True) for x in BLOCKS),
            ]
        ),
    ],
)
def test_so_do_block_drafts(drafter, verifier, is_controlled):
    parts = BLOCKS[drafter], VERIFIERS[verifier]
    loop = controlled(*parts) if is_controlled else Loop(TARGET, *parts, 2)
    for settings in SETTINGS[:3]:
        assert fit(loop, PROMPT, 4, **settings) > FALSE_ALARM, settings


class CutsByTheNextConfidence(WrappedDrafter):
    """That confidence has seen the draft which it drops."""

    def propose(self, params, state, context, width):
        anchors, start = context.last(1)[:, 0], context.length - 1
        step_at, _ = self.inner.read_block(params, state, anchors, start, context.active, 2)
        draft, state = super().propose(params, state, context, width)
        confidences = step_at(1, jnp.tile(jnp.arange(3), (len(start), 1))).confidence
        is_kept = draft.tokens[:, :1] != confidences.argmin(1, keepdims=True)
        return replace(draft, valid=draft.valid & is_kept), state


@pytest.mark.exhaustive
def test_the_suite_catches_a_cut_by_a_later_confidence():
    assert (
        fit(Loop(TARGET, CutsByTheNextConfidence(BLOCKS["dspark"]), VERIFIERS["token"], 2), PROMPT, 4)
        < CAUGHT
    )


def test_the_suite_catches_a_wrong_verifier_of_trees():
    assert fit(controlled(DRAFTERS["model"], wrong.DrawsTwice()), PROMPT, 4) < CAUGHT


def test_plain_decoding_follows_the_target():
    loop = Loop(TARGET, NoDrafter(), VERIFIERS["coupled"], 0)
    for settings in SETTINGS:
        assert fit(loop, PROMPT, 4, **settings) > FALSE_ALARM, settings


@each_verifier
def test_the_penalty_counts_drafts_of_the_same_round(verifier):
    loop = Loop(random_table(4, 4), ModelDrafter(random_table(5, 4)), verifier, 3)
    answers, _ = toy.sample(loop, [0, 0], 4, repetition_penalty=3.0)
    exact = functools.partial(toy.enumerate_exactly, loop.target.next_logits, [0, 0], 4)
    assert toy.p_value(answers, exact(repetition_penalty=3.0)) > FALSE_ALARM
    assert toy.p_value(answers, exact()) < CAUGHT


@pytest.mark.parametrize(
    ("drafter", "verifier"),
    [
        (DRAFTERS["model"], wrong.NoResidual()),
        (DRAFTERS["lookup"], wrong.NoResidual()),
        (DRAFTERS["model"], wrong.Lenient()),
        (DRAFTERS["model"], wrong.BlockKeyedByPosition()),
        (wrong.DropsUnsureDrafts(DRAFT), VERIFIERS["token"]),
        (wrong.DropsUnsureDrafts(DRAFT), VERIFIERS["block"]),
    ],
    ids=lambda part: type(part).__name__,
)
def test_the_suite_catches_wrong_implementations(drafter, verifier):
    assert fit(Loop(TARGET, drafter, verifier, 2), PROMPT, 4) < CAUGHT


def test_real_transformers_follow_the_target():
    target, draft = tiny.language_model(tiny.LLAMA, "cpu"), tiny.language_model(tiny.LLAMA, "cpu", "bfloat16")
    draft.params = draft.params | {"norm.weight": draft.params["norm.weight"] * 3}  # overconfident
    exact = toy.enumerate_exactly(
        lambda text: tiny.logits_of(target, [(text + [0] * 8)[:8]])[0, len(text) - 1], PROMPT, 3, top_k=2
    )
    for verifier, is_right in ((VERIFIERS["block"], True), (wrong.NoResidual(), False)):
        answers, _ = toy.sample(
            Loop(target, ModelDrafter(draft), verifier, 2), PROMPT, 3, 4000, None, 32, top_k=2
        )
        assert toy.p_value(answers, exact) > FALSE_ALARM if is_right else toy.p_value(answers, exact) < CAUGHT


@pytest.mark.parametrize(
    ("verifier", "mean", "other"), [("token", 10 / 9, 11 / 9), ("block", 11 / 9, 10 / 9)]
)
def test_expected_accepted_drafts_of_sun_et_al(verifier, mean, other):
    loop = Loop(fixed_table(1 / 3, 2 / 3), ModelDrafter(fixed_table(2 / 3, 1 / 3)), VERIFIERS[verifier], 2)
    accepted = toy.sample(loop, [0, 0], 3, 200_000)[1].accepted
    error = 4 * accepted.std() / len(accepted) ** 0.5
    assert abs(accepted.mean() - mean) < error < abs(accepted.mean() - other) / 10


FIVE_P, FIVE_Q = (0.35, 0.25, 0.2, 0.15, 0.05), (0.25, 0.3, 0.2, 0.15, 0.1)
# fault: p, q, the sampling settings, and a drafter or verifier that has the fault
FAULTS = {
    "argmax scored as sampled": ((0.2, 0.5, 0.3), (0.5, 0.3, 0.2), {}, wrong.ArgmaxScoredAsSampled),
    "scored before filtering": (FIVE_P, FIVE_Q, {"top_k": 2}, wrong.ScoredBeforeFiltering),
    "residual through softmax": ((0.5, 0.5, 0), (1, 0, 0), {}, wrong.SoftmaxResidual),
    "resampled with the draft's noise": ((0.1, 0.6, 0.3), (0.5, 0.4, 0.1), {}, wrong.ReusesDraftNoise),
}


each_fault = pytest.mark.parametrize(("p", "q", "settings", "faulty"), FAULTS.values(), ids=FAULTS)


def fit_of_tables(p, q, settings, faulty, **parts):
    loop = replace(Loop(fixed_table(*p), ModelDrafter(fixed_table(*q)), VERIFIERS["token"], 1), **parts)
    return fit(loop, [0, 0], 2, 100_000 if faulty is wrong.ReusesDraftNoise else 20_000, **settings)


@each_fault
@pytest.mark.parametrize(
    "name", ["token", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("block", "coupled"))]
)
def test_known_faults_are_absent(p, q, settings, faulty, name):
    assert fit_of_tables(p, q, settings, faulty, verifier=VERIFIERS[name]) > FALSE_ALARM


@each_fault
def test_known_faults_would_be_caught(p, q, settings, faulty):
    fault = {"drafter": faulty(fixed_table(*q))} if issubclass(faulty, Drafter) else {"verifier": faulty()}
    assert fit_of_tables(p, q, settings, faulty, **fault) < CAUGHT


@pytest.mark.exhaustive
def test_bfloat16_logits_are_drawn_in_float32():
    logits = np.zeros((1, 1, 10_000), "f")
    logits[..., 0] = 6  # rare tokens beat this one only through the far tail of the noise
    model = TableModel(logits.astype(jnp.bfloat16))
    exact = toy.enumerate_exactly(model.next_logits, [0, 0], 1)

    def p_value(drafter):
        return toy.p_value(toy.sample(Loop(model, drafter, VERIFIERS["token"], 1), [0, 0], 1, 1000)[0], exact)

    assert p_value(ModelDrafter(model)) > FALSE_ALARM
    assert p_value(wrong.DrawsInBfloat16(model)) < CAUGHT


@each_verifier
@pytest.mark.parametrize(
    ("target_size", "draft_size"), [(64, 72), pytest.param(72, 64, marks=pytest.mark.exhaustive)]
)
def test_differently_padded_vocabularies(target_size, draft_size, verifier):
    def table(seed, size):
        return TableModel(np.random.default_rng(seed).normal(size=(1, 1, size)).astype("f"))

    loop = Loop(table(0, target_size), ModelDrafter(table(1, draft_size)), verifier, 2)
    assert fit(loop, [0, 0], 1) > FALSE_ALARM


@each_verifier
def test_an_empty_residual_gives_the_targets_token(verifier):
    loop = Loop(TARGET, ModelDrafter(TARGET), verifier, 2)
    (greedy,) = toy.enumerate_exactly(TARGET.next_logits, PROMPT, 6, temperature=0)
    for temperature in (1e-3, 1e-6, 1e-30, 1e-38, 1e-44):
        answers, first = toy.sample(loop, PROMPT, 6, 100, temperature=temperature)
        assert set(answers) == {greedy} and (first.accepted == 2).all(), temperature
