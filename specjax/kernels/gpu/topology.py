"""NVIDIA cards for XLA's GPU compiler, which needs no GPU and no driver."""

import importlib.util
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from specjax.kernels.chips import Chip
from specjax.utils.errors import SpecjaxError, brief


class Card(NamedTuple):
    """The SXM form of each."""

    kind: str
    major: int  # of its compute capability
    mebibytes: int
    bandwidth: float
    multiprocessors: int
    lanes: int  # float32 units in each
    gigahertz: float
    shared_kib: int  # in each multiprocessor
    l2_mib: int


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 8, 81_050, 2.039e12, 108, 64, 1.41, 164, 40),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 80_995, 3.352e12, 132, 128, 1.98, 228, 50),
    "h200": Card("NVIDIA H200", 9, 143_150, 4.8e12, 132, 128, 1.98, 228, 50),
}
IN_A_HOST, MOST = 8, 1024
JAX_SHARE = 0.75  # of a card's memory, unless XLA_CLIENT_MEM_FRACTION says otherwise


def _description(card: Card) -> str:
    """An `xla.GpuTargetConfigProto`, as text."""
    facts = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 2**10,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "core_count": card.multiprocessors,
        "fpus_per_core": card.lanes,
        "clock_rate_ghz": card.gigahertz,
        "memory_bandwidth": int(card.bandwidth),
        "l2_cache_size": card.l2_mib * 2**20,
        "device_memory_size": card.mebibytes * 2**20,
        "cuda_compute_capability": f"{{ major: {card.major} }}",
        # Without these, XLA keeps loops and branches out of CUDA graphs.
        "driver_version": '"12.9.0"',
        "runtime_version": '"12.9.0"',
    }
    return (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in facts.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{card.kind}" '
        "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
    )


def _share_of_memory() -> float:
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            if not re.fullmatch(r"\d*\.?\d+", text):
                raise SpecjaxError(f"{name} is {text!r}; set it to a share such as 0.9")
            return float(text)
    return JAX_SHARE


def planned_devices(name: str, count: str) -> tuple[Chip, list[jax.Device]] | None:
    """None if that is no number of known cards."""
    if name not in CARDS or not re.fullmatch(r"[1-9]\d{0,8}", count):
        return None
    if int(count) > MOST or (int(count) > IN_A_HOST and int(count) % IN_A_HOST):
        raise SpecjaxError(
            f"{count} cards are not whole hosts; give up to 8, or a multiple of 8 up to {MOST:,}"
        )
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        wheels = " ".join(f"jax-cuda12-{part}=={jax.__version__}" for part in ("plugin", "pjrt"))
        command = f"pip install --no-deps {wheels} nvidia-cuda-nvcc-cu12"
        raise SpecjaxError(f"the GPU compiler is not installed; run `{command}` (Linux)")
    share = _share_of_memory()
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # which finds the plugin

    card, hosts = CARDS[name], -(-int(count) // IN_A_HOST)
    options = {"target_config": _description(card), "topology": f"{hosts}x1x{int(count) // hosts}"}
    try:
        devices = topologies.get_topology_desc(platform="cuda", **options).devices
    except (RuntimeError, NotImplementedError) as error:
        remedy = f"install the plugin of jax {jax.__version__}"
        raise SpecjaxError(f"the GPU compiler cannot be used ({brief(error)}); {remedy}") from None
    memory = card.mebibytes * 2**20
    return Chip(memory, card.bandwidth, memory * share), devices
