"""Chooses the backend for a mesh."""

import os

from jax.sharding import Mesh

from specjax.kernels.cpu import build
from specjax.kernels.cpu.backend import CpuBackend
from specjax.kernels.devices import platform_of
from specjax.kernels.protocols import Backend
from specjax.kernels.tpu.backend import TpuBackend
from specjax.kernels.xla.backend import XlaBackend
from specjax.utils.errors import SpecjaxError


def choose_backend(mesh: Mesh) -> Backend:
    """Our own kernels where they work, and XLA everywhere else."""
    asked, platform = os.environ.get("SPECJAX_KERNELS") or "auto", platform_of(mesh)
    if asked not in ("auto", "xla"):
        raise SpecjaxError(f"SPECJAX_KERNELS is {asked!r}; set it to auto or xla")
    if platform == "tpu":
        return TpuBackend(mesh)
    if asked == "auto" and platform == "cpu" and mesh.size == 1 and build.load():
        return CpuBackend(mesh)
    return XlaBackend(mesh)
