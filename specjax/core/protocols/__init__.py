"""What the loop asks of a model, a drafter, a verifier, a policy and a processor.

Shapes: B rows, S cache slots, W drafts a round, N = W + 1 nodes, V tokens in the target's vocabulary.
Node 0 is the last committed token, and node i is draft i - 1.
"""

from specjax.core.protocols.context import Context, Effort
from specjax.core.protocols.drafter import Draft, Drafter
from specjax.core.protocols.model import Model
from specjax.core.protocols.policy import Choice, Policy
from specjax.core.protocols.processor import Processor, ProcessorState
from specjax.core.protocols.rounds import Round
from specjax.core.protocols.spans import Branches, LayerCache, Metrics, Part, PyTree, Span, TreeSpan
from specjax.core.protocols.verifier import Scores, Verdict, Verifier

__all__ = [
    "Branches",
    "Choice",
    "Context",
    "Draft",
    "Drafter",
    "Effort",
    "LayerCache",
    "Metrics",
    "Model",
    "Part",
    "Policy",
    "Processor",
    "ProcessorState",
    "PyTree",
    "Round",
    "Scores",
    "Span",
    "TreeSpan",
    "Verdict",
    "Verifier",
]
