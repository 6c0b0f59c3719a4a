"""Record EAGLE-3 heads that `speculators` wrote, with its logits, and check exports against their readers.

`speculators` pins an older transformers, so give it an environment of its own, with torch.

    python tests/record_heads.py                  # rewrites tests/reference/head-*
    python tests/record_heads.py DRAFT OUT.npz    # what its own package computes for an exported draft
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoModelForCausalLM, LlamaConfig

TARGET = "tests/reference/llama"
STEPS, LENGTH, DRAFT_VOCABULARY = 3, 24, 29
ROPE = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 48}
ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
HEADS = {
    "head-plain": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "fc_norm": True},
    "head-normed": {
        "eagle_aux_hidden_state_layer_ids": [1, 2],
        "norm_before_residual": True,
        "norm_before_fc": True,
        "norm_output": True,
    },
}


def head_outputs(head, target, tokens):
    """`logits[k, t]` drafts token t + k + 2, from the features at t and the tokens up to t + k + 1."""
    stream, logits = [], []
    for layer in (*target.model.layers, target.model.norm):
        layer.register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0]))
    target(tokens[None])
    features = torch.cat([stream[tap] for tap in head.config.eagle_aux_hidden_state_layer_ids], -1)
    head.lm_head.register_forward_hook(lambda *call: logits.append(call[-1][0]))
    head(features[:, :-1], tokens[None, 1:], torch.zeros_like(tokens[None, 1:]), ttt_steps=STEPS)
    return {"tokens": tokens.numpy(), "features": features[0].numpy(), "logits": torch.stack(logits).numpy()}


def record_head(name, flags):
    layer = LlamaConfig(
        vocab_size=67,
        hidden_size=36,
        intermediate_size=22,
        num_hidden_layers=1,
        num_attention_heads=6,
        num_key_value_heads=3,
        head_dim=8,
        rms_norm_eps=1e-3,
        max_position_embeddings=128,
        rope_parameters=ROPE,
    )
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(TARGET),
    )
    head = Eagle3DraftModel(
        Eagle3SpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=DRAFT_VOCABULARY,
            speculators_config=about,
            **flags,
        )
    )
    ids = torch.randperm(67)[:DRAFT_VOCABULARY].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(67), ids), ids - torch.arange(DRAFT_VOCABULARY))
    head.load_verifier_weights()
    for key, weight in head.named_parameters():
        if not key.startswith(("embed", "verifier")):
            weight.normal_(float(weight.ndim == 1), 0.3)
    folder = Path(TARGET).with_name(name)
    shutil.rmtree(folder, ignore_errors=True)
    head.save_pretrained(folder)
    for code in folder.glob("*.py"):  # its own source, which it saves beside a model
        code.unlink()
    target = AutoModelForCausalLM.from_pretrained(TARGET)
    np.savez(folder / "expected.npz", **head_outputs(head.eval(), target, torch.randint(67, (LENGTH,))))


def record_window():
    """head-plain with a window, as the trainer states one. Engines and training agree on the first draft."""
    folder = Path(TARGET).with_name("head-plain")
    window = {"layer_types": ["sliding_attention"], "sliding_window": 5, "use_sliding_window": True}
    tokens = torch.from_numpy(np.load(folder / "expected.npz")["tokens"])
    np.save(folder / "window-5.npy", read_export(folder, tokens, window)["logits"][0])


def read_export(folder, tokens=None, layer_changes=None):
    config = json.loads(Path(folder, "config.json").read_text())
    if "speculators_config" not in config:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        tokens = torch.randint(model.config.vocab_size, (LENGTH,))
        return {"tokens": tokens.numpy(), "logits": model(tokens[None]).logits.numpy()}
    settings = Eagle3SpeculatorConfig.from_pretrained(folder)
    settings.transformer_layer_config._attn_implementation = "eager"  # its default needs whole blocks of 128
    settings.transformer_layer_config.update(layer_changes or {})
    head = SpeculatorModel.from_pretrained(folder, config=settings, dtype=torch.float32).float()
    name = config["speculators_config"]["verifier"]["name_or_path"]
    target = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return head_outputs(
        head, target, torch.randint(target.config.vocab_size, (LENGTH,)) if tokens is None else tokens
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if sys.argv[1:]:
        np.savez(sys.argv[2], **read_export(sys.argv[1]))
    else:
        for name, flags in HEADS.items():
            record_head(name, flags)
        record_window()
