"""Chooses the backend for a mesh."""

import os

import jax
from jax.sharding import Mesh

from specjax.kernels.cpu import build
from specjax.kernels.cpu.backend import CpuBackend
from specjax.kernels.devices import is_planned, platform_of
from specjax.kernels.protocols import Backend
from specjax.kernels.tpu.backend import TpuBackend
from specjax.kernels.xla.backend import XlaBackend
from specjax.utils.errors import SpecjaxError


def choose_backend(mesh: Mesh) -> Backend:
    """Our own kernels where they work, and XLA everywhere else."""
    asked, platform = os.environ.get("SPECJAX_KERNELS") or "auto", platform_of(mesh)
    if asked not in ("auto", "xla", "gpu"):
        raise SpecjaxError(f"SPECJAX_KERNELS is {asked!r}; set it to auto, xla or gpu")
    device = mesh.devices.flat[0]
    suits_gpu_kernels = platform == "cpu" or _is_ampere_or_later(device)
    if asked == "gpu" and not suits_gpu_kernels:
        raise SpecjaxError(
            f"the GPU kernels do not run on a {device.device_kind}; unset SPECJAX_KERNELS, "
            "or use an NVIDIA card from Ampere on"
        )
    if platform == "tpu":
        return TpuBackend(mesh)
    if platform == "cpu" and asked != "gpu":
        return CpuBackend(mesh) if asked == "auto" and mesh.size == 1 and build.load() else XlaBackend(mesh)

    # Pallas is slow to import.
    from specjax.kernels.gpu import checks
    from specjax.kernels.gpu.backend import GpuBackend

    is_there = not is_planned(mesh)
    kind = GpuBackend if suits_gpu_kernels and asked != "xla" else XlaBackend
    needs_trial = is_there and platform == "gpu" and mesh.size == 1
    one_graph = not needs_trial or checks.runs_loops_as_graphs(kind, device)
    if kind is XlaBackend:
        return XlaBackend(mesh, one_graph=one_graph)
    return GpuBackend(mesh, one_graph=one_graph, checks_kernels=is_there)


def _is_ampere_or_later(device: jax.Device) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's are like "gfx942"
    return major.isdecimal() and int(major) >= 8
