"""Record what transformers computes for hybrids, mixtures of experts, Gemma and quantised checkpoints.

Run `python -m tests.record_families [NAME ...]`, as for record_reference.py. The weights are kept in
bfloat16, to be small, and computed with in float32.
"""

import copy
import json
import shutil
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from tests.record_reference import DECODER, REFERENCE, SHARED, VOCABULARY, greedy_ids

LENGTH, STRIDE = 224, 7  # of a text that outgrows a sliding layer's cache, and between its recorded logits
PROMPTS, ANSWER = (9, 184, 1, 140, 20), 16
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}

BASE = SHARED | DECODER | {"max_position_embeddings": 256, "hidden_size": 20, "intermediate_size": 22}
BASE |= {"head_dim": 8}
WINDOW = {"sliding_window": 6, "layer_types": [SLIDING, FULL]}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
GRANITE |= {"logits_scaling": 1.5}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN3_5 = BASE | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN3_MOE = BASE | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
GPT_OSS = BASE | WINDOW | {"num_local_experts": 5, "num_experts_per_tok": 2}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0}}
GEMMA3 = BASE | WINDOW | {"query_pre_attn_scalar": 5}
GEMMA4 = BASE | WINDOW | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
SEEING = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}

# A folder is named by its model_type, before any dash.
CHECKPOINTS = {
    "smollm3": BASE | {"no_rope_layer_interval": 2, "rope_parameters": YARN | {"attention_factor": 1.3}},
    "ministral": BASE | WINDOW | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "granite": BASE | GRANITE | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "granitemoehybrid": BASE
    | GRANITE
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 26}
    | {"mamba_n_heads": 4},
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-fp8": QWEN3_MOE | {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2},
    "qwen3_moe-fp8_tiles": BASE | EXPERTS | {"hidden_size": 32, "moe_intermediate_size": 16},
    "gpt_oss": GPT_OSS,
    "gpt_oss-mxfp4": GPT_OSS | {"hidden_size": 32, "intermediate_size": 64, "num_local_experts": 3},
    "qwen3_5": {
        "text_config": QWEN3_5 | {"attention_bias": True},
        "vision_config": SEEING
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 20, "num_position_embeddings": 4},
    },
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 10},
    "gemma3": {
        "text_config": GEMMA3,
        "tie_word_embeddings": False,
        "vision_config": SEEING | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma3_text": GEMMA3
    | {"final_logit_softcapping": 3.0, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": {
        "text_config": GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 4}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 10, "pad_token_id": 0},
        "tie_word_embeddings": False,
    },
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}
    | {"final_logit_softcapping": 3.0},
    "gemma4_unified": {
        "text_config": GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": False, "pad_token_id": 0},
        "vision_config": {"patch_size": 1, "pooling_kernel_size": 1, "mm_embed_dim": 4, "mm_posemb_size": 2}
        | {"output_proj_dims": 4},
        "tie_word_embeddings": False,
    },
}


def random_model(model_type, settings, seed):
    """No norm is one and no bias is zero. gpt-oss's experts are large enough to be clamped."""
    kind = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(settings)))
    random = np.random.default_rng(seed)
    for name, weight in model.state_dict().items():
        is_scale = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        centre = -2 if name.endswith("A_log") else float(is_scale and weight.sum() != 0)
        spread = 0.3 if model_type != "gpt_oss" or "proj" not in name else 0.1 if "down" in name else 0.3
        spread *= 3 if name.endswith("sinks") or (model_type == "gpt_oss" and "gate_up" in name) else 1
        spread /= 3 if "gemma" in model_type and "embed_tokens.w" in name else 1
        weight.copy_(torch.from_numpy(random.normal(centre, spread, weight.shape)))
    return model.to(torch.bfloat16)


def as_fp8(weights, random, tall=2, wide=2):
    for name in [x for x in weights if x.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        scales = torch.from_numpy(random.uniform(0.005, 0.02, (rows // tall, columns // wide))).float()
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] * 80).to(torch.float8_e4m3fn), scales
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [tall, wide]}


def as_mxfp4(weights, random):
    for name in [x for x in weights if x.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape, least = (experts, outputs, inputs // 32), 120 if "down" in name else 123
        weights[f"{name}_blocks"] = torch.from_numpy(random.integers(256, size=(*shape, 16), dtype=np.uint8))
        weights[f"{name}_scales"] = torch.from_numpy(random.integers(least, least + 3, shape, np.uint8))
    return {"quant_method": "mxfp4"}


FORMATS = {"fp8": (as_fp8, FineGrainedFP8Config), "mxfp4": (as_mxfp4, Mxfp4Config)}
FORMATS["fp8_tiles"] = lambda *arguments: as_fp8(*arguments, 8, 16), FineGrainedFP8Config


def write_and_reload(name, seed):
    """So the record describes the files, and transformers does any dequantising."""
    (model_type, _, form), folder, options = name.partition("-"), REFERENCE / name, {}
    shutil.rmtree(folder, ignore_errors=True)
    random_model(model_type, CHECKPOINTS[name], seed).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if form:
        weights, config = (
            load_file(folder / "model.safetensors"),
            json.loads((folder / "config.json").read_text()),
        )
        stated = config["quantization_config"] = FORMATS[form][0](weights, np.random.default_rng(seed))
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        options["quantization_config"] = FORMATS[form][1](**stated, dequantize=True)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER, **options
    )
    assert not report["missing_keys"]
    return model.float()


def record(name):
    """The first seed whose greedy texts do not hang on a near tie that rounding could flip."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=LENGTH).tolist()
    for seed in range(20):
        model, answers = write_and_reload(name, seed), []
        for length in PROMPTS:
            answers.append(greedy_ids(model, tokens[:length], ANSWER))
            logits = model(torch.tensor([tokens[:length] + answers[-1]])).logits[0, length - 1 : -1]
            if -logits.topk(2).values.diff().max() < 0.002 or len(set(answers[0])) < ANSWER // 2:
                break
        else:
            logits = model(torch.tensor([tokens])).logits[0, STRIDE - 1 :: STRIDE].numpy()
            arrays = {"tokens": tokens, "prompts": PROMPTS, "greedy": answers}
            arrays = {key: np.array(value, np.int32) for key, value in arrays.items()}
            return np.savez_compressed(REFERENCE / name / "expected.npz", logits=logits, **arrays)
    raise RuntimeError(f"no seed suits {name}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CHECKPOINTS:
        record(name)
