"""EAGLE-3 heads in the loop, against what `speculators` computed. tests/record_heads.py made the records."""

import json
import shlex
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Span, SpecjaxError
from specjax.api.loading import Setup
from specjax.distill.batches import Example
from tests import tiny
from tests.distilling import NORMED_HEAD, PLAIN_HEAD, Parts

PROMPTS = tiny.random_prompts(1, 2, 9, 40)


class Forced(specjax.Context):
    """Draws the text's own next tokens, and reports the raw logits."""

    def draw(self, logits, step, drafts):
        return self.tokens[0, self.length + step], logits[:, :67]


def drafted_logits(decoder, tokens, length):
    """Of three drafts after `tokens[:length]`, of which all but the last were read in two ragged chunks."""
    loop = decoder._runner.loop

    @jax.jit
    def draft(params, tokens):
        cache, state = loop.target.init_cache(1, 32), loop.drafter.init(1, 32)
        for start, end in ((0, 5), (5, length - 1)):
            span = Span(jnp.roll(tokens, -start)[None, :16], jnp.array([start]), jnp.array([end - start]))
            _, features, cache = loop.target.forward(params.target, cache, span, loop.drafter.taps)
            state = loop.drafter.read_features(params.drafter, state, span, features)
            state = loop.drafter.prefill(params.drafter, state, span)
        context = Forced(
            tokens[None], jnp.array([length]), jnp.array([True]), None, jnp.zeros((1, 67)), None, 67
        )
        return loop.drafter.propose(params.drafter, state, context, 3)[0].logq[0]

    return np.asarray(draft(decoder.params, jnp.array(tokens)))


@pytest.mark.parametrize(
    ("head", "options"),
    [(PLAIN_HEAD, {}), (NORMED_HEAD, {"kernels": "xla"}), (PLAIN_HEAD, {"model": 4, "shard_draft": True})],
)
def test_drafts_have_the_logits_of_speculators(head, options):
    expected = np.load(head / "expected.npz")
    logits = drafted_logits(tiny.decoder(tiny.LLAMA, head, **options), expected["tokens"], 18)
    covered = tiny.load_file(head / "model.safetensors")["t2d"]
    np.testing.assert_allclose(logits[:, covered], expected["logits"][:, 16], atol=3e-4)
    assert (logits[:, ~covered] == -np.inf).all()


@pytest.mark.parametrize(("head", "mesh"), [(NORMED_HEAD, {}), (PLAIN_HEAD, {"data": 2, "model": 4})])
def test_the_unroll_in_training_has_the_logits_of_speculators(head, mesh):
    expected = np.load(head / "expected.npz")
    row = [Example(PROMPTS[2], 3), Example(expected["tokens"].tolist(), 1)]
    logits, counted = Parts({"target": tiny.LLAMA, "student": head, "mesh": mesh}).logits([row])
    for step in range(3):
        trained = np.flatnonzero(counted[step, 0])
        assert trained.tolist() == [*range(2 + step, 8), *range(9 + step, 31)]
        np.testing.assert_allclose(
            logits[step, 0, 9 + step : 31], expected["logits"][step, : 22 - step], atol=3e-4
        )


def counts(decoder, prompts):
    results = decoder.generate(prompts, 30, temperature=2.0, seed=[len(prompt) for prompt in prompts])
    return [(each.tokens, each.stats.rounds, each.stats.accepted) for each in results]


@pytest.mark.exhaustive
def test_ragged_batches_and_meshes_change_neither_text_nor_acceptance():
    decoder = tiny.decoder(tiny.LLAMA, PLAIN_HEAD, verifier="coupled")
    alone = [counts(decoder, [prompt])[0] for prompt in PROMPTS]
    assert sum(accepted for *_, accepted in alone) > 10
    assert [tokens for tokens, *_ in alone] == [tokens for tokens, *_ in counts(tiny.decoder(), PROMPTS)]
    sharded = tiny.decoder(tiny.LLAMA, PLAIN_HEAD, data=2, model=2, verifier="coupled", batch_size=2)
    assert counts(decoder, PROMPTS) == counts(sharded, PROMPTS) == alone


def copy_of(head, folder, **changes):
    shutil.copytree(head, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | changes))
    return folder


