"""What the one trainer asks of every kind of student."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int
from safetensors.numpy import save

from specjax.api.loading import Setup
from specjax.core.protocols import Drafter, PyTree
from specjax.distill import losses
from specjax.distill.batches import Example, Packed, Row
from specjax.distill.config import Recipe
from specjax.distill.losses import Output, Sums
from specjax.distill.teacher import TeacherPass
from specjax.drafters.registry import drafter_for, network
from specjax.models.checkpoints.configs import read_config
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.network import Network, Weights
from specjax.utils.files import Json

Arrays = dict[str, np.ndarray]
Prediction = tuple[Output, Bool[Array, "*drafts"]]
LATER_STEP_WEIGHT = 0.8  # of each draft against the one before, as later drafts are reached less often


class InitialiserInputs(NamedTuple):
    """What a new student starts from."""

    target: Callable[[str], np.ndarray]  # reads a weight; "output" is the output layer
    examples: Sequence[Example]
    features_of: Callable[[Example], Float[np.ndarray, "T F"]]


class Card(NamedTuple):
    """What the model card says of a kind of draft."""

    title: str
    library: str
    tags: tuple[str, ...] = ()


class Trainable(ABC):
    """Its weights are a flat dict in the shapes of a checkpoint, so that they mean the same on every mesh."""

    card: Card
    layout: dict[str, jax.ShapeDtypeStruct]
    taps: tuple[int, ...] = ()
    steps = 1  # drafts in a row that are trained
    uses_target_output = False  # does its drafter call the target's final norm or output layer?
    tables: tuple[str, ...] = ()  # matrices that Muon leaves to AdamW
    compiler_options: Mapping[str, str | bool] = MappingProxyType({})  # for its step

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self.recipe, self.setup, self.ops = recipe, setup, setup.backend.training
        self.dtype = jnp.dtype(recipe.train.dtype.replace("auto", self.ops.fastest_dtype))  # of its products

    @property
    def step_weights(self) -> Float32[np.ndarray, " K"]:
        return LATER_STEP_WEIGHT ** np.arange(self.steps, dtype=np.float32)

    def completed(self, batch: Packed, rows: Sequence[Row], seeds: Sequence[Sequence[int]]) -> Packed:
        """On the host, with whatever else it needs of the rows. Each has a seed for its random choices."""
        return batch

    def compare(
        self, output: Output, counted: Bool[Array, "*drafts"], teacher: Output, batch: Packed, frozen: Weights
    ) -> tuple[Sums, Output]:
        """The sums for what `predict` gave, and the gradient of their weighted loss."""
        options, weights = self.recipe.train, jnp.asarray(self.step_weights)
        settings = self.token_ids(frozen), options.temperature
        return losses.compare(self.ops, options.loss, output, teacher, counted, weights, *settings)

    @abstractmethod
    def is_trained(self, name: str) -> bool: ...

    @abstractmethod
    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]: ...

    @abstractmethod
    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        """For each draft of a round, its guess at the token after each position, and which of those count."""

    @abstractmethod
    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        """Those of the target that its output layer covers, if not all."""

    @abstractmethod
    def drafter(self, weights: Arrays) -> Drafter:
        """With the weights as they are saved, so that what is measured is what users get."""

    @abstractmethod
    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        """The draft's folder, but for the model card."""


class NetworkStudent(Trainable):
    """A draft that is built of this package's layers, and that `load` knows by its config."""

    def __init__(self, recipe: Recipe, setup: Setup, raw: Json) -> None:
        super().__init__(recipe, setup)
        self.raw, self.config = raw, read_config(raw)
        self.model: Network = network(self.config, self.dtype.name, setup.backend.unpacked, True)
        self.layout = self.model.stored_layout()

    def is_trained(self, name: str) -> bool:
        return self.recipe.train.embeddings or not re.match("embed_|lm_head", name)

    def folded(self, weights: PyTree) -> PyTree:
        """The network's weights, from those that are trained or frozen."""
        return weights

    @abstractmethod
    def published(self, weights: Arrays) -> Arrays:
        """Under the names and in the shapes that other engines read."""

    def source_weights(self) -> StoredWeights:
        return self.setup.stored_weights(self.setup.draft, self.setup.abstract_models()[1])

    def _rounded(self, weights: Arrays) -> Arrays:
        dtype = jnp.dtype(self.recipe.dtype)
        return {
            name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in self.folded(weights).items()
        }

    def loaded(self, weights: Arrays) -> Network:
        """For decoding."""
        model = network(self.config, self.recipe.dtype, self.setup.backend, False)
        model.load_weights(self._rounded(weights).__getitem__)
        return model

    def drafter(self, weights: Arrays) -> Drafter:
        return drafter_for(self.loaded(weights))

    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        tensors = {
            name: np.ascontiguousarray(x) for name, x in self.published(self._rounded(weights)).items()
        }
        return {
            "config.json": json.dumps(self.raw, indent=1) + "\n",
            "model.safetensors": save(tensors, {"format": "pt"}),
        }
