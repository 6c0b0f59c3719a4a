"""Block drafts, against what their own packages computed, and the trees that grow from them."""

import itertools
import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import specjax
from specjax import SpecjaxError, WrappedDrafter
from specjax.core.loop import Loop
from specjax.core.protocols import Choice, Effort
from specjax.core.verifiers import VERIFIERS
from specjax.drafters import expansion
from specjax.drafters.block.config import BlockConfig
from specjax.drafters.lookup import LookupDrafter
from specjax.engine import costs
from specjax.engine.controller import Acceptance, Controller, Costs, Estimates
from specjax.engine.request import idle_rows
from specjax.models.checkpoints.shapes import BUILT_IN
from specjax.utils import files
from tests import tiny
from tests.api.test_plan import for_gpus, needs_gpu_compiler
from tests.blocks import RECORDED, drafted, random_block
from tests.core.test_processors import FollowsTheSum
from tests.drafters.test_heads import PROMPTS, copy_of, counts
from tests.toy import random_table


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RECORDED),
        slow("zlab", {"kernels": "xla"}),
        slow("dflash", {"kernels": "xla"}),
        slow("zlab2", {"model": 4, "shard_draft": True}),
        slow("dspark", {"data": 2, "model": 2, "shard_draft": True}),
        slow("dflash2", {"kernels": "gpu"}),
    ],
    ids=str,
)
def test_drafts_have_the_logits_of_their_own_package(name, options):
    expected = np.load(RECORDED[name] / "expected.npz")
    logits, confidence = drafted(tiny.decoder(tiny.LLAMA, RECORDED[name], **options), expected["tokens"])
    # z-lab's selector gives only probabilities.
    logits = special.log_softmax(logits, -1) if name == "zlab2" else logits
    np.testing.assert_allclose(logits, expected["logits"], atol=3e-4)
    assert (confidence is not None) == ("confidence" in expected)
    if confidence is not None:
        np.testing.assert_allclose(confidence, special.expit(expected["confidence"]), atol=1e-4)


@pytest.mark.parametrize("name", [slow("dspark")])
def test_ragged_batches_and_meshes_change_neither_text_nor_acceptance(name):
    decoder = tiny.decoder(tiny.LLAMA, RECORDED[name], verifier="coupled")
    alone = [counts(decoder, [prompt])[0] for prompt in PROMPTS]
    assert sum(accepted for *_, accepted in alone) > 10
    assert [tokens for tokens, *_ in alone] == [tokens for tokens, *_ in counts(tiny.decoder(), PROMPTS)]
    options = {"data": 2, "model": 2, "verifier": "coupled", "batch_size": 2, "shard_draft": True}
    assert (
        counts(decoder, PROMPTS)
        == counts(tiny.decoder(tiny.LLAMA, RECORDED[name], **options), PROMPTS)
        == alone
    )


@pytest.mark.parametrize("name", [slow("dflash2")])
def test_auto_gives_the_plain_text_to_the_end_of_the_context(name, cheap_drafts):
    options = {"max_new_tokens": 100, "temperature": 2.0, "seed": 1}
    prompt = tiny.random_prompts(28)
    (result,) = specjax.load(tiny.LLAMA, RECORDED[name], dtype="float32", mesh={}).generate(prompt, **options)
    assert [result.tokens] == tiny.tokens(tiny.decoder(), prompt, **options)
    assert result.stats.accepted > 5 and result.stats.proposed > 5 * result.stats.rounds


@pytest.mark.exhaustive
@needs_gpu_compiler
def test_trees_of_64_nodes_compile_for_a_gpu_with_no_cache_copy(tmp_path):
    target = BUILT_IN["Qwen3-8B"] | {"num_hidden_layers": 1, "vocab_size": 8192}
    draft = target | {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [-1]}}
    for role, config in (("target", target), ("draft", draft)):
        (tmp_path / role).mkdir()
        files.write_json(tmp_path / role / "config.json", config)
    pair = "--target", tmp_path / "target", "--draft", tmp_path / "draft"
    shown = for_gpus("plan", *pair, "--topology", "h100:1", "--batch-size", 1, "--context", 8000)
    assert "at width 63" in shown and "Cache copies in the loop: none" in shown, shown
    assert "Host waits in the loop: none" in shown, shown


