"""The same loop on eight simulated devices."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import specjax
from specjax.api.loading import Setup
from specjax.core.verifiers import VERIFIERS
from specjax.distill.config import read_distill_config
from specjax.distill.planning import abstract_step
from specjax.engine import inspection, memory
from specjax.models.checkpoints.shapes import Shape
from specjax.models.sharding import make_mesh
from tests import tiny
from tests.distilling import PLAIN_HEAD
from tests.tiny import FAMILIES, LLAMA, QWEN, decoder, random_prompts, tokens

pytestmark = tiny.on_cpu_only
MESHES = [(1, 8), (2, 4), (8, 1)]
# Four requests for three rows: greedy, seeded, and seeded through every filter.
REQUESTS = {
    "prompts": random_prompts(9, 1, 30, 17),
    "max_new_tokens": [12, 6, 9, 8],
    "temperature": [0, 1, 0.8, 0],
    "seed": 0,
    "top_k": [0, 0, 20, 0],
    "top_p": [1, 1, 0.9, 1],
    "min_p": [0, 0, 0.02, 0],
    "repetition_penalty": [1, 1, 1.2, 1.2],
}


def every_combination():
    """By default, one that has both axes."""
    for (i, family), (j, mesh), (k, verifier) in itertools.product(
        *map(enumerate, (FAMILIES, MESHES, VERIFIERS))
    ):
        marks = [pytest.mark.exhaustive] if (i, j, k) not in {(1, 1, 0)} else []
        yield pytest.param(family, *mesh, verifier, marks=marks)


@functools.cache
def outcome(family, verifier, data=1, model=1, **options):
    options |= {"gamma": 2, "verifier": verifier, "batch_size": 3}
    each = decoder.__wrapped__(tiny.REFERENCE / family, LLAMA, "auto", data, model, **options)
    return [(result.tokens, result.stats.accepted) for result in each.generate(**REQUESTS)]


@pytest.mark.parametrize(("family", "data", "model", "verifier"), list(every_combination()))
def test_a_mesh_gives_the_tokens_of_one_device(family, data, model, verifier):
    assert outcome(family, verifier, data, model) == outcome(family, verifier)


def test_so_does_a_sharded_draft_on_some_of_the_devices():
    assert outcome("llama", "block", 2, 3, shard_draft=True) == outcome("llama", "block")


@pytest.mark.exhaustive
def test_so_does_the_real_smollm2_360m_with_its_15_and_5_heads():
    def answers(devices):
        name = "HuggingFaceTB/SmolLM2-360M-Instruct"
        each = decoder.__wrapped__(name, "lookup", model=devices, batch_size=1)
        return tokens(each, ["Why is the sky blue?"] * 2, 16, temperature=[0, 1], seed=0)

    assert answers(1) == answers(2) == answers(4)


def test_a_mesh_object_keeps_its_devices_whatever_the_order_of_its_axes():
    grid = np.array(jax.devices()[2:]).reshape(3, 2)
    assert (make_mesh(Mesh(grid, ("model", "data"))).devices == grid.T).all()
    assert dict(make_mesh(Mesh(grid.ravel(), ("model",))).shape) == {"data": 1, "model": 6}
    assert dict(make_mesh(None).shape) == {"data": 1, "model": 8}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {
        "hidden_size": 192,
        "intermediate_size": 1000,
        "vocab_size": 20_001,
        "max_position_embeddings": 4096,
    }
    return tiny.write_model(
        tmp_path_factory.mktemp("wide"), num_attention_heads=8, num_key_value_heads=8, **sizes
    )


def held(arrays):
    """The share of these arrays that each device really holds."""
    shards = [shard for leaf in jax.tree.leaves(arrays) for shard in leaf.addressable_shards]
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    return [
        sum(shard.data.nbytes for shard in shards if shard.device == each) / total for each in jax.devices()
    ]


@pytest.mark.parametrize(
    ("data", "model", "gamma"),
    [pytest.param(1, 8, 2, marks=pytest.mark.exhaustive), (2, 4, 2), (1, 8, "auto")],
)
def test_each_device_holds_its_share_and_the_loop_gathers_nothing_large(wide, data, model, gamma):
    runner = decoder(wide, QWEN, data=data, model=model, gamma=gamma)._runner
    state = runner.empty(2, 2048)
    np.testing.assert_allclose(held(runner.params.target), 1 / model, rtol=0.01)
    np.testing.assert_allclose(held(state.cache), 1 / 8)
    assert held(runner.params.drafter) == [1] * 8

    program = runner.lower_decode(2, 2048).compile()
    activations = (
        4 * (2 // data) * (runner.loop.widths(2)[-1] + 1) * 192
    )  # smaller than any matrix, cache or row of logits
    assert max(each.size for each in inspection.collectives(program)) == activations
    assert not inspection.cache_copies(program, runner.layout(2, 2048))
    text = program.as_text()
    if gamma == "auto":  # a tree sorts its nodes, but never the vocabulary
        lengths = [int(length) for length in re.findall(r"(\d+)\]\S* sort\(", text)]
        assert len(lengths) == text.count(" sort(") and max(lengths, default=0) <= 64
    else:
        assert " sort(" not in text


def test_a_gather_would_be_seen(wide):
    runner = decoder(wide, QWEN, data=1, model=8, gamma=2)._runner
    weight = runner.params.target["lm_head.weight"]
    program = (
        jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: y.sort(0), x)).lower(weight, 2).compile()
    )
    assert max(each.size for each in inspection.collectives(program)) >= weight.nbytes / 64


def test_loading_reads_one_shard_at_a_time(wide, monkeypatch):
    sizes, real = [], jax.make_array_from_callback

    def watched(shape, sharding, read):
        return real(shape, sharding, lambda index: sizes.append((part := read(index)).nbytes) or part)

    monkeypatch.setattr(jax, "make_array_from_callback", watched)
    model = tiny.language_model(wide, mesh={"model": 8})
    assert max(sizes) == model.params["lm_head.weight"].nbytes / 8


def assert_lowers_for_accelerators(traced):
    """This needs no compiler of theirs. test_plan.py has the TPU's."""
    text = traced.lower(lowering_platforms=("tpu", "cuda")).as_text()
    assert "num_partitions = 8" in text and "stablehlo.while" in text and "@specjax_" not in text


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        pytest.param(QWEN, {"gamma": 2}, marks=pytest.mark.exhaustive),
        (QWEN, {"draft_weights": "int8", "draft_vocabulary": 32}),
        pytest.param("self", {"verifier": "block"}, marks=pytest.mark.exhaustive),
        pytest.param(PLAIN_HEAD, {}, marks=pytest.mark.exhaustive),
    ],
    ids=["chain", "tree", "self", "head"],
)
def test_the_sharded_loop_lowers_for_accelerators(draft, options):
    runner = decoder(LLAMA, draft, data=2, model=4, **{"gamma": "auto"} | options)._runner
    arguments = runner._decode_args(runner.layout(2, 256))
    assert_lowers_for_accelerators(jax.jit(runner.programs.decode).trace(*arguments))


@pytest.mark.exhaustive
def test_so_does_the_training_step_of_the_8b_recipe():
    recipe = read_distill_config(tiny.REFERENCE.parents[1] / "configs/distill_8b.py", {})
    trainer, params, batch = abstract_step(recipe, jax.devices())
    assert_lowers_for_accelerators(trainer.trace(params, batch))


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_needed(tmp_path, monkeypatch):
    (tiny.write_model(tmp_path) / "model.safetensors").unlink()
    monkeypatch.setattr(memory, "room_on_each_device", lambda mesh: 1000)
    with pytest.raises(
        specjax.SpecjaxError, match=r"on each device.*use bfloat16, a machine with more memory"
    ):
        specjax.load(tmp_path, dtype="float32")


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Llama-3.1-8B", 8.03),
        ("meta-llama/Llama-3.1-70B-Instruct", 70.55),
        ("llama-3.2-1b", 1.24),
        ("Qwen3-32B", 32.76),
    ],
)
def test_built_in_shapes_have_the_published_sizes(name, billions):
    (model,) = Setup(target=name, mesh={}, open_model=Shape).abstract_models()
    assert round(sum(abstract.size for abstract in model.params.values()) / 1e9, 2) == billions
