"""What changes logits before the sampling settings do, for the target and the draft alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols.spans import Part, PyTree, Span
from specjax.utils.errors import SpecjaxError


class Processor(Part, ABC):
    """Changes logits by the text before them. Only `process` is required. Every method is traced.

    It sees one text in each row. The loop keeps a state for every draft, and goes on from the accepted one.
    """

    #: If it defines `forced`: the most forced tokens to verify in a round with no drafter.
    forced_width: int = 0

    def init(self, prompts: Span) -> PyTree:
        """The state after each row's prompt. Every array in it leads with the rows."""
        return None

    def update(self, params: PyTree, state: PyTree, token: Int[Array, " B"]) -> PyTree:
        """The state after one more token."""
        return state

    @abstractmethod
    def process(self, params: PyTree, state: PyTree, logits: Float32[Array, "B V"]) -> Float[Array, "B V"]:
        """The logits of the next token. -inf forbids one."""

    def request_params(self, rows: int) -> PyTree:
        """Blank arrays that the engine fills in from each row's request. They take the place of `params`."""
        return None

    def forced(self, params: PyTree, state: PyTree) -> Int[Array, " B"]:
        """The only token that can come next, or -1. The loop drafts such tokens at no cost."""
        raise SpecjaxError(f"{type(self).__name__} sets forced_width; define `forced`")

    def allows(self, params: PyTree, state: PyTree, token: Int[Array, " B"]) -> Bool[Array, " B"]:
        """Can this token come next? A forced token replaces a fixed guess that cannot."""
        forced = self.forced(params, state)
        return (forced < 0) | (forced == token)


@dataclass(frozen=True, eq=False)
class BoundProcessors:
    """With their weights as the program's arguments."""

    processors: tuple[Processor, ...]
    params: tuple[PyTree, ...]
    vocabulary: int


@struct.dataclass
class ProcessorState:
    """What the processors, in their order, hold for each row."""

    states: tuple[PyTree, ...]
    request_params: tuple[PyTree, ...]
    bound: BoundProcessors | None = struct.field(pytree_node=False, default=None)  # only inside a round

    def _each(self) -> list[tuple[Processor, PyTree, PyTree]]:
        assert self.bound is not None
        pairs = zip(self.bound.params, self.request_params, strict=True)
        params = [weights if own is None else own for weights, own in pairs]
        return list(zip(self.bound.processors, params, self.states, strict=True))

    def after(self, token: Int[Array, " B"]) -> Self:
        """A row whose token is -1 stays as it is."""

        def chosen(old: Array, new: Array) -> Array:
            return jnp.where((token >= 0).reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

        states = []
        for processor, params, old in self._each():
            new = processor.update(params, old, jnp.maximum(token, 0))
            if _shapes(new) != _shapes(old):
                raise SpecjaxError(f"{type(processor).__name__}.update changes its state's shapes; keep them")
            states.append(jax.tree.map(chosen, old, new))
        return replace(self, states=tuple(states))

    def along(self, tokens: Int[Array, "B D"], count: int | Int[Array, "*rows"]) -> Self:
        """After each row's first `count` tokens."""

        def step(index: Array, states: tuple) -> tuple:
            return replace(self, states=states).after(jnp.where(index < count, tokens[:, index], -1)).states

        if not tokens.size:
            return self
        return replace(self, states=jax.lax.fori_loop(0, jnp.max(count), step, self.states))

    def forced(self) -> Int[Array, " B"]:
        """The token that some processor forces in each row, or -1."""
        return jnp.stack([x.forced(*rest) for x, *rest in self._each() if x.forced_width]).max(0)

    def allows(self, token: Int[Array, " B"]) -> Bool[Array, " B"]:
        return jnp.stack([x.allows(p, state, token) for x, p, state in self._each() if x.forced_width]).all(0)

    def processed(self, logits: Float32[Array, "B V"]) -> tuple[Float32[Array, "B V"], Bool[Array, " B"]]:
        """Also says whether the result can be drawn from. A row where it cannot keeps the given logits."""
        assert self.bound is not None
        changed = logits[:, : self.bound.vocabulary]
        for processor, params, state in self._each():
            wanted, changed = changed.shape, processor.process(params, state, changed)
            if jnp.shape(changed) != wanted:
                cause = f"{type(processor).__name__}.process gave shape {jnp.shape(changed)}, not {wanted}"
                raise SpecjaxError(f"{cause}; make it return the logits")
            changed = changed.astype(jnp.float32)
        padding = (0, 0), (0, logits.shape[1] - changed.shape[1])
        changed = jnp.pad(jnp.minimum(changed, 1e30), padding, constant_values=-jnp.inf)
        is_usable = (changed > -jnp.inf).any(-1) & ~jnp.isnan(changed).any(-1)
        return jnp.where(is_usable[:, None], changed, logits), is_usable


def _shapes(state: PyTree) -> tuple:
    return jax.tree.structure(state), [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
