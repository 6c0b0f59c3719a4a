"""The cache of an attention layer, which every backend updates in place."""

from flax import struct
from jaxtyping import Array, Float

from specjax.core.protocols import LayerCache

SLOT_BLOCK = 32  # capacities are multiples of this: the CPU form interleaves the keys of neighbouring slots


@struct.dataclass
class KeyValues(LayerCache):
    """The backend chooses the order of the axes. Slots are always the last but one."""

    keys: Float[Array, "B *kv_heads S _"]
    values: Float[Array, "B *kv_heads S _"]
