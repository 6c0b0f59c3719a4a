"""One real answer with every draft of every round, from which docs/draw_pictures.py draws.

python -m experiments.traced_answer --out experiments/results/traced_answer.json
"""

import argparse
from pathlib import Path

import specjax
from experiments.common import DRAFT, save_json
from specjax.utils.files import without_nan

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = "Why is the sky blue? Answer in three sentences."
TREE = specjax.Tree(depth=4, top_k=2, nodes=7)  # fixed, so that any machine gives the same picture

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out
    decoder = specjax.load(TARGET, DRAFT, gamma=TREE, lookup=False, batch_size=1)
    (result,) = decoder.generate(PROMPT, max_new_tokens=96, trace=True)
    drafts = result.trace[["round", "node", "parent", "depth", "text", "accepted"]].to_dict("list")
    settings = {"target": TARGET, "draft": DRAFT, "gamma": str(TREE), "prompt": PROMPT}
    tokens = [decoder.tokenizer.decode([token]) for token in result.tokens]
    save_json(
        out, settings | {"rounds": result.stats.rounds, "tokens": tokens, "drafts": without_nan(drafts)}
    )
