"""What a family must say of its checkpoints, and the ways between their tensors and our weights.

A view of experts works on the last two axes, so that it can be given all of them or one.
A view must take JAX's arrays too, and may only move entries and add constants. Of a matrix, which may be
quantised, it must take each output's weights whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from specjax.models.config import OUTPUT, ModelConfig
from specjax.utils.files import Json

View = Callable[[np.ndarray], np.ndarray]  # from a stored tensor to one of our weights
Arrays = Mapping[str, np.ndarray]


def as_stored(x: np.ndarray) -> np.ndarray:
    return x


def as_llama_names(weights: Arrays) -> dict[str, np.ndarray]:
    return {"model." * (name != OUTPUT) + name: value for name, value in weights.items()}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    describe: Callable[[Json], ModelConfig]  # from config.json, with transformers' defaults filled in
    # Our weights in one stored tensor, by name and in [out, in] order. The tensor's name has no prefix.
    views: Callable[[str, ModelConfig], Mapping[str, View]] = lambda name, config: {name: as_stored}
    # The other way: our weights as transformers expects them.
    published: Callable[[Arrays], dict[str, np.ndarray]] = as_llama_names
    depth_key: str = "num_hidden_layers"
    # Keys that `describe` does not read, with the values that are right for it, or None if any is.
    settings: Mapping[str, tuple[object, ...] | None] = field(default_factory=dict)
    transposed: str = "$^"  # a pattern, for the names of the matrices that are stored [in, out]
    text_type: str | None = None  # of a multimodal family, the model_type of its `text_config`

    def with_multimodal(self, **settings: tuple[object, ...]) -> list["Family"]:
        """This text model, and the multimodal one that holds it."""
        multimodal = replace(
            self,
            model_type=self.model_type.removesuffix("_text"),
            architecture=self.architecture.replace("CausalLM", "ConditionalGeneration"),
            settings={**self.settings, **settings},
            text_type=self.model_type,
        )
        return [self, multimodal]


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
    return {name + ".weight" * name.endswith("experts.down_proj"): as_stored}


def with_fused_experts(weights: Arrays) -> dict[str, np.ndarray]:
    fused = joined(weights, gate_and_up("experts."), "experts.gate_up_proj", lambda x: np.concatenate(x, -2))
    return {name.replace("experts.down_proj.weight", "experts.down_proj"): x for name, x in fused.items()}


def plus_one(x: np.ndarray) -> np.ndarray:
    """Some families store a norm's scale less 1."""
    return x.astype(np.float32) + 1


def with_norms_less_one(weights: Arrays, is_norm: Callable[[str], object]) -> dict[str, np.ndarray]:
    return {name: (x - 1).astype(x.dtype) if is_norm(name) else x for name, x in weights.items()}
