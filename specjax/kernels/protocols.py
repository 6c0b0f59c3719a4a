"""What a model and the engine ask of a chip.

Activations are float32, and are rounded to the weights' type only to enter a matmul. A result that can
only enter a matmul may come back rounded already. Nodes that are not live may give anything.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import Cache, KeyValues, Recurrent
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
    """Gated feed-forward layers. Each weight is [experts, outputs, inputs], and is not quantised."""

    gate: Matrix
    up: Matrix
    down: Matrix
    biases: tuple[Float32[Array, "E _"], ...] | None = None  # for all three


class DeltaWeights(NamedTuple):
    taps: tuple[Float32[Array, "channels K"], ...]  # the convolutions of q, k and v. The last tap is newest
    log_rate: Float32[Array, " heads"]  # a state decays by exp(-exp(log_rate) * softplus(a + bias))
    bias: Float32[Array, " heads"]


class Operations(Protocol):
    """Hashable, so that it can be a static argument."""

    @property
    def mesh(self) -> Mesh: ...

    @property
    def stacks_layers(self) -> bool:
        """Can a weight or a cache be given as an `InStack`, at no cost? Then layers run in a loop."""

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        """Passes x through layers that are alike, in turn. Gives each one's output and cache."""

    def embed(self, table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
        """Rows of a matrix, which are `width` long."""

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        """x through each matrix."""

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]: ...

    def gated_linear(
        self,
        activation: Activation,
        x: Float[Array, "B N K"],
        gate: Matrix,
        up: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float[Array, "B N O"]:
        """The activation of x through `gate`, times x through `up`."""

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float[Array, "*rows K"]:
        """RMS normalisation, or layer normalisation when there is a bias. `feeds` is where all of it goes."""

    def activate(
        self, activation: Activation, x: Float32[Array, "*rows K"], gain: ArrayLike | None
    ) -> Float32[Array, "*rows K"]:
        """Times `gain`, with broadcasting. On the CPU kernels, that product never fuses with a later sum."""

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        """The likeliest experts, and their shares of a softmax over all, or over those alone."""

    def experts(
        self,
        activation: Activation,
        x: Float[Array, "B N H"],
        experts: Experts,
        chosen: Int[Array, "B N top"],
        shares: Float32[Array, "B N top"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N H"]:
        """The chosen experts' outputs, summed by their shares."""

    def attend(
        self,
        q: Float32[Array, "B N heads D"],
        k: Float32[Array, "B N kv_heads D"] | None,
        v: Float32[Array, "B N kv_heads D"] | None,
        rotation: Rotation | None,
        cache: PyTree,
        start: Int[Array, " B"],
        count: Int[Array, " B"],
        window: int,
        branches: Branches | None = None,
        scale: float | None = None,
        sinks: Float32[Array, " heads"] | None = None,
        from_base: bool = False,
    ) -> tuple[Float[Array, "B N heads D"], PyTree]:
        """Stores each row's first `count` keys and values from slot `start`, then attends causally.

        A node sees the last `window` slots up to its own, or all of them when `window` is 0. In a tree,
        slots that its mask leaves out do not count, and any after its own that the mask has are seen too.
        With no keys and values, it only reads. `scale` multiplies the scores, in place of 1 / sqrt(D).
        A sink is one more score, with no value. With `from_base`, each node's window is the slots just
        below the tree, and it sees all of its mask besides.
        """

    def delta_rule(
        self,
        q: Float32[Array, "B N key_heads Dk"],
        k: Float32[Array, "B N key_heads Dk"],
        v: Float32[Array, "B N heads Dv"],
        a: Float32[Array, "B N heads"],
        b: Float32[Array, "B N heads"],
        weights: DeltaWeights,
        cache: PyTree,
        count: Int[Array, " B"],
        branches: Branches | None = None,
    ) -> tuple[Float32[Array, "B N heads Dv"], PyTree]:
        """Gated DeltaNet, from the projections to just before the output's norm.

        q, k and v pass through a causal convolution and SiLU, and q and k are normalised. `a` sets how much
        of the state decays, and `b` how strongly a token writes. The state stays as it is until `commit`.
        A tree must come whole.
        """


class TrainingOperations(Operations, Protocol):
    """They have gradients, and take weights unpacked. A row holds several whole texts, and no cache."""

    @property
    def fastest_dtype(self) -> str: ...

    def multiplier(self, matrix: Float[Array, "O K"]) -> Callable[[Array], Array]:
        """The function x -> x @ matrix.T."""

    def texts(self, positions: Int[Array, "B N"], dtype: DTypeLike) -> PyTree:
        """Takes the place of a layer's cache. `positions` count from 0 in each text."""


class Backend(Operations, Protocol):
    """Decoding on one mesh."""

    @property
    def name(self) -> str: ...

    @property
    def prefill_chunk(self) -> int:
        """Prompt tokens of a row in one call."""

    @property
    def ridge(self) -> int:
        """Tokens that a pass can read before arithmetic, and not memory, sets its pace."""

    @property
    def draft_weights(self) -> str:
        """The fastest format for a draft."""

    @property
    def is_bit_exact(self) -> bool:
        """Does a node get the same logits in any chain, tree and batch?"""

    @property
    def is_emulated(self) -> bool:
        """Then its speed says nothing of the chip's."""

    @property
    def loop_compiler_options(self) -> dict[str, str | int | bool]: ...

    @property
    def custom_calls(self) -> Sequence[str]:
        """Its own, registered, if a program that another process traced can call them."""

    @property
    def training(self) -> TrainingOperations: ...

    @property
    def unpacked(self) -> "Backend":
        """The fastest backend for this mesh whose weights training can read."""

    def for_model(self, split: bool) -> Self:
        """For a model that is split over the mesh, or copied to each device."""

    def check_kernels(self, step: Callable[[], object]) -> None:
        """Checks and tunes the kernels that tracing `step` needs. Any other waits until it is first traced.

        One that does not work here gives way to XLA, with a warning.
        """

    def findings(self) -> dict[str, object]:
        """What checking and tuning have found in this process."""

    def packers(
        self, matrices: Mapping[str, jax.ShapeDtypeStruct], bits: Mapping[str, int], identity: object = None
    ) -> Mapping[str, Packer]:
        """For those matrices that it holds in a layout of its own. Any thread may call each, once.

        It may keep them on disk under `identity`, which names what they are read from.
        """

    def buffer_dtype(self, dtype: DTypeLike) -> np.dtype:
        """For an array of activations that XLA updates in place."""

    def init_cache(
        self, rows: int, kv_heads: int, capacity: int, dim: int, dtype: DTypeLike, window: int = 0
    ) -> KeyValues:
        """With a window, it holds no more than that and a `prefill_chunk`."""

    def init_recurrent(
        self, rows: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int
    ) -> Recurrent: ...

    def commit(
        self,
        caches: Sequence[Cache],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
        is_chain: bool = False,
    ) -> list[Cache]:
        """The caches as if, of the nodes from `start`, only the first `count` of `path` had been read."""
