"""When compiled programs still serve: for another engine's parts, or for parts that were changed in place."""

import copy
import zlib
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from specjax.api.dry_run import check_own_parts
from specjax.api.parts import require_arrays
from specjax.core.loop import Loop
from specjax.core.protocols import Drafter, Model, Policy, Processor, Verifier
from specjax.engine.engine import Engine
from specjax.models.network import Network
from specjax.utils.errors import SpecjaxError
from specjax.utils.user_code import is_own

_Part = Drafter | Verifier | Policy | Processor | Model | Network


class _Key(NamedTuple):
    settings: object
    shapes: object
    trace: str | None  # its hash, if a part is the user's


class Programs:
    """An engine, and what its programs depend on. That is noted at once, as parts can be changed."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._key, self._marks = engine, _key(engine), list(map(_Mark, _parts(engine.loop)))
        self._is_changing = False  # stays set after an error or an interrupt
        engine.follow_parts = self._follow_parts

    def take_over(self, earlier: "Programs") -> None:
        if self._key == earlier._key:
            fresh, self.engine = self.engine, copy.copy(earlier.engine)
            self.engine.loop, self.engine.params = fresh.loop, fresh.params
            self.engine.follow_parts = self._follow_parts

    def _follow_parts(self) -> None:
        """Takes up new weights and attributes, and compiles again if they are constants of a program."""
        engine, loop = self.engine, self.engine.loop
        if (marks := list(map(_Mark, _parts(loop)))) == self._marks and not self._is_changing:
            return
        for now, before in zip(marks, self._marks, strict=True):
            now.require_passed_on(before)
        if isinstance(loop.policy, Policy) and loop.policy.max_gamma != loop.width:
            raise SpecjaxError("the policy's max_gamma has changed; call decoder.using(gamma=policy)")
        require_arrays(loop)
        self._is_changing = True
        engine.params = loop.params
        key, old = _key(engine), self._key
        # A trace shows every attribute that counts. Others, such as a part's tallies, cost no compilation.
        if (key.shapes, key.trace or key.settings) != (old.shapes, old.trace or old.settings):
            engine.forget_programs()
            if is_own(loop.target):
                jax.clear_caches()  # `score` and `features` have traced it too
        self._key, self._marks, self._is_changing = key, list(map(_Mark, _parts(loop))), False


def _parts(loop: Loop) -> list[object]:
    return [loop.target, loop.drafter, loop.verifier, loop.policy, *loop.processors]


def _key(engine: Engine) -> _Key:
    weights, structure = jax.tree.flatten(engine.params)
    shapes = [(x.shape, x.dtype, x.weak_type, x.sharding) for x in weights]
    settings = list(map(_settings, _parts(engine.loop))), engine.loop.width
    return _Key(settings, (structure, shapes), check_own_parts(engine))


class _Mark:
    """Equal to an earlier one of the same part, unless something was assigned to it or to a part inside."""

    def __init__(self, part: object, within: tuple[int, ...] = ()) -> None:
        self._name, within = type(part).__name__, (*within, id(part))
        members = {name: x for name, x in getattr(part, "__dict__", {}).items() if name != "params"}
        weights, structure = jax.tree.flatten(part.params if isinstance(part, _Part) else None)
        self._held = weights, members  # or their ids could pass to other objects
        self._weights = structure, list(map(_version, weights))
        self._members = {name: _version(x) for name, x in members.items()}
        self._inside = {
            name: _Mark(x, within)
            for name, x in members.items()
            if isinstance(x, _Part) and id(x) not in within
        }

    def __eq__(self, other: object) -> bool:
        names = "_weights", "_members", "_inside"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def require_passed_on(self, before: "_Mark") -> None:
        for name in self._inside.keys() & before._inside.keys():
            now, then = self._inside[name], before._inside[name]
            now.require_passed_on(then)
            old, new = (set(mark._weights[1]) for mark in (then, now))
            if (old - new) & set(self._weights[1]):
                raise SpecjaxError(
                    f"the params of {self._name}'s {name} have changed, and its own still hold the old ones; "
                    "set those too"
                )


def _version(value: object) -> Hashable:
    """JAX's arrays cannot be written into, but NumPy's can."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return id(value), zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return id(value)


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
