"""What DSpark and DFlash 2 add to DFlash. Attribute names follow their checkpoints."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int

from specjax.drafters.block.config import BlockConfig
from specjax.kernels.protocols import Operations
from specjax.models.layers.linear import AbstractWeight, Embedding, Linear, Sizes, project

Hidden = Float32[Array, "B N H"]


class MarkovHead(nnx.Module):
    """A bias on the logits, of low rank, from the token before."""

    def __init__(self, sizes: Sizes) -> None:
        self.markov_w1 = Embedding(sizes, "vocabulary", "rank")
        self.markov_w2 = Linear(sizes, "draft_vocabulary", "rank")


class _Row(Linear):
    role = "vector"  # one output is not worth a kernel


class ConfidenceHead(nnx.Module):
    def __init__(self, config: BlockConfig, sizes: Sizes) -> None:
        self.proj, self.with_markov = _Row(sizes, "one", "evidence", True), config.confidence_with_markov

    def __call__(self, hidden: Float32[Array, "*rows H"], before: Float32[Array, "*#rows R"] | None) -> Array:
        """The logit of a draft's acceptance, if those before it are accepted. It never sees the draft."""
        weight, width = self.proj.weight.get_value()[0], hidden.shape[-1]
        logit = (hidden * weight[:width]).sum(-1, keepdims=True)
        if self.with_markov:
            logit = logit + (before * weight[width:]).sum(-1, keepdims=True)
        return self.proj.biased(logit)[..., 0]


class Convolution(nnx.Module):
    """Filters a sublayer's input and output along the block, with kernels that its input adjusts."""

    def __init__(self, config: BlockConfig, sizes: Sizes) -> None:
        self.base_kernel: nnx.Param = nnx.Param(AbstractWeight(("sides", "lags", "hidden")))
        self.kernel_projection = Linear(sizes, "kernels", "hidden")
        self.lags, self.group = config.conv_kernel_size, config.conv_group_size

    def kernels(self, ops: Operations, x: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "2 B N lags H"]:
        changes = project(ops, x, live, self.kernel_projection)[0].reshape(*x.shape[:2], 2, self.lags, -1)
        return jnp.moveaxis(self.base_kernel.get_value() + changes.repeat(self.group, -1), 2, 0)


def filtered(x: Hidden, kernel: Float32[Array, "B N lags H"]) -> Hidden:
    """Each row is one block, with zeros before it."""
    lagged = [jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, : x.shape[1]] for lag in range(kernel.shape[2])]
    return (jnp.stack(lagged, 2) * kernel).sum(2)


class Selector(nnx.Module):
    """Scores a slot's best few tokens again, by how each follows the token before."""

    def __init__(self, sizes: Sizes) -> None:
        self.predecessor_codebook: nnx.Param = nnx.Param(AbstractWeight(("vocabulary", "rank"), "table"))
        self.successor_codebook: nnx.Param = nnx.Param(AbstractWeight(("vocabulary", "rank"), "table"))
        self.hidden_projection = Linear(sizes, "rank", "hidden")

    def __call__(
        self,
        ops: Operations,
        projected: Float32[Array, "B 1 R"],
        before: Int[Array, "B K"],
        candidates: Int[Array, "B C"],
    ) -> Float32[Array, "B K C"]:
        rank = projected.shape[-1]
        queries = ops.embed(self.predecessor_codebook.get_value(), before, rank) * projected
        keys = ops.embed(self.successor_codebook.get_value(), candidates, rank)
        return (queries[:, :, None] * keys[:, None]).sum(-1)
