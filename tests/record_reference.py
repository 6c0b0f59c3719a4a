"""Record what transformers computes, so that the tests can compare with it without torch.

Install the `peers` extra, then run `python -m tests.record_reference [NAME ...]`. It rewrites those records
in tests/reference/, or all of them.
"""

import functools
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests import fine_tunes

REFERENCE = Path(__file__).parent / "reference"
VOCABULARY = 67
REAL_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite4": "ibm-granite/granite-4.0-350m"}

# No end token, so that greedy decoding always runs its full length.
SHARED = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# Odd sizes expose transposed or wrongly split weights, which square ones would hide.
DECODER = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "hidden_size": 36,
    "intermediate_size": 46,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
}
CHECKPOINTS = {
    "llama": DECODER
    | {"model_type": "llama", "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama3": DECODER
    | {
        "model_type": "llama",
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 12,
        # Wavelengths are 6, 16, 42, 109, ...: kept below 48 / 4, blended up to 48, slowed beyond.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 300.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        },
    },
    "qwen2": {key: value for key, value in DECODER.items() if key != "head_dim"}
    | {
        "model_type": "qwen2",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "sliding_window": 7,
    },
    "qwen3": DECODER
    | {"model_type": "qwen3", "hidden_size": 24, "num_attention_heads": 8, "num_key_value_heads": 4},
    "mistral": DECODER | {"model_type": "mistral", "sliding_window": 6},
    "gpt2": {
        "model_type": "gpt2",
        "n_layer": 2,
        "n_positions": 128,
        "n_embd": 36,
        "n_head": 3,
        "n_inner": 46,
        "layer_norm_epsilon": 1e-3,
    },
}
FILTERS_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
FILTERS_ON = {
    "temperature": [0.3, 0.7, 1.6],
    "top_k": [1, 5, 20, 100],
    "top_p": [0.05, 0.6, 0.95],
    "min_p": [0.02, 0.2, 0.7],
    "repetition_penalty": [0.8, 1.2, 2.0],
}


def random_model(settings, seed):
    """Unlike the stock initialisation, no norm is one and no bias is zero, so ignoring any one shows."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHARED, **settings)).eval()
    random = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        is_norm_scale = parameter.ndim == 1 and name.endswith("weight")
        values = random.normal(float(is_norm_scale), 0.1 if name.endswith("bias") else 0.3, parameter.shape)
        parameter.copy_(torch.from_numpy(values))
    return model


def greedy_ids(model, prompt_tokens, count):
    ids = torch.tensor([prompt_tokens])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt_tokens) :].tolist()


def varied_model(settings, tokens):
    """The first seed whose greedy text neither loops nor hangs on a near tie that rounding could flip."""
    for seed in itertools.count():
        model = random_model(settings, seed)
        greedy = greedy_ids(model, tokens[:9], 24)
        best, second = model(torch.tensor([tokens[:9] + greedy])).logits[0, 8:].topk(2).values.T
        if len(set(greedy)) >= 15 and (best - second).min() > 0.01:
            return model


def use_older_rope_spelling(config_path):
    """Most published checkpoints predate `rope_parameters`."""
    config = json.loads(config_path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def record_checkpoint(name, settings, seed):
    folder = REFERENCE / name
    shutil.rmtree(folder, ignore_errors=True)
    tokens = np.random.default_rng(seed).integers(VOCABULARY, size=40, dtype=np.int32)
    model = varied_model(settings, tokens.tolist())
    model.save_pretrained(folder, max_shard_size="45KB" if name == "llama3" else "1GB")
    if name == "llama3":
        use_older_rope_spelling(folder / "config.json")
    # Reloading makes the record describe the files, not the object that wrote them.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    logits = model(torch.tensor([tokens.tolist()])).logits[0].numpy()
    greedy = np.array(greedy_ids(model, tokens[:9].tolist(), 24), np.int32)
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits, greedy=greedy)


def record_fine_tunes():
    """The last logits of each that transformers loads whole."""
    tokens, logits = np.load(REFERENCE / "llama" / "expected.npz")["tokens"], {}
    for name in fine_tunes.LOADED:
        with tempfile.TemporaryDirectory() as folder:
            model, report = AutoModelForCausalLM.from_pretrained(
                fine_tunes.write(name, Path(folder)), dtype=torch.float32, output_loading_info=True
            )
            if not report["missing_keys"]:
                logits[name] = model(torch.tensor([tokens.tolist()])).logits[0, -1].numpy()
    np.savez(REFERENCE / "fine_tunes.npz", **logits)


def record_filters():
    random = np.random.default_rng(0)
    rows = [FILTERS_OFF]
    rows += [FILTERS_OFF | {name: value} for name, values in FILTERS_ON.items() for value in values]
    for count in range(2, len(FILTERS_ON) + 1):
        for names in itertools.combinations(FILTERS_ON, count):
            # The first values are so harsh that they would hide the order of the filters.
            rows.append(FILTERS_OFF | {name: random.choice(FILTERS_ON[name][1:]).item() for name in names})
    logits = random.normal(0, 1.5, (len(rows), VOCABULARY)).astype(np.float32)
    history = random.integers(VOCABULARY, size=(len(rows), 12), dtype=np.int32)
    # A likely token, seen twice: the penalty must matter, and must apply only once.
    history[:, :2] = logits.argmax(axis=1)[:, None]

    model = random_model(CHECKPOINTS["llama"], seed=0)
    probabilities = []
    for row, row_logits, row_history in zip(rows, logits, history, strict=True):
        # generate() calls this too, so the order is its own: penalty, temperature, top-k, top-p, min-p.
        config = GenerationConfig(do_sample=True, num_beams=1, **row)
        processors = model._get_logits_processor(config, input_ids_seq_length=len(row_history))
        scores = processors(torch.tensor(row_history[None]).long(), torch.tensor(row_logits[None]))
        probabilities.append(scores.softmax(-1)[0].numpy())
    columns = {name: np.array([row[name] for row in rows]) for name in FILTERS_OFF}
    np.savez(
        REFERENCE / "filters.npz",
        logits=logits,
        history=history,
        probabilities=np.stack(probabilities),
        **columns,
    )


def record_real_model(name, hub_id):
    prompt = "Explain in two sentences why the sky is blue."
    tokenizer = AutoTokenizer.from_pretrained(hub_id)
    model = AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    chat = [{"role": "user", "content": prompt}]
    prompt_tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    greedy = greedy_ids(model, prompt_tokens, 32)
    top = model(torch.tensor([prompt_tokens])).logits[0, -1].topk(10)
    record = {
        "model": hub_id,
        "transformers": transformers.__version__,
        "prompt": prompt,
        "prompt_tokens": prompt_tokens,
        "greedy": greedy,
        "text": tokenizer.decode(greedy),
        "top_ids": top.indices.tolist(),
        "top_logits": top.values.tolist(),
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    (REFERENCE / f"{name}.json").write_text("{\n" + lines + "\n}\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    records = {
        name: functools.partial(record_checkpoint, name, settings, seed)
        for seed, (name, settings) in enumerate(CHECKPOINTS.items())
    }
    records |= {"fine_tunes": record_fine_tunes, "filters": record_filters}
    records |= {name: functools.partial(record_real_model, name, x) for name, x in REAL_MODELS.items()}
    for name in sys.argv[1:] or records:
        records[name]()
