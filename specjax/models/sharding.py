"""Which axis of which array goes over which axis of the mesh, and the padding that makes it divide."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from specjax.kernels.devices import device_grid
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError

# The whole of the parallelism. Axes that are not named here are replicated.
RULES = {"rows": "data"} | dict.fromkeys(
    ("heads", "kv_heads", "mlp", "vocabulary", "draft_vocabulary"), "model"
)
MESH_AXES = ("data", "model")


def sharding(mesh: Mesh, axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(RULES.get(axis or "") for axis in axes)))


def make_mesh(request: Mapping[str, int] | Mesh | None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A `data` by `model` mesh. An axis that is not asked for has size 1. By default, `model` takes all."""
    available = list(devices or jax.devices())
    sizes = request.shape if isinstance(request, Mesh) else request
    sizes = {"model": len(available)} if sizes is None else sizes
    if not isinstance(sizes, Mapping) or not set(sizes) <= set(MESH_AXES):
        raise SpecjaxError(f"mesh is {sizes!r:.80}; give sizes for the axes 'data' and 'model'")
    shape = [sizes.get(axis, 1) for axis in MESH_AXES]
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in shape):
        raise SpecjaxError(f"mesh is {dict(sizes)}; give whole numbers from 1 up")
    name, needed = f"mesh data={shape[0]},model={shape[1]}", math.prod(shape)
    if needed > len(available):
        raise SpecjaxError(
            f"{name} needs {needed} devices and there are {len(available)}; "
            f"data=1,model={len(available)} or anything smaller would work"
        )
    if isinstance(request, Mesh):
        grid = request.devices.transpose(np.argsort(request.axis_names)).reshape(shape)
    else:
        grid = device_grid(shape, available)
    if devices is None and len({device.process_index for device in grid.flat}) < jax.process_count():
        raise SpecjaxError(
            f"{name} leaves a process with no device; use all {len(available)}, or fewer processes"
        )
    return Mesh(grid, MESH_AXES)


def axis_sources(
    config: ModelConfig, ways: int, cut: int | None = None
) -> dict[str, Int[np.ndarray, " size"]]:
    """For each named axis, the checkpoint's index behind each of ours. -1 is padding, which holds zeros.

    With `cut`, the output layer has only the first so many tokens.
    """

    def padded(indices: np.ndarray, multiple: int) -> np.ndarray:
        missing = [(0, -len(indices) % multiple)] + [(0, 0)] * (indices.ndim - 1)
        return np.pad(indices, missing, constant_values=-1)

    def per_dimension(heads: np.ndarray) -> np.ndarray:
        heads = heads.reshape(-1, 1)
        return np.where(heads < 0, -1, heads * config.head_dim + np.arange(config.head_dim)).ravel()

    # Devices to spare hold copies of a key-value head, and share out its query heads.
    per_device = math.ceil(config.kv_heads / ways)
    copies = per_device * ways // config.kv_heads
    groups = np.arange(config.heads).reshape(config.kv_heads, -1)
    queries = padded(groups.T, copies).T.reshape(config.kv_heads * copies, -1)
    sources = {
        "heads": per_dimension(padded(queries, ways)),
        "kv_heads": per_dimension(padded(np.arange(config.kv_heads).repeat(copies), ways)),
        "mlp": padded(np.arange(config.mlp), ways),
        "vocabulary": padded(np.arange(config.vocabulary), ways),
        "hidden": np.arange(config.hidden),
        "head_dim": np.arange(config.head_dim),
        "context": np.arange(config.context if config.learned_positions else 0),
    }
    if cut:
        sources["draft_vocabulary"] = sources["vocabulary"][: cut + -cut % ways]
    extra = config.extra_axes.items()
    return sources | {axis: padded(np.arange(size), ways if axis in RULES else 1) for axis, size in extra}
