"""Hybrids, mixtures of experts, Gemma and quantised checkpoints, against what transformers computed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Verdict, Verifier, study
from specjax.api.requests import requests_for
from specjax.core.protocols import Span, TreeSpan
from specjax.distill.batches import Example
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import distilling, tiny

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
    for first in range(0, len(text), STRIDE):
        tokens = random.integers(model.vocabulary, size=(rows, nodes), dtype=np.int32)
        tokens[-1, path[0, :STRIDE]] = text[first : first + STRIDE]
        logits, cache = read(model.params, cache, tokens, np.full(rows, first, np.int32))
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
                ("gpt_oss", "tpu", {"expert": 2}),
            ]
        ),
    ],
    ids=str,
)
def test_so_do_they_on_a_mesh_and_on_other_kernels(family, kernels, mesh):
    assert_matches_transformers(family, model_of(family, kernels, **mesh), rows=mesh.get("data", 1))


@pytest.mark.parametrize("family", families("qwen3_5_moe_text"))
def test_greedy_tokens_match_transformers_with_a_poor_draft_and_rows_that_are_reused(family):
    """At this size a model's 4-bit copy is often wrong."""
    expected = tiny.expected(family)
    decoder = tiny.decoder.__wrapped__(tiny.REFERENCE / family, "self", batch_size=2)
    prompts = [expected["tokens"][:length] for length in expected["prompts"]]
    requests = requests_for(decoder._target, prompts, max_new_tokens=expected["greedy"].shape[1])
    outputs, progress = decoder._start(requests, streaming=False)
    list(progress)
    results, experts = [output.result() for output in outputs], decoder._target.config.experts
    for each in outputs[0].rounds if experts else ():
        assert experts.top <= each.metrics["experts_read"] <= experts.count
    assert [result.tokens for result in results] == expected["greedy"].tolist()
    assert 0.05 < sum(x.stats.accepted for x in results) / sum(x.stats.proposed for x in results) < 0.8


@pytest.mark.exhaustive
def test_so_do_they_on_a_mesh():
    folder, expected = tiny.REFERENCE / "qwen3_5_moe_text", tiny.expected("qwen3_5_moe_text")
    mesh = {"data": 2, "expert": 2, "model": 2}
    decoder = specjax.load(folder, "self", 2, dtype="float32", mesh=mesh, batch_size=2, shard_draft=True)
    results = decoder.generate([expected["tokens"][:length] for length in expected["prompts"]], 16)
    assert [result.tokens for result in results] == expected["greedy"].tolist()


class KeepsOneDraft(Verifier):
    def verify(self, draft, logp, keys):
        best = logp.argmax(-1)
        is_right = (draft.tokens[:, 0] == best[:, 0]) & draft.valid[:, 0]
        return Verdict(is_right.astype(int), jnp.where(is_right, best[:, 1], best[:, 0]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_draft_forgets_what_was_rejected(family):
    """So a model is its own perfect draft, though each round is cut short and prefixes are reused."""
    expected, folder = tiny.expected(family), tiny.REFERENCE / family
    decoder = tiny.decoder.__wrapped__(folder, folder, verifier=KeepsOneDraft())
    for length, greedy in zip(
        expected["prompts"][[0, 3, 1, 1]], expected["greedy"][[0, 3, 1, 1]], strict=True
    ):
        (result,) = decoder.generate([expected["tokens"][:length]], len(greedy))
        assert result.tokens == greedy.tolist() and result.stats.rounds == len(greedy) // 2
    assert result.stats.cached_tokens > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", tiny.LATER_FAMILIES[:4])
def test_an_audit_passes(tmp_path, small_tables, family):
    found = study.audit(target=tiny.write_like(family, tmp_path), draft="self", gamma=3, mesh={}, tokens=64)
    assert found.passed, found


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", tiny.LATER_FAMILIES[:4])
def test_in_training_teacher_and_student_give_the_same_logits_after_another_text(family):
    folder, expected = tiny.REFERENCE / family, tiny.expected(family)
    parts = distilling.Parts({"target": folder, "student": folder})
    rows = [[Example([5, 4, 3, 2, 1, 0], 2), Example(expected["tokens"][: 8 * STRIDE + 1].tolist(), 1)]]
    logits = parts.logits(rows)[0][0, 0, 5:][STRIDE - 1 :: STRIDE]
    np.testing.assert_allclose(logits, expected["logits"][:8], atol=5e-4)
    report = parts.step(rows)
    assert report.sums.alpha[0] == pytest.approx(report.sums.positions[0], rel=1e-4)
    assert np.isfinite(np.hstack(jax.tree.leaves(report))).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "student"), [("gemma4", "qwen3_5_moe_text"), ("gpt_oss", "eagle3")])
def test_it_teaches_and_it_learns(tmp_path, target, student):
    changes = {"target": tiny.write_like(target, tmp_path / "target"), "train.steps": 20}
    is_head = student == "eagle3"
    changes |= distilling.NEW_HEAD if is_head else {"student": tiny.write_like(student, tmp_path / "student")}
    distilling.run(tmp_path / "out", changes)
    losses = distilling.untimed(tmp_path / "out")["loss"].dropna()
    assert losses.iloc[-1] < losses.iloc[0]
    Checkpoint(tmp_path / "out" / "draft")


def test_a_sliding_layer_holds_its_window_and_a_shared_cache_is_held_once():
    model = model_of("gemma4")
    caches = jax.eval_shape(lambda: model.init_cache(1, 4096))
    held = [each.stack if model.stacked else each for each in model.layer_caches(caches)]
    assert [each and each.keys.shape[-2] for each in held] == [192, 4096, 192, None, None]


@pytest.mark.parametrize(
    ("family", "read", "keep", "can"),
    [
        ("granitemoehybrid", 4000, 1, True),
        ("gemma4", 60, 1, True),
        ("gemma4", 4000, 3950, True),
        ("gemma4", 4000, 3860, False),
        ("qwen3_5_moe_text", 9, 9, True),
        ("qwen3_5_moe_text", 9, 8, False),
    ],
)
def test_how_far_a_cache_can_be_cut_back(family, read, keep, can):
    assert model_of(family).can_cut_back(read, keep) == can


def test_the_experts_that_a_pass_reads_are_counted_once_each():
    model, tokens = model_of("qwen3_5_moe_text"), tiny.expected("qwen3_5_moe_text")["tokens"]

    @jax.jit
    def experts_read(count):
        span = Span(np.tile(tokens[:32], (2, 1)), np.zeros(2, np.int32), count)
        return model.pass_metrics(model.forward(model.params, model.init_cache(2, 32), span)[2])[
            "experts_read"
        ][0]

    assert [experts_read(np.array(x, np.int32)) for x in ([0, 0], [1, 0], [1, 1])] == [0, 2, 2]
    assert 3 < experts_read(np.array([32, 0], np.int32)) <= 5
