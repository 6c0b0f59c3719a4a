"""The tied reference Llama, as trainers would have saved it. The recorder imports this too, so no JAX."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

SOURCE = Path(__file__).parent / "reference" / "llama"
EMBEDDING, OUTPUT, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj."


def renamed(old, new):
    return lambda weights: {f"^{name}".replace(old, new).lstrip("^"): x for name, x in weights.items()}


def adding(*names):
    return lambda weights: weights | {name: np.ones((1, 36), "f") for name in names}


def with_output(rows=slice(0), dtype="f"):
    def change(weights):
        output = weights[EMBEDDING].copy()
        output[rows] *= -2
        return weights | {OUTPUT: output.astype(dtype)}

    return change


def resized(weights):
    return weights | {EMBEDDING: np.concatenate([weights[EMBEDDING], weights[EMBEDDING][:5] / 2])}


# Each has its change to the weights, and to the config.
LOADED = {
    "the output layer stored again": (with_output(), {}),
    "the output layer stored again, wider": (with_output(dtype="d"), {}),
    "the last rows of the output layer trained": (with_output(slice(-3, None)), {}),
    "one weight of the output layer trained": (with_output((65, 35)), {}),
    "untied": (with_output(slice(None)), {"tie_word_embeddings": False}),
    "the output layer alone": (renamed(EMBEDDING, OUTPUT), {}),
    "resized": (resized, {"vocab_size": 72}),
    "the base model alone": (renamed("^model.", ""), {"architectures": ["LlamaModel"]}),
    "FSDP's class": (dict, {"architectures": ["FSDPLlamaForCausalLM"]}),
    "TRL's value head": (adding("v_head.summary.weight"), {}),
    "OpenRLHF's value head": (adding("value_head.weight", "score.weight"), {}),
    "RoPE's old buffer": (adding("model.layers.0.self_attn.rotary_emb.inv_freq"), {}),
    # transformers would take these for missing, and draw random weights.
    "torch.compile": (renamed("^", "_orig_mod."), {}),
    "DDP around torch.compile": (renamed("^", "module._orig_mod."), {}),
    "FSDP": (renamed(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."), {}),
    "PEFT's wrapper": (renamed("^", "base_model.model."), {}),
    "PEFT's merged layers": (renamed("q_proj.", "q_proj.base_layer."), {}),
    "TRL's wrapper": (renamed("^", "pretrained_model."), {}),
}
# These also have what the refusal must say.
REFUSED = {
    "untied with no output layer": (dict, {"tie_word_embeddings": False}, "tie_word_embeddings"),
    "resized behind the config's back": (resized, {}, r"\(72, 36\).*vocab_size"),
    "only the output layer resized": (adding(OUTPUT), {}, "lm_head.weight has shape.*vocab_size"),
    "ZeRO-3's empty shards": (lambda x: x | {EMBEDDING: np.ones(0, "f")}, {}, r"shape \(0,\)"),
    "LoRA not merged": (adding(QUERY + "lora_A.default.weight"), {}, "lora_A.*merge_and_unload"),
    "IA3 not merged": (adding(QUERY + "ia3_l.default"), {}, "merge_and_unload"),
    "layers cut in the config alone": (dict, {"num_hidden_layers": 1}, "num_hidden_layers"),
    "biases that the config denies": (dict, {"attention_bias": False}, "attention_bias"),
    "a weight under two names": (adding("embed_tokens.weight"), {}, "stored twice"),
    "a reward model": (dict, {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
    "weights in another file": (dict, {"transformers_weights": "new.safetensors"}, "transformers_weights"),
}


def write(name, folder):
    change, settings, *_ = (LOADED | REFUSED)[name]
    save_file(change(load_file(SOURCE / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps(json.loads((SOURCE / "config.json").read_text()) | settings)
    )
    return folder
