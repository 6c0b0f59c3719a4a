"""`gamma="auto"`: what the controller chooses under given costs, and that no choice changes the text."""

import json
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax.api import loading
from specjax.api.requests import requests_for
from specjax.cli.main import main
from specjax.core.loop import Loop
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.state import Params, State
from specjax.core.verifiers import VERIFIERS, CoupledVerifier
from specjax.drafters.lookup import LookupDrafter, longest_copy
from specjax.drafters.model import ModelDrafter
from specjax.engine import batch, costs, inspection
from specjax.engine.controller import TYPICAL, Acceptance, Controller, Costs, Estimates
from specjax.engine.outputs import RequestOutput, record_rounds
from specjax.engine.request import Request, idle_rows
from specjax.engine.sampling_params import SamplingParams
from specjax.engine.transfer import Report
from specjax.models.checkpoints.names import open_model
from specjax.study.simulation import TableModel
from tests import tiny
from tests.distilling import PLAIN_HEAD

PROMPTS = tiny.random_prompts(9, 1, 30, 100)
OPTIONS = {"max_new_tokens": 60, "temperature": [0, 1, 0.7, 0], "top_k": [0, 0, 9, 0], "seed": [1, 2, 3, 4]}
OPTIONS["repetition_penalty"] = [1, 1, 1.2, 1.3]


@dataclass(frozen=True)
class Priced(Controller):
    node: float = 0.02
    step: float = 0.04

    @property
    def params(self):
        return Estimates(Costs(*np.array([[1, 1.03], [self.step] * 2, [self.node] * 2], np.float32)), None)


class RightWhen(specjax.Drafter):
    """The target counts up. This is right where the text's length lies in a range, and sure everywhere."""

    def __init__(self, first, last):
        self.params = np.array([first, last])

    def propose(self, params, state, context, width):
        is_wrong = (context.length < params[0]) | (context.length >= params[1])
        return specjax.Draft((context.last(1) + jnp.arange(1, width + 1) + is_wrong[:, None]) % 5), state


def rounds_of(drafter, policy, length, rows=1):
    """Each round's width, the text's length before it, and its cost by the table."""
    target = TableModel(9 * np.roll(np.eye(5, dtype="f"), 1, 1)[None])
    loop = Loop(target, drafter, VERIFIERS["coupled"], 11, policy=policy)
    texts = idle_rows(rows, 1024, 5)
    texts.limit[:], texts.active[:] = length, True
    state, run, found = loop.init(texts), jax.jit(loop.run), []
    while np.any(state.rows.active):
        state, trace, done, *_ = run(
            Params(target.params, drafter.params, policy.params), state, TRACE_ROUNDS
        )
        found.append(np.stack([trace.width, trace.count, trace.proposed, trace.steps])[:, :done, 0])
    width, count, proposed, steps = np.concatenate(found, 1)
    return (
        width,
        count.cumsum() - count,
        1 + 0.03 * (width == 11) + policy.step * steps + policy.node * proposed,
    )


def test_it_leaves_speculation_when_the_text_turns_unpredictable_and_comes_back():
    width, at, cost = rounds_of(RightWhen(200, 500), Priced(12, True), 800)
    for first, last in ((50, 200), (600, 800)):
        hopeless = (first <= at) & (at < last)
        assert (width[hopeless] == 0).mean() > 0.9 and width[hopeless].any() and cost[hopeless].mean() < 1.01
    assert set(width[(at >= 240) & (at < 500)]) == {11}


def test_a_batch_that_cannot_gain_never_drafts():
    assert not rounds_of(RightWhen(0, 999), Priced(12, True, node=0.95), 300, rows=16)[0].any()


@pytest.mark.parametrize(
    ("live", "alpha", "missed", "drafts"),
    [(16, 0.7, 1, False), (8, 0.7, 1, False), (8, 0.95, 1, True), (8, 0.95, 500, False)],
)
def test_a_batch_that_drains_counts_its_cheaper_step_and_the_drafts_backlog(live, alpha, missed, drafts):
    """With 8 rows a plain step costs 0.68 of the full batch's, and a draft for each adds 0.6: 1.88 times."""
    table = Costs(*np.array([[1.18, 1.24], [0.1, 0.1], [0.64, 0.6]], np.float32))
    means = np.tile(np.float32([[alpha, 1, 1], [alpha**2, 1, 1]]), (16, 1, 1))
    record = Acceptance(means, np.zeros((16, 2)), np.ones((16, 2)), np.full((16, 2), missed))
    assert (
        Controller(12, True)
        .choose(Estimates(table, None), record, tiny.context_of(np.arange(16) < live))
        .width_index
        > 0
    ) == drafts


