"""A prediction head as the student: the target's own, or one that was exported.

It is trained on its own guesses for several steps, as in FastMTP (Cai et al., 2025).
"""

from collections.abc import Callable

import numpy as np

from specjax.api.loading import Setup
from specjax.distill.batches import Packed
from specjax.distill.config import HeadOptions, Recipe
from specjax.distill.students.base import Arrays, Card, InitialiserInputs, NetworkStudent, Prediction
from specjax.distill.students.eagle import unrolled
from specjax.distill.teacher import TeacherPass
from specjax.drafters.mtp.config import MTP
from specjax.drafters.mtp.network import BORROWED
from specjax.models.families import FAMILIES
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError


class MtpStudent(NetworkStudent):
    card = Card("A prediction head", "speculators", (MTP,))

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        is_reshaped = recipe.layers or recipe.head != HeadOptions(unroll=recipe.head.unroll)
        if is_reshaped or recipe.data.student_share or recipe.train.embeddings:
            raise SpecjaxError(
                "a prediction head keeps its shape, and the target's embeddings; "
                "unset layers, data.student_share, train.embeddings and all head.* but unroll"
            )
        super().__init__(recipe, setup, setup.draft.raw | {"dtype": recipe.dtype})
        self.taps, self.steps = setup.draft_config.taps, recipe.head.unroll

    def is_trained(self, name: str) -> bool:
        return name not in BORROWED

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        return self.source_weights().read

    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        return unrolled(self, weights, batch, teacher)

    def token_ids(self, frozen: Weights) -> None:
        return None

    def published(self, weights: Arrays) -> Arrays:
        own = FAMILIES[self.config.family].published({k: x for k, x in weights.items() if k not in BORROWED})
        return {name.removeprefix("model."): weight for name, weight in own.items()}
