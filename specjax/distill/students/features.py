"""What the students that read the target's features share."""

import zlib
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.api.loading import Setup
from specjax.core.protocols import PyTree
from specjax.distill.batches import Example
from specjax.distill.config import Recipe
from specjax.distill.students.base import Arrays, InitialiserInputs, NetworkStudent
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.network import Weights
from specjax.utils.files import Json

SCALE = "fc.scale"
SCALE_EXAMPLES = 16


class FeatureStudent(NetworkStudent):
    """`fc` is trained on features that `SCALE` has brought to one size, and is exported with it folded in.

    Its output layer may cover only some tokens.
    """

    def __init__(self, recipe: Recipe, setup: Setup, raw: Json) -> None:
        super().__init__(recipe, setup, raw | {"dtype": recipe.dtype})
        self.layout[SCALE] = self.layout["norm.weight"].update(shape=self.layout["fc.weight"].shape[1:])

    def is_trained(self, name: str) -> bool:
        # Other engines may give a draft the target's embedding in place of its own.
        return name not in (SCALE, "d2t", EMBEDDING) and super().is_trained(name)

    def folded(self, weights: PyTree) -> PyTree:
        others = {name: weight for name, weight in weights.items() if name != SCALE}
        return others | {"fc.weight": weights["fc.weight"] * weights[SCALE]}

    def _as_stored(self) -> Callable[[str], np.ndarray]:
        stored = self.source_weights()
        return lambda name: np.ones(self.layout[SCALE].shape) if name == SCALE else stored.read(name)

    def _from_target(self, inputs: InitialiserInputs) -> dict[str, Callable[[], np.ndarray]]:
        """Makers of the weights that a new draft takes from the target and its answers."""
        ids = _commonest(inputs.examples, self.config.vocabulary, self.layout[OUTPUT].shape[0])
        scale = _inverse_sizes(inputs)[: self.layout[SCALE].shape[0]]
        return {
            "d2t": lambda: ids - np.arange(len(ids)),
            OUTPUT: lambda: inputs.target("output")[ids],
            EMBEDDING: lambda: inputs.target(EMBEDDING),
            "norm.weight": lambda: inputs.target("norm.weight"),
            SCALE: lambda: scale,
        }

    def _random(self, name: str) -> Float[np.ndarray, "O K"]:
        """A matrix that keeps the size of its input."""
        shape = self.layout[name].shape
        random = np.random.default_rng([self.recipe.seed, zlib.crc32(name.encode())])
        return random.standard_normal(shape, np.float32) / shape[1] ** 0.5

    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        return frozen["d2t"] + jnp.arange(len(frozen["d2t"])) if "d2t" in frozen else None

    def published(self, weights: Arrays) -> Arrays:
        if "d2t" not in weights:
            return weights
        offsets = weights["d2t"].astype(np.int64)
        covered = np.isin(np.arange(self.config.vocabulary), offsets + np.arange(len(offsets)))
        return weights | {"d2t": offsets, "t2d": covered}


def _commonest(examples: Sequence[Example], vocabulary: int, count: int) -> Int[np.ndarray, " count"]:
    """In rising order. Among unseen tokens low ids win, as tokenizers number the common ones first."""
    seen = np.zeros(vocabulary)
    for example in examples:
        np.add.at(seen, example.tokens[example.prompt_length :], 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count])


def _inverse_sizes(inputs: InitialiserInputs) -> Float[np.ndarray, " F"]:
    # A text's first token has outsize features.
    sample = [inputs.features_of(example)[1:] for example in inputs.examples[:SCALE_EXAMPLES]]
    features = np.concatenate(sample).astype(np.float32)
    squares = (features**2).sum(0) / max(len(features), 1)
    return 1 / np.sqrt(squares + 1e-3 * squares.mean() + 1e-12)
