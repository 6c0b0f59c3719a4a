"""What a kind of draft network must say about itself, to be loaded by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from specjax.core.protocols import Drafter
from specjax.models.config import ModelConfig
from specjax.models.network import Network
from specjax.utils.files import Json

Config = TypeVar("Config", bound=ModelConfig)
Net = TypeVar("Net", bound=Network)


@dataclass(frozen=True)
class Method(Generic[Config, Net]):
    name: str
    description: str  # for messages, with its article
    recognises: Callable[[Json], bool]  # from config.json
    parse: Callable[[Json], Config]
    config: type[Config]
    network: type[Net]
    drafter: Callable[[Net], Drafter]
    # The config for a given target, or an error that quotes the draft's name.
    fit: Callable[[Config, ModelConfig, str], Config] = lambda config, target, name: config
    # If not, it is made for one target, has a vocabulary of its own, and may borrow the target's embedding.
    stands_alone: bool = False
    may_be_cut: bool = False  # does its output layer follow `draft_vocabulary`?
