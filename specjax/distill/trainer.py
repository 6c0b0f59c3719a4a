"""One step of training, for any student and optax optimiser, on the mesh and rules of decoding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree
from specjax.distill.batches import BatchShape, FeatureReader, PackedBatch, Row, lay_out, side_by_side
from specjax.distill.losses import Sums
from specjax.distill.students.base import Arrays, Prediction, Trainable
from specjax.distill.teacher import Teacher, TeacherParams
from specjax.engine import hosts
from specjax.models.network import Weights
from specjax.models.sharding import sharding


class TrainState(NamedTuple):
    trained: Weights  # float32, whatever the matmuls are computed in
    frozen: Weights
    optimiser: PyTree

    def weights(self) -> Arrays:
        # Copies: on a CPU, a view would keep the next step from reusing the state's memory.
        return {name: hosts.to_host(weight) for name, weight in (self.trained | self.frozen).items()}


class StepMetrics(NamedTuple):
    sums: Sums
    loss: Float32[Array, ""]
    gradient_norm: Float32[Array, ""]
    weight_norm: Float32[Array, ""]  # after the step


class Trainer:
    """It holds no weights: the student's and the target's are arguments of each step."""

    def __init__(
        self, student: Trainable, optimiser: optax.GradientTransformation, shape: BatchShape
    ) -> None:
        self.student, self._optimiser, self.shape, self.mesh = student, optimiser, shape, student.setup.mesh
        self.teacher = Teacher(student.setup, student.taps)
        self._batch_sharding = sharding(self.mesh, (None, "rows"))
        trained: PyTree = {name: x for name, x in student.layout.items() if student.is_trained(name)}
        frozen: PyTree = {name: x for name, x in student.layout.items() if name not in trained}

        def beside_its_weight(path: tuple, moment: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = trained.get(getattr(path[-1], "key", ""))
            is_like = weight and weight.shape == moment.shape
            return moment.update(sharding=weight.sharding if is_like else sharding(self.mesh, ()))

        moments = jax.tree.map_with_path(beside_its_weight, jax.eval_shape(optimiser.init, trained))
        self.layout = TrainState(trained, frozen, moments)  # shapes and shardings

    def start(self, read: Callable[[str], np.ndarray]) -> TrainState:
        def placed(name: str, abstract: PyTree) -> Array:
            return hosts.to_devices(np.array(read(name), abstract.dtype, order="C"), abstract.sharding)

        trained, frozen = ({name: placed(name, x) for name, x in part.items()} for part in self.layout[:2])
        moments = jax.jit(self._optimiser.init, out_shardings=_shardings(self.layout.optimiser))(trained)
        return TrainState(trained, frozen, moments)

    def batch(
        self, rows: Sequence[Row], features_of: FeatureReader | None = None, seed: Sequence[int] = ()
    ) -> PackedBatch:
        """Each field leads with the microbatches. Rows of other hosts, and the mesh's padding, stay empty."""
        (parts, size, length), teacher = self.shape, self.teacher
        padded = range(size + -size % self.mesh.shape["data"])
        shards = self._batch_sharding.addressable_devices_indices_map((1, len(padded))).values()
        own = {row for index in shards if index for row in range(size)[index[1]]}
        numbers = [part * size + row if row in own else len(rows) for part in range(parts) for row in padded]
        rows = [rows[number] if number < len(rows) else [] for number in numbers]
        # Neither the mesh nor the split into microbatches changes a row's seed.
        batch = self.student.completed(lay_out(rows, len(rows), length), [(*seed, x) for x in numbers])
        if features_of:
            shape = len(rows), length, teacher.feature_width
            batch = replace(batch, features=side_by_side(rows, shape, teacher.model.dtype, features_of))
        return jax.tree.map(lambda field: field.reshape(parts, -1, *field.shape[1:]), batch)

    def placed(self, batch: PackedBatch) -> PackedBatch:
        return hosts.to_devices(batch, self._batch_sharding)

    def gradient(self, state: TrainState, teacher: TeacherParams, batch: PackedBatch) -> tuple[Sums, Weights]:
        """Of the summed loss over one microbatch."""
        target = self.teacher(teacher, batch)

        def predict(trained: Weights) -> Prediction:
            return self.student.predict(trained | state.frozen, batch, target)

        logits, backward, counted = jax.vjp(predict, state.trained, has_aux=True)
        sums, gradient = self.student.compare(logits, counted, target.logits, batch, state.frozen)
        return sums, backward(gradient)[0]

    def step(
        self, state: TrainState, teacher: TeacherParams, batch: PackedBatch
    ) -> tuple[TrainState, StepMetrics]:
        def add(total: PyTree, microbatch: PackedBatch) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, self.gradient(state, teacher, microbatch)), None

        if len(batch.tokens) == 1:
            sums, gradient = self.gradient(state, teacher, jax.tree.map(lambda field: field[0], batch))
        else:
            zeros = Sums(*jnp.zeros((4, self.student.depth))), optax.tree.zeros_like(state.trained)
            (sums, gradient), _ = jax.lax.scan(add, zeros, batch)
        # Dividing once gives every position the same weight, however the microbatches are filled.
        count = jnp.maximum(sums.positions @ self.student.depth_weights, 1)
        gradient = jax.tree.map(lambda part: part / count, gradient)
        updates, moments = self._optimiser.update(gradient, state.optimiser, state.trained)
        trained: PyTree = optax.apply_updates(state.trained, updates)
        loss = sums.loss @ self.student.depth_weights / count
        metrics = StepMetrics(sums, loss, optax.tree.norm(gradient), optax.tree.norm(trained))
        return TrainState(trained, state.frozen, moments), metrics

    def trace(self, teacher: TeacherParams, batch: PackedBatch) -> jax.stages.Traced:
        """`step` on the mesh, reusing the state's memory. It needs only the arguments' shapes."""
        state, everywhere = _shardings(self.layout), sharding(self.mesh, ())
        inputs = state, _shardings(teacher), self._batch_sharding
        step = jax.jit(self.step, in_shardings=inputs, out_shardings=(state, everywhere), donate_argnums=0)
        return step.trace(self.layout, teacher, batch)

    def compile(self, teacher: TeacherParams, batch: PackedBatch) -> jax.stages.Compiled:
        return self.trace(teacher, batch).lower().compile(dict(self.student.compiler_options) or None)


def _shardings(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, arrays)
