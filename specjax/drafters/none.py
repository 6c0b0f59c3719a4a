"""The drafter of plain decoding."""

from specjax.core.protocols import Context, Draft, Drafter, PyTree


class NoDrafter(Drafter):
    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return Draft(context.tokens[:, :0]), state
