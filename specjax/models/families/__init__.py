"""The supported families: each module here lists its own in `FAMILIES`.

What we cannot honour in a config is refused by name.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Sequence
from dataclasses import replace

from transformers import AutoConfig

from specjax.models.checkpoints.quantization_config import read_storage
from specjax.models.config import ModelConfig, explained_config, require_setting
from specjax.models.family import Family
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__)
    for family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES
}
# Settings that transformers honours, and the only values of them that we do.
_FIXED: dict[str, tuple[object, ...] | None] = {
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
_HONOURED_EXTRAS = {"head_dim", "attn_implementation", "quantization_config"}
_OF_THE_WHOLE = (
    "quantization_config",
    "tie_word_embeddings",
    "transformers_weights",
    "auto_map",
    "eos_token_id",
)


def _family_of(raw: Json) -> Family:
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise SpecjaxError(
            f"model_type {name!r:.80} is not supported; use one of {', '.join(sorted(FAMILIES))}"
        )
    return FAMILIES["ministral" if name == "mistral" and "layer_types" in raw else name]  # as in transformers


def _text_config(raw: Json) -> Json:
    """Of a multimodal model, the config that its text model would have alone."""
    if (text_type := _family_of(raw).text_type) is None:
        return raw
    # Tying is assumed if either says so, as an output layer that is stored overrules it.
    outer = {key: raw[key] for key in _OF_THE_WHOLE if raw.get(key)}
    return (raw.get("text_config") or {}) | outer | {"model_type": text_type}


def text_settings(raw: Json) -> Json:
    """The text model's config, with transformers' defaults filled in and older keys updated."""
    # A copy, as transformers changes what it is given. It writes infinity as {"__float__": "Infinity"}.
    text = json.loads(
        json.dumps(_text_config(raw)), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x
    )
    return AutoConfig.for_model(**text | {"model_type": _family_of(text).model_type}).to_dict()


@explained_config()
def parse_config(raw: Json) -> ModelConfig:
    family = _family_of(raw)
    if _OTHER_TASK.search(str(raw.get("architectures"))):
        require_setting("architectures", raw["architectures"], ([family.architecture],))
    text, settings = _text_config(raw), _FIXED | dict(family.settings)
    for key, allowed in settings.items():
        if allowed is not None:
            require_setting(key, text.get(key), allowed)
    given = text_settings(raw)
    defined = {*AutoConfig.for_model(given["model_type"]).to_dict(), *_HONOURED_EXTRAS, *settings}
    for key in sorted(given.keys() - defined):
        if given[key] and not key.startswith("_") and _ARITHMETIC.search(key):
            require_setting(key, given[key], ())
    config = family.describe(given)
    stated = text.get("quantization_config")
    return replace(config, quantisation=read_storage(stated)) if stated else config


def with_layers(raw: Json, kept: Sequence[int] = ()) -> Json:
    """The config of the text model alone, unquantised, and with only those layers if any are given."""
    whole, given = parse_config(raw), text_settings(raw)
    gone = "quantization_config", "mtp_num_hidden_layers"
    text = {key: value for key, value in _text_config(raw).items() if key not in gone}
    family = _family_of(text)
    text["architectures"] = [family.architecture]
    if not kept or list(kept) == list(range(len(whole.layers))):
        return text
    text[family.depth_key], layers = len(kept), tuple(whole.layers[index] for index in kept)
    for key in filter(given.get, ("layer_types", "no_rope_layers")):
        text[key] = [given[key][index] for index in kept]
    if "decoder_sparse_step" in given:
        dense = [index for index, layer in enumerate(layers) if not layer.is_sparse]
        text |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    if sizes := {int(index): own for index, own in (given.get("per_layer_config") or {}).items()}:
        text["per_layer_config"] = {str(new): sizes[old] for new, old in enumerate(kept) if old in sizes}
    if whole.per_layer_input or given.get("num_kv_shared_layers"):
        raise SpecjaxError(
            "this model's layers share inputs or caches, and cannot be cut; leave layers unset"
        )
    if parse_config(text).layers != layers:
        raise SpecjaxError(
            f"{whole.family} cannot have layers {list(kept)} alone; end with a full attention layer"
        )
    return text
