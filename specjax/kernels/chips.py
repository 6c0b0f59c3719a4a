"""What is known of chips without having one."""

from typing import NamedTuple


class Chip(NamedTuple):
    memory: float  # bytes
    bandwidth: float  # bytes a second, nominal
    usable_memory: float  # what the runtime lets programs have


class Tpu(NamedTuple):
    """One device, as in JAX's `pallas.tpu.get_tpu_info_for_chip`."""

    version: str  # its name in Pallas' `ChipVersion`
    kind: str  # its `device_kind`. Some runtimes say "TPU v5e" or the like instead
    gibibytes: int
    bandwidth: float
    axes: int  # of its topologies
    cores: int = 1  # that act as one device
    devices: int = 1  # in a chip


TPUS = {
    "v4": Tpu("TPU_V4", "TPU v4", 32, 1.23e12, 3, cores=2),
    "v5e": Tpu("TPU_V5E", "TPU v5 lite", 16, 0.82e12, 2),
    "v5p": Tpu("TPU_V5P", "TPU v5", 95, 2.46e12, 3, cores=2),
    "v6e": Tpu("TPU_V6E", "TPU v6 lite", 32, 1.64e12, 2),
    **dict.fromkeys(("v7", "v7x"), Tpu("TPU_7X", "TPU7x", 95, 3.7e12, 3, devices=2)),
}


class Gpu(NamedTuple):
    """An NVIDIA card, in its SXM form."""

    kind: str
    major: int  # of its compute capability
    mebibytes: int
    bandwidth: float
    multiprocessors: int
    lanes: int  # float32 units in each
    gigahertz: float
    shared_kib: int  # in each multiprocessor
    l2_mib: int

    def target_config(self) -> str:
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
            "shared_memory_per_block_optin": (self.shared_kib - 1) * 2**10,
            "shared_memory_per_core": self.shared_kib * 2**10,
            "core_count": self.multiprocessors,
            "fpus_per_core": self.lanes,
            "clock_rate_ghz": self.gigahertz,
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.l2_mib * 2**20,
            "device_memory_size": self.mebibytes * 2**20,
            "cuda_compute_capability": f"{{ major: {self.major} }}",
            # Without these, XLA keeps loops and branches out of CUDA graphs.
            "driver_version": '"12.9.0"',
            "runtime_version": '"12.9.0"',
        }
        return (
            f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in facts.items())} }} "
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
        )


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 81_050, 2.039e12, 108, 64, 1.41, 164, 40),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 80_995, 3.352e12, 132, 128, 1.98, 228, 50),
    "h200": Gpu("NVIDIA H200", 9, 143_150, 4.8e12, 132, 128, 1.98, 228, 50),
}
