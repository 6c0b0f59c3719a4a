"""What a model passes to a backend's operations."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.quantised import Quantised

# GELU is in its tanh form. "clamped" is gpt-oss's SwiGLU, which also clamps its gain and adds 1 to it.
Activation = Literal["silu", "gelu", "clamped", "sigmoid", "tanh", "identity"]
# RoPE's cosines and sines. They turn a head's first 2 * half channels, and pair i with i + half.
Rotation = tuple[Float32[Array, "B N half"], Float32[Array, "B N half"]]
LayerStep = Callable[[Array, PyTree], tuple[Array, PyTree]]
Packer = Callable[[Float[np.ndarray, "*E O K"]], Array]  # it asks for one layer or expert at a time


class InStack(NamedTuple):
    """One layer's weight or cache, among those of like layers. For operations that have `stacks_layers`.

    An operation that takes a cache this way gives back the whole stack.
    """

    stack: PyTree  # a weight is [layers, ...], and the arrays of a cache are [rows, layers, ...]
    layer: Int[Array, ""] | int


def unstacked(weight: Array | InStack) -> Array:
    """For XLA's own arithmetic, which fuses the slice."""
    return weight.stack[weight.layer] if isinstance(weight, InStack) else weight


class Matrix(NamedTuple):
    weight: Array | Quantised  # [outputs, inputs], or as the backend packed that
    outputs: int
    model_axis: int | None = None  # the axis that a split model spreads over the mesh


class Experts(NamedTuple):
    """Gated feed-forward layers. Each weight is [experts, outputs, inputs]."""

    gate: Matrix
    up: Matrix
    down: Matrix
    biases: tuple[Float32[Array, "E _"], ...] | None = None  # for all three


class DeltaWeights(NamedTuple):
    taps: tuple[Float32[Array, "channels K"], ...]  # the convolutions of q, k and v. The last tap is newest
    log_rate: Float32[Array, " heads"]  # a state decays by exp(-exp(log_rate) * softplus(a + bias))
    bias: Float32[Array, " heads"]


class AttentionInputs(NamedTuple):
    """Those of `Operations.attend`, but for the cache."""

    q: Float32[Array, "B N heads D"]
    new: tuple[Float32[Array, "B N kv_heads D"], ...]  # keys and values, or none
    rotation: Rotation | None
    start: Int[Array, " B"]
    counts: Int[Array, " B"]
    window: int
    branches: Branches | None
    scale: float | None
    sinks: Float32[Array, " heads"] | None
    from_base: bool


class DeltaInputs(NamedTuple):
    q: Float32[Array, "B N key_heads Dk"]
    k: Float32[Array, "B N key_heads Dk"]
    v: Float32[Array, "B N heads Dv"]
    a: Float32[Array, "B N heads"]  # sets how much of the state decays
    b: Float32[Array, "B N heads"]  # and how strongly a token writes
