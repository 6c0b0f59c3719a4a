"""A target's weights out, in, and differentiated."""

import contextlib
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

from specjax.models.checkpoints.weights import mapped_tensors
from tests import tiny

PROMPT = [3, 1, 4, 1, 5]
TEXTS = np.array(tiny.random_prompts(12, 12))
QUERY, EMBEDDING = "model.layers.1.self_attn.q_proj.weight", "model.embed_tokens.weight"
slow = pytest.mark.exhaustive


def plain(folder=tiny.LLAMA, **options):
    return tiny.decoder(folder, **options)


def moved(weights, size=0.05):
    random = np.random.default_rng(0)
    return {name: np.float32(x) + random.normal(0, size, x.shape).astype("f") for name, x in weights.items()}


def saved(source, weights, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "model.safetensors"
    save_file(
        {name: np.array(x, np.float32, order="C") for name, x in (mapped_tensors(path) | weights).items()},
        path,
    )
    return folder


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_token_logprobs_are_the_samplers_after_a_step_of_training():
    decoder, optimiser = plain(), optax.sgd(0.05)
    weights = decoder.weights
    loss = jax.jit(jax.value_and_grad(lambda weights: -decoder.token_logprobs(weights, TEXTS).mean()))
    before, gradients = loss(weights)
    weights = optax.apply_updates(weights, optimiser.update(gradients, optimiser.init(weights))[0])
    assert loss(weights)[0] < before and all(np.any(x) for x in gradients.values())
    (result,) = decoder.using(weights=weights).generate([PROMPT], 7, temperature=1.0, logprobs=0, seed=0)
    found = decoder.token_logprobs(weights, [PROMPT + result.tokens])[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(found, result.logprobs, atol=1e-4)


def test_a_replacement_compiles_nothing_and_the_old_decoder_stays():
    decoder = plain()
    before, new = tiny.tokens(decoder, [PROMPT], 8), jax.device_put(moved(decoder.weights, 0.3))
    with compilations() as seen:
        after = tiny.tokens(decoder.using(weights=new), [PROMPT], 8)
        assert tiny.tokens(decoder, [PROMPT], 8) == before != after
    assert not seen
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1)
    assert seen


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("llama", "gpt2", "qwen3_5_moe_text")],
        ("llama", {"model": 8}),
        *[
            pytest.param(x, {}, marks=slow)
            for x in (*tiny.FAMILIES[1:5], *tiny.LATER_FAMILIES[1:])
            if "p" not in x[-3:]
        ],
        *[
            pytest.param(x, {"model": 3, "data": 2}, marks=slow)
            for x in ("gpt2", "qwen3_5", "gemma4", "gpt_oss")
        ],
        *[pytest.param("llama", {"kernels": x}, marks=slow) for x in ("xla", "gpu", "tpu")],
    ],
)
def test_weights_come_out_as_stored_and_go_in_as_if_loaded(family, options, tmp_path):
    decoder, stored = (
        plain(tiny.REFERENCE / family, **options),
        mapped_tensors(tiny.REFERENCE / family / "model.safetensors"),
    )
    weights = decoder.weights
    for name, x in weights.items():
        assert isinstance(x, jax.Array) and x.shape == stored[name].shape
        np.testing.assert_allclose(x, np.float32(stored[name]), atol=1e-6)
    for index, new in enumerate([moved(weights), dict(list(moved(weights).items())[1::3])]):
        loaded = plain(saved(tiny.REFERENCE / family, new, tmp_path / str(index)), **options)
        for given in new, jax.device_put(new):
            assert_same(decoder.using(weights=given).params, loaded.params)
