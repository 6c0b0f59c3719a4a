"""Exact speculative decoding in one compiled JAX loop.

The names in `__all__`, here and in `specjax.study` and `specjax.distill`, are the public interface. The
modules behind them are free to change.
"""

import os

from specjax.utils import lazy

__all__, __getattr__ = lazy.exports(__name__, __file__)
__dir__ = __all__.copy

# We use transformers for tokenizers and configs, so its advice to install PyTorch would mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
