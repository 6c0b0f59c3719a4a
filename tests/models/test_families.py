"""Hybrids, mixtures of experts, Gemma and quantised checkpoints, against what transformers computed."""

import functools

import jax
import numpy as np
import pytest

from specjax.core.protocols import Span, TreeSpan
from tests import tiny

STRIDE = 7  # between recorded logits
# A root, and then at each depth a wrong token and the right one. The last node is padding.
PARENTS = np.array([0, *np.arange(0, 2 * STRIDE - 2, 2).repeat(2), 0])
RIGHT = np.arange(0, 2 * STRIDE, 2)


def families(*quick):
    return [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in quick)) for x in tiny.LATER_FAMILIES]


@functools.cache
def model_of(family, kernels="cpu", **mesh):
    return tiny.language_model(tiny.REFERENCE / family, kernels, mesh=mesh)


def logits_along(model, text, as_trees, rows=1):
    """Each pass reads STRIDE tokens of the text among wrong ones, and commits the right ones alone."""
    nodes = len(PARENTS)
    mask = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        mask[node] |= mask[PARENTS[node]]
    path = np.tile(np.resize(RIGHT, nodes) if as_trees else np.arange(nodes), (rows, 1)).astype(np.int32)

    @jax.jit
    def read(params, cache, tokens, start):
        count, masks = np.full(rows, nodes - 1, np.int32), np.tile(mask, (rows, 1, 1))
        tree = (start, masks, masks.sum(-1, np.int32) - 1) if as_trees else ()
        span = (TreeSpan if as_trees else Span)(tokens, start, count, *tree)
        hidden, _, cache = model.forward(params, cache, span)
        logits = model.unembed(params, hidden, span.live)[-1, path[0, STRIDE - 1], : model.vocabulary]
        return logits, model.commit(cache, span, path, np.full(rows, STRIDE, np.int32))

    cache, found, random = model.init_cache(rows, 256), [], np.random.default_rng(0)
    for start in range(0, len(text), STRIDE):
        tokens = random.integers(model.vocabulary, size=(rows, nodes), dtype=np.int32)
        tokens[-1, path[0, :STRIDE]] = text[start : start + STRIDE]
        logits, cache = read(model.params, cache, tokens, np.full(rows, start, np.int32))
        found.append(logits)
    return np.array(found)


def assert_matches_transformers(family, model, **options):
    expected = tiny.expected(family)
    logits = logits_along(model, expected["tokens"], True, **options)
    np.testing.assert_allclose(logits, expected["logits"], atol=5e-4)


@pytest.mark.parametrize("family", families(*tiny.LATER_FAMILIES[:4]))
def test_logits_along_trees_match_transformers(family):
    assert_matches_transformers(family, model_of(family))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", tiny.LATER_FAMILIES[:4])
def test_on_the_cpu_kernels_a_chain_and_a_tree_give_the_same_bits(family):
    model, text = model_of(family), tiny.expected(family)["tokens"]
    np.testing.assert_array_equal(logits_along(model, text, False, rows=3), logits_along(model, text, True))


@pytest.mark.parametrize(
    ("family", "kernels", "mesh"),
    [
        ("qwen3_5_moe_text", "xla", {"data": 2, "expert": 2, "model": 2}),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                ("qwen3_5", "xla", {"model": 3}),
                ("qwen3_5", "tpu", {"model": 8}),
                ("gpt_oss", "xla", {"expert": 2, "model": 3}),
                ("gemma4", "xla", {"model": 3}),
                ("gemma4_text", "tpu", {"expert": 3, "model": 2}),
                ("granite", "xla", {"data": 2, "model": 4}),
                ("qwen3_5_moe_text", "gpu", {}),
                ("gpt_oss", "gpu", {"expert": 2}),
                ("gemma4", "gpu", {}),
            ]
        ),
    ],
    ids=str,
)
def test_so_do_they_on_a_mesh_and_on_other_kernels(family, kernels, mesh):
    assert_matches_transformers(family, model_of(family, kernels, **mesh), rows=mesh.get("data", 1))


@pytest.mark.parametrize("family", families("qwen3_5_moe_text"))
def test_greedy_tokens_match_transformers_with_a_poor_draft_and_rows_that_are_reused(family):
    expected = tiny.expected(family)
    decoder = tiny.decoder.__wrapped__(tiny.REFERENCE / family, "lookup", batch_size=2)
    prompts = [expected["tokens"][:length] for length in expected["prompts"]]
    results = decoder.generate(prompts, expected["greedy"].shape[1])
    assert [result.tokens for result in results] == expected["greedy"].tolist()
    assert (
        sum(result.stats.accepted for result in results)
        < sum(result.stats.proposed for result in results) / 2
    )


def test_the_experts_that_a_pass_reads_are_counted_once_each():
    model, tokens = model_of("qwen3_5_moe_text"), tiny.expected("qwen3_5_moe_text")["tokens"]

    @jax.jit
    def experts_read(count):
        span = Span(np.tile(tokens[:32], (2, 1)), np.zeros(2, np.int32), count)
        return model.metrics(model.forward(model.params, model.init_cache(2, 32), span)[2])["experts_read"][0]

    assert [experts_read(np.array(x, np.int32)) for x in ([0, 0], [1, 0], [1, 1])] == [0, 2, 2]
    assert 3 < experts_read(np.array([32, 0], np.int32)) <= 5
