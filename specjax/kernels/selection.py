"""Chooses the backend for a mesh. Pallas is slow to import, so backends that need it are imported late."""

import importlib
import logging
import os
from typing import Any

from jax.sharding import Mesh

from specjax.kernels.cpu import build
from specjax.kernels.cpu.backend import CpuBackend
from specjax.kernels.devices import chip_of, is_planned, platform_of
from specjax.kernels.xla.backend import Backend
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


def choose_backend(mesh: Mesh) -> Backend:
    """Our own kernels where they work, and XLA everywhere else."""
    asked, platform = _setting("SPECJAX_KERNELS", "auto", "xla", "gpu", "tpu"), platform_of(mesh)
    if asked in ("gpu", "tpu") and platform not in ("cpu", asked):
        raise SpecjaxError(
            f"the {asked.upper()} kernels do not run on a {chip_of(mesh).device_kind}; unset SPECJAX_KERNELS"
        )
    if "tpu" in (asked, platform):
        return _for_a_tpu(mesh, asked)
    if platform != "cpu" or asked == "gpu":
        return _for_a_gpu(mesh, asked)
    is_built = asked == "auto" and mesh.size == 1 and build.packing() and build.load()
    return CpuBackend(mesh) if is_built else Backend(mesh)


def start_building(mesh: Mesh) -> bool:
    """Any kernels that this mesh needs, in the background. Says whether that is still going on."""
    is_wanted = mesh.size == 1 and platform_of(mesh) == "cpu" and build.is_wanted()
    return is_wanted and build.in_background().is_alive()


def backend_being_built(mesh: Mesh) -> Backend | None:
    """While the CPU kernels compile, what `choose_backend` will give if they do. It can load weights."""
    is_building = (
        start_building(mesh) and build.thread_count()
    )  # a bad setting is refused before any download
    return CpuBackend(mesh) if is_building and build.packing() else None


def _setting(name: str, *choices: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(name) or choices[0]
    if value not in choices:
        raise SpecjaxError(f"{name} is {value!r}; set it to {', '.join(choices[:-1])} or {choices[-1]}")
    return value


def _uses_kernels(mesh: Mesh, asked: str, need: str | None) -> bool:
    """`need` is what the kernels lack here, if anything."""
    if need and asked != "xla":
        cause = f"kernels do not run on this {chip_of(mesh).device_kind}, as they need {need}"
        if asked != "auto":
            raise SpecjaxError(f"the {cause}; unset SPECJAX_KERNELS")
        log.warning("Our %s; using XLA, which is slower", cause)
    return not need and asked != "xla"


def _for_a_tpu(mesh: Mesh, asked: str) -> Backend:
    from specjax.kernels.tpu.backend import TpuBackend
    from specjax.kernels.tpu.tiles import described

    if not _uses_kernels(mesh, asked, None if described(mesh) else "a TPU from v4 to v7"):
        return TpuBackend(mesh, variant="xla")
    return TpuBackend(mesh, variant=0 if is_planned(mesh) else "best")


def _for_a_gpu(mesh: Mesh, asked: str) -> Backend:
    from specjax.kernels.gpu.graphs import runs_loops_as_graphs

    device, kind = mesh.devices.flat[0], Backend
    if _uses_kernels(mesh, asked, _need_of_gpu_kernels(device)):
        from specjax.kernels.gpu.backend import GpuBackend

        kind = GpuBackend
    options: dict[str, Any] = {"variant": 0} if is_planned(mesh) and kind is not Backend else {}
    if _setting("SPECJAX_CUDA_GRAPHS", "1", "0") == "0":
        return kind(mesh, graphs="none", **options)
    needs_trial = not is_planned(mesh) and device.platform == "gpu" and mesh.size == 1
    return kind(
        mesh, graphs="some" if needs_trial and not runs_loops_as_graphs(kind, device) else "one", **options
    )


def _need_of_gpu_kernels(device: object) -> str | None:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's are like "gfx942"
    if getattr(device, "platform", "") != "cpu" and not (major.isdecimal() and int(major) >= 8):
        return "an NVIDIA card from Ampere on"
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return "Pallas' Triton backend, which jax has before 0.12.2"
    return None
