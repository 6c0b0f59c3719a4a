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
RULES = (
    {"rows": "data", "experts": "expert"}
    | dict.fromkeys(("heads", "kv_heads", "sinks", "key_heads", "value_heads", "gates"), "model")
    | dict.fromkeys(("mlp", "expert_mlp", "shared_mlp", "vocabulary", "draft_vocabulary"), "model")
)
MESH_AXES = ("data", "expert", "model")
Sources = dict[str, Int[np.ndarray, " size"]]


def mesh_axis(axis: str | None) -> str | None:
    return RULES.get((axis or "").partition(":")[0])  # see `LayerConfig.axis`


def sharding(mesh: Mesh, axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(x if x in mesh.shape else None for x in map(mesh_axis, axes))))


def make_mesh(request: Mapping[str, int] | Mesh | None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A `data` by `model` mesh, with an `expert` axis between them if that is asked for.

    Another axis that is not asked for has size 1. By default, `model` takes all.
    """
    available = list(devices or jax.devices())
    sizes = request.shape if isinstance(request, Mesh) else request
    sizes = {"model": len(available)} if sizes is None else sizes
    if not isinstance(sizes, Mapping) or not set(sizes) <= set(MESH_AXES):
        raise SpecjaxError(f"mesh is {sizes!r:.80}; give sizes for the axes 'data' and 'model', or 'expert'")
    axes = tuple(axis for axis in MESH_AXES if axis != "expert" or sizes.get(axis, 1) != 1)
    shape = [sizes.get(axis, 1) for axis in axes]
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in shape):
        raise SpecjaxError(f"mesh is {dict(sizes)}; give whole numbers from 1 up")
    name, needed = "mesh " + ",".join(map("{}={}".format, axes, shape)), math.prod(shape)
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
    return Mesh(grid, axes)


def _padded(indices: np.ndarray, multiple: int) -> np.ndarray:
    missing = [(0, -len(indices) % multiple)] + [(0, 0)] * (indices.ndim - 1)
    return np.pad(indices, missing, constant_values=-1)


def _channels(heads: np.ndarray, dim: int) -> np.ndarray:
    heads = heads.reshape(-1, 1)
    return np.where(heads < 0, -1, heads * dim + np.arange(dim)).ravel()


def _grouped(kv_heads: int, heads: int, ways: int) -> tuple[np.ndarray, np.ndarray]:
    """Devices to spare hold copies of a key-value head, and share out the heads of its group."""
    copies = math.ceil(kv_heads / ways) * ways // kv_heads
    groups = _padded(np.arange(heads).reshape(kv_heads, -1).T, copies).T.reshape(kv_heads * copies, -1)
    return _padded(np.arange(kv_heads).repeat(copies), ways), _padded(groups, ways).ravel()


def _layer_sources(config: ModelConfig, ways: int) -> Sources:
    kv_heads, heads = _grouped(config.kv_heads, config.heads, ways)
    return {
        "heads": _channels(heads, config.head_dim),
        "kv_heads": _channels(kv_heads, config.head_dim),
        "sinks": heads,
        "head_dim": np.arange(config.head_dim),
        "mlp": _padded(np.arange(config.mlp), ways),
    }


def axis_sources(
    config: ModelConfig, ways: int, cut: int | None = None, expert_ways: int = 1, is_quantised: bool = False
) -> Sources:
    """For each named axis, the checkpoint's index behind each of ours. -1 is padding, which holds zeros.

    With `cut`, the output layer has only the first so many tokens.
    """
    sources = _layer_sources(config, ways)
    for layer in dict.fromkeys(config.layers):
        sources |= {layer.axis(x): own for x, own in _layer_sources(config.sized_for(layer), ways).items()}
    sizes = {
        "vocabulary": config.vocabulary,
        "hidden": config.hidden,
        "context": config.context if config.learned_positions else 0,
        "per_layer": config.per_layer_input,
        "all_layers": config.per_layer_input * len(config.layers),
        "one": 1,
    }
    if experts := config.experts:
        sources["experts"] = _padded(np.arange(experts.count), expert_ways)
        sizes |= {"routes": experts.count, "expert_mlp": experts.width, "shared_mlp": experts.shared}
    if delta := config.recurrence:
        key_heads, sources["gates"] = _grouped(delta.key_heads, delta.value_heads, ways)
        sources["key_heads"] = _channels(key_heads, delta.key_dim)
        sources["value_heads"] = _channels(sources["gates"], delta.value_dim)
        sizes |= {"value_dim": delta.value_dim, "taps": delta.taps}
    for axis, size in (sizes | config.extra_axes).items():
        sources[axis] = _padded(np.arange(size), ways if axis in RULES else 1)
    if is_quantised and ways > 1:  # so that a shard has whole bytes of codes, and groups of a useful size
        sources |= {axis: _padded(x, 32 * ways) for axis, x in sources.items() if "mlp" in axis}
    if cut:
        sources.setdefault("draft_vocabulary", sources["vocabulary"][: cut + -cut % ways])
    return sources
