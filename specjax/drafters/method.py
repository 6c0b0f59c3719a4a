"""What a kind of draft network must say about itself, to be loaded by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.core.protocols import Drafter
from specjax.models.config import ModelConfig
from specjax.models.network import Network
from specjax.utils.errors import SpecjaxError


class Method(NamedTuple):
    name: str
    description: str  # for messages, with its article
    # Unless it stands alone, `read` gives one from config.json, or None for another kind's,
    # and `fitted_to` completes it for a target.
    config: Any
    network: type[Network]
    drafter: Callable[[Any], Drafter]  # from its network
    # If not, it is made for one target, has a vocabulary of its own, and may borrow the target's embedding.
    stands_alone: bool = False
    may_be_cut: bool = False  # does its output layer follow `draft_vocabulary`?

    def fit(self, config: Any, target: ModelConfig, name: str) -> ModelConfig:
        return config if self.stands_alone else config.fitted_to(target, name)


def wrong_target(name: str, cause: str) -> SpecjaxError:
    return SpecjaxError(f"the draft {name!r} {cause}; use it with the target that it was trained for")


def require_same(name: str, **settings: tuple[object, object]) -> None:
    """Each setting is the draft's value and the target's."""
    for key, (own, its) in settings.items():
        if own != its:
            raise wrong_target(name, f"has {key}={own}, and the target has {its}")
