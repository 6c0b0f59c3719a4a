"""Does the whole loop, with this chip's kernels, graphs and collectives, give plain decoding's tokens?"""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from jax.sharding import Mesh

from specjax.api.decoder import Decoder
from specjax.api.loading import load
from specjax.engine.controller import Controller
from specjax.models.checkpoints import toy

# The longer prompt ends a few slots before a seam between blocks of the cache.
PROMPT_LENGTHS, NEW_TOKENS = (5, 245), 32


def inexact_modes(folder: Path, head_dim: int, mesh: Mesh) -> list[str]:
    """On a small model with the target's heads. In float32, rounding is too small to decide a token."""
    folder.mkdir()
    toy.write_toy(folder, toy.CONFIG | {"hidden_size": 128, "intermediate_size": 256, "head_dim": head_dim})
    random = np.random.default_rng(0)
    prompts = [random.integers(256, size=length).tolist() for length in PROMPT_LENGTHS]
    options: dict = {"max_new_tokens": NEW_TOKENS, "temperature": [1, 0], "seed": 0, "eos_token_ids": []}
    plain = load(folder, dtype="float32", mesh=mesh, batch_size=len(prompts))
    expected = [result.tokens for result in plain.generate(prompts, **options)]

    def is_exact(decoder: Decoder) -> bool:
        results = decoder.generate(prompts, **options)
        return [each.tokens for each in results] == expected and any(each.stats.accepted for each in results)

    # The model's 4-bit copy is right often enough to be accepted, and wrong often enough to be rejected.
    auto = plain.using(draft="self")
    decoders = {
        "chains": plain.using(draft="self", gamma=4, verifier="coupled"),
        "trees": auto.using(gamma=replace(cast(Controller, auto.policy), may_rest=False)),
    }
    return [mode for mode, decoder in decoders.items() if not is_exact(decoder)]