def test_a_batch_that_gains_only_from_a_very_good_draft_finds_that_out():
    width, at, _ = rounds_of(RightWhen(0, 999), Priced(12, True, node=0.72, step=0.01), 300, rows=4)
    assert width[0] == 0 and width[at > 150].all()


@pytest.mark.parametrize(("right_from", "is_kept"), [(0, True), (4, True), (99, False)])
def test_a_draft_that_is_dear_to_keep_up_with_the_text_is_tried_only_at_its_start(right_from, is_kept):
    width, at, _ = rounds_of(RightWhen(right_from, 999), Priced(12, True, node=0.06, step=0.4), 300)
    assert width[:4].all() and set(width[at > 30] > 0) == {is_kept}


def test_costs_come_from_the_trials_and_one_slow_turn_changes_nothing():
    def trials(base, steps, nodes):
        drafted = 3 + 100 * (base - 1) + 5 * steps
        return [
            (3 + 100 * (base - 1) + 5, 1, 0),
            (drafted, steps, 0),
            (drafted + 99 + 2 * nodes, steps, nodes),
        ]

    turns = np.array([[(2, 0, 0), (3, 0, 0), (102, 0, 0), *trials(1.02, 4, 4), *trials(1.1, 8, 11)]] * 3)
    turns[1, ::2, 0] *= 3
    np.testing.assert_allclose(costs.table_of(turns), [[1.02, 1.1], [0.05, 0.05], [0.02, 0.02]], rtol=1e-5)
    turns[:, 3:, 2] = 0  # a drafter that proposed nothing does not make verifying free
    assert costs.table_of(turns)[2].all()
    turns[:2, 2, 0] = 1
    assert not costs.table_of(turns).any()


def test_a_sure_model_drafts_deep_and_an_unsure_one_stops_at_once():
    def first_cost(sharpness):
        model = TableModel(sharpness * np.roll(np.eye(5, dtype="f"), 1, 1)[None])
        return rounds_of(ModelDrafter(model), Priced(12, False, node=0.1), 30)[2][0]

    assert [first_cost(9.0), first_cost(0.0)] == pytest.approx([1 + 4 * 0.14, 1 + 0.14])


def test_lookup_is_used_once_the_text_repeats():
    width, at, _ = rounds_of(LookupDrafter(), Priced(12, True), 100)
    assert len(width) < 20 and at[-1] > 80


@pytest.fixture
def typical_costs(monkeypatch):
    """On tiny models a draft never pays, so the measured ones would leave nothing to test."""
    monkeypatch.setattr(loading, "cost_table", None)


slow = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        (tiny.LLAMA, {"dtype": "bfloat16", "batch_size": 2}),
        (PLAIN_HEAD, {"dtype": "bfloat16", "batch_size": 1}),
        pytest.param(
            tiny.LLAMA,
            {"data": 2, "model": 2, "draft_weights": "int4", "draft_vocabulary": 61, "batch_size": 2},
            marks=slow,
        ),
        pytest.param(
            PLAIN_HEAD,
            {"model": 4, "shard_draft": True, "draft_weights": "int8", "batch_size": 2},
            marks=slow,
        ),
        pytest.param("self", {"model": 2, "batch_size": 1}, marks=slow),
        pytest.param("lookup", {"data": 2}, marks=slow),
    ],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_greedy_and_seeded_text_is_that_of_plain_decoding(typical_costs, monkeypatch, draft, options):
    if draft == PLAIN_HEAD:  # it would be given up before lookup's first right guess
        monkeypatch.setattr(Controller, "learn", lambda self, params, record: params)
    plain = tiny.decoder(dtype=options.get("dtype", "float32"), batch_size=1)
    decoder = tiny.decoder.__wrapped__(tiny.LLAMA, draft, gamma="auto", **options)
    results = decoder.generate(PROMPTS, **OPTIONS)
    assert [each.tokens for each in results] == tiny.tokens(plain, PROMPTS, **OPTIONS)
    assert sum(each.stats.accepted for each in results) > (100 if draft == tiny.LLAMA else 0)
    compiled = decoder._runner.runtime.programs.programs
    ((shape, program),) = [(key[1], each) for key, each in compiled.items() if key[0] == "decode"]
    # XLA copies caches this small under any gamma. test_mesh.py has larger ones.
    assert decoder._runner.mesh.size > 1 or not inspection.cache_copies(
        program, decoder._runner.layout(*shape)
    )


