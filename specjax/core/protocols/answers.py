"""A decoder's earlier answers, as the programs read them: by prompt, in arrays that never change shape."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, UInt32

LONGEST_MATCH = 6  # so many of its prompt's last tokens come before each answer


def prompt_keys(
    tokens: Int[Array | np.ndarray, "B S"], lengths: Int[Array | np.ndarray, " B"]
) -> UInt32[Array | np.ndarray, " B"]:
    """A hash of each row's first tokens, in NumPy or JAX. A collision only spoils some drafts."""
    place = np.arange(tokens.shape[1], dtype=np.uint32)
    mixed = (tokens.astype(np.uint32) + 1 + place * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0xC2B2AE35)
    return ((mixed ^ mixed >> 13) * (lengths[:, None] > place.astype(np.int32))).sum(1, dtype=np.uint32)


@struct.dataclass(eq=False)
class Answers:
    """Those to the prompt with `keys[i]` are `tokens[bounds[i] : bounds[i + 1]]`, with -1 before each."""

    keys: UInt32[Array | np.ndarray, " P"]
    bounds: Int[Array | np.ndarray, " P+1"]
    tokens: Int[Array | np.ndarray, " T"]

    def latest(self, keys: UInt32[Array, " B"], count: int) -> Int[Array, "B count"]:
        """The last `count` tokens for each key, after as many of -1 as are missing."""
        is_own = keys[:, None] == self.keys
        start, end = (jnp.where(is_own, x, 0).max(1)[:, None] for x in (self.bounds[:-1], self.bounds[1:]))
        places = end + jnp.arange(-count, 0)
        return jnp.where(places >= start, jnp.take(self.tokens, places, mode="clip"), -1)
