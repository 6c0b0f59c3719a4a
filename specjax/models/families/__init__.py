"""The supported families: each module here lists its own in `FAMILIES`.

What we cannot honour in a config is refused by name.
"""

import importlib
import pkgutil
import re

from transformers import AutoConfig

from specjax.models.config import Family, ModelConfig, require_setting
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__)
    for family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES
}
# Settings that transformers honours, and the only values of them that we do.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
# Published configs carry all kinds of notes. A key that the family does not define is taken for a note,
# unless it is switched on and is named like something that would change the arithmetic.
_ARITHMETIC = re.compile(
    "rope|rotary|alibi|position|attn|attention|window|norm|bias|logit|cap|clip|scal|multipl|residual"
    "|expert|moe|quant|head|layer|activation|auto_map"
)
# transformers goes by model_type alone, and trainers save the names of their own wrappers as `architectures`.
_OTHER_TASK = re.compile("Classification|QuestionAnswering|MaskedLM|Reward")
_HONOURED_EXTRAS = {"head_dim", "attn_implementation"}


def parse_config(raw: Json) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SpecjaxError(f"model_type {family!r} is not supported; use one of {', '.join(FAMILIES)}")
    if _OTHER_TASK.search(str(raw.get("architectures"))):
        require_setting("architectures", raw["architectures"], ([FAMILIES[family].architecture],))
    for key, allowed in _FIXED.items():
        require_setting(key, raw.get(key), allowed)
    try:
        # transformers supplies each family's defaults, and updates older spellings.
        given = AutoConfig.for_model(**raw).to_dict()
        defined = AutoConfig.for_model(family).to_dict().keys() | _HONOURED_EXTRAS | _FIXED.keys()
        for key in sorted(given.keys() - defined):
            if given[key] and not key.startswith("_") and _ARITHMETIC.search(key):
                require_setting(key, given[key], ())
        return FAMILIES[family].describe(given)
    except SpecjaxError:
        raise
    except Exception as error:  # transformers' validation raises many kinds
        raise SpecjaxError(f"the config is not valid ({brief(error)}); mend config.json") from None
