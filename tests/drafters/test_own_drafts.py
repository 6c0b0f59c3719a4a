"""Drafts that come with a model: Qwen3.5's prediction head, and Gemma 4's assistant."""

import functools
import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax import study
from specjax.api.loading import Setup
from specjax.core.loop import Loop
from specjax.core.protocols import Span
from specjax.core.verifiers import VERIFIERS
from specjax.distill.batches import Example
from specjax.distill.students.registry import choose_student
from specjax.drafters.registry import drafter_for, network
from specjax.engine.controller import Controller
from specjax.engine.request import idle_rows
from specjax.models.config import EMBEDDING, OUTPUT
from tests import distilling, tiny, toy
from tests.api.test_plan import for_gpus, needs_gpu_compiler
from tests.drafters.test_heads import PROMPTS, copy_of, counts

slow, REFERENCE = pytest.mark.exhaustive, tiny.REFERENCE
DENSE, MOE, PLAIN, CLUSTERS = "mtp-dense", "mtp-moe", "assistant-plain", "assistant-clusters"
TARGETS = {DENSE: "qwen3_5", MOE: "qwen3_5_moe_text", PLAIN: "gemma4_text", CLUSTERS: "gemma4"}


def widened(folder):
    """To 72 tokens, which the clusters divide."""
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"vocab_size": 72, "vocab_size_per_layer_input": 72}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.change_weights(
        folder, lambda x: x.update({k: v[np.arange(72) % 67] for k, v in x.items() if v.shape[:1] == (67,)})
    )


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each target, and the name of its draft."""
    found = {}
    for name, target in TARGETS.items():
        folder = shutil.copytree(REFERENCE / target, tmp_path_factory.mktemp("target") / target)
        found[name] = folder, REFERENCE / name
        if name == CLUSTERS:
            widened(folder)
        elif name in (DENSE, MOE):
            head = tiny.load_file(REFERENCE / name / "native" / "model.safetensors")
            found[name] = tiny.change_weights(folder, lambda weights, head=head: weights.update(head)), "mtp"
    return found


def runner_of(target, draft, **options):
    options = {"dtype": "float32", "gamma": 3, "mesh": {}} | options
    setup = Setup(target=target, draft=draft, **options)
    return setup.runner(setup.load_models({}))


def drafted_logits(runner, tokens):
    """Of three drafts after 18 tokens, of which all but the last were read in two ragged chunks."""
    loop, tokens = runner.loop, jnp.pad(jnp.array(tokens, jnp.int32), (0, 8))

    class Forced(specjax.Context):
        def draw(self, logits, step, drafts):
            padding = (0, 0), (0, self.logit_width - logits.shape[1])
            return self.tokens[0, self.length + step], jnp.pad(logits, padding)

    @jax.jit
    def draft(params, rows):
        def read(state, chunk):
            return loop.prefill(params, state, chunk), None

        chunks = Span(
            jnp.stack([tokens[None, :16], tokens[None, 5:21]]), *jnp.array([[[0], [5]], [[5], [12]]])
        )
        state = jax.lax.scan(read, loop.init(rows), chunks)[0]
        context = Forced(**vars(loop.context(params, replace(state, rows=rows))))
        return loop.drafter.propose(params.drafter, state.drafter, context, 3)[0].logq[0]

    rows = idle_rows(1, 32, loop.target.logit_width)
    rows.tokens[0], rows.length[:], rows.active[:] = tokens, 18, True
    return np.asarray(draft(runner.params, rows))[:, : loop.target.vocabulary]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (MOE, {}),
        (CLUSTERS, {}),
        pytest.param(DENSE, {}, marks=slow),
        pytest.param(PLAIN, {}, marks=slow),
        pytest.param(DENSE, {"mesh": {"model": 4}}, marks=slow),
        pytest.param(MOE, {"mesh": {"expert": 2, "model": 2}, "shard_draft": True}, marks=slow),
        pytest.param(CLUSTERS, {"mesh": {"model": 4}}, marks=slow),
    ],
)
def test_drafts_have_the_logits_of_their_references(pairs, name, options):
    expected = np.load(REFERENCE / name / "expected.npz")
    logits = drafted_logits(runner_of(*pairs[name], **options), expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=3e-4)


@slow
@pytest.mark.parametrize("name", [DENSE, CLUSTERS, "head-plain"])
@pytest.mark.parametrize("draft_weights", ["full", "int8"])
def test_a_draft_that_borrows_from_a_quantised_target_has_nearly_the_same_logits(pairs, name, draft_weights):
    pair, tokens = pairs.get(name, (tiny.LLAMA, REFERENCE / name)), np.arange(24)
    full = drafted_logits(runner_of(*pair), tokens)
    small = drafted_logits(runner_of(*pair, target_weights="int8", draft_weights=draft_weights), tokens)
    both = (full > -1e4) & (small > -1e4)
    assert 0 < np.median(abs(small[both] - full[both])) < 0.1 * full[both].std()


@pytest.mark.parametrize("name", [DENSE, MOE])
def test_a_head_that_speculators_took_out_has_the_same_weights(pairs, name):
    native, taken = runner_of(*pairs[name]), runner_of(REFERENCE / TARGETS[name], REFERENCE / name)
    jax.tree.map(np.testing.assert_array_equal, native.params.drafter, taken.params.drafter)


def test_a_head_copies_only_what_it_holds_in_another_form(pairs):
    full, cut = runner_of(*pairs[DENSE]).params, runner_of(*pairs[DENSE], draft_vocabulary=20).params
    assert all(full.drafter[name] is full.target[name] for name in (EMBEDDING, OUTPUT))
    assert (
        cut.drafter[EMBEDDING] is cut.target[EMBEDDING] and cut.drafter[OUTPUT].size < cut.target[OUTPUT].size
    )


@slow
@pytest.mark.parametrize("name", [MOE, PLAIN])
def test_batches_meshes_and_trees_change_no_text(pairs, name):
    decoder = tiny.decoder(*pairs[name], verifier="coupled", batch_size=2)
    together = counts(decoder, PROMPTS)
    assert together == [counts(decoder, [prompt])[0] for prompt in PROMPTS]
    assert sum(accepted for *_, accepted in together) > 10
    sharded = tiny.decoder(*pairs[name], data=2, model=2, verifier="coupled", batch_size=2)
    assert counts(sharded, PROMPTS) == together
    for other in (decoder.using(draft=None), decoder.using(gamma="auto")):
        assert [tokens for tokens, *_ in counts(other, PROMPTS)] == [tokens for tokens, *_ in together]


@functools.cache
def on_three_tokens(name):
    """A random pair in the same shapes, but with so few tokens that answers can be enumerated."""
    random, setup = (
        np.random.default_rng(0),
        Setup(target=REFERENCE / TARGETS[name], draft=REFERENCE / name),
    )
    target, draft = (
        network(replace(config, vocabulary=3), "float32", tiny.backend(), True)
        for config in (setup.target.config, setup.draft_config)
    )
    for model in (target, draft):
        shapes = {name: x.shape for name, x in model.stored_layout().items()}
        weights = {name: random.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
        model.load_weights(({EMBEDDING: weights[OUTPUT]} | weights).__getitem__)
    answers = np.array(list(np.ndindex(3, 3)))
    logits = np.asarray(tiny.logits_of(target, np.hstack([np.tile([0, 1, 2], (9, 1)), answers])))
    target.next_logits = lambda text: logits[np.dot([*text, 0, 0][3:5], [3, 1]), len(text) - 1]
    return target, drafter_for(draft)


@slow
@pytest.mark.parametrize("name", [DENSE, PLAIN])
@pytest.mark.parametrize("verifier", ["block", "coupled"])
def test_whole_answers_follow_the_target(name, verifier):
    policy = Controller(6 * 2000, True) if verifier == "coupled" else None
    loop = Loop(*on_three_tokens(name), VERIFIERS[verifier], 5 if policy else 2, policy=policy)
    answers, _ = toy.sample(loop, [0, 1, 2], 3, 2000, None, 32)
    assert (
        toy.p_value(answers, toy.enumerate_exactly(loop.target.next_logits, [0, 1, 2], 3)) > toy.FALSE_ALARM
    )


@pytest.mark.parametrize(
    ("target", "draft", "pattern"),
    [
        ("llama", "mtp", "no prediction head .* use a Qwen3.5"),
        ("gemma4", "mtp", "no prediction head .* its assistant"),
        ("qwen3_5", "mtp", "no prediction head .* fine-tunes often drop it"),
        ("llama", REFERENCE / DENSE, "is for a Qwen3.5 of width 20"),
        ("qwen3_5", REFERENCE / PLAIN, "model_type=gemma4_text, and the target has qwen3_5_text"),
        ("gemma4", REFERENCE / PLAIN, "other windows or heads"),
        (PLAIN, None, "is a Gemma 4 assistant; give it as the draft"),
    ],
)
def test_a_draft_that_does_not_belong_is_refused(target, draft, pattern):
    with pytest.raises(specjax.SpecjaxError, match=pattern):
        specjax.load(REFERENCE / target, draft, mesh={})


def test_so_is_one_that_is_incomplete_or_unsupported(pairs, tmp_path):
    target = tiny.change_weights(copy_of(pairs[MOE][0], tmp_path / "a"), lambda x: x.pop("mtp.fc.weight"))
    cases = {
        "mtp.fc.weight is missing": (target, "mtp"),
        "mtp_num_hidden_layers=2": (copy_of(target, tmp_path / "b", mtp_num_hidden_layers=2), "mtp"),
        "must divide": (pairs[CLUSTERS][0], copy_of(REFERENCE / CLUSTERS, tmp_path / "c", num_centroids=5)),
    }
    for pattern, pair in cases.items():
        with pytest.raises(specjax.SpecjaxError, match=pattern):
            specjax.load(*pair, mesh={})


@pytest.mark.parametrize("name", [DENSE, pytest.param(MOE, marks=slow)])
def test_the_unroll_in_training_has_the_logits_of_speculators(pairs, name):
    expected = np.load(REFERENCE / name / "expected.npz")
    row = [Example(PROMPTS[2], 3), Example(expected["tokens"].tolist(), 1)]
    logits, _ = distilling.Parts({"target": pairs[name][0], "student": "mtp"}).logits([row])
    np.testing.assert_allclose([logits[k, 0, 8 + 17 + k] for k in range(3)], expected["logits"], atol=3e-4)


def test_an_export_before_any_training_is_the_head_as_speculators_stores_it(pairs):
    student = choose_student(distilling.recipe({"target": pairs[MOE][0], "student": "mtp"}))
    read = student.initial(None)
    files = student.files({name: read(name).astype("f") for name in student.layout})
    theirs = tiny.load_file(REFERENCE / MOE / "model.safetensors")
    for name, weight in safetensors.numpy.load(files["model.safetensors"]).items():
        np.testing.assert_allclose(weight, theirs[name].astype("f"), atol=1e-6)


@pytest.fixture
def prompts(tmp_path):
    return str(
        distilling.write_lines(
            tmp_path / "prompts.jsonl", [{"prompt": x} for x in tiny.random_prompts(*range(2, 42))]
        )
    )


@slow
def test_a_head_is_fine_tuned_and_its_export_loads(pairs, prompts, tmp_path):
    target, recipe = pairs[MOE][0], {"student": "mtp", "data.prompts": prompts, "data.count": 32}
    finished = distilling.run(
        tmp_path / "out",
        recipe | {"target": target, "train.steps": 40, "eval.temperature": 2.0, "train.learning_rate": 1e-2},
    )
    losses = finished.metrics.query("kind == 'train'").loss
    assert losses.tail(5).mean() < 0.8 * losses.head(5).mean()
    stored, theirs = (tiny.load_file(x / "model.safetensors") for x in (finished.draft, REFERENCE / MOE))
    del theirs["verifier_lm_head.weight"]  # which its own reader passes over
    assert {name: x.shape for name, x in stored.items()} == {name: x.shape for name, x in theirs.items()}
    expected = np.load(REFERENCE / MOE / "expected.npz")
    logits = drafted_logits(runner_of(target, finished.draft), expected["tokens"])
    assert np.isfinite(logits).all() and not np.allclose(logits, expected["logits"], atol=0.1)


@slow
@pytest.mark.parametrize("name", [DENSE, PLAIN])
def test_run_takes_them_and_so_do_audit_and_check(pairs, name, prompts, tmp_path):
    config = dict(zip(("target", "draft"), map(str, pairs[name]), strict=True))
    config |= {
        "dtype": "float32",
        "mesh": {},
        "gamma": 2,
        "prompts": prompts,
        "max_new_tokens": 8,
        "temperature": 1.0,
    }
    assert study.run(None, tmp_path / "run", **config).summary().alpha.max() > 0.1
    if name == DENSE:
        assert study.audit(None, tokens=128, **config).passed
    else:  # `check` calls the drafter outside the loop, and must lend it the target's cache
        assert study.check(None, **config)[0].draft_cost > 0


@slow
@needs_gpu_compiler
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_they_compile_for_a_gpu_with_no_cache_copy(family, tmp_path):
    kinds = ["linear_attention" if family == "qwen3_5_text" else "sliding_attention", "full_attention"]
    target = {"model_type": family, "num_hidden_layers": 2, "layer_types": kinds, "vocab_size": 8192}
    target |= {"hidden_size": 1536} | ({"hidden_size_per_layer_input": 0} if "gemma" in family else {})
    assistant = {"model_type": "gemma4_assistant", "text_config": target | {"hidden_size": 256}}
    assistant |= {"use_ordered_embeddings": True, "num_centroids": 64, "centroid_intermediate_top_k": 4}
    for name, config in (("target", target), ("assistant", assistant)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    draft = tmp_path / "assistant" if "gemma" in family else "mtp"
    options = ["--topology", "h100:1", "--batch-size", "1", "--gamma", "3"]
    shown = for_gpus("plan", "--target", tmp_path / "target", "--draft", draft, *options)
    assert "Cache copies in the loop: none" in shown and "serial loops: none" in shown, shown
