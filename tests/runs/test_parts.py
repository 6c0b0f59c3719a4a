import functools
from types import SimpleNamespace

import jax
import numpy as np

from specjax.runs import parts


class Inner:
    def __init__(self, size):
        self.size = size


class Outer:
    def __init__(self, size=2, scale=1.0):
        self.inner, self.limit, self.taps = Inner(size), np.float32("inf"), (1, 2)
        self.params, self.key, self._private = {"w": np.full(3, scale)}, jax.random.key(0), 1


def scaled(factor):
    return lambda x, shift=1: factor * x + shift


def test_settings_are_a_parts_public_scalars_and_those_of_what_it_wraps():
    settings = {"inner.size": 2, "limit": "inf", "taps": [1, 2]}
    assert parts.describe(Outer()) == {"kind": "Outer", "settings": settings}
    assert parts.settings(SimpleNamespace(params=np.float32(2))) == {"params": 2.0}
    assert parts.settings(scaled(3)) == {"factor": 3, "shift": 1}
    assert parts.describe(functools.partial(scaled, factor=2)) == {
        "kind": "scaled",
        "settings": {"factor": 2},
    }


def test_a_revision_follows_weights_closures_and_code():
    def revisions():
        functions = scaled(2), scaled(3), functools.partial(scaled(2), shift=2), lambda x: x, lambda x: -x
        return [parts.revision(part) for part in (Outer(), Outer(scale=2.0), *functions)]

    assert revisions() == revisions() and len(set(revisions())) == 7
