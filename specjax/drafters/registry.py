"""The kinds of draft network: a language model, and the `METHOD` in each folder's `__init__.py`."""

import importlib
import pkgutil

from specjax import drafters
from specjax.core.protocols import Drafter
from specjax.drafters.method import Method
from specjax.drafters.model import model_drafter
from specjax.kernels.xla.backend import Backend
from specjax.models.checkpoints.checkpoint import READERS
from specjax.models.config import ModelConfig, explained_config
from specjax.models.model import LanguageModel
from specjax.models.network import AS_STORED, Network, WeightFormat
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

LANGUAGE_MODEL = Method(
    "model", "a language model", ModelConfig, LanguageModel, model_drafter, stands_alone=True, may_be_cut=True
)
METHODS: list[Method] = [
    importlib.import_module(f"{drafters.__name__}.{folder.name}").METHOD
    for folder in pkgutil.iter_modules(drafters.__path__)
    if folder.ispkg
]


@explained_config()
def _read_draft_config(raw: Json) -> ModelConfig | None:
    for method in METHODS:
        if config := method.config.read(raw):
            return config
    if raw.get("format") == "specjax-student":
        remedy = "give YourStudent().load(folder), or FILE.py:NAME of a function that returns that"
        raise SpecjaxError(f"it holds a student of your own, whose code is not in it; {remedy}")
    if "speculators_model_type" in raw:
        known = " or ".join(method.description for method in METHODS)
        kind = raw["speculators_model_type"]
        raise SpecjaxError(f"the setting speculators_model_type={kind!r:.80} is not supported; use {known}")
    return None


READERS.append(_read_draft_config)


def method_of(config: ModelConfig) -> Method:
    return next((method for method in METHODS if type(config) is method.config), LANGUAGE_MODEL)


def network(
    config: ModelConfig, dtype: str, backend: Backend, split: bool, weight_format: WeightFormat = AS_STORED
) -> Network:
    return method_of(config).network(config, dtype, backend, split, weight_format)


def drafter_for(model: Network) -> Drafter:
    return method_of(model.config).drafter(model)
