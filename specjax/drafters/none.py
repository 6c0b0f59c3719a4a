"""The drafter of plain decoding."""

from specjax.core.protocols import Context, Draft, Drafter, Tree


class NoDrafter(Drafter):
    def propose(self, params: Tree, state: Tree, context: Context, width: int) -> tuple[Draft, Tree]:
        return Draft(context.tokens[:, :0]), state
