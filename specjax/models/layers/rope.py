"""Rotary position embeddings (Su et al., 2021)."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from specjax.core.protocols import Span
from specjax.kernels.protocols import Rotation
from specjax.models.config import require_setting
from specjax.utils.files import Json

_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def rotation_at(frequencies: tuple[float, ...] | None, span: Span) -> Rotation | None:
    if frequencies is None:
        return None
    angles = span.positions[..., None] * jnp.array(frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def read_frequencies(rope: Json, head_dim: int) -> Float32[np.ndarray, " half"]:
    """From a config's `rope_parameters`."""
    kind = rope["rope_type"]
    require_setting("rope_type", kind, tuple(_ROPE_KEYS))
    for key in sorted(rope.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        require_setting(f"rope_parameters.{key}", rope[key], (1,) if key == "partial_rotary_factor" else ())
    plain = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind != "llama3":
        return plain / rope.get("factor", 1)
    # Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return kept * plain + (1 - kept) * plain / rope["factor"]
