from specjax.kernels.chips import TPUS as CHIPS  # noqa: F401
