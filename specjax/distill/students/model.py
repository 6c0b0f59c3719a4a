"""A language model as the student, whole or cut down."""

import re
from collections.abc import Sequence

from specjax.api.loading import Setup
from specjax.distill.batches import Example, PackedBatch
from specjax.distill.config import DistillConfig
from specjax.distill.losses import FactoredLogits
from specjax.distill.students.base import (
    Arrays,
    CardHeader,
    NetworkStudent,
    Prediction,
    WeightReader,
    source_weights,
)
from specjax.distill.teacher import Teacher, TeacherPass
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.families import FAMILIES, with_layers
from specjax.models.model import has_output
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError


class ModelStudent(NetworkStudent):
    card = CardHeader("A draft model", "transformers")

    def __init__(self, options: DistillConfig, setup: Setup) -> None:
        options.require_keys_for("a model", "layers", "data.student_share", "train.embeddings")
        draft, count = setup.draft, len(setup.draft.config.layers)
        if options.layers and max(options.layers) >= count:
            raise SpecjaxError(f"layers has {max(options.layers)}; give layers from 0 to {count - 1}")
        raw = with_layers(draft.raw, options.layers or ())
        may_untie = draft.config.tied and isinstance(draft, Checkpoint)  # a plan has shapes alone
        if may_untie and has_output(source_weights(setup)):
            raw["tie_word_embeddings"] = False
        super().__init__(options, setup, raw | {"torch_dtype": options.dtype})

    def initial(self, teacher: Teacher, examples: Sequence[Example] = ()) -> WeightReader:
        read, kept = source_weights(self.setup), self.options.layers or range(len(self.config.layers))
        return lambda name: read(re.sub(r"(?<=^layers\.)\d+", lambda i: str(kept[int(i[0])]), name))

    def predict(self, weights: Weights, batch: PackedBatch, teacher: TeacherPass) -> Prediction:
        sequences = [self.ops.sequences(batch.positions, self.dtype)] * len(self.config.layers)
        hidden, *_ = self.module(weights)(self.ops, sequences, batch.span, remat=self.options.train.remat)
        matrix = self.model.module(weights).output_layer.matrix.weight[: self.vocabulary].astype(self.dtype)
        finish = self.model.module({}).finished_logits
        return FactoredLogits(hidden[:, :, None], matrix, finish), batch.trained[..., None]

    def published(self, weights: Arrays) -> Arrays:
        return FAMILIES[self.config.family].published(weights)

    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        return {**self.setup.draft.companion_files(), **super().files(weights)}
