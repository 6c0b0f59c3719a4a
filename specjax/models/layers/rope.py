"""Rotary position embeddings (Su et al., 2021), with Llama 3's scaling and YaRN's (Peng et al., 2023)."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from specjax.core.protocols import Span
from specjax.kernels.operands import Rotation
from specjax.models.config import Frequencies, require_setting
from specjax.utils.files import Json

_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "proportional": {"factor", "partial_rotary_factor"},
    "yarn": {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"}
    | {"attention_factor", "mscale", "mscale_all_dim"},
}


def rotation_at(frequencies: Frequencies | None, span: Span) -> Rotation | None:
    if frequencies is None:
        return None
    angles = span.positions[..., None] * jnp.array(frequencies.values, jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return (cos, sin) if frequencies.scale == 1 else (cos * frequencies.scale, sin * frequencies.scale)


def read_frequencies(rope: Json, head_dim: int) -> Frequencies:
    """From a config's `rope_parameters`. It turns `head_dim` channels."""
    kind = rope["rope_type"]
    require_setting("rope_type", kind, tuple(_ROPE_KEYS))
    for key in sorted(rope.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        require_setting(f"rope_parameters.{key}", rope[key], (1,) if key == "partial_rotary_factor" else ())
    plain = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind in ("llama3", "yarn"):
        # Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
        kept = _kept_by_llama3(rope, plain) if kind == "llama3" else _kept_by_yarn(rope, head_dim)
        values = kept * plain + (1 - kept) * plain / rope["factor"]
        return Frequencies(tuple(values.tolist()), _yarn_scale(rope) if kind == "yarn" else 1.0)
    if kind == "proportional":
        plain[int(rope.get("partial_rotary_factor", 1) * head_dim // 2) :] = 0
    return Frequencies(tuple((plain / rope.get("factor", 1)).tolist()))


def _kept_by_llama3(rope: Json, plain: Float32[np.ndarray, " half"]) -> Float32[np.ndarray, " half"]:
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.clip((turns - low) / (high - low), 0, 1)


def _kept_by_yarn(rope: Json, head_dim: int) -> Float32[np.ndarray, " half"]:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = pair_that_makes(rope.get("beta_fast") or 32), pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _yarn_scale(rope: Json) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)
