"""Training with the GPU's attention kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.devices import row_axis
from specjax.kernels.gpu import checks, packed_attention
from specjax.kernels.gpu.tiles import on_each_device
from specjax.kernels.protocols import Backend
from specjax.kernels.xla.training import XlaTraining


@dataclass(frozen=True)
class GpuTraining(XlaTraining):
    """Products stay with XLA: training's are large, and need no fixed order."""

    decoding: Callable[..., Backend] | None = (
        None  # the backend to check the kernel through, if it is checked
    )

    def _attend_to_texts(
        self,
        queries: Float32[Array, "B N kv_heads G D"],
        keys: Float[Array, "B N kv_heads D"],
        values: Float[Array, "B N kv_heads D"],
        reach: Int[Array, "B N"],
    ) -> tuple[Float32[Array, "B N kv_heads G D"], Float32[Array, "B N kv_heads G 1"]]:
        case = self.mesh, keys.dtype, keys.shape[3]
        if self.decoding and not checks.passes(checks.training_attention, self.decoding, *case):
            return super()._attend_to_texts(queries, keys, values, reach)
        rows = row_axis(self.mesh, len(keys))
        kernel, spec = (
            functools.partial(packed_attention.attend_to_texts, interpret=self.on_cpu),
            P(rows, None, "model"),
        )
        return on_each_device(self.mesh, kernel, (spec, spec, spec, P(rows)), spec)(
            queries, keys, values, reach
        )
