"""Ways between a checkpoint's tensors and our weights that several families share.

A view of experts works on the last two axes, so that it can be given all of them or one.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from specjax.models.config import View

Arrays = Mapping[str, np.ndarray]


def pieces(names: Sequence[str], split: Callable[[np.ndarray], Sequence[np.ndarray]]) -> dict[str, View]:
    """Of a tensor that holds several weights."""
    return {name: lambda x, index=index: split(x)[index] for index, name in enumerate(names)}  # type: ignore[misc]


def joined(
    weights: Arrays, ours: Sequence[str], theirs: str, join: Callable[[list[np.ndarray]], np.ndarray]
) -> dict[str, np.ndarray]:
    """Wherever there are weights whose names end in `ours`, one that ends in `theirs` takes their place."""
    result = dict(weights)
    for stem in [name.removesuffix(ours[0]) for name in weights if name.endswith(ours[0])]:
        result[stem + theirs] = join([result.pop(stem + ending) for ending in ours])
    return result


def gate_and_up(stem: str) -> list[str]:
    return [f"{stem}gate_proj.weight", f"{stem}up_proj.weight"]


def halves(x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, 2, -2)


def expert_views(name: str) -> dict[str, View]:
    """Experts may be stored in one tensor, gate first. Other names stay."""
    if name.endswith("experts.gate_up_proj"):
        return pieces(gate_and_up(name.removesuffix("gate_up_proj")), halves)
    return {name + ".weight" * name.endswith("experts.down_proj"): np.asarray}


def with_fused_experts(weights: Arrays) -> dict[str, np.ndarray]:
    fused = joined(weights, gate_and_up("experts."), "experts.gate_up_proj", lambda x: np.concatenate(x, -2))
    return {name.replace("experts.down_proj.weight", "experts.down_proj"): x for name, x in fused.items()}


def plus_one(x: np.ndarray) -> np.ndarray:
    """Some families store a norm's scale less 1."""
    return x.astype(np.float32) + 1


def with_norms_less_one(weights: Arrays, is_norm: Callable[[str], object]) -> dict[str, np.ndarray]:
    return {name: (x - 1).astype(x.dtype) if is_norm(name) else x for name, x in weights.items()}
