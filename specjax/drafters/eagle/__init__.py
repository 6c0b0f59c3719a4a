"""EAGLE-3 heads (Li et al., 2025)."""

from specjax.drafters.eagle.config import HeadConfig
from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.eagle.network import HeadModel
from specjax.drafters.method import Method

METHOD = Method("eagle3", "an EAGLE-3 head", HeadConfig, HeadModel, HeadDrafter)
