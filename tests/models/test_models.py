"""Every family against what transformers computed. tests/record_reference.py made the records."""

import itertools
import json

import jax
import numpy as np
import pytest

from tests import tiny


def interpreted(*quick):
    """The interpreter is slow to compile, so the other families are left to `make test-all`."""
    cases = itertools.product(tiny.FAMILIES, ["gpu", "tpu"])
    return [pytest.param(*x, marks=[pytest.mark.exhaustive] * (x[0] not in quick)) for x in cases]


@pytest.mark.parametrize(
    ("family", "kernels"), [*itertools.product(tiny.FAMILIES, ["xla", "cpu"]), *interpreted("gpt2")]
)
def test_logits_match_transformers(family, kernels):
    expected = tiny.expected(family)
    logits = tiny.logits_of(tiny.language_model(tiny.REFERENCE / family, kernels), [expected["tokens"]])
    np.testing.assert_allclose(logits[0], expected["logits"], atol=2e-4)


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *itertools.product(tiny.FAMILIES, ["auto"]),
        *(pytest.param(x, "xla", marks=[pytest.mark.exhaustive] * (x != "qwen2")) for x in tiny.FAMILIES),
        *interpreted("qwen3"),
    ],
)
def test_greedy_tokens_match_transformers(family, kernels):
    expected = tiny.expected(family)
    decoder = tiny.decoder(tiny.REFERENCE / family, "lookup", kernels)
    assert tiny.tokens(decoder, [expected["tokens"][:9]], 24) == [expected["greedy"].tolist()]


@pytest.mark.parametrize("name", ["smollm2", pytest.param("granite4", marks=pytest.mark.exhaustive)])
def test_a_published_model_matches_transformers(name):
    expected = json.loads((tiny.REFERENCE / f"{name}.json").read_text())
    decoder = tiny.decoder.__wrapped__(expected["model"], "lookup")
    (result,) = decoder.generate(expected["prompt"], 32)
    assert (result.tokens, result.text) == (expected["greedy"], expected["text"])
    assert result.stats.prompt_tokens == len(expected["prompt_tokens"])
    logits = tiny.logits_of(decoder._runner.loop.target, [expected["prompt_tokens"]])[0, -1]
    np.testing.assert_allclose(np.asarray(logits)[expected["top_ids"]], expected["top_logits"], atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
def test_so_does_the_command_on_an_accelerators_kernels_under_auto(kernels):
    expected = json.loads((tiny.REFERENCE / "smollm2.json").read_text())
    arguments = "--target", tiny.REAL, "--draft", "lookup", "--dtype", "float32", "--max-new-tokens", 12
    done = tiny.run_command("generate", expected["prompt"], *arguments, "--json", SPECJAX_KERNELS=kernels)
    assert json.loads(done.stdout)["tokens"] == expected["greedy"][:12] and "XLA" not in done.stderr


def test_gradients_of_the_xla_form_match_finite_differences():
    model, text = tiny.language_model(tiny.QWEN), tiny.expected("qwen3")["tokens"][:8]
    random = np.random.default_rng(0)
    direction = {
        name: random.normal(0, 0.1, weight.shape).astype("f") for name, weight in model.params.items()
    }

    @jax.jit
    @jax.value_and_grad
    def loss(step):
        moved = jax.tree.map(lambda weight, change: weight + step * change, model.params, direction)
        return -jax.nn.log_softmax(tiny.logits_of(model, [text], moved))[0, :, 0].mean()

    np.testing.assert_allclose(loss(0.0)[1], (loss(1e-3)[0] - loss(-1e-3)[0]) / 2e-3, rtol=0.02)
