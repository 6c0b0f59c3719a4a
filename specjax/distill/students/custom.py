"""Fits a user's `Student` to the trainer."""

import json
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array
from safetensors.numpy import save

from specjax.api.loading import Setup
from specjax.api.parts import checked_taps
from specjax.core.loop import Loop
from specjax.core.protocols import Drafter, PyTree
from specjax.core.verifiers import VERIFIERS
from specjax.distill.batches import Example, PackedBatch
from specjax.distill.config import DistillConfig
from specjax.distill.losses import FactoredLogits
from specjax.distill.students import protocol
from specjax.distill.students.base import Arrays, CardHeader, Prediction, Trainable, WeightReader
from specjax.distill.students.protocol import Student, TrainingBatch
from specjax.distill.teacher import Teacher, TeacherPass
from specjax.engine.identity import explained_faults
from specjax.engine.programs import Runtime
from specjax.engine.runner import ModelRunner
from specjax.models.network import Weights
from specjax.models.sharding import sharding
from specjax.runs.parts import describe
from specjax.utils.errors import SpecjaxError


class CustomStudent(Trainable):
    """Every device holds all of its weights. They are trained and saved in float32."""

    card = CardHeader("A draft", "specjax")
    uses_target_output = True

    def __init__(self, options: DistillConfig, setup: Setup, student: Student) -> None:
        options.require_keys_for("your own")
        super().__init__(options, setup)
        target = setup.target.config
        self._sizes, count = (Teacher(setup, ()).hidden, target.vocabulary), len(target.layers) + 1
        self.taps = tuple(tap % count for tap in checked_taps(student.taps, setup.target))
        self._student = student
        with explained_faults():
            self._shapes = protocol.abstract_params(self._student, *self._sizes)
        everywhere = sharding(setup.mesh, ())
        self._shapes = jax.tree.map(lambda abstract: abstract.update(sharding=everywhere), self._shapes)
        self.layout = {
            name: x.update(dtype=jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
            for name, x in protocol.flattened(self._shapes).items()
        }
        if not isinstance(self._shapes, Mapping) or not any(map(self.is_trained, self.layout)):
            raise SpecjaxError("`init_params` gave no dict of floating-point arrays; make it return one")
        if student.params is not None and (misfit := protocol.misfit(student.params, self._shapes)):
            remedy = "load weights that were trained for this target, or set `params` to None to start afresh"
            raise SpecjaxError(f"the student's `params` has {misfit}; {remedy}")
        self.depth, self.vocabulary = self._checked_sizes()
        self._check_drafting()

    def _check_drafting(self) -> None:
        """On shapes alone, as a fault would otherwise show only after all the data is generated."""
        backend = self.setup.backend.unpacked
        target = self.setup.abstract_models(backend)[0]
        drafter = protocol.changed(self._student, params=self._shapes, taps=self.taps)
        loop = Loop(target, drafter, VERIFIERS["coupled"], self.options.eval.gamma)
        ModelRunner(loop, Runtime(backend), self.setup.target.config.context)  # which traces it

    def _checked_sizes(self) -> tuple[int, int]:
        """How many drafts it predicts, and over how many tokens."""
        (hidden, vocabulary), shape = self._sizes, (2, self.options.train.length)

        def predict(params: PyTree) -> Array:
            ids, features = jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, hidden * len(self.taps)))
            return self._student.predict(
                params, TrainingBatch(ids, ids, features, lambda x: x * jnp.ones(hidden))
            )

        with explained_faults():
            matrix = jax.eval_shape(self._student.output_layer, self._shapes)
        sizes: tuple[int, ...] = (vocabulary, hidden) if matrix is None else getattr(matrix, "shape", ())
        if len(sizes) != 2 or not 0 < sizes[0] <= vocabulary:
            raise SpecjaxError(
                f"`output_layer` gave the shape {sizes}; make it [up to {vocabulary} tokens, width]"
            )
        with explained_faults():
            found: tuple[int, ...] = getattr(jax.eval_shape(predict, self._shapes), "shape", ())
        if len(found) != 4 or not found[2] or (*found[:2], found[3]) != (*shape, sizes[1]):
            raise SpecjaxError(
                f"`predict` gave the shape {found} for tokens of shape {shape}; "
                f"make it [{shape[0]}, {shape[1]}, drafts, {sizes[1]}]"
            )
        return found[2], sizes[0]

    def is_trained(self, name: str) -> bool:
        return self.layout[name].dtype == jnp.float32

    def initial(self, teacher: Teacher, examples: Sequence[Example] = ()) -> WeightReader:
        if (params := self._student.params) is None:
            params = self._student.init_params(jax.random.key(self.options.seed), *self._sizes)
        return protocol.flattened(jax.device_get(params)).__getitem__

    def predict(self, weights: Weights, batch: PackedBatch, teacher: TeacherPass) -> Prediction:
        params = protocol.nested(self._shapes, weights)
        features = jnp.where(batch.positions[..., None] > 0, jnp.roll(teacher.features, 1, 1), 0)
        given = TrainingBatch(batch.tokens, batch.positions, features, teacher.final_norm)
        guesses, matrix = self._student.predict(params, given), self._student.output_layer(params)
        hidden = jnp.stack([jnp.roll(guesses[:, :, k], k, 1) for k in range(self.depth)], 2).astype(
            jnp.float32
        )
        counted = batch.counted(self.depth, needs_features=bool(self.taps))
        if matrix is None:
            return FactoredLogits(hidden, teacher.logits.matrix, teacher.logits.finish), counted
        return FactoredLogits(hidden, matrix.astype(self.dtype)), counted

    def drafter(self, weights: Arrays) -> Drafter:
        return protocol.with_weights(self._student, self.taps, self._shapes, weights)

    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        config: PyTree = {"student": describe(self._student), "taps": self.taps}
        config |= dict(zip(("hidden", "vocabulary"), self._sizes, strict=True))
        text = json.dumps(protocol.FORMAT | config, indent=1) + "\n"
        return {protocol.CONFIG: text, protocol.WEIGHTS: save(weights)}
