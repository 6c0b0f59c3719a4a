"""Record Qwen3.5 prediction heads with `speculators` 0.9.0, and Gemma 4 assistants with transformers.

    python -m tests.record_own_drafts                        # rewrites tests/reference/{mtp,assistant}-*
    python -m tests.record_own_drafts TARGET DRAFT OUT.npz   # what speculators computes for an exported head

`logits[k]` is draft k after the first LENGTH tokens, given the text's own tokens before it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.mtp import MTPDraftModel
from transformers import AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

REFERENCE, LENGTH, STEPS = Path("tests/reference"), 18, 3
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(1, 67, (1, 24)))
HEADS = {"mtp-dense": "qwen3_5", "mtp-moe": "qwen3_5_moe_text"}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 6, "centroid_intermediate_top_k": 2}
ASSISTANTS = {"assistant-plain": ("gemma4_text", {}), "assistant-clusters": ("gemma4", CLUSTERS)}
WIDER = 72  # tokens, which the clusters divide


def drawn(name, shape, norm):
    centre = norm if "norm" in name else 1 if "scalar" in name else 0
    return (centre + 0.3 * torch.randn(shape)).bfloat16()


def load_target(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def head_logits(target, head):
    """Its own `forward` keeps no cache between steps, so each is a first step on a longer text."""
    head, seen = MTPDraftModel.from_pretrained(head, dtype=torch.float32), []
    head.config.speculators_config.proposal_methods[0].speculative_tokens = 1
    head.lm_head.register_forward_hook(
        lambda _, inputs, logits: seen.append((inputs[0][:, -1:], logits[0, -1]))
    )
    states = load_target(target)(TOKENS[:, : LENGTH - 1], output_hidden_states=True).hidden_states[-1]
    for step in range(STEPS):
        head(TOKENS[:, : LENGTH + step + 1], states)
        states = torch.cat([states, seen[-1][0]], 1)
    return torch.stack([logits for _, logits in seen]).numpy()


def record_head(folder, target):
    """`native/` has the head as a target would. The rest is that, converted."""
    stored = load_file(target / "model.safetensors")
    shapes = {
        f"layers.0.{k.partition('.layers.1.')[2]}": x.shape for k, x in stored.items() if ".layers.1." in k
    }
    width = stored["lm_head.weight"].shape[1]
    shapes |= {f"{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    native = {
        f"mtp.{k}": drawn(k, shape, 0) for k, shape in (shapes | {"fc.weight": (width, 2 * width)}).items()
    }
    with tempfile.TemporaryDirectory() as whole:
        shutil.copy(target / "config.json", whole)
        save_file(stored | native, f"{whole}/model.safetensors")
        MTPConverter().convert(whole, folder, str(target), validate=False)
    (folder / "native").mkdir()
    save_file(native, folder / "native" / "model.safetensors")
    return head_logits(target, folder)


def widened(target, folder):
    """As `widened` in tests/drafters/test_own_drafts.py."""
    config, weights = (
        json.loads((target / "config.json").read_text()),
        load_file(target / "model.safetensors"),
    )
    config["text_config"] |= {"vocab_size": WIDER, "vocab_size_per_layer_input": WIDER}
    Path(folder, "config.json").write_text(json.dumps(config))
    tables = {name: x[torch.arange(WIDER) % 67] for name, x in weights.items() if x.shape[:1] == (67,)}
    save_file(weights | tables, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def record_assistant(folder, target, settings):
    with tempfile.TemporaryDirectory() as scratch:
        target = load_target(widened(target, scratch) if settings else target)
    text = target.config.get_text_config().to_dict()
    text["per_layer_config"] = {"2": text["per_layer_config"]["1"]}
    text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    text |= {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 6, "num_kv_shared_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "tie_word_embeddings": True}
    text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=20, **settings)
    assistant = Gemma4AssistantForCausalLM._from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    for name, x in assistant.state_dict().items():
        x.copy_(torch.randperm(len(x)) if "ordering" in name else drawn(name, x.shape, 1))
    assistant.bfloat16().save_pretrained(folder)
    assistant = Gemma4AssistantForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )

    read = target(TOKENS[:, : LENGTH - 1], output_hidden_states=True, return_shared_kv_states=True)
    # What a plain step of the target leaves in a sliding layer.
    shared, state, found = dict(read.shared_kv_states), read.hidden_states[-1][:, -1:], []
    shared["sliding_attention"] = [x[:, :, -text["sliding_window"] :] for x in shared["sliding_attention"]]
    for token in TOKENS[0, LENGTH - 1 : LENGTH - 1 + STEPS]:
        pair = torch.cat([target.get_input_embeddings()(token[None, None]), state], -1)
        step = assistant(
            inputs_embeds=pair, position_ids=torch.tensor([[LENGTH - 1]]), shared_kv_states=shared
        )
        state = step.last_hidden_state
        found.append(step.logits[0, 0])
    return torch.stack(found).numpy()


def record(name):
    folder = REFERENCE / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    if name in HEADS:
        logits = record_head(folder, REFERENCE / HEADS[name])
    else:
        logits = record_assistant(folder, REFERENCE / ASSISTANTS[name][0], ASSISTANTS[name][1])
    for path in (*folder.glob("*.py"), *folder.glob("generation_config.json")):
        path.unlink()
    np.savez_compressed(folder / "expected.npz", tokens=TOKENS[0].numpy(), logits=logits)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:]:
        np.savez(sys.argv[3], tokens=TOKENS[0].numpy(), logits=head_logits(*sys.argv[1:3]))
    for each in [] if sys.argv[1:] else [*HEADS, *ASSISTANTS]:
        record(each)
