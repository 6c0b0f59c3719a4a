"""A language model as the student, whole or cut down."""

import re
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.api.loading import Setup
from specjax.distill.batches import Packed
from specjax.distill.config import NEW_HEAD, HeadOptions, Recipe
from specjax.distill.losses import Output
from specjax.distill.students.base import Arrays, Card, InitialiserInputs, NetworkStudent, Prediction
from specjax.distill.teacher import TeacherPass
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.families import FAMILIES, with_layers
from specjax.models.model import has_output
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError


class ModelStudent(NetworkStudent):
    card = Card("A draft model", "transformers")

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        draft, count = setup.draft, len(setup.draft.config.layers)
        if recipe.head != HeadOptions():
            raise SpecjaxError(
                f"the head.* keys are set, but the student is a model; set student to {NEW_HEAD}"
            )
        if recipe.layers and max(recipe.layers) >= count:
            raise SpecjaxError(f"layers has {max(recipe.layers)}; give layers from 0 to {count - 1}")
        raw = with_layers(draft.raw, recipe.layers or ())
        may_untie = draft.config.tied and isinstance(draft, Checkpoint)  # a plan has shapes alone
        if may_untie and has_output(setup.stored_weights(draft, setup.abstract_models()[1]).read):
            raw["tie_word_embeddings"] = False
        super().__init__(recipe, setup, raw | dict.fromkeys(("dtype", "torch_dtype"), recipe.dtype))
        self._shared = min(self.config.vocabulary, setup.target.config.vocabulary)
        self._finish = self.model.module({}).finished_logits

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        stored, kept = self.source_weights(), self.recipe.layers or range(len(self.config.layers))
        return lambda name: stored.read(re.sub(r"(?<=^layers\.)\d+", lambda i: str(kept[int(i[0])]), name))

    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        texts = [self.ops.texts(batch.positions, self.dtype)] * len(self.config.layers)
        module = self.model.module(self.model.padded(weights))
        hidden, *_ = module(self.ops, texts, batch.span, remat=self.recipe.train.remat)
        matrix = self.model.module(weights).output_layer.matrix.weight[: self._shared]
        return Output(hidden[None], matrix.astype(self.dtype), self._finish), batch.trained[None]

    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        return jnp.arange(self._shared) if self._shared < self.setup.target.config.vocabulary else None

    def published(self, weights: Arrays) -> Arrays:
        return FAMILIES[self.config.family].published(weights)

    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        return {**self.setup.draft.companion_files(), **super().files(weights)}
