"""Cheaper forms of a model's weights."""

import pytest

from specjax.kernels.cpu import build
from specjax.models.model import LanguageModel
from specjax.models.network import WeightFormat
from tests import tiny

pytestmark = tiny.on_cpu_only


@pytest.mark.parametrize(("family", "kernels", "mesh"), [("gpt2", "cpu", {}), ("llama", "xla", {"model": 4})])
def test_a_cut_and_quantised_model_has_nearly_the_first_logits(family, kernels, mesh):
    assert build.load()
    checkpoint, expected = tiny.Checkpoint(tiny.REFERENCE / family), tiny.expected(family)
    model = LanguageModel(
        checkpoint.config, "float32", tiny.backend(kernels, mesh), True, WeightFormat(8, 40)
    )
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    error = tiny.logits_of(model, [expected["tokens"]])[0] - expected["logits"][:, :40]
    assert 1e-4 < error.std() < 0.1 * expected["logits"].std()


def test_speculation_is_exact_for_a_quantised_target():
    prompts, options = tiny.random_prompts(9), {"dtype": "bfloat16", "batch_size": 1}
    plain = tiny.tokens(tiny.decoder(target_weights="int4", **options), prompts, 60)
    assert tiny.tokens(tiny.decoder(draft="lookup", target_weights="int4", **options), prompts, 60) == plain
    assert plain != tiny.tokens(tiny.decoder(**options), prompts, 60)
