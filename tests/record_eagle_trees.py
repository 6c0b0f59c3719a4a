"""Record the trees that EAGLE's own code builds and accepts, in greedy decoding with a random head.

Give it an environment with torch and transformers 4.53, and a checkout of SafeAILab/EAGLE (Apache-2.0; this
used cb7e084) on PYTHONPATH.

    python tests/record_eagle_trees.py   # rewrites tests/reference/head-eagle
"""

import json
from pathlib import Path

import torch
from eagle.model.cnets import Model
from eagle.model.configs import EConfig
from eagle.model.utils import evaluate_posterior
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

TARGET, FOLDER = "tests/reference/llama", Path("tests/reference/head-eagle")
CONFIG = {"architectures": ["LlamaForCausalLM"], "vocab_size": 67, "draft_vocab_size": 14, "hidden_size": 36}
CONFIG |= {
    "intermediate_size": 10,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
}
CONFIG |= {"max_position_embeddings": 128, "rms_norm_eps": 1e-3, "rope_theta": 300.0}
CONFIG |= {"model_type": "llama", "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
SHAPES = [(60, 5, 10), (25, 7, 4)]  # its total_token, depth and top_k
ROUNDS = 16


def decode(head, target, prompt):
    """Each round's tree and accepted drafts. Its first token is the prompt's last."""
    stream, text, rounds = {}, prompt, []
    for tap, layer in enumerate((*target.model.layers, target.model.norm)):
        layer.register_forward_pre_hook(lambda _, inputs, tap=tap: stream.update({tap: inputs[0]}))
    head.reset_kv()
    for _ in range(ROUNDS):
        target(text[None, :-1])
        read = 0 if head.stable_kv is None else head.stable_kv[0][0].shape[2]
        features = torch.cat(list(stream.values()), -1)[:, read:]
        tokens, paths, mask, depths = head.topK_genrate(features, text[None], None, None)
        candidates = torch.cat([tokens[0], torch.tensor([-1])])[paths]
        texts = torch.cat([text[:-1].expand(len(paths), -1), candidates.clamp(min=0)], 1)
        best, accepted, after = evaluate_posterior(target(texts).logits[:, len(text) - 1 :], candidates, None)
        parents = (mask[0, 0].bool() & (depths == depths[:, None] - 1)).int().argmax(1)
        rounds.append(
            {"tokens": tokens[0, 1:].tolist(), "parents": parents[1:].tolist(), "accepted": int(accepted)}
        )
        text = torch.cat([text, candidates[best, 1 : accepted + 1], after.argmax()[None]])
    return {"prompt": prompt.tolist(), "answer": text[len(prompt) :].tolist(), "rounds": rounds}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    head, recorded = Model(EConfig(**CONFIG)).eval(), []
    for name, weight in head.named_parameters():
        weight.copy_(weight.normal_(float("norm" in name), 0.4).bfloat16())  # stored in half the room
    target, prompt = AutoModelForCausalLM.from_pretrained(TARGET), torch.randint(67, (9,))
    # The head knows the target's commonest tokens, so that even its random guesses are often accepted.
    ids = (
        target.generate(prompt[None], max_new_tokens=40)[0].bincount(minlength=67).topk(14).indices.sort()[0]
    )
    head.d2t, head.t2d = ids - torch.arange(14), torch.isin(torch.arange(67), ids)
    FOLDER.mkdir(exist_ok=True)
    weights = {name: x.bfloat16() if x.is_floating_point() else x for name, x in head.state_dict().items()}
    save_file(weights, FOLDER / "model.safetensors")
    (FOLDER / "config.json").write_text(json.dumps(CONFIG, indent=1) + "\n")
    for total, depth, top_k in SHAPES:
        shaped = Model(EConfig(**CONFIG), total_tokens=total, depth=depth, top_k=top_k).eval()
        shaped.load_state_dict(head.state_dict())
        shaped.init_tree()
        found = decode(shaped, target, prompt)
        recorded.append({"total_token": total, "depth": depth, "top_k": top_k} | found)
    (FOLDER / "trees.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
