"""Drafts that propose a block in one pass: DFlash (Chen et al., 2026), DSpark and DFlash 2."""

from specjax.drafters.block.config import BlockConfig
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.block.network import BlockModel
from specjax.drafters.method import Method

METHOD = Method("block", "a block draft", BlockConfig, BlockModel, BlockDrafter)
