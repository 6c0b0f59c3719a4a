"""How an EAGLE-3 head is recognised and put together."""

from specjax.drafters.eagle.config import HeadConfig, is_head, parse_head
from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.eagle.network import HeadModel
from specjax.drafters.method import Method

METHOD = Method(
    "eagle3", "an EAGLE-3 head", is_head, parse_head, HeadConfig, HeadModel, HeadDrafter, HeadConfig.fitted_to
)
