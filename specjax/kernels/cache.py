"""One layer's key-value cache, which both forms of attention update in place."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int

SLOT_BLOCK = 32  # capacities are multiples of this: the CPU form interleaves the keys of neighbouring slots

Rotation = tuple[Float[Array, "B N half"], Float[Array, "B N half"]]  # RoPE's cosines and sines
# A tree's first slot, and which slots from there on lead to each node, its own included.
Branches = tuple[Int[Array, " B"], Bool[Array, "B N M"]]


@struct.dataclass
class KeyValues:
    keys: Float[Array, "B *kv_heads S _"]  # see `cache_shape`
    values: Float[Array, "B *kv_heads S _"]
    split: bool = struct.field(pytree_node=False, default=False)  # are the heads spread over devices?