def test_a_draft_that_was_left_behind_catches_up(typical_costs):
    decoder = tiny.decoder.__wrapped__(
        tiny.LLAMA, tiny.LLAMA, gamma="auto", verifier="token", draft_weights="full"
    )
    runner, (request,) = decoder._runner, requests_for(decoder._target, PROMPTS[:1], max_new_tokens=99)
    state = runner.prefilled([request], runner.capacity_for(9))
    for rounds, index in ((40, 0), (1, 2)):
        state, trace, _ = runner.run(
            state, rounds, runner.params.policy.costs._replace(trial=np.int32([index, 3]))
        )
    assert trace.accepted[0, 0] == trace.proposed[0, 0] == 11


def test_costs_are_measured_once_and_a_useless_draft_is_said_to_be_left(
    talker, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(costs, "cache_folder", lambda name: tmp_path)
    monkeypatch.setattr(costs, "BUSY", 0)
    table_of, slow_draft = costs.table_of, np.array([0, 0, 1, 3, 9, 10, 3, 9, 10])[:, None] * [1, 0, 0]
    monkeypatch.setattr(costs, "table_of", lambda turns: table_of(turns + slow_draft))
    stranger = tiny.write_model(tmp_path / "draft", seed=1)
    arguments = ["generate", "Hi", "--target", str(talker), "--draft", str(stranger), "--mesh", "model=1"]
    assert main(arguments) == 0 and "fell back to plain decoding in" in capsys.readouterr().err
    (path,) = tmp_path.glob("*.json")
    stored, runner = json.loads(path.read_text()), specjax.load(talker, stranger, mesh={})._runner
    assert stored["widths"] == [4, 11] and min(stored["base"]) >= 1

    monkeypatch.setattr(costs, "_measure", lambda *_: (np.full((3, 2), 7, "f"), 1))
    assert costs.cost_table(runner, 1)[0].step.tolist() == stored["step"]
    assert costs.cost_table(runner, 2)[0].step.tolist() == [7, 7]
    for damaged in ("{", json.dumps(stored | {"node": [1]}), json.dumps(stored | {"base": [0, None]})):
        path.write_text(damaged)
        assert costs.cost_table(runner, 1)[0].step.tolist() == [7, 7]

    path.unlink()
    monkeypatch.setattr(costs, "_measure", lambda *_: (np.zeros((3, 2), "f"), 1))
    assert costs.cost_table(runner, 1)[0] is TYPICAL and not path.exists()
    monkeypatch.setattr(costs, "_measure", lambda *_: (np.full((3, 2), 7, "f"), 1))
    before, own = set(tmp_path.glob("*.json")), specjax.load(talker, RightWhen(0, 0), mesh={})._runner
    assert costs.cost_table(own, 1)[0].step[0] == 7 and set(tmp_path.glob("*.json")) == before


def test_costs_are_measured_on_tokens_that_would_wake_different_experts():
    runner = specjax.load(tiny.REFERENCE / "qwen3_moe", "lookup", mesh={})._runner
    drafts, matched = longest_copy(
        runner.loop.context(runner.params, State(costs._texts(runner, 4), None, None)), runner.loop.width
    )
    assert matched.min() > 0 and len(np.unique(drafts)) > drafts.size / 2


class Forks(specjax.Drafter):
    """The target counts up. Two children of the root, of which the second is right and has a wrong child."""

    def __init__(self, nodes, steps=1):
        self.nodes, self.steps = nodes, steps

    def propose(self, params, state, context, width):
        tokens, parents = (context.last(1) + jnp.array([2, 1, 4])) % 5, jnp.array([[0, 0, 2]])
        valid = jnp.arange(3)[None] < self.nodes
        return specjax.Draft(tokens, valid, parents=parents, steps=self.steps), state


class NamesNoNode(CoupledVerifier):
    def verify(self, draft, logp, keys):
        return replace(super().verify(draft, logp, keys), last=None)


def first_round(drafter, verifier=VERIFIERS["coupled"]):
    target = TableModel(9 * np.roll(np.eye(5, dtype="f"), 1, 1)[None])
    loop, texts = Loop(target, drafter, verifier, 3), idle_rows(1, 64, 5)
    texts.limit[:], texts.active[:] = 9, True
    return jax.jit(loop.round, static_argnums=2)(Params(target.params, None), loop.init(texts), 3)[1]


@pytest.mark.parametrize(("nodes", "origin"), [(2, "bonus"), (3, "resampled")])
def test_the_token_after_a_leaf_is_a_bonus(nodes, origin):
    output = RequestOutput(Request([0], SamplingParams(8)), open_model("toy:draft").tokenizer)
    trace = jax.tree.map(lambda x: np.asarray(x)[None], first_round(Forks(nodes)))
    record_rounds(output, Report(trace, 1, None, None, 1.0), 0, 1)
    assert (output.tokens, output.stats.proposed, output.stats.accepted) == ([1, 2], nodes, 1)
    assert [piece.origin for piece in output.take_pieces()] == ["accepted", origin]


def test_faults_of_a_tree_are_named():
    with pytest.raises(SpecjaxError, match=r"set Verdict\.last"):
        first_round(Forks(3), NamesNoNode())
    with pytest.raises(SpecjaxError, match="one number for all the rows"):
        first_round(Forks(3, steps=np.ones(1)))


def test_the_clock_does_not_pace_a_loop_whose_widths_change_its_samples():
    for verifier, paces in (("block", 1), ("coupled", 2)):
        loop = Loop(None, None, VERIFIERS[verifier], 11, policy=Priced(12, False))
        assert len({batch.pace(loop, seconds, True) for seconds in (1e-3, 1)}) == paces


def test_each_replica_drafts_as_widely_as_one_alone():
    setup = loading.Setup(target=tiny.LLAMA, draft="lookup", mesh={"data": 2})
    assert setup.runner(setup.abstract_models()).loop.widths(2) == (0, 4, 11)


def test_the_toy_pair_of_the_smoke_configs_can_generate(capsys):
    pair = ["--target", "toy:target", "--draft", "toy:draft", "--gamma", "2", "--mesh", "model=1"]
    assert main(["generate", "Hi", *pair, "--max-new-tokens", "9"]) == 0
    assert "9 tokens in" in capsys.readouterr().err


def test_a_target_drafts_for_itself_in_four_bits():
    decoder, plain = (tiny.decoder(draft=draft, dtype="bfloat16", batch_size=1) for draft in ("self", None))
    (result,) = decoder.generate(PROMPTS[:1], 60)
    assert [result.tokens] == tiny.tokens(plain, PROMPTS[:1], 60)
    assert decoder.drafter.model.weight_format.bits == 4 and 0 < result.stats.accepted < result.stats.proposed


@tiny.on_cpu_only
@pytest.mark.parametrize(("target_weights", "bits"), [("full", 8), ("int8", 4), ("int4", 4)])
def test_a_quantised_target_gets_a_cheaper_draft(target_weights, bits):
    setup = loading.Setup(target=tiny.LLAMA, draft=tiny.QWEN, target_weights=target_weights, mesh={})
    assert setup.abstract_models()[1].weight_format.bits == bits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": "fast"}, "or 'auto'"),
        ({"draft_weights": "int5"}, "draft_weights is 'int5'"),
        ({"target_weights": "auto"}, "target_weights is 'auto'"),
        ({"draft": "Self"}, "did you mean 'self'"),
        ({"draft": "self", "target_weights": "int4"}, "its own 4-bit copy"),
        ({"draft_vocabulary": 0}, "draft_vocabulary is 0"),
        ({"draft": PLAIN_HEAD, "draft_vocabulary": 9}, "a head has its own"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(tiny.LLAMA, **options)
