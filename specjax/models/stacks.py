"""Loops over layers whose weights and KV caches are stacked, so that a program does not grow with depth.

Layers with one `LayerConfig` and like quantisation form a stack, wherever they are in the model. Kernels are
given a whole stack and an index, so nothing is sliced out of it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

Carry = TypeVar("Carry")


class Stacks(NamedTuple):
    members: list[list[int]]  # the layers in each stack
    places: list[tuple[int, int]]  # each layer's stack, and its index there

    @classmethod
    def of(cls, layers: Sequence[Hashable]) -> "Stacks":
        members = [[i for i, layer in enumerate(layers) if layer == kind] for kind in dict.fromkeys(layers)]
        places = {layer: (at, index) for at, some in enumerate(members) for index, layer in enumerate(some)}
        return cls(members, [places[layer] for layer in range(len(layers))])

    def loop(self, step: Callable[[int, Array, Array, Carry], Carry], carry: Carry) -> Carry:
        """Calls `step(stack, index, layer, carry)` for each layer in turn. It is traced once for a stack."""
        stack_of, index_of = map(jnp.asarray, np.array([*self.places, (-1, 0)], np.int32).T)

        def is_in(stack: int, state: tuple[Int[Array, ""], Carry]) -> Array:
            return stack_of[state[0]] == stack

        def advance(stack: int, state: tuple[Int[Array, ""], Carry]) -> tuple[Array, Carry]:
            layer, carry = state
            return layer + 1, step(stack, index_of[layer], layer, carry)

        def each_stack(state: tuple[Int[Array, ""], Carry]) -> tuple[Array, Carry]:
            # A loop for each, one after another. With `lax.switch`, XLA would copy every cache.
            for stack in range(len(self.members)):
                state = jax.lax.while_loop(
                    functools.partial(is_in, stack), functools.partial(advance, stack), state
                )
            return state

        if len(self.members) == 1:
            return jax.lax.fori_loop(jnp.int32(0), len(self.places), lambda i, x: step(0, i, i, x), carry)
        return jax.lax.while_loop(lambda state: ~is_in(-1, state), each_stack, (jnp.int32(0), carry))[1]
