"""Training with a fused attention kernel. Products stay with XLA: they are large, and need no fixed order."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float32

from specjax.kernels.devices import row_axis
from specjax.kernels.pallas import trials
from specjax.kernels.xla.training import Texts, XlaTraining

if TYPE_CHECKING:
    from specjax.kernels.pallas.backend import PallasBackend

TRIAL_LENGTH = 1024  # the XLA form, which it is checked against, takes memory for every pair of tokens


@dataclass(frozen=True)
class PallasTraining(XlaTraining):
    backend: "PallasBackend" = field(kw_only=True)

    def _attend_to_passes(
        self,
        queries: Float32[Array, "B N kv_heads G D"],
        texts: Texts,
        window: int,
        sinks: Float32[Array, "kv_heads G"] | None,
    ) -> Float32[Array, "B N kv_heads G D"]:
        rows, backend = row_axis(self.mesh, len(queries)), self.backend
        by_head = P(rows, None, "model")
        q, keys = backend.shards((queries, texts.passes[0][0]), by_head)
        (_, length, kv_heads, group, dim), dtype = q.shape, keys.dtype
        length = min(length, TRIAL_LENGTH)
        case = (
            q.update(shape=(1, length, kv_heads * group, dim)),
            keys.update(shape=(1, length, kv_heads, dim)),
            len(texts.passes),
            window,
            None if sinks is None else q.update(shape=(kv_heads * group,)),
        )
        if (
            dtype not in backend.training_dtypes
            or backend.variant_for(trials.training_attention, *case) is None
        ):
            return super()._attend_to_passes(queries, texts, window, sinks)
        specs = by_head, Texts(P(rows), texts.dtype, by_head), P("model")  # type: ignore[arg-type]

        def kernel(queries: Array, texts: Texts, sinks: Array | None) -> Array:
            return backend.attend_to_passes(queries, texts, window, sinks)

        return backend.on_each_device(kernel, specs, by_head)(queries, texts, sinks)
