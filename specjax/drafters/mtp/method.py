"""How a prediction head is recognised and put together. It drafts just as an EAGLE-3 head does."""

from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.method import Method
from specjax.drafters.mtp.config import MTP, MtpConfig, is_mtp, parse_mtp
from specjax.drafters.mtp.network import MtpModel

METHOD = Method(
    MTP,
    "a prediction head",
    is_mtp,
    parse_mtp,
    MtpConfig,
    MtpModel,
    HeadDrafter,  # type: ignore[arg-type]
    MtpConfig.fitted_to,
    may_be_cut=True,
)
