"""TPU slices for libtpu's compiler, which needs no TPU. Without it, devices that only name the chip."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from specjax.kernels.chips import Chip
from specjax.kernels.devices import NamedDevice
from specjax.utils.errors import SpecjaxError, brief

RESERVED = 2**28  # what the runtime keeps for itself on each device


class Generation(NamedTuple):
    """Of one device, as in JAX's `pallas.tpu.get_tpu_info_for_chip`."""

    kind: str
    gibibytes: int
    bandwidth: float
    axes: int  # of its topologies
    cores: int = 1  # that act as one device
    devices: int = 1  # in a chip


CHIPS = {
    "v4": Generation("TPU v4", 32, 1.23e12, 3, cores=2),
    "v5e": Generation("TPU v5 lite", 16, 0.82e12, 2),
    "v5p": Generation("TPU v5", 95, 2.46e12, 3, cores=2),
    "v6e": Generation("TPU v6 lite", 32, 1.64e12, 2),
    **dict.fromkeys(("v7", "v7x"), Generation("TPU7x", 95, 3.7e12, 3, devices=2)),
}


def planned_devices(name: str, shape: str, must_compile: bool) -> tuple[Chip, list[Any]] | None:
    """None if that is no TPU slice."""
    if name not in CHIPS or not re.fullmatch("x".join([r"[1-9]\d?"] * CHIPS[name].axes), shape):
        return None
    tpu, sizes = CHIPS[name], list(map(int, shape.split("x")))
    chip = Chip(tpu.gibibytes * 2**30, tpu.bandwidth, tpu.gibibytes * 2**30 - RESERVED)
    has_compiler = importlib.util.find_spec("libtpu") is not None
    if must_compile and not has_compiler:
        raise SpecjaxError("the TPU compiler is not installed; run `pip install 'jax[tpu]'` (Linux, x86-64)")
    jax.config.update("jax_platforms", "cpu")
    if not has_compiler:
        count = math.prod(sizes) * tpu.devices
        return chip, [NamedDevice(index, "tpu", tpu.kind, tpu.cores) for index in range(count)]

    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    options: dict[str, object] = {"chips_per_host_bounds": (min(sizes[0], 2), min(sizes[1], 2), 1)}
    if tpu.cores > 1:
        options["chip_config_name"] = "megacore"
    known_as = "tpu7x" if tpu.kind == "TPU7x" else name
    try:
        return chip, topologies.get_topology_desc(f"{known_as}:{shape}", "tpu", **options).devices
    except RuntimeError as error:
        raise SpecjaxError(
            f"libtpu refuses {name}:{shape} ({brief(error)}); give a slice that exists"
        ) from None
