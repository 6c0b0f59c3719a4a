"""Configs and files of the later families: what is refused, what is skipped, and the way back to files."""

import json
import math
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from specjax import SpecjaxError
from specjax.engine import memory
from specjax.models.checkpoints import toy
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.codes import with_codes
from specjax.models.checkpoints.formats import tensors_in
from specjax.models.checkpoints.shapes import Shape
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.families import FAMILIES, parse_config, with_layers
from specjax.models.model import LanguageModel
from tests import tiny


def raw_of(family):
    return json.loads((tiny.REFERENCE / family / "config.json").read_text())


def tensors_of(family):
    return {name: x.mapped() for name, x in tensors_in(tiny.REFERENCE / family / "model.safetensors")}


def weights_in(folder):
    checkpoint = Checkpoint(folder)
    return checkpoint.weights(toy.stored_shapes(checkpoint.raw))


def changed(family, folder, change):
    shutil.copy(tiny.REFERENCE / family / "config.json", folder)
    change(tensors := tensors_of(family))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "change", "pattern"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "layer_types"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
        ("granitemoehybrid", {"normalization_function": "layernorm"}, "normalization_function"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        (
            "qwen3_moe",
            {"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}},
            "expert_dtype",
        ),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 1]}}, "block"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
        ("qwen3_5_moe_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_5", {"quantization_config": {"quant_method": "quark"}}, "quark"),
        ("qwen3_5", {"text_config": [1]}, "not valid"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        (
            "gemma4_text",
            {"per_layer_config": {"1": {"sliding_window": 3}}},
            "per_layer_config.sliding_window",
        ),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("smollm3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
    ],
    ids=str,
)
def test_other_arithmetic_is_refused_by_name(family, change, pattern):
    with pytest.raises(SpecjaxError, match=pattern):
        parse_config(raw_of(family) | change)


