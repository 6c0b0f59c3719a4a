"""Record LoRA adapters that PEFT wrote for tiny models, with its log-probabilities. It needs torch and peft.

python -m tests.record_adapters    # rewrites tests/reference/adapters
"""

import json
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

REFERENCE = Path("tests/reference")
TOKENS = torch.arange(24).reshape(2, 12) * 7 % 61
PATTERNS = {"rank_pattern": {"1.self_attn.q_proj": 1}, "alpha_pattern": {"^model.*up_proj": 9, "v_proj": 1}}
ADAPTERS = {
    "patterns": (
        "llama",
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, **PATTERNS},
    ),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved": ("llama", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"], "bias": "all"}),
    "fused": ("qwen3_5_moe_text", {"target_modules": ["q_proj", "in_proj_qkv"]}),
    "multimodal": ("gemma3", {"target_modules": ["k_proj", "embed_tokens"]}),
}


def record(name, family, settings):
    def base():
        return AutoModelForCausalLM.from_pretrained(REFERENCE / family, dtype=torch.float32)

    torch.manual_seed(0)
    model, folder = (
        get_peft_model(base(), LoraConfig(r=2, lora_alpha=3, **settings)),
        REFERENCE / "adapters" / name,
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    with torch.no_grad():
        logits = PeftModel.from_pretrained(base(), folder).eval()(input_ids=TOKENS).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, TOKENS[:, 1:, None])[..., 0]
    expected = {"tokens": TOKENS.tolist(), "logprobs": np.float64(logprobs).round(6).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name, (family, settings) in ADAPTERS.items():
        record(name, family, settings)
