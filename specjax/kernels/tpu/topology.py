"""TPU slices for libtpu's compiler, which needs no TPU."""

import importlib.util
import os
import re

import jax
from jax.experimental import topologies

from specjax.kernels.chips import Chip
from specjax.utils.errors import SpecjaxError, brief

RESERVED = 2**28  # what the runtime keeps for itself on each chip
# GiB and bytes a second, as in JAX's `pallas.tpu.get_tpu_info_for_chip`, and the axes of its topologies.
CHIPS = {"v4": (32, 1.23e12, 3), "v5e": (16, 0.82e12, 2), "v5p": (95, 2.46e12, 3), "v6e": (32, 1.64e12, 2)}


def planned_devices(name: str, shape: str) -> tuple[Chip, list[jax.Device]] | None:
    """None if that is no TPU slice."""
    if name not in CHIPS or not re.fullmatch("x".join([r"[1-9]\d?"] * CHIPS[name][2]), shape):
        return None
    if not importlib.util.find_spec("libtpu"):
        raise SpecjaxError("the TPU compiler is not installed; run `pip install 'jax[tpu]'` (Linux, x86-64)")
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax.config.update("jax_platforms", "cpu")

    (gib, bandwidth, axes), sizes = CHIPS[name], list(map(int, shape.split("x")))
    options: dict[str, object] = {"chips_per_host_bounds": (min(sizes[0], 2), min(sizes[1], 2), 1)}
    if axes == 3:
        options["chip_config_name"] = "megacore"  # their two cores act as one device
    try:
        devices = topologies.get_topology_desc(f"{name}:{shape}", "tpu", **options).devices
    except RuntimeError as error:
        raise SpecjaxError(
            f"libtpu refuses {name}:{shape} ({brief(error)}); give a slice that exists"
        ) from None
    return Chip(gib * 2**30, bandwidth, gib * 2**30 - RESERVED), devices
