"""Exact speculative decoding in one compiled JAX loop.

The names in `__all__`, here and in `specjax.study` and `specjax.distill`, are the public interface. The
modules behind them are free to change.

Environment:
    SPECJAX_CACHE: Where kernels, programs, packed weights, costs and the toy models are kept:
        `~/.cache/specjax` by default. It is safe to delete, and what is damaged is made again.
    SPECJAX_WEIGHTS_GB: The most that packed weights take there: 16 by default, and 0 for none.
    SPECJAX_KERNELS: `xla` turns our kernels off. `gpu` or `tpu` interprets that chip's on a CPU.
    SPECJAX_CUDA_GRAPHS: `0` runs the loop with no CUDA graph, as a profiler needs.
    SPECJAX_THREADS: Threads of the CPU kernels. By default, every core that the process may use.
    CXX, SPECJAX_CXXFLAGS: The C++ compiler, and flags in place of `-march=native`.
    JAX_COMPILATION_CACHE_DIR: Keeps compiled programs there instead. Several hosts keep none without it, and
        need a folder that they share.
"""

import os

from specjax.utils import lazy

__all__, __getattr__ = lazy.exports(__name__, __file__)
__dir__ = __all__.copy

# We use transformers for tokenizers and configs, so its advice to install PyTorch would mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
