"""Keeps what the controller learns from one request for the next."""

import contextlib

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float32

from specjax.core.loop import Loop
from specjax.core.protocols import PyTree
from specjax.core.protocols.drafter import may_defer
from specjax.engine import hosts
from specjax.engine.controller import Controller, Record
from specjax.engine.timing import Clock

_repaid = jax.jit(Controller.repaid, static_argnums=(0, 3))


class Learner:
    """It learns under gamma "auto", if the verifier gives a seed the same text whatever is drafted."""

    def __init__(self, loop: Loop, everywhere: Sharding) -> None:
        controller = loop.policy if isinstance(loop.policy, Controller) else None
        self._controller, self._everywhere = controller if loop.verifier.shares_noise else None, everywhere
        self._experience: dict[int, Record | None] = {}  # by the number of rows, on which the widths depend
        # For prefill: see `Controller.repaid`. None if the drafter has to read every prompt.
        self.repaid: Float32[Array | np.ndarray, ""] | None = None
        if controller and may_defer(loop.drafter):
            self.repaid = np.array(np.inf, np.float32)

    def layout(self) -> Record | None:
        """The shapes of what `lend` gives."""
        blank = self._controller.init(1) if self._controller else None
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._everywhere), blank
        )

    def expect(self, rows: int, costs: PyTree, clock: Clock) -> None:
        """The next prompts are for a batch of so many rows."""
        if not self._controller or self.repaid is None:
            return
        # Only the first call for so many rows compiles.
        with contextlib.nullcontext() if rows in self._experience else clock.stopped():
            self._experience[rows] = self.lend(rows)
            self.repaid = _repaid(self._controller, costs, self._experience[rows], rows)

    def lend(self, rows: int) -> Record | None:
        """The call uses it up. If that fails, learning starts again."""
        if not self._controller:
            return None
        return self._experience.pop(rows, None) or hosts.to_devices(
            self._controller.init(1), self._everywhere
        )

    def take_back(self, rows: int, experience: Record | None) -> None:
        self._experience[rows] = experience
