"""Record block drafts that `dflash` 0.1.0, `speculators` 0.9.0 and DeepSpec wrote, with what each computes.

Give it an environment with torch and those three; DeepSpec is a checkout on PYTHONPATH.

    python -m tests.record_blocks                        # rewrites tests/reference/block-*
    python -m tests.record_blocks TARGET DRAFT OUT.npz   # what the packages compute for an exported draft

`logits[i, k]` is draft k after the anchor ANCHORS[i], given the text's own tokens before it.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import speculators
import torch
from deepspec.modeling.dspark import loss as deepspec_loss
from deepspec.modeling.dspark.qwen3 import modeling as deepspec
from dflash import model as zlab
from safetensors.torch import load_file, save_file
from speculators.models.dflash import core
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoModelForCausalLM, Qwen3Config

TARGET, LENGTH, ANCHORS, VOCABULARY = "tests/reference/llama", 24, [3, 15], 67
LAYERS = {"vocab_size": VOCABULARY, "hidden_size": 36, "intermediate_size": 10, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "rms_norm_eps": 1e-3}
LAYERS |= {"max_position_embeddings": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 6,
}
BLOCK = {"block_size": 4, "mask_token_id": 66}
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 12, "selector_rank": 5, "selector_top_k": 6}
DSPARK = {"markov_rank": 5, "markov_head_type": "vanilla", "enable_confidence_head": True}
SCALES = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 4.0}


def read_text(target, tokens):
    """The input of each layer and of the final norm, and transformers' own hidden states."""
    stream = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0]))
        for layer in (*target.model.layers, target.model.norm)
    ]
    states = target(tokens[None], output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    return stream, states


def zlab_outputs(draft, target, tokens):
    features, found = zlab.extract_context_feature(read_text(target, tokens)[1], draft.target_layer_ids), []
    scale = zlab._draft_value(draft.config, "input_embedding_scale", 1.0)
    for anchor in ANCHORS:
        block = torch.tensor([[tokens[anchor], *[draft.mask_token_id] * (draft.block_size - 1)]])
        hidden = draft(
            position_ids=torch.arange(anchor + draft.block_size)[None],
            noise_embedding=zlab._raw_input_embeddings(target, block, scale),
            target_hidden=features[:, :anchor],
        )[:, 1:]
        logits = draft.compute_logits(hidden, target.lm_head)
        if hasattr(draft, "candidate_selector"):  # a slot at a time, so that each follows the text's token
            before = tokens[anchor : anchor + draft.block_size - 1]
            _, ids, q = draft.candidate_selector.select(
                hidden.swapaxes(0, 1), logits.swapaxes(0, 1), before, 1.0
            )
            logits = torch.full_like(logits, -torch.inf).scatter(
                -1, ids.swapaxes(0, 1), q.swapaxes(0, 1).log()
            )
        found.append(logits[0])
    return {"logits": torch.stack(found)}


def speculators_outputs(draft, target, tokens):
    stream, config, anchors = read_text(target, tokens)[0], draft.config, torch.tensor(ANCHORS)
    features = torch.cat([stream[tap] for tap in config.aux_hidden_state_layer_ids], -1)
    ones, shape = torch.ones_like(tokens[None]), (len(ANCHORS), config.block_size, -1)
    with mock.patch.object(core, "select_anchors", return_value=(anchors, anchors >= 0)):
        outputs = draft._backbone_forward(
            features, tokens[None], ones, stream[-1], ones, max_anchors=len(anchors)
        )
    hidden, logits = (x.reshape(shape)[:, 1 - config.sample_from_anchor :] for x in outputs[:2])
    before, found = tokens[anchors[:, None] + torch.arange(hidden.shape[1])], {}
    if markov := getattr(draft, "markov_head", None):
        logits = logits + markov.block_bias(prev_token_ids=before, hidden_states=hidden)
        evidence = [hidden, markov.prev_embeddings(before)][: 1 + config.confidence_head_with_markov]
        found["confidence"] = draft.confidence_head(torch.cat(evidence, -1))
    if selector := getattr(draft, "candidate_selector", None):
        logits = torch.full_like(logits, -torch.inf).scatter(-1, *selector.select(logits, hidden, before))
    if draft.use_draft_vocab:
        whole = torch.full((*logits.shape[:2], len(draft.t2d)), -torch.inf)
        logits = whole.index_copy(-1, draft.d2t + torch.arange(len(draft.d2t)), logits)
    return found | {"logits": logits}


def deepspec_outputs(draft, target, tokens):
    """Also its loss, with a third anchor whose block runs past the text."""
    states, anchors = read_text(target, tokens)[1], torch.tensor([[*ANCHORS, LENGTH - 3]])
    features = torch.cat([states[layer + 1] for layer in draft.target_layer_ids], -1)
    with (
        mock.patch.object(deepspec, "sample_anchor_positions", return_value=(anchors, anchors >= 0)),
        mock.patch.object(deepspec_loss.dist, "get_world_size", return_value=1),
    ):
        outputs = draft(tokens[None], features, torch.ones(1, LENGTH), states[-1])
        weights = {"ce_loss_alpha": 0.1, "l1_loss_alpha": 0.9, "confidence_head_alpha": 1.0}
        loss = deepspec_loss.compute_dspark_loss(outputs=outputs, loss_decay_gamma=4.0, **weights)
    return {"logits": outputs.draft_logits[0, :2], "confidence": outputs.confidence_pred[0, :2], "loss": loss}


def from_speculators(kind, layers, reduced=VOCABULARY, **settings):
    about = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_pretrained(TARGET),
    )
    config = speculators.SpeculatorModelConfig.registry[kind](
        transformer_layer_config=Qwen3Config(**LAYERS, **layers, attn_implementation="eager"),
        draft_vocab_size=reduced,
        speculators_config=about,
        **BLOCK | settings,
    )
    draft, ids = (
        speculators.SpeculatorModel.registry[kind](config),
        torch.randperm(VOCABULARY)[:reduced].sort()[0],
    )
    draft.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), ids), ids - torch.arange(reduced))
    draft.load_verifier_weights()
    return draft, speculators_outputs


