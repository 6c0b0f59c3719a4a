"""Does speculation help here, by how much, and is the output still the target's?"""

import importlib
from typing import Any

_HOMES = {
    "audit": "auditing",
    "check": "checking",
    "default_config": "config",
    "run": "runner",
    "share": "sharing",
    "simulate": "simulation",
    "walk_through": "walkthrough",
}
_MODULES = ("plots", "theory")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    """Reading a run needs no JAX, so nothing is imported before it is used."""
    if name not in __all__:
        raise AttributeError(f"module 'specjax.study' has no attribute {name!r}")
    module = importlib.import_module(f"specjax.study.{_HOMES.get(name, name)}")
    return module if name in _MODULES else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
