"""Does speculation help here, by how much, and is the output still the target's?"""

from specjax.utils import lazy

__all__, __getattr__ = lazy.exports(__name__, __file__)
__dir__ = __all__.copy
