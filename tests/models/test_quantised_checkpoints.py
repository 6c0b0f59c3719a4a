"""Checkpoints that are stored quantised, against their own libraries. tests/record_quantised.py made them."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import specjax
from specjax import SpecjaxError
from specjax.engine import memory
from specjax.kernels.quantised import Scheme
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.shapes import Shape
from specjax.models.families import parse_config
from specjax.models.model import LanguageModel
from specjax.models.network import WeightFormat
from specjax.models.placement import Placement
from specjax.models.sharding import make_mesh, sharding
from tests import tiny
from tests.models.test_families import STRIDE, assert_matches_transformers, model_of
from tests.models.test_formats import changed, raw_of, weights_in

PACKED, FLOATS, AWQ = "qwen3_moe-packed", "qwen3_5_text-floats", "qwen3_moe-awq"
GPTQ, GPTQ_V2, MXFP4 = "gpt2-gptq", "granitemoehybrid-gptq_v2", "gpt_oss-mxfp4"
FORMATS = PACKED, FLOATS, GPTQ, GPTQ_V2, AWQ, "qwen3_moe-fp8_tiles", MXFP4
slow = pytest.mark.exhaustive


def schemes(model):
    return {name: place.scheme for name, place in model._places.items() if place.scheme}


def loaded(family, bits=0, kernels="xla", mesh=None, dtype="float32"):
    checkpoint = Checkpoint(tiny.REFERENCE / family)
    model = LanguageModel(checkpoint.config, dtype, tiny.backend(kernels, mesh), True, WeightFormat(bits))
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    return model


@pytest.mark.parametrize(
    ("family", "kernels", "mesh"),
    [
        *[pytest.param(x, "cpu", {}, marks=[slow] * (x not in (PACKED, GPTQ, AWQ))) for x in FORMATS[:-1]],
        *[pytest.param(x, kernels, {}, marks=slow) for kernels in ("xla", "gpu", "tpu") for x in FORMATS],
        pytest.param(PACKED, "xla", {"expert": 2, "model": 3}, marks=slow),
        pytest.param(FLOATS, "xla", {"data": 2, "model": 4}, marks=slow),
        pytest.param(MXFP4, "xla", {"expert": 2, "model": 3}, marks=slow),
        pytest.param(GPTQ_V2, "gpu", {"model": 2}, marks=slow),
    ],
    ids=str,
)
def test_logits_are_those_of_the_librarys_dequantised_weights(family, kernels, mesh):
    assert_matches_transformers(family, model_of(family, kernels, **mesh), rows=mesh.get("data", 1))


@slow
@pytest.mark.parametrize("family", [PACKED, MXFP4])
def test_in_bfloat16_the_cpu_kernels_stay_near_them(family):
    expected, model = tiny.expected(family), loaded(family, kernels="cpu", dtype="bfloat16")
    error = tiny.logits_of(model, [expected["tokens"][:56]])[0, STRIDE - 1 :: STRIDE] - expected["logits"][:8]
    assert 0 < np.median(abs(error)) < 0.05 * expected["logits"].std()


def test_each_matrix_is_held_as_it_is_stored():
    held = schemes(model_of(PACKED))
    assert held["layers.0.mlp.experts.down_proj.weight"] == Scheme("int4", 16, "bfloat16")
    assert held["layers.0.self_attn.o_proj.weight"] == Scheme("int8", 32, "bfloat16")
    assert held["layers.1.self_attn.q_proj.weight"] == Scheme("int4", 8, "bfloat16", True)
    assert len(held) == 13 and "layers.0.self_attn.q_proj.weight" not in held
    assert {x.kind for x in schemes(model_of(FLOATS)).values()} == {"fp8", "int8"}
    assert set(schemes(model_of("qwen3_moe-fp8_tiles")).values()) == {Scheme("fp8", 16)}


@pytest.mark.parametrize("family", [AWQ, MXFP4, GPTQ_V2, PACKED])
def test_the_config_alone_tells_which_matrices_are_quantised(family):
    planned = LanguageModel(Shape(tiny.REFERENCE / family).config, "float32", tiny.backend())
    assert schemes(planned).keys() == schemes(model_of(family)).keys()


def test_gpt_oss_20b_plans_at_under_15_gib():
    model = LanguageModel(Shape("openai/gpt-oss-20b").config, "bfloat16", tiny.backend())
    assert round(memory.bytes_per_device(model.params) / 2**30, 1) == 12.8


@slow
def test_target_weights_only_ever_takes_bits_away():
    stored, eight, four = (schemes(loaded(PACKED, bits)) for bits in (0, 8, 4))
    assert eight.items() > stored.items() and eight["embed_tokens.weight"].bits == 8
    assert four["layers.0.mlp.experts.up_proj.weight"] == stored["layers.0.mlp.experts.up_proj.weight"]
    assert four["layers.0.self_attn.o_proj.weight"].bits == 4
    assert not any("router" in name for name in four)
    with pytest.raises(SpecjaxError, match="its own 4-bit copy"):
        specjax.load(tiny.REFERENCE / AWQ, "self")


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4"])
def test_a_model_quantised_at_load_is_the_same_on_every_backend_and_mesh(family):
    first, *others = (loaded(family, 4, *where) for where in [["cpu"], ["xla"], ["xla", {"model": 3}]])
    assert any(".experts." in name or "per_layer" in name for name in schemes(first))
    for name in schemes(first):
        for other in others:
            np.testing.assert_array_equal(other.weight(name), first.weight(name))
    text = [tiny.expected(family)["tokens"][:9]]
    np.testing.assert_allclose(*(tiny.logits_of(x, text)[..., :67] for x in (first, others[1])), atol=1e-3)


def test_a_tied_embedding_is_held_once():
    config = parse_config(tiny.CONFIG | {"tie_word_embeddings": True})
    model = LanguageModel(config, "bfloat16", tiny.backend(), True, WeightFormat(4))
    assert "lm_head.weight" not in model.params and model.params["embed_tokens.weight"].scheme.bits == 8


@settings(max_examples=12, deadline=None)
@given(
    st.sampled_from([Scheme("int4", 8, "float16", True), Scheme("fp4", 32, "float8_e8m0fnu")])
    | st.just(Scheme("int8", 64, "uint8")),
    st.lists(st.integers(-1, 3), min_size=4, max_size=4),
    st.sampled_from([1, 2, 4]),
)
def test_heads_may_be_padded_copied_and_split_across_groups(scheme, heads, ways):
    random, dtype = np.random.default_rng(0), np.dtype("f")
    stored = jax.tree.map(
        lambda x: random.integers(1, 9, x.shape).astype("f").astype(x.dtype), scheme.shapes((3, 48), dtype)
    )
    rows = np.array([2, 0, -1])
    columns = np.concatenate([np.arange(12) + 12 * x if x >= 0 else np.full(12, -1) for x in heads])
    place = Placement(
        [rows, columns], dtype, sharding(make_mesh({"model": ways}), (None, "heads")), True, scheme
    )
    held = jax.device_get(place.read(stored))
    expected = np.pad(stored.dequantised(48), ((0, 1), (0, 1)))[rows][:, columns]
    np.testing.assert_array_equal(held.dequantised(48), expected)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=slow)])
def test_weights_come_out_widened_and_those_that_go_in_are_held_as_given(kernels):
    decoder, expected = tiny.decoder(tiny.REFERENCE / GPTQ, kernels=kernels), tiny.expected(GPTQ)
    weights, key = decoder.weights, "transformer.h.1.attn.c_attn.weight"
    new = {key: np.asarray(weights[key]) * np.float32(1.01)}
    other = decoder.using(weights=new)
    jax.tree.map(np.testing.assert_array_equal, other.weights, weights | new)
    before, after = (schemes(x._runner.loop.target) for x in (decoder, other))
    assert before.keys() - after.keys() == {f"layers.1.self_attn.{x}_proj.weight" for x in "qkv"}
    if kernels == "xla":
        found = decoder.token_logprobs(weights, expected["tokens"][None, : STRIDE + 1])[0, -1]
        wanted = jax.nn.log_softmax(expected["logits"][0])[expected["tokens"][STRIDE]]
        np.testing.assert_allclose(found, wanted, atol=1e-3)


@slow
@pytest.mark.parametrize(("family", "draft"), [(FLOATS, "self"), (PACKED, "lookup"), (MXFP4, "self")])
def test_speculation_is_exact_before_and_after_weights_are_replaced(family, draft):
    decoder, prompts = tiny.decoder(tiny.REFERENCE / family, draft), tiny.random_prompts(9)
    plain = tiny.tokens(decoder.using(draft=None), prompts, 12)
    some = {name: x for name, x in decoder.weights.items() if ".1." in name}
    assert tiny.tokens(decoder, prompts, 12) == tiny.tokens(decoder.using(weights=some), prompts, 12) == plain


def test_an_adapter_widens_the_matrices_that_it_changes(tmp_path):
    base, stem = tiny.REFERENCE / AWQ, "base_model.model.model.layers.0.self_attn.v_proj"
    down, up = np.random.default_rng(0).normal(size=(2, 32)).astype("f"), np.ones((32, 2), "f")
    save_file(
        {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors"
    )
    stated = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(stated | {"target_modules": ".*v_proj"}))
    adapted, name = tiny.language_model(tmp_path), "layers.0.self_attn.v_proj.weight"
    assert schemes(model_of(AWQ)).keys() - schemes(adapted).keys() == {name}
    np.testing.assert_allclose(adapted.weight(name), model_of(AWQ).weight(name) + up @ down, atol=1e-5)
    planned = Checkpoint(tmp_path).config.quantisation.scheme_of
    assert not planned(name) and planned(name.replace("v_proj", "q_proj"))


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}}


@pytest.mark.parametrize(
    ("family", "change", "pattern"),
    [
        (GPTQ, {"desc_act": True}, "desc_act=True"),
        (GPTQ, {"bits": 3}, "bits=3"),
        (GPTQ, {"bits": None}, "bits is None"),
        (GPTQ, {"bits": 8}, "sym=False"),
        (GPTQ, {"dynamic": {"+:x": {"bits": 2}}}, "bits=2"),
        (GPTQ, {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (GPTQ, {"group_size": 12}, "group_size=12"),
        (AWQ, {"version": "gemv"}, "gemv"),
        (AWQ, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ, {"quant_method": "modelopt"}, "modelopt"),
        (PACKED, {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (PACKED, {"format": "marlin-24"}, "marlin-24"),
        (PACKED, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (PACKED, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (PACKED, {"ignore": ["re:("]}, "not valid"),
        (PACKED, group(actorder="group"), "actorder='group'"),
        (PACKED, group(num_bits=2), "num_bits=2"),
        (PACKED, group(type="float"), "num_bits=4"),
        (PACKED, group(num_bits=8, symmetric=False), "symmetric=False"),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(family, change, pattern):
    raw = raw_of(family)
    with pytest.raises(SpecjaxError, match=pattern):
        parse_config(raw | {"quantization_config": raw["quantization_config"] | change})


@pytest.mark.parametrize(
    ("family", "ending", "change", "pattern"),
    [
        (GPTQ, "c_attn.g_idx", lambda x: x[::-1].copy(), "act-order"),
        (GPTQ, "c_attn.qzeros", None, "lacks 'h.0.attn.c_attn.qzeros'"),
        (GPTQ, "c_fc.qzeros", lambda x: x + 1, "8 bits and zero points"),
        (GPTQ, "c_attn.qweight", np.ravel, "do not fit"),
        (AWQ, "q_proj.qzeros", lambda x: x.T.copy(), "gemm layout"),
        (AWQ, "q_proj.scales", lambda x: x.view("i"), "scales that is I32"),
        (PACKED, "k_proj.weight_shape", lambda x: x * 4, "not 4 or 8 bits"),
        (PACKED, "k_proj.weight_scale", lambda x: x[:, :3].copy(), "group_size in config.json"),
        (PACKED, "k_proj.weight_zero_point", lambda x: x[:, :3].copy(), "do not fit"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, family, ending, change, pattern):
    def damage(tensors):
        key = min(key for key in tensors if key.endswith(ending))
        stored = tensors.pop(key)
        tensors.update({key: change(stored)} if change else {})

    with pytest.raises(SpecjaxError, match=pattern):
        weights_in(changed(family, tmp_path, damage))


@pytest.mark.parametrize("bias", [0, 1])
def test_the_empty_biases_of_autogptq_are_skipped(tmp_path, bias):
    extra = {"model.layers.0.self_attn.q_proj.bias": np.full(32, bias, np.float16)}
    folder = changed(GPTQ_V2, tmp_path, lambda tensors: tensors.update(extra))
    if bias:
        with pytest.raises(SpecjaxError, match="no place for"):
            weights_in(folder)
    else:
        assert not weights_in(folder).shapes("layers.0.self_attn.q_proj.bias")
