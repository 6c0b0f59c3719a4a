"""`gamma=Tree(...)`: a tree of the same size in every round, on any machine."""

import re
from dataclasses import dataclass

import jax.numpy as jnp

from specjax.core.protocols import Choice, Context, Effort, Policy, PyTree
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import checked_number

MOST_EXPANDED = 256


@dataclass(frozen=True)
class Tree(Policy):
    """EAGLE-2's tree (Li et al., 2024), as a `gamma`. As text, it is "tree:DEPTH:TOP_K:NODES".

    The `top_k` likeliest nodes of each of `depth` levels get `top_k` children each, and the likeliest `nodes`
    of them all are verified in every round, by "coupled". The root is neither a level nor a node. Each size
    is at most 64, and `(depth - 1) * top_k` at most 256.

    Nodes are ranked by the draft's probabilities after any processors, alike at every temperature. The
    draft's weights stay as stored. A block draft goes no deeper than its block, "history" ignores `top_k`,
    and "lookup" drafts a chain of `nodes`. A draft with recurrent layers is refused.
    """

    depth: int
    top_k: int
    nodes: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, checked_number(f"a tree's {name}", value, (True, 1, 64)))
        if self.nodes > (most := self.top_k + (self.depth - 1) * self.top_k**2):
            raise SpecjaxError(f"{self!r} has only {most} nodes to choose from; raise depth or top_k")
        if self.max_gamma > MOST_EXPANDED:
            raise SpecjaxError(f"{self!r} expands over {MOST_EXPANDED} nodes; lower depth or top_k")

    def __str__(self) -> str:
        return f"tree:{self.depth}:{self.top_k}:{self.nodes}"

    @classmethod
    def parse(cls, text: str) -> "Tree":
        if not (sizes := re.fullmatch(r"tree:(\d{1,9}):(\d{1,9}):(\d{1,9})", text)):
            raise SpecjaxError(f"gamma is {text!r:.80}; give tree:DEPTH:TOP_K:NODES, such as tree:6:10:60")
        return cls(*map(int, sizes.groups()))

    @property
    def max_gamma(self) -> int:  # type: ignore[override]
        """The caches keep so many slots free, and a draft needs one for each node that it expands."""
        return max(self.nodes, (self.depth - 1) * self.top_k)

    def round_widths(self, rows: int) -> tuple[int, ...]:
        return (self.nodes,)

    def choose(self, params: PyTree, state: PyTree, context: Context) -> Choice:
        return Choice(0, Effort(jnp.float32(0), jnp.float32(0), True, self.depth, self.top_k))
