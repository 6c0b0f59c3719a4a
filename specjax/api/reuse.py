"""When an engine can run the programs of an earlier one: its parts differ in their weights alone."""

import copy

import jax

from specjax.api.dry_run import check_own_parts
from specjax.core.protocols import Drafter, Model, Policy, Processor, Verifier
from specjax.engine.engine import Engine
from specjax.models.network import Network


class Programs:
    """An engine, and what its programs depend on. That is noted at once, as parts can be changed."""

    def __init__(self, engine: Engine) -> None:
        loop, (weights, structure) = engine.loop, jax.tree.flatten(engine.params)
        parts = [
            _settings(part)
            for part in (loop.target, loop.drafter, loop.verifier, loop.policy, loop.processors)
        ]
        shapes = [(x.shape, x.dtype, x.weak_type, x.sharding) for x in weights]
        self.engine, self._key = engine, (parts, loop.width, structure, shapes, check_own_parts(engine))

    def take_over(self, earlier: "Programs") -> None:
        if self._key == earlier._key:
            fresh, self.engine = self.engine, copy.copy(earlier.engine)
            self.engine.loop, self.engine.params = fresh.loop, fresh.params


def _settings(value: object, within: tuple[int, ...] = ()) -> object:
    """Equal only if tracing would go the same way. What cannot be compared is equal to nothing."""
    if id(value) in within:
        return object()
    within = (*within, id(value))
    if isinstance(value, Network):
        return type(value), value.config, value.dtype, value.split, value.weight_format
    if isinstance(value, Drafter | Verifier | Policy | Processor | Model):
        return type(value), _settings(
            {name: x for name, x in vars(value).items() if name != "params"}, within
        )
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [_settings(item, within) for item in items]
    if isinstance(value, jax.Array):
        return id(value), value  # a tuple's comparison stops at another id, and passes over the same object
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value
