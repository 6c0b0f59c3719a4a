"""What transformers' generation config asks for, as options of `generate`.

A key that is not named here changes no token, or is a setting that each call makes for itself.
"""

import math
from typing import Any

from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

# Keys that we cannot follow, and the values besides None at which they do nothing.
REFUSED: dict[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0, 1),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "watermarking_config": (),
}
REFUSED_IN_SAMPLING = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (), "typical_p": (1,)}


def _logit_bias(config: Json, ends: tuple[int, ...]) -> dict[int, float]:
    try:
        pairs = [("sequence_bias", list(ids), bias) for ids, bias in config.get("sequence_bias") or ()]
        words = [list(ids) for ids in config.get("bad_words_ids") or ()]
        pairs += [("bad_words_ids", ids, -math.inf) for ids in words if ids not in [[x] for x in ends]]
        pairs += [("suppress_tokens", [token], -math.inf) for token in config.get("suppress_tokens") or ()]
        biases = {ids[0]: bias for _, ids, bias in pairs}
    except (TypeError, ValueError, IndexError):
        raise SpecjaxError("sequence_bias, bad_words_ids or suppress_tokens is not a list of ids") from None
    for key, ids, _ in pairs:
        if len(ids) > 1:
            raise SpecjaxError(f"{key} has the sequence {ids!r:.80}, and specjax follows single tokens alone")
    return biases


def options_of(config: Json, ends: tuple[int, ...], is_sampled: bool) -> dict[str, Any]:
    """Its errors name the cause alone, as the remedy depends on where the config came from."""
    for key, harmless in (REFUSED | REFUSED_IN_SAMPLING if is_sampled else REFUSED).items():
        if config.get(key) not in (None, *harmless):
            raise SpecjaxError(f"{key} is {config[key]!r:.80}, which specjax cannot follow")
    return {
        "logit_bias": _logit_bias(config, ends),
        "repetition_penalty": config.get("repetition_penalty") or 1.0,
        "min_new_tokens": config.get("min_new_tokens") or 0,
        "stop": config.get("stop_strings") or (),
    }
