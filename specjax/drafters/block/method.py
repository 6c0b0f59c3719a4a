"""How a block draft is recognised and put together."""

from specjax.drafters.block.config import BlockConfig, is_block, parse_block
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.block.network import BlockModel
from specjax.drafters.method import Method

METHOD = Method(
    "block",
    "a block draft",
    is_block,
    parse_block,
    BlockConfig,
    BlockModel,
    BlockDrafter,
    BlockConfig.fitted_to,
)