def from_zlab(kind, own, **layers):
    own = BLOCK | own | {"target_layer_ids": [0]}
    return kind(
        Qwen3Config(**LAYERS, **SLIDING, **layers, num_target_layers=2, dflash_config=own)
    ), zlab_outputs


def from_deepspec(target):
    own = {"target_layer_ids": [-1, 0], "num_anchors": 3, "confidence_head_with_markov": True}
    config = Qwen3Config(**LAYERS, **BLOCK, **DSPARK, **own, num_target_layers=2)
    config._attn_implementation = "flex_attention"
    draft = deepspec.Qwen3DSparkModel(config)
    draft.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
    return draft, deepspec_outputs


def record(name, draft, outputs, target):
    for key, weight in draft.named_parameters():
        if not key.startswith(("embed", "verifier", "lm_head")):
            weight.copy_(weight.normal_(float("norm" in key), 0.3).bfloat16())  # stored in half the room
    folder = Path(TARGET).with_name(f"block-{name}")
    shutil.rmtree(folder, ignore_errors=True)
    draft.save_pretrained(folder)
    for code in folder.glob("*.py"):  # its own source, which `speculators` saves beside a model
        code.unlink()
    # z-lab publishes its codebooks without the suffix, and maps the names as it loads.
    tensors = {
        k.replace("codebook.weight", "codebook"): x
        for k, x in load_file(folder / "model.safetensors").items()
    }
    small = {
        k: x.bfloat16() for k, x in tensors.items() if x.is_floating_point() and (x.bfloat16() == x).all()
    }
    save_file(tensors | small, folder / "model.safetensors", {"format": "pt"})
    tokens = torch.randint(VOCABULARY, (LENGTH,))
    np.savez(folder / "expected.npz", tokens=tokens, **outputs(draft.eval(), target, tokens))


def record_all():
    target = AutoModelForCausalLM.from_pretrained(TARGET)
    drafts = {
        "zlab": from_zlab(zlab.DFlashDraftModel, SCALES, attention_bias=True),
        "zlab2": from_zlab(zlab.DFlash2DraftModel, DFLASH2, is_causal=False),
        "dflash": from_speculators("dflash", SLIDING, 29, aux_hidden_state_layer_ids=[2]),
        "dspark": from_speculators("dspark", {}, 29, aux_hidden_state_layer_ids=[1], **DSPARK),
        "dflash2": from_speculators("dflash2", SLIDING, aux_hidden_state_layer_ids=[1], **DFLASH2),
        "deepspec": from_deepspec(target),
    }
    for name, (draft, outputs) in drafts.items():
        record(name, draft, outputs, target)


def read_export(target, folder):
    target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    tokens = torch.randint(target.config.vocab_size, (LENGTH,))
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"  # its default needs whole blocks of 128
    draft = speculators.SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).float()
    found = speculators_outputs(draft, target, tokens) | {"tokens": tokens}
    if "dflash_config" in json.loads(Path(folder, "config.json").read_text()):
        draft, report = zlab.DFlashDraftModel.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        found["zlab_logits"] = zlab_outputs(draft, target, tokens)["logits"]
    return found


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if sys.argv[1:]:
        np.savez(sys.argv[3], **read_export(*sys.argv[1:3]))
    else:
        record_all()
