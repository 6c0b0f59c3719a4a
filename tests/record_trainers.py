"""Record drafts that SpecForge, DeepSpec and ModelOpt 0.49.0 wrote, with what each one's own code computes.

Give it an environment with torch and those three; SpecForge and DeepSpec are checkouts on PYTHONPATH.

    python -m tests.record_trainers   # rewrites tests/reference/trainer-*

A block's `logits[i, k]` is draft k after the anchor ANCHORS[i], and a head's `logits[k]` is draft k after
READ tokens. Each is given the text's own tokens before it.
"""

import copy
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import modelopt.torch.speculative as modelopt
import numpy as np
import torch
from deepspec.modeling.eagle3 import qwen3 as deepspec
from deepspec.modeling.eagle3.common import extract_eagle3_context_feature
from safetensors.torch import load_file, save_file
from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
from specforge.modeling.draft.dspark import DSparkDraftModel
from transformers import AutoModelForCausalLM, Qwen3Config

TARGET, LENGTH, ANCHORS, READ, STEPS = Path("tests/reference/llama"), 24, [3, 15], 18, 3
LAYER = {"intermediate_size": 10, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
LAYER |= {"num_hidden_layers": 1, "rms_norm_eps": 1e-3, "max_position_embeddings": 128}
QWEN3 = LAYER | {"vocab_size": 67, "hidden_size": 36, "rope_theta": 300.0}


def randomised(module):
    for key, weight in module.named_parameters():
        weight.copy_(weight.normal_(float("norm" in key), 0.3).bfloat16())  # stored in half the room
    return module.eval()


def specforge_dspark(target, tokens, folder):
    """Through the model that trains it, which says which slot gives which token."""
    own = {"mask_token_id": 66, "target_layer_ids": [0], "projector_type": "dspark", "markov_rank": 5}
    own |= {"confidence_head_alpha": 1.0, "confidence_head_with_markov": True}
    config = Qwen3Config(**QWEN3, block_size=4, num_target_layers=2, dflash_config=own)
    config._attn_implementation = "sdpa"
    draft, anchors = randomised(DSparkDraftModel(config)), torch.tensor([ANCHORS])
    draft.save_pretrained(folder)
    trained = OnlineDSparkModel(draft, target.lm_head, target.model.embed_tokens, 66, 4, "sdpa")
    with (
        mock.patch.object(trained, "_sample_anchor_positions", return_value=(anchors, anchors >= 0)),
        mock.patch.object(trained, "_compute_dspark_loss", return_value=(0, {"accuracy": 0})) as loss,
    ):
        trained(tokens, target(tokens, output_hidden_states=True).hidden_states[1], torch.ones(1, LENGTH))
    hidden, before = (
        loss.call_args.kwargs["output_hidden"].view(2, 4, -1),
        loss.call_args.kwargs["prev_token_ids"][0],
    )
    assert (loss.call_args.kwargs["target_ids"][0, :, 0] == tokens[0, anchors[0] + 1]).all()
    logits = draft.apply_logits_head(target.lm_head(hidden), prev_token_ids=before, hidden_states=hidden)
    return {"logits": logits, "confidence": draft.predict_confidence(hidden, prev_token_ids=before)}


def modelopt_block(target, tokens, folder, own, **settings):
    settings |= {"dflash_block_size": 4, "dflash_mask_token_id": 66, "dflash_use_torch_compile": False}
    settings["dflash_architecture_config"] = LAYER | own | {"target_layer_ids": [0]}
    model, found = modelopt.convert(copy.deepcopy(target), [("dflash", settings)]).eval(), []
    randomised(model.dflash_module)
    model.get_exporter().export(folder)
    for anchor in ANCHORS:
        hidden = model._draft_block(tokens[:, anchor, None], model._generation_base(tokens[:, :anchor])[1])
        logits = target.lm_head(hidden)
        if own:
            found.append(
                [
                    x[0, 0]
                    for x in model._apply_markov_head(hidden, logits, tokens, torch.tensor([[anchor]]), 1)
                ]
            )
        else:
            found.append([logits[0, 1:]])
    return dict(zip(("logits", "confidence"), map(torch.stack, zip(*found, strict=True)), strict=False))


def unrolled(step, fused, tokens):
    logits = []
    for ahead in range(STEPS):
        scores, guess = step(fused, tokens[:, 1 : READ + ahead])
        fused = torch.cat([fused, guess[:, -1:]], 1)
        logits.append(scores[0, -1])
    return {"logits": torch.stack(logits)}


def deepspec_head(target, tokens, folder):
    settings = {"target_layer_ids": [1, 9, 17, 25, 33], "ttt_length": 7, "step_loss_decay": 0.8}
    settings |= {"draft_num_hidden_layers": 1, "target_model_name_or_path": "org/model"}
    like_target = Qwen3Config(**QWEN3 | {"num_hidden_layers": 36})
    config = deepspec.build_draft_config(target_config=like_target, model_args=SimpleNamespace(**settings))
    config.update(
        {"target_layer_ids": [-1, 0], "num_target_layers": 2}
    )  # it asks for more taps than TARGET has
    config._attn_implementation = "sdpa"
    head = randomised(deepspec.Qwen3Eagle3Model(config))
    head.save_pretrained(folder)
    states = target(tokens[:, : READ - 1], output_hidden_states=True).hidden_states
    fused = head.project_hidden_states(extract_eagle3_context_feature(states, head.target_layer_ids))

    def step(fused, ids):
        hidden = head(hidden_states=fused, input_ids=ids)
        return head.compute_logits(hidden), hidden

    return unrolled(step, fused, tokens)


def modelopt_head(target, tokens, folder):
    own = LAYER | {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    settings = {"eagle_architecture_config": own, "eagle_use_torch_compile": False}
    settings["eagle_export_rope_scaling"] = {}  # or the export asks for a YaRN that training did not have
    model = modelopt.convert(copy.deepcopy(target), [("eagle", settings)]).eval()
    head = randomised(model.eagle_module)
    model.get_exporter().export(folder)
    model.model(tokens[:, : READ - 1])
    head._maybe_init_rope()
    model.eagle_config._attn_implementation = "sdpa"

    def step(fused, ids):
        mask = model._prepare_decoder_attention_mask(None, ids.shape, 0, fused.device, fused.dtype)
        _, guess, logits, _ = model._eagle_forward(fused, model._base_model_embeddings(ids), mask, None)
        return logits, guess

    return unrolled(step, head.fc(model.pop_and_gather_aux_hiddens()), tokens)


DRAFTS = {
    "specforge-dspark": specforge_dspark,
    "modelopt-causal": lambda *x: modelopt_block(*x, {}, dflash_draft_attention="causal"),
    "modelopt-window": lambda *x: modelopt_block(*x, {}, dflash_swa_window_size=6),
    "modelopt-dspark": lambda *x: modelopt_block(
        *x, {"projector_type": "dspark", "markov_rank": 5, "use_confidence_head": True}
    ),
    "deepspec-head": deepspec_head,
    "modelopt-head": modelopt_head,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name, record in DRAFTS.items():
        shutil.rmtree(folder := TARGET.with_name(f"trainer-{name}"), ignore_errors=True)
        tokens = torch.randint(67, (1, LENGTH))
        found = record(AutoModelForCausalLM.from_pretrained(TARGET), tokens, folder)
        np.savez(folder / "expected.npz", tokens=tokens[0], **found)
        tensors = load_file(folder / "model.safetensors")
        small = {key: x.bfloat16() for key, x in tensors.items() if (x.bfloat16() == x).all()}
        save_file(tensors | small, folder / "model.safetensors", {"format": "pt"})
