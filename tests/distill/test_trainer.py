"""One step of training, and its agreement with decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from specjax.api.requests import requests_for
from specjax.distill.batches import Example
from specjax.distill.optimisers import muon
from specjax.distill.replay import Replay
from specjax.engine.engine import serve
from specjax.engine.outputs import RequestOutput
from specjax.models.transformer import Transformer
from specjax.study.bench import overlap
from specjax.utils import files
from tests import tiny
from tests.distilling import NEW_HEAD, PLAIN_HEAD, Parts

EXAMPLES = [Example(tokens, 3) for tokens in tiny.random_prompts(30, 9, 20, 12)]
ROWS = [[EXAMPLES[0], EXAMPLES[1]], [EXAMPLES[2]], [EXAMPLES[3]]]


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in tiny.load_file(path).items()}


def export(parts, folder):
    for name, content in parts.student.files(parts.state.weights()).items():
        files.write_atomically(folder / name, content)
    return folder


@pytest.mark.parametrize("family", ["llama3", pytest.param("mistral", marks=pytest.mark.exhaustive), "gpt2"])
def test_training_and_export_keep_what_transformers_wrote(family, tmp_path):
    folder, expected = tiny.REFERENCE / family, tiny.expected(family)
    parts = Parts({"target": folder, "student": folder, "train.length": 128})
    logits, _ = parts.logits([[EXAMPLES[1], Example([*expected["tokens"], 0], 1)]])
    np.testing.assert_allclose(logits[0, 0, 8:][: len(expected["logits"])], expected["logits"], atol=3e-4)
    ours, theirs = tensors_in(export(parts, tmp_path)), tensors_in(folder)
    assert ours.keys() == theirs.keys() and all(
        np.array_equal(ours[name], theirs[name].astype("f")) for name in ours
    )
    assert tiny.Checkpoint(tmp_path).config == tiny.Checkpoint(folder).config


def test_a_new_head_keeps_an_unusual_rope_in_training_decoding_and_export(tmp_path):
    from tests.drafters.test_heads import drafted_logits

    target = tiny.REFERENCE / "llama3"
    parts = Parts({"target": target} | NEW_HEAD | {"head.unroll": 3}, EXAMPLES)
    trained, _ = parts.logits([[EXAMPLES[0]]])
    assert (
        tiny.Checkpoint(export(parts, tmp_path)).config.layers[0].frequencies
        == tiny.Checkpoint(target).config.layers[0].frequencies
    )
    decoded = drafted_logits(tiny.decoder(target, tmp_path), EXAMPLES[0].tokens, 18)
    np.testing.assert_allclose(
        decoded[decoded > -np.inf].reshape(3, -1), trained[[0, 1, 2], 0, [17, 18, 19]], atol=3e-4
    )


def test_a_cut_down_model_keeps_the_chosen_layers_with_their_windows(tmp_path):
    folder = tiny.REFERENCE / "qwen2"
    cut = tiny.Checkpoint(export(Parts({"target": folder, "student": folder, "layers": [1]}), tmp_path))
    layers = tiny.Checkpoint(folder).config.layers
    assert layers[0] != layers[1] and cut.config.layers == (layers[1],)
    ours, theirs = tensors_in(tmp_path), tensors_in(folder)
    assert all(np.array_equal(ours[name], theirs[name.replace("layers.0", "layers.1")]) for name in ours)


def test_meshes_accumulation_and_remat_do_not_change_a_step():
    changes = {"target": tiny.LLAMA, "student": tiny.QWEN, "train.embeddings": True, "train.loss": "lk"}
    whole = Parts(changes | {"train.rows": 3, "train.remat": False})
    split = Parts(changes | {"train.rows": 1, "train.accumulation": 3, "mesh": {"data": 2, "model": 4}})
    reports = whole.step(ROWS), split.step(ROWS)
    assert reports[0].sums.positions == [sum(len(example.tokens) - 3 for example in EXAMPLES)]
    np.testing.assert_allclose(*(np.hstack(jax.tree.leaves(report)) for report in reports), rtol=1e-4)
    for ours, theirs in zip(
        *(jax.tree.leaves(parts.state.optimiser) for parts in (whole, split)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert "model" in split.state.trained["layers.0.self_attn.q_proj.weight"].sharding.spec


@pytest.mark.parametrize("optimiser", [optax.sgd(0.5), optax.adafactor(0.01, 8)], ids=["sgd", "factored"])
def test_a_step_applies_any_optax_optimiser_to_the_mean_gradient(optimiser):
    changes = {"target": tiny.LLAMA, "student": tiny.LLAMA, "layers": [0], "mesh": {"model": 2}}
    parts = Parts(changes, optimiser=optimiser)
    before = jax.tree.map(np.array, parts.state.trained)
    sums, summed = jax.jit(parts.trainer.gradient)(parts.state, parts.teacher, parts.part(ROWS[:2]))
    mean = jax.tree.map(lambda x: np.asarray(x) / float(sums.positions[0]), summed)
    updates, _ = jax.jit(optimiser.update)(mean, optimiser.init(before), before)
    parts.step(ROWS[:2])
    for name, weight in parts.state.trained.items():
        assert np.abs(updates[name]).max() > 1e-4
        np.testing.assert_allclose(weight, before[name] + updates[name], atol=2e-5)


def test_both_models_logits_are_finished_as_in_decoding(monkeypatch):
    monkeypatch.setattr(Transformer, "finished_logits", lambda self, products: jnp.tanh(products))
    own = {"target": tiny.LLAMA, "student": tiny.LLAMA}

    def spread(logp, logq):
        return jnp.ptp(logp, -1) + jnp.ptp(logq, -1)

    parts = Parts(own | {"train.loss": spread})
    sums = parts.step(ROWS[:2]).sums
    assert 3 < sums.loss[0] / sums.positions[0] <= 4 + 1e-4  # capped logits lie within 2 of each other
    assert sums.alpha[0] == pytest.approx(sums.positions[0], rel=1e-4)


@pytest.mark.parametrize("shape", [(7, 20), (20, 7)])
def test_muon_orthogonalises_as_optax_does(shape):
    gradient = {"w": np.random.default_rng(0).normal(size=shape).astype("f")}
    rules = (
        muon(lambda _: 0.1, 0.0, tiny.backend().training, "float32"),
        optax.contrib.muon(0.1, consistent_rms=0.2),
    )
    ours, theirs = (rule.update(gradient, rule.init(gradient), gradient)[0]["w"] for rule in rules)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.exhaustive
def test_mixed_precision_keeps_float32_weights_and_nearly_the_same_gradient():
    changes = {"target": tiny.LLAMA, "student": PLAIN_HEAD, "train.rows": 3, "head.unroll": 2}
    exact, mixed = (Parts(changes | {"train.dtype": dtype}) for dtype in ("float32", "bfloat16"))
    norms = [parts.step(ROWS).gradient_norm for parts in (exact, mixed)]
    assert norms[0] != norms[1] and norms[0] == pytest.approx(norms[1], rel=0.05)
    assert {weight.dtype.name for weight in mixed.state.trained.values()} == {"float32"}


@pytest.mark.parametrize(
    "draft", [pytest.param(tiny.QWEN, marks=pytest.mark.exhaustive), PLAIN_HEAD], ids=["model", "head"]
)
def test_the_trainer_and_a_replay_count_what_the_live_loop_does(draft):
    decoder, parts = (
        tiny.decoder(tiny.LLAMA, draft, verifier="coupled"),
        Parts({"target": tiny.LLAMA, "student": draft}),
    )
    prompts = tiny.random_prompts(2, 5, 9, 14)
    requests = requests_for(
        decoder._target, prompts, max_new_tokens=40, temperature=[0.0, 1.0, 1.0, 3.0], seed=0
    )
    live = [RequestOutput(request, None) for request in requests]
    list(serve(decoder._runner.using(trace_hook=overlap), live, 4))
    texts = [Example(prompt + each.tokens, len(prompt)) for prompt, each in zip(prompts, live, strict=True)]
    accepted = [[record.accepted for record in each.rounds] for each in live]

    teacher = parts.loaded
    replay = Replay(teacher, 4, lambda text: teacher.live_features_of(text, 64))
    assert replay.accepted(decoder.drafter, requests, texts) == accepted
    assert sum(map(sum, accepted)) > 5

    # Scored only where the loop began a round, the trainer's first step sees what the loop's first draft did.
    gradient = jax.jit(parts.trainer.gradient)
    for text, each in list(zip(texts, live, strict=True))[:3]:
        starts = text.prompt_length - 1 + np.cumsum([0] + [record.tokens for record in each.rounds[:-1]])
        batch = parts.part([[text]])
        batch.trained[0] = np.isin(np.arange(64), starts)
        sums, _ = gradient(parts.state, parts.teacher, batch)
        measured = sums.alpha if each.request.params.temperature else sums.agreement
        assert measured[0] == pytest.approx(sum(record.notes[0] for record in each.rounds), abs=1e-3)
