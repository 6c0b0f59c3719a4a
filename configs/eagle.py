"""The suite of the EAGLE papers, with EAGLE-3's published head for Llama 3.1 8B, greedy and sampled.

    specjax run configs/eagle.py --out runs/eagle

It needs an accelerator with 24 GB, and has not been run whole. The prompts are fetched from one commit of
https://github.com/SafeAILab/EAGLE (Apache-2.0), or with `--config.suite.source=FOLDER` read from a clone. The
system prompt and the settings are those of its eagle/evaluation/gen_ea_answer_llama3chat.py.

`configs/eagle.py:short` has SmolLM2-360M-Instruct, three drafts, two prompts from each benchmark and 32
tokens. It takes 5 minutes on two cores.
"""

from ml_collections import ConfigDict

import specjax
from specjax.study import default_config

SOURCE = "https://raw.githubusercontent.com/SafeAILab/EAGLE/cb7e0841fe0c206c6ed74a197ad5e2a1f13f5a2b"
BLOBS = {
    "mt_bench": "464e2c22f7a021a0f9a584d232338a9a17c40066",
    "humaneval": "684b560dd5a5ddd130a354d7cfa6fc083fa988ee",
    "gsm8k": "f1dc2e9b1e29566f7607c6b25e9639e3238d5fc2",
    "alpaca": "dba46ec7e03a28c0df1b9650b4cbd4f2618e6817",
    "sum": "16a8226f38c5b182c76b1ef14e8cf1e1a944f40f",
    "qa": "d57f4f699611205e4d2dd19a19a800dc7968cabc",
}
TARGET, DRAFT = "meta-llama/Llama-3.1-8B-Instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"
TAU = {0.0: (6.13, 6.74, 6.23, 6.70, 5.34), 1.0: (4.24, 5.82, 4.59, 5.56, 4.39)}  # the paper has none for qa
SYSTEM = (
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while being "
    "safe.  Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or "
    "illegal content. Please ensure that your responses are socially unbiased and positive in nature.\n\n"
    "If a question does not make any sense, or is not factually coherent, explain why instead of answering "
    "something not correct. If you don't know the answer to a question, please don't share false information."
)


def get_config(size: str = "whole") -> ConfigDict:
    config = default_config()
    config.prompts, config.protocol, config.suite.source = "suite", "eagle", SOURCE
    config.suite.benchmarks = [
        {"name": name, "path": f"eagle/data/{name}/question.jsonl", "blob": blob}
        for name, blob in BLOBS.items()
    ]
    config.suite.unused = ("question_id", "reference")
    config.suite.citation = "Li et al. (2025), EAGLE-3, arXiv:2503.01840, Table 1, for the whole suite"
    config.suite.published = [
        {"target": TARGET, "draft": DRAFT, "temperature": key, "tau": dict(zip(BLOBS, tau, strict=False))}
        for key, tau in TAU.items()
    ]
    config.target, config.draft, config.system = TARGET, {"EAGLE-3": DRAFT}, SYSTEM
    # From the paper's appendix A, whose 60 count the root.
    config.gamma = specjax.Tree(depth=8, top_k=10, nodes=59)
    config.temperature = tuple(TAU)
    # The script never passes on its limit of 1,024. It stops once 512 are exceeded, the first token apart.
    config.max_new_tokens = {"whole": 512 + 2, "short": 32}[size]
    if size == "short":
        config.target, config.per_category = "HuggingFaceTB/SmolLM2-360M-Instruct", 2
        config.draft = ("HuggingFaceTB/SmolLM2-135M-Instruct", "self", "lookup")
        config.gamma, config.turns = specjax.Tree(depth=4, top_k=4, nodes=11), 1
    return config
