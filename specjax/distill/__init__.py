"""Trains a draft for a target, and measures the gain in the decoding loop."""

from specjax.utils import lazy

__all__, __getattr__ = lazy.exports(__name__, __file__)
__dir__ = __all__.copy