def proposer(drafter, width, effort=None, **fields):
    """From a text of six tokens to its greedy draft, and the steps behind that."""
    target = random_table(0, drafter.model.vocabulary)
    loop = Loop(target, drafter, VERIFIERS["coupled"], width, **fields)

    @jax.jit
    def propose(rows):
        chunk = specjax.Span(rows.tokens[:, :6], rows.length * 0, rows.length - 1)
        state = loop.prefill(loop.initial_params(), loop.init(rows), chunk)
        keys = jax.random.split(jax.random.key(0), (1, width + 1))
        context = loop.context(loop.initial_params(), state, keys, Choice(0, effort))
        state = state.drafter
        step_at, _ = drafter.read_block(
            drafter.params, state, rows.tokens[:, 5], rows.length - 1, rows.active, 9
        )
        every = jnp.arange(target.vocabulary)[None]
        steps = [step_at(index, every) for index in range(drafter.model.config.drafts)]
        return drafter.propose(drafter.params, state, context, width)[0], steps

    def run(text):
        rows = idle_rows(1, 32, target.vocabulary)
        rows.tokens[0, :6], rows.length[:], rows.active[:], rows.settings.temperature[:] = text, 6, True, 0
        return jax.tree.map(np.asarray, propose(rows))

    return run


def paths_of(draft):
    paths = [()]
    for token, parent in zip(draft.tokens[0], draft.parents[0], strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


TREE = proposer(random_block("dflash", 7), 12, Effort(np.inf, 0.0, True))


@settings(max_examples=20)
@given(st.permutations(range(7)))
def test_a_tree_holds_the_likeliest_prefixes_however_dear_a_step_is(order):
    draft, steps = TREE(order[:6])  # no token comes twice, so lookup has no guess
    chances = [special.softmax(step.logits[0, 0] / expansion.SPREAD) for step in steps]
    every = {
        path: np.prod([chances[depth][token] for depth, token in enumerate(path)])
        for length in (1, 2, 3)
        for path in itertools.product(range(7), repeat=length)
    }
    assert draft.valid.all() and draft.steps == 1 and len(set(paths_of(draft))) == 12
    np.testing.assert_allclose(
        [every[path] for path in paths_of(draft)], sorted(every.values())[:-13:-1], rtol=1e-4
    )


@pytest.mark.exhaustive
def test_a_chain_is_the_start_of_the_block_and_ends_with_it():
    drafter, text = random_block("dspark", 7), [0, 1, 2, 3, 4, 5]
    (short, _), (long, steps) = (proposer(drafter, width)(text) for width in (2, 6))
    chain, sure = text[-1:], [1.0]
    for step in steps:
        sure.append(sure[-1] * step.confidence[0, chain[-1]])
        chain.append(step.logits[0, chain[-1]].argmax())
    assert short.tokens[0].tolist() == chain[1:3] and long.tokens[0, :4].tolist() == chain[1:]
    assert long.valid[0].tolist() == [True] * 4 + [False] * 2
    # Under the controller it is cut where its confidence falls below a node's cost.
    cut, _ = proposer(drafter, 6, Effort(0.0, 1.01 * sure[2], False))(text)
    assert sure[1] > 1.01 * sure[2] and cut.valid[0].tolist() == [True] + [False] * 5


@pytest.mark.exhaustive
def test_each_node_of_a_tree_is_processed_along_its_own_path():
    propose = proposer(random_block("dflash", 4), 24, Effort(0.0, 0.0, True), processors=(FollowsTheSum(),))
    draft, _ = propose([0, 0, 0, 0, 0, 1])
    paths = paths_of(draft)[: draft.valid.sum()]
    assert len(paths) == 24 and max(map(len, paths)) == 3
    assert all(path[-1] != (1 + sum(path[:-1]) + len(path) - 1) % 4 for path in paths)


def test_a_confidence_moves_the_best_child_and_the_others_make_room():
    chances = expansion._tempered(jnp.array([[[0.6, 0.3, 0.1]]]), jnp.array([[0.2, 1.0]]))
    np.testing.assert_allclose(chances[0], [[0.4, 0.3, 0.1], [0.8, 0.15, 0.05]], atol=1e-6)


def test_the_controller_gives_a_block_wide_trees_and_no_backlog():
    drafter = random_block("dflash")
    trees, chains = (
        Controller(256, branches, block=WrappedDrafter(drafter).block_size) for branches in (True, False)
    )
    assert (trees.round_widths(1), trees.round_widths(8), chains.round_widths(1)) == (
        (0, 21, 63),
        (0, 10, 31),
        (0, 1, 3),
    )
    assert LookupDrafter().block_size == 0

    context = tiny.context_of(np.ones(1, bool))

    def width_index(controller, base, step, waited=0):
        means = np.float32([[[2, 3, 21], [0.5, 0, 42]]])
        record = Acceptance(means, np.zeros((1, 2)), np.ones((1, 2)), np.array([[waited, 0]]))
        table = Costs(*np.float32([base, [step] * 2, [0.002] * 2]))
        return jax.jit(controller.choose)(Estimates(table, None), record, context).width_index

    assert (
        jax.jit(trees.choose)(
            Estimates(trees.params.costs._replace(node=np.zeros(2)), None), trees.init(1), context
        ).width_index
        == 2
    )
    assert [width_index(trees, [1.2, wide], 0) for wide in (1.25, 1.5)] == [2, 1]
    rested = [width_index(each, [1.2, 1.25], 0.3, 10**6) for each in (trees, replace(trees, block=0))]
    assert rested[0] == 2 > rested[1]


def test_the_cost_of_a_block_is_in_the_base_and_none_in_the_steps():
    rounds = [
        [(3 + cost, 1, 0), (4 + cost, 1, 0), (103 + cost + 2 * n, 1, n)] for cost, n in ((20, 4), (25, 11))
    ]
    turns = np.array([[(2, 0, 0), (3, 0, 0), (102, 0, 0), *rounds[0], *rounds[1]]] * 3)
    np.testing.assert_allclose(costs.table_of(turns), [[1.2, 1.25], [0, 0], [0.02, 0.02]], rtol=1e-5)


def test_a_draft_that_names_no_taps_gets_those_of_dflash():
    raw = json.loads((RECORDED["zlab"] / "config.json").read_text())
    raw |= {
        "num_hidden_layers": 5,
        "layer_types": None,
        "num_target_layers": 36,
        "auto_map": {"AutoModel": "x"},
    }
    assert BlockConfig.read(raw | {"dflash_config": {"mask_token_id": 1}}).taps == (2, 10, 18, 26, 34)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("zlab", {"hidden_size": 40}, "hidden_size=40, and the target has 36"),
        ("zlab", {"vocab_size": 70}, "vocab_size=70, and the target has 67"),
        ("zlab", {"num_target_layers": 36}, "num_target_layers=36, and the target has 2"),
        ("zlab", {"dflash_config": {"mask_token_id": 1, "use_hc": True}}, "dflash_config.use_hc=True"),
        ("zlab", {"dflash_config": None}, "config is not valid"),
        ("zlab", {"sliding_window": 2}, "sliding_window is less than block_size"),
        ("zlab2", {"architectures": ["DFlashDraftModel"]}, "no place for the weight"),
        (
            "deepspec",
            {"target_layer_ids": [0, 1]},
            r"target_layer_ids=\[0, 1\], and this target offers -1 to 0",
        ),
        ("deepspec", {"target_layer_ids": [0]}, r"fc.weight has shape \(36, 72\)"),
        ("deepspec", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ("dflash", {"aux_hidden_state_layer_ids": [3]}, r"=\[3\], and this target offers 0 to 2"),
        ("dflash", {"aux_hidden_state_layer_ids": None}, "not a list of whole numbers"),
        ("dflash", {"mask_token_id": 67}, "mask_token_id is 67"),
        ("dflash", {"block_size": 1}, "block_size is 1"),
        ("dflash", {"block_size": 10**9}, "not from 2 to 64"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn' is not supported"),
        ("dspark", {"markov_rank": 0}, "needs a markov_rank"),
        ("dflash2", {"conv_group_size": 5}, "must divide hidden_size"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_by_the_setting(tmp_path, name, changes, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(tiny.LLAMA, copy_of(RECORDED[name], tmp_path / "draft", **changes), mesh={})