def test_the_specforge_layout_loads_and_borrows_the_targets_embedding(tmp_path):
    def rename(weights):
        del weights["embed_tokens.weight"]
        weights.update({name.replace("layers.0", "midlayer"): weights.pop(name) for name in list(weights)})

    folder = tiny.change_weights(copy_of(PLAIN_HEAD, tmp_path / "head"), rename)
    config = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 29, "max_window_layers": 36}
    config |= {"fc_norm": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}}
    (folder / "config.json").write_text(json.dumps(config))
    tokens = np.load(PLAIN_HEAD / "expected.npz")["tokens"]
    ours, theirs = (
        drafted_logits(tiny.decoder(tiny.LLAMA, head), tokens, 18) for head in (PLAIN_HEAD, folder)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_a_head_with_a_window_has_the_logits_of_speculators(tmp_path):
    layer = json.loads((PLAIN_HEAD / "config.json").read_text())["transformer_layer_config"]
    layer |= {"layer_types": ["sliding_attention"], "sliding_window": 5, "use_sliding_window": True}
    head = copy_of(PLAIN_HEAD, tmp_path / "head", transformer_layer_config=layer)
    unlimited, expected = np.load(head / "expected.npz"), np.load(head / "window-5.npy")[16]
    logits = drafted_logits(tiny.decoder(tiny.LLAMA, head), unlimited["tokens"], 18)[0]
    np.testing.assert_allclose(logits[np.isfinite(logits)], expected, atol=3e-4)
    assert np.abs(expected - unlimited["logits"][0, 16]).max() > 0.1


def test_a_flat_head_with_no_output_layer_borrows_the_targets(tmp_path):
    def drop(weights):
        for name in ("lm_head.weight", "d2t", "t2d"):
            del weights[name]

    folder = tiny.change_weights(copy_of(PLAIN_HEAD, tmp_path / "head"), drop)
    config = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    config |= {"draft_vocab_size": None, "fc_norm": True, "eagle_config": {"layer_ids": [0, 1, 2]}}
    (folder / "config.json").write_text(json.dumps(config))
    setup = Setup(target=tiny.LLAMA, draft=folder, mesh={})
    stored = setup.stored_weights(setup.draft, setup.abstract_models()[1])
    target = tiny.load_file(tiny.LLAMA / "model.safetensors")
    output = target.get("lm_head.weight", target["model.embed_tokens.weight"])
    np.testing.assert_array_equal(stored.read("lm_head.weight"), output)


@pytest.mark.parametrize(
    "names", [["pytorch_model.bin"], [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]]
)
def test_a_pickled_head_gets_a_command_that_converts_it(tmp_path, names):
    folder = copy_of(PLAIN_HEAD, tmp_path / "my head's")
    (folder / "model.safetensors").unlink()
    for name in names:
        (folder / name).write_text("never opened")
    with pytest.raises(SpecjaxError, match="are a pickle") as caught:
        specjax.load(tiny.LLAMA, folder, mesh={})
    python, flag, code, argument = shlex.split(str(caught.value).partition("installed: ")[2])
    assert (python, flag, argument) == ("python", "-c", str(folder))
    assert "weights_only=True" in code and compile(code, "command", "exec")


def test_a_head_that_names_no_taps_gets_the_usual_ones(tmp_path):
    head = tiny.Checkpoint(copy_of(PLAIN_HEAD, tmp_path / "head", eagle_aux_hidden_state_layer_ids=None))
    target = replace(tiny.Checkpoint(tiny.LLAMA).config, layers=(None,) * 32)
    assert head.config.fitted_to(target, "head").taps == (2, 16, 29)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 40}, "target_hidden_size=40, and the target has 36"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, "the target has 2"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight has shape \(36, 108\)"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, "not a list of whole numbers"),
        ({"draft_vocab_size": 30}, "lm_head.weight has shape"),
        ({"speculators_model_type": "medusa"}, "speculators_model_type='medusa' is not supported"),
        ({"norm_after_fc": True}, "norm_after_fc=True is not supported"),
        ({"transformer_layer_config": None}, "config is not valid"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(tiny.LLAMA, copy_of(PLAIN_HEAD, tmp_path / "head", **changes), mesh={})


def test_other_misuses_of_a_head(tmp_path):
    with pytest.raises(SpecjaxError, match="give it as the draft"):
        specjax.load(PLAIN_HEAD)
    with pytest.raises(SpecjaxError, match="vocab_size=67, and the target has 70"):
        specjax.load(
            tiny.write_model(tmp_path / "target", hidden_size=36, head_dim=8, vocab_size=70), PLAIN_HEAD
        )
    ids_not_offsets = tiny.change_weights(
        copy_of(PLAIN_HEAD, tmp_path / "head"),
        lambda weights: weights.update(d2t=weights["d2t"] + np.arange(29)),
    )
    with pytest.raises(SpecjaxError, match="store offsets"):
        specjax.load(tiny.LLAMA, ids_not_offsets, mesh={})
