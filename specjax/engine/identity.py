"""What a part is made of: to key its compiled programs, and to notice what is assigned to it later."""

import dataclasses
import zlib
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from specjax.core.loop import Loop
from specjax.core.protocols import Part
from specjax.models.network import Network
from specjax.utils.errors import SpecjaxError


def parts_of(loop: Loop) -> list[object]:
    return [loop.target, loop.drafter, loop.verifier, loop.policy, *loop.processors]


def _members(part: object, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Its class, weights and other attributes, and those of the parts inside it."""
    yield path, type(part)
    for name, value in (getattr(part, "__dict__", {}) | {"params": getattr(part, "params", None)}).items():
        if isinstance(value, Part | Network) and id(value) not in within:
            yield from _members(value, f"{path}'s {name}", (*within, id(part)))
        else:
            yield f"{path}.{name}", value


def described(*parts: object) -> str:
    """Their classes and plain settings, in the same words in any process. Weights are left out.

    That is all that a built-in part's programs depend on. A user's part may read anything; see `dry_run`.
    """

    def spelt(value: object) -> str:
        if isinstance(value, tuple | list):
            return repr(list(map(spelt, value)))
        is_plain = isinstance(value, int | float | str | type | np.dtype) or dataclasses.is_dataclass(value)
        return repr(value if is_plain else type(value))

    found = (pair for part in parts for pair in _members(part, ""))
    return repr([(path, spelt(value)) for path, value in found if not path.endswith(".params")])


class Snapshot:
    """Which objects a loop's parts hold at one moment."""

    def __init__(self, loop: Loop) -> None:
        named = [(type(part).__name__, part) for part in parts_of(loop)]
        # Kept, or their ids could pass to other objects.
        self._held = [
            (path, jax.tree.flatten(value) if path.endswith(".params") else ([value], None))
            for name, part in named
            for path, value in _members(part, name)
        ]
        self.versions = [(path, set(enumerate(map(_version, xs))), tree) for path, (xs, tree) in self._held]

    def require_passed_on(self, before: "Snapshot") -> None:
        """A part may have taken its `params` from a part inside it, and would go on with the old ones."""
        old, new = (
            {
                x.removesuffix(".params"): {v for _, v in held}
                for x, held, tree in each.versions
                if tree is not None
            }
            for each in (before, self)
        )
        for path in old.keys() & new.keys():
            if (old[path] - new[path]) & new.get(path.rpartition("'s ")[0], set()):
                raise SpecjaxError(
                    f"the params of {path} have changed, and its own still hold the old ones; set those too"
                )


def _version(value: object) -> Hashable:
    """JAX's arrays cannot be written into, but NumPy's can."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return id(value), zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return id(value)
