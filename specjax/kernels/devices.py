"""What differs between kinds of device, apart from a model's operations."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def shares_host_memory(mesh: Mesh) -> bool:
    return platform_of(mesh) == "cpu"


def row_axis(mesh: Mesh, rows: int) -> str | None:
    """The axis that so many rows are spread over, if they divide."""
    return "data" if rows % mesh.shape["data"] == 0 else None


def is_planned(mesh: Mesh) -> bool:
    """Are its devices only a description, for a compiler?"""
    return mesh.devices.flat[0] not in jax.devices()


def device_grid(shape: Sequence[int], available: Sequence[jax.Device]) -> np.ndarray:
    """The first so many devices. A whole TPU slice is arranged by its wiring."""
    if math.prod(shape) == len(available) and available[0].platform == "tpu":
        return mesh_utils.create_device_mesh(shape, available, allow_split_physical_axes=True)
    return np.array(available[: math.prod(shape)]).reshape(shape)
