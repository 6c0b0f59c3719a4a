"""DeepSpec's suite, with its published EAGLE-3, DFlash and DSpark drafts for Qwen3-4B, at temperature 1.

    specjax run configs/deepspec.py --out runs/deepspec

It needs an accelerator with 16 GB, and has not been run whole. The prompts are fetched from one commit of
https://github.com/deepseek-ai/DeepSpec, or with `--config.suite.source=FOLDER` read from a clone. Its code is
under the MIT licence, and each set has its own. The samples and the settings are those of its eval.py.

`configs/deepspec.py:short` has SmolLM2-360M-Instruct, three drafts, two prompts from each benchmark and 32
tokens, greedy and sampled. It takes 5 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config

SOURCE = "https://raw.githubusercontent.com/deepseek-ai/DeepSpec/afdfa7c9382a3341a3e6f17756dd816da79f132c"
BENCHMARKS = {  # the most rows of each, and its file's hash, in the paper's order
    "gsm8k": (500, "363241a1ef23d992180cd49ffe47987b46308879"),
    "math500": (500, "2e49c8ebf469e581ef9b4c97845e8f27ceb601e7"),
    "aime25": (30, "a7d04205085c0013de62a939409d7b12eb33240e"),
    "mbpp": (256, "d90418ae71e8dbaa688d4595f55f8da761fd0920"),
    "humaneval": (164, "bd7f76e6eabcca9bfad3ff60b6625dd8641667f5"),
    "livecodebench": (500, "e15977478c1e8723e3e0026c9fac037e94b53d91"),
    "mt-bench": (80, "1d4c184a6792c636656b48a4100bf662d6eacfe5"),
    "alpaca": (500, "81f256ec4fb87bca3e7c88722592b4a6539b64e5"),
    "arena-hard-v2": (500, "b9fe4ceef4d621b169db205cb6888cb9653cfc19"),
}
TARGET = "Qwen/Qwen3-4B"
DRAFTS = {
    "EAGLE-3": "deepseek-ai/eagle3_qwen3_4b_ttt7",
    "DFlash": "deepseek-ai/dflash_qwen3_4b_block7",
    "DSpark": "deepseek-ai/dspark_qwen3_4b_block7",
}
TAU = {
    "EAGLE-3": (5.14, 4.62, 3.92, 3.69, 4.16, 3.77, 2.39, 2.26, 2.55),
    "DFlash": (5.40, 4.85, 4.15, 4.40, 4.74, 4.18, 3.07, 2.96, 2.83),
    "DSpark": (6.11, 5.70, 4.89, 5.13, 5.38, 4.86, 3.64, 3.54, 3.29),
}


def get_config(size: str = "whole") -> ConfigDict:
    config = default_config()
    config.prompts, config.protocol = "suite", "deepspec"
    config.suite.source, config.suite.seed = SOURCE, 980406
    config.suite.benchmarks = [
        {"name": name, "path": f"eval_datasets/{name}.jsonl", "blob": blob, "sample": rows}
        for name, (rows, blob) in BENCHMARKS.items()
    ]
    config.suite.citation = (
        "Cheng et al. (2026), DSpark, Table 1 of the PDF in deepseek-ai/DeepSpec, for the whole suite"
    )
    config.suite.published = [
        {
            "target": TARGET,
            "draft": DRAFTS[name],
            "temperature": 1,
            "tau": dict(zip(BENCHMARKS, x, strict=True)),
        }
        for name, x in TAU.items()
    ]
    config.target, config.draft = TARGET, DRAFTS
    config.gamma, config.verifier, config.temperature, config.turns = 7, "token", 1.0, 1
    config.chat_template_kwargs, config.use_generation_config = {"enable_thinking": False}, False
    config.max_new_tokens = {"whole": 2048 + 1, "short": 32}[size]  # its limit leaves out the first token
    if size == "short":
        config.target, config.per_category = "HuggingFaceTB/SmolLM2-360M-Instruct", 2
        config.draft = ("HuggingFaceTB/SmolLM2-135M-Instruct", "self", "lookup")
        config.temperature, config.chat_template_kwargs = (0.0, 1.0), None
    return config