@pytest.mark.parametrize(
    ("family", "notes"),
    [
        ("smollm3", {"max_window_layers": 28, "pretraining_tp": 2}),
        ("granitemoehybrid", {"normalization_function": "rmsnorm", "init_method": "mup"}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096}),
        ("qwen3_moe", {"max_window_layers": 48, "use_qk_norm": True}),
        ("qwen3_5_moe_text", {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}),
        ("qwen3_5_moe_text", {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}),
        ("gemma3_text", {"sliding_window_pattern": 6, "cache_implementation": "hybrid"}),
        ("gemma4_text", {"global_head_dim": 16, "num_global_key_value_heads": 1}),
        ("ministral", {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
    ],
    ids=str,
)
def test_what_published_configs_also_say_changes_nothing(family, notes):
    assert parse_config(raw_of(family) | notes) == parse_config(raw_of(family))


def test_yarn_lengthens_the_context():
    assert parse_config(raw_of("granite") | {"max_position_embeddings": 64}).context == 4 * 64


@pytest.mark.parametrize("family", tiny.LATER_FAMILIES)
def test_a_student_is_saved_as_it_was_read(tmp_path, family):
    raw, stored = with_layers(raw_of(family)), weights_in(tiny.REFERENCE / family)
    config, shapes = parse_config(raw), toy.stored_shapes(raw)
    published = FAMILIES[config.family].published({name: np.asarray(stored.read(name)) for name in shapes})
    save_file({name: np.ascontiguousarray(x) for name, x in published.items()}, tmp_path / "saved")
    again = StoredWeights([tmp_path / "saved"], config, shapes)
    for name in shapes:
        np.testing.assert_array_equal(again.read(name), stored.read(name))
    if family in ("gpt_oss", "gemma3_text", "gemma4_text", "granitemoehybrid"):  # transformers' own layout
        np.testing.assert_equal(
            *({k: x.astype("f") for k, x in y.items()} for y in (published, tensors_of(family)))
        )


@pytest.mark.parametrize(
    "family", ["smollm3", "qwen3_moe-fp8", "qwen3_5", "gpt_oss", "gemma3", "gemma4_text"]
)
def test_a_student_keeps_the_kinds_of_its_layers(family):
    raw = raw_of(family)
    assert parse_config(with_layers(raw, [1])).layers == parse_config(raw).layers[1:2]


@pytest.mark.parametrize(
    ("family", "pattern"), [("gemma4", "cannot be cut"), ("gemma4_text", "full attention")]
)
def test_a_cut_that_would_change_the_layers_is_refused(family, pattern):
    with pytest.raises(SpecjaxError, match=pattern):
        with_layers(raw_of(family), [0])


def test_a_prediction_head_stays_readable(tmp_path):
    head = {"mtp.fc.weight": np.ones((20, 40), "f"), "mtp.pre_fc_norm_hidden.weight": np.ones(20, "f")}
    stored = weights_in(changed("qwen3_5", tmp_path, lambda tensors: tensors.update(head)))
    assert stored.shapes("mtp.") == {name: x.shape for name, x in head.items()}
    assert (stored.read("mtp.pre_fc_norm_hidden.weight") == 2).all()


def test_keys_that_a_layer_with_a_shared_cache_never_uses_are_skipped(tmp_path):
    unused = {"model.language_model.layers.4.self_attn.k_norm.weight": np.ones(16, "f")}
    assert not weights_in(changed("gemma4", tmp_path, lambda x: x.update(unused))).shapes(
        "layers.4.self_attn.k"
    )


@pytest.mark.parametrize(
    ("family", "name", "shape", "pattern"),
    [
        ("qwen3_moe", "mlp.experts.2.up_proj.weight", None, "some experts of"),
        ("qwen3_moe", "mlp.experts.4.up_proj.weight", None, r"shape \(4, 12, 20\)"),
        ("qwen3_moe-fp8", "self_attn.q_proj.weight_scale_inv", (3, 3), "weight_block_size"),
        ("qwen3_moe-fp8", "self_attn.q_proj.weight_scale_inv", None, "lacks .*weight_scale_inv"),
        ("qwen3_moe-fp8", "mlp.up_proj.weight_scale_inv", None, "lacks .*weight_scale_inv"),
        ("gpt_oss-mxfp4", "mlp.experts.down_proj_scales", None, "lacks .*down_proj_scales"),
        ("gpt_oss-mxfp4", "mlp.experts.down_proj_scales", (3, 32), "not MXFP4"),
        ("qwen3_5_moe_text", "linear_attn.conv1d.weight", (7,), "_conv has shape"),
    ],
)
def test_damaged_files_are_refused(tmp_path, family, name, shape, pattern):
    def damage(tensors):
        (key,) = (key for key in tensors if key.endswith(f"layers.0.{name}"))
        dtype = tensors.pop(key).dtype
        tensors.update({key: np.ones(shape, dtype)} if shape else {})

    with pytest.raises(SpecjaxError, match=pattern):
        weights_in(changed(family, tmp_path, damage))


@settings(max_examples=25)
@given(
    st.sampled_from([(), (2,)]),
    st.tuples(st.integers(1, 300), st.integers(1, 20)),
    st.sampled_from([None, (128, 8), (3, 5), (256, 1)]),
    st.booleans(),
    st.sampled_from(["w", "$^"]),
)
def test_fp8_tiles_may_be_cut_short_and_scales_may_be_exponents(
    tmp_path_factory, experts, shape, tile, as_bytes, transposed
):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("fp8") / "weights"
    rows, columns = (np.arange(size) // step for size, step in zip(shape, tile or shape, strict=True))
    exponents = random.integers(-9, 3, (*experts, rows[-1] + 1, columns[-1] + 1))
    codes = random.normal(0, 50, experts + shape).astype(jnp.float8_e4m3fn)
    scales = (exponents + 127).astype(np.uint8) if as_bytes else np.exp2(exponents).astype("f")
    save_file({"w": codes, "w_scale_inv": scales if tile else scales.reshape(experts)}, path)
    config = parse_config(
        tiny.CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": tile}}
    )
    found = with_codes(dict(tensors_in(path)), config.quantisation, transposed)["w"].widened(np.asarray)
    np.testing.assert_array_equal(found, codes.astype("f") * np.exp2(exponents)[..., rows[:, None], columns])


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("Qwen/Qwen3-30B-A3B", 30.5, 3.0),
        ("openai/gpt-oss-20b", 20.9, 3.6),
        ("Qwen3.5-35B-A3B", 34.7, 2.9),
        ("google/gemma-4-E2B-it", 4.6, 2.3),
    ],
)
def test_billions_of_weights_that_are_held_and_that_a_token_reads(name, total, active):
    model = LanguageModel(parse_config(with_layers(Shape(name).raw)), "float32", tiny.backend())
    sizes = memory.bytes_per_device(model.params), memory.bytes_read_by_a_pass(model)
    assert [round(size / 4e9, 1) for size in sizes] == [total, active]
    if model.is_sparse:
        assert (
            sizes[1]
            < memory.bytes_read_by_a_pass(model, 5)
            < memory.bytes_read_by_a_pass(model, 999)
            < sizes[0]
        )


_PEAK = """
import re, sys
from tests import tiny
def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
for kernels in ("cpu", "xla"):
    tiny.language_model(tiny.LLAMA, kernels)
    open("/proc/self/clear_refs", "w").write("5")  # the peak starts again
    before, model = status("VmRSS"), tiny.language_model(sys.argv[1], kernels, "bfloat16")
    print((status("VmHWM") - before) / sum(x.nbytes for x in model.params.values()))
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma3_text", {"vocab_size": 262_144, "hidden_size": 640}),  # nearly all is one table
        ("gpt_oss", {"hidden_size": 768, "intermediate_size": 768, "num_local_experts": 32}),
    ],
)
def test_loading_takes_little_more_memory_than_the_weights(tmp_path, family, sizes):
    raw = raw_of(family) | sizes | {"tie_word_embeddings": True}
    weights = {name: np.zeros(shape, jnp.bfloat16) for name, shape in toy.stored_shapes(raw).items()}
    assert sum(map(math.prod, toy.stored_shapes(raw).values())) > 1e8
    published = FAMILIES[family].published(weights)
    save_file(
        {name: np.ascontiguousarray(x) for name, x in published.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(raw))
    done = subprocess.run([sys.executable, "-c", _PEAK, tmp_path], capture_output=True, text=True, check=True)
    assert [0.9 < float(ratio) < 1.25 for ratio in done.stdout.split()] == [True, True]
