"""What each device must hold, and what to do when it cannot."""

import contextlib
import math
import resource
from collections.abc import Iterator, Sequence

import jax
from jax.sharding import Mesh

from specjax.core.protocols import PyTree
from specjax.kernels.devices import shares_host_memory
from specjax.models.config import EMBEDDING
from specjax.models.network import Network
from specjax.utils import machine
from specjax.utils.errors import OutOfMemoryError, brief

_HEADROOM = 0.85  # the share of a device that is planned for; what is not counted needs the rest


def bytes_per_device(arrays: PyTree) -> int:
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(arrays)}.values()  # a draft may share the target's
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def bytes_read_by_a_pass(model: Network, tokens: float = 1) -> int:
    """Weights, on each device: no table that is only looked up in, and the experts that `tokens` may wake."""
    read = {
        name: weight
        for name, weight in model.params.items()
        if not name.startswith("embed_") or (name == EMBEDDING and model.config.tied)
    }
    experts = model.config.experts
    asleep = 1 - experts.expected(tokens) / experts.count if experts else 0
    in_experts = bytes_per_device([weight for name, weight in read.items() if ".experts." in name])
    return bytes_per_device(read) - round(asleep * in_experts)


def room_on_each_device(mesh: Mesh) -> float:
    """In bytes. A process's CPU devices share the machine's memory."""
    devices = mesh.local_devices
    if shares_host_memory(mesh):
        is_alone = jax.process_count() == 1  # hosts must agree, and their free memory differs
        return (machine.room_bytes() if is_alone else machine.memory_bytes()) / len(devices)
    return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)


def peak_bytes(mesh: Mesh) -> int:
    """The most that any device has held so far. On a CPU, the most that the process has."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in mesh.local_devices]
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def require_room(models: Sequence[Network], mesh: Mesh, room: float) -> None:
    split, whole = (bytes_per_device([m.params for m in models if m.split == kind]) for kind in (True, False))
    if split + whole <= room:
        return
    remedies = ["bfloat16"] if models[0].dtype == "float32" else []
    if shares_host_memory(mesh):  # more devices of one machine bring no more memory
        remedies.append("a machine with more memory")
    else:
        ways, must_split_draft = mesh.shape["model"], whole > room / 4
        spread, kept = (split * ways + whole, 0) if must_split_draft else (split * ways, whole)
        enough = 2 ** math.ceil(math.log2(spread / (room * _HEADROOM - kept)))
        remedies.append(f"a mesh with model={enough}" + " and a sharded draft" * must_split_draft)
    raise OutOfMemoryError(
        f"the weights need {(split + whole) / 2**30:.1f} GiB on each device, which has {room / 2**30:.1f}; "
        f"use {', '.join(remedies)}, or a smaller model"
    )


def has_room(held: PyTree, mesh: Mesh) -> bool:
    """With some to spare, for what is only worth doing if it cannot fail."""
    return bytes_per_device(held) <= room_on_each_device(mesh) * _HEADROOM


def require_room_for_caches(held: PyTree, mesh: Mesh, rows: int, capacity: int) -> None:
    """On a CPU, running out would get the process killed without a word."""
    needed, room = bytes_per_device(held), room_on_each_device(mesh)
    if needed > room:
        raise OutOfMemoryError(
            f"weights and {rows} cache(s) of {capacity:,} tokens need {needed / 2**30:.1f} GiB on each "
            f"device, which has {room / 2**30:.1f}; use a smaller batch, shorter texts or more devices"
        )


@contextlib.contextmanager
def explained_exhaustion(
    remedy: str = "use a smaller batch, shorter texts or more devices",
) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and not isinstance(error, MemoryError):
            raise
        raise OutOfMemoryError(f"a device ran out of memory ({brief(error)}); {remedy}") from None
