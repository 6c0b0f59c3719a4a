"""From config.json to an architecture. The layers above add readers for what is not a language model."""

from collections.abc import Callable

from specjax.models.config import ModelConfig
from specjax.models.families import parse_config
from specjax.utils.files import Json

# Each gives None for a config that is not of its kind.
READERS: list[Callable[[Json], ModelConfig | None]] = []


def read_config(raw: Json) -> ModelConfig:
    return next(filter(None, (read(raw) for read in READERS)), None) or parse_config(raw)
