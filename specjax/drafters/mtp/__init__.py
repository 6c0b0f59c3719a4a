"""Qwen3.5's head for multi-token prediction. It drafts just as an EAGLE-3 head does."""

from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.method import Method
from specjax.drafters.mtp.checkpoint import MtpConfig
from specjax.drafters.mtp.network import MtpModel

METHOD = Method("mtp", "a prediction head", MtpConfig, MtpModel, HeadDrafter, may_be_cut=True)
