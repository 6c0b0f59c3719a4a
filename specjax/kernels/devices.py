"""What differs between kinds of device, apart from a model's operations."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, Mesh

T = TypeVar("T")


@dataclass(frozen=True)
class NamedDevice:
    """Stands for a chip whose compiler is missing. Programs are lowered for the abstract form of its mesh."""

    id: int
    platform: str
    device_kind: str
    num_cores: int


def chip_of(mesh: Mesh) -> AbstractDevice:
    """Its platform, kind and cores, which is all that an abstract mesh knows of its devices."""
    return mesh.abstract_mesh.abstract_device


def platform_of(mesh: Mesh) -> str:
    return chip_of(mesh).platform


def lowered_for(mesh: Mesh, program: jax.stages.Wrapped, *args: object) -> jax.stages.Lowered:
    """As `program.lower`, which knows no platform for an abstract mesh."""
    if isinstance(mesh, Mesh):
        return program.lower(*args)
    with jax.sharding.use_abstract_mesh(mesh):  # where Pallas looks for the chip
        return program.trace(*args).lower(lowering_platforms=(platform_of(mesh),))


def shares_host_memory(mesh: Mesh) -> bool:
    return platform_of(mesh) == "cpu"


def row_axis(mesh: Mesh, rows: int) -> str | None:
    """The axis that so many rows are spread over, if they divide."""
    return "data" if rows % mesh.shape["data"] == 0 else None


def is_planned(mesh: Mesh) -> bool:
    """Are its devices only a description, for a compiler?"""
    return not isinstance(mesh, Mesh) or mesh.devices.flat[0] not in jax.devices()


def device_grid(shape: Sequence[int], available: Sequence[jax.Device]) -> np.ndarray:
    """The first so many devices. A whole TPU slice is arranged by its wiring."""
    is_wired = available[0].platform == "tpu" and not isinstance(available[0], NamedDevice)
    if is_wired and math.prod(shape) == len(available):
        return mesh_utils.create_device_mesh(shape, available, allow_split_physical_axes=True)
    return np.array(available[: math.prod(shape)]).reshape(shape)


def untraced(work: Callable[[], T]) -> T:
    """On a thread of its own, because this one may be in the midst of tracing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
