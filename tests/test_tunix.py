"""Against tunix itself, which has an environment of its own: see docs/guides/rollouts.md."""

import dataclasses
import functools
import importlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import specjax
from tests import tiny

pytest.importorskip("tunix")

import qwix
from tunix.models.qwen2.params import create_model_from_safe_tensors
from tunix.rl import common
from tunix.rl import rl_cluster as clusters
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from specjax.tunix import SpecjaxRollout

CONFIG = RolloutConfig(max_tokens_to_generate=8, max_prompt_length=8, temperature=0.7, return_logprobs=True)
PROMPTS, ALPHA = ["5 6 7", "9 8 7 6 5"], 6.0


class Numbers:
    """A text is its ids, written out."""

    bos_id, eos_id, pad_id = (staticmethod(lambda token=token: token) for token in (1, 2, 0))

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def with_published_names(weights):
        for name in [name for name in weights if name != "lm_head.weight"]:
            weights[f"model.{name}"] = weights.pop(name)

    @functools.cache
    def folder_of(family):
        # tunix's Llama 3 and Qwen 3 have this rope_theta, whatever their configs say.
        config = {"model_type": family.replace("llama3", "llama"), "rope_theta": 1e6, "rms_norm_eps": 1e-6}
        folder = tiny.write_model(tmp_path_factory.mktemp(family), vocab_size=64, head_dim=12, **config)
        return tiny.change_weights(folder, with_published_names)

    return folder_of


def actor_like(family, lora):
    """With other weights than the checkpoint's, so that each of them has to be sent."""
    module = importlib.import_module(f"tunix.models.{family}.model")
    sizes = {"num_layers": 2, "vocab_size": 64, "embed_dim": 48, "hidden_dim": 56, "head_dim": 12}
    sizes |= {"use_tied_embedding": True} if family == "qwen3" else {}
    config = module.ModelConfig(**sizes, num_heads=4, num_kv_heads=2, rope_theta=10**6, norm_eps=1e-6)
    actor = getattr(module, family.title())(config, rngs=nnx.Rngs(0))
    if lora:
        provider = qwix.LoraProvider(module_path=".*_proj", rank=2, alpha=ALPHA)
        actor = qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    noise = jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape), nnx.state(actor, nnx.Param))
    nnx.update(actor, noise)
    return actor


@pytest.fixture(autouse=True)
def mesh():
    axes = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    with axes, nnx.use_eager_sharding(False):
        yield axes


@pytest.fixture
def cluster_of(mesh, folders):
    return lambda actor, family="llama3", **options: new_cluster(mesh, actor, folders(family), **options)


def new_cluster(mesh, actor, folder, config=CONFIG, lora_alpha=ALPHA):
    decoder = tiny.decoder(folder, "history")
    training = clusters.RLTrainingConfig(
        actor_optimizer=optax.adam(0.02), eval_every_n_steps=99, max_steps=12
    )
    cluster = clusters.ClusterConfig(
        role_to_mesh=dict.fromkeys(clusters.Role, mesh),
        rollout_engine=functools.partial(SpecjaxRollout, decoder=decoder, lora_alpha=lora_alpha),
        training_config=training,
        rollout_config=config,
    )
    return clusters.RLCluster(actor=actor, tokenizer=Numbers(), cluster_config=cluster)


def assert_on_policy(cluster):
    out = cluster.rollout.generate(PROMPTS, CONFIG)
    prompts, answers = (
        out.left_padded_prompt_tokens,
        np.array([np.pad(x, (0, 8 - len(x))) for x in out.tokens]),
    )
    assert prompts[0].tolist() == [0, 0, 0, 0, 1, 5, 6, 7]
    actor = nnx.split(cluster.actor_trainer.model)
    theirs = common.compute_per_token_logps(*actor, prompts, answers, pad_id=0, eos_id=2, temperature=0.7)
    # tunix hides a pad token that was sampled, so the sampler's agree up to the first.
    is_real, sampled = answers != 0, np.array([np.pad(x, (0, 8 - len(x))) for x in out.logprobs])
    is_before = is_real.cumprod(1, dtype=bool)
    assert is_before.sum() > 4
    np.testing.assert_allclose(sampled[is_before], theirs[is_before], atol=1e-3)
    ours = cluster.get_old_per_token_logps(prompts, answers)
    np.testing.assert_allclose(ours[is_before], theirs[is_before], atol=1e-3)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_rollouts_are_the_actors(cluster_of, family):
    assert_on_policy(cluster_of(actor_like(family, lora=True), family))


def test_what_tunix_loads_comes_back_as_it_was_stored(cluster_of, folders, mesh):
    config = actor_like("qwen2", lora=False).config
    actor = create_model_from_safe_tensors(str(folders("qwen2")), config, mesh, np.float32)
    rollout = cluster_of(actor, "qwen2").rollout
    stored = rollout.decoder.weights
    rollout.update_params(nnx.state(actor))
    jax.tree.map(np.testing.assert_array_equal, rollout.decoder.weights, stored)


@pytest.mark.parametrize("lora", [False, True])
def test_tunix_grpo_raises_the_reward_and_the_rollouts_follow(cluster_of, lora, caplog):
    config, seen = dataclasses.replace(CONFIG, seed=jax.random.key(0)), []
    cluster = cluster_of(actor_like("llama3", lora), config=config)

    def large_numbers(prompts, completions, **_):
        seen.append([sum(int(x) >= 32 for x in text.split()) / 8 for text in completions])
        return seen[-1]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.0), large_numbers)
    learner.train([{"prompts": np.array(PROMPTS)}] * 12)
    assert len(seen) == 12 and np.mean(seen[-3:]) > np.mean(seen[:3]) + 0.1
    assert "off-policy" not in caplog.text
    assert_on_policy(cluster)


@pytest.mark.parametrize("seed", [None, 3])
def test_no_call_reuses_the_noise_of_another(cluster_of, seed):
    actor, config = actor_like("llama3", lora=False), dataclasses.replace(CONFIG, seed=seed)
    one, other = (cluster_of(actor, config=config) for _ in range(2))
    first = one.generate(PROMPTS).text
    assert one.generate(PROMPTS).text != first
    assert (other.generate(PROMPTS).text == first) == (seed is not None)


def test_what_would_be_off_policy_is_refused(cluster_of):
    actor = actor_like("llama3", lora=True)
    with pytest.raises(specjax.SpecjaxError, match="give lora_alpha"):
        cluster_of(actor, lora_alpha=None)
    with pytest.raises(specjax.SpecjaxError, match="load both from one checkpoint"):
        cluster_of(actor, "qwen3")
    cluster = cluster_of(actor)
    for prompt, remedy in {"5 0 5": "pad_token", "5 " * 8: "raise max_prompt_length"}.items():
        with pytest.raises(specjax.SpecjaxError, match=remedy):
            cluster.generate([prompt])


def test_a_wrong_alpha_is_noticed(cluster_of, caplog):
    cluster = cluster_of(actor_like("llama3", lora=True), lora_alpha=4 * ALPHA)
    cluster.generate(PROMPTS)
    cluster.sync_weights()
    assert "off-policy" in caplog.text
