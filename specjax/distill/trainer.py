"""One step of training, for any student, on the mesh and rules of decoding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree
from specjax.distill import losses
from specjax.distill.batches import Packed, Row, StoredFeatures, lay_out
from specjax.distill.muon import muon
from specjax.distill.results import ELSEWHERE
from specjax.distill.students.base import Arrays, Prediction, Trainable
from specjax.distill.teacher import Teacher
from specjax.engine import hosts
from specjax.models.network import Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError


class TrainState(NamedTuple):
    trained: Weights  # float32, whatever the products are computed in
    frozen: Weights
    optimiser: PyTree

    def weights(self) -> Arrays:
        # Copies: on a CPU, a view would keep the next step from reusing the state's memory.
        return {name: hosts.to_host(weight) for name, weight in (self.trained | self.frozen).items()}


class TeacherParams(NamedTuple):
    top: Weights
    body: Weights | None  # None if batches bring their features


class Report(NamedTuple):
    sums: losses.Sums
    loss: Float32[Array, ""]
    gradient_norm: Float32[Array, ""]
    weight_norm: Float32[Array, ""]  # after the step


class Trainer:
    SMALLER = "use fewer train.rows with more train.accumulation, a shorter train.length, or more devices"

    def __init__(self, student: Trainable, teacher: Teacher, steps: int) -> None:
        self.student, self.teacher, self.mesh = student, teacher, student.setup.mesh
        self.steps = steps
        self.options = options = student.recipe.train
        # Rows that the mesh needs beyond those asked for stay empty.
        self._padded_rows = options.rows + -options.rows % self.mesh.shape["data"]
        self._batch_sharding = sharding(self.mesh, (None, "rows"))
        self._step_weights: PyTree = student.step_weights
        warm, peak = round(options.warmup * steps), options.learning_rate
        decay = optax.cosine_decay_schedule(peak, max(steps - warm, 1), alpha=0.05)
        self.schedule = optax.join_schedules(
            [optax.linear_schedule(peak / (warm + 1), peak, warm), decay], [warm]
        )
        self._optimiser = optax.chain(optax.clip_by_global_norm(options.clip), self._rule())

    def _rule(self) -> optax.GradientTransformation:
        def matrices(weights: Weights) -> dict[str, bool]:
            return {name: getattr(weight, "ndim", 0) == 2 for name, weight in weights.items()}

        decay, student = self.options.weight_decay, self.student
        adamw = optax.adamw(self.schedule, b2=0.95, weight_decay=decay, mask=matrices)
        if self.options.optimiser == "adamw":
            return adamw
        rules: PyTree = {True: muon(self.schedule, decay, student.ops, student.dtype), False: adamw}
        return optax.partition(
            rules, lambda x: {k: v and k not in student.tables for k, v in matrices(x).items()}
        )

    @functools.cached_property
    def layout(self) -> TrainState:
        """The state's shapes and shardings. The optimiser's moments lie where their weights do."""
        weights: PyTree = self.student.layout
        trained = {name: abstract for name, abstract in weights.items() if self.student.is_trained(name)}

        def place(path: tuple, abstract: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = trained.get(getattr(path[-1], "key", ""))
            return abstract.update(sharding=weight.sharding if weight else sharding(self.mesh, ()))

        optimiser = jax.tree.map_with_path(place, jax.eval_shape(self._optimiser.init, trained))
        return TrainState(
            trained, {name: weights[name] for name in weights if name not in trained}, optimiser
        )

    def start(self, read: Callable[[str], np.ndarray]) -> TrainState:
        trained, frozen = (
            {
                name: hosts.to_devices(np.array(read(name), x.dtype, order="C"), x.sharding)
                for name, x in part.items()
            }
            for part in self.layout[:2]
        )
        optimiser = jax.jit(self._optimiser.init, out_shardings=_shardings(self.layout.optimiser))(trained)
        return TrainState(trained, frozen, optimiser)

    def batch(self, rows: list[Row], stored: StoredFeatures | None = None, step: int = 0) -> Packed:
        """Each field leads with the accumulation's parts. Rows that lie on other hosts are left empty."""
        size, length = self.options.rows, self.options.length
        parts = [rows[start : start + size] for start in range(0, size * self.options.accumulation, size)]
        own = [[row if index in self._own_rows else [] for index, row in enumerate(part)] for part in parts]
        # Neither the mesh nor the split into parts changes a row's seed. The 2 sets it apart from `Stream`.
        seeds = [(self.student.recipe.seed, 2, step, row) for row in range(len(rows))]
        laid_out = [
            self.student.completed(lay_out(part, self._padded_rows, length, stored), part, seeds[i * size :])
            for i, part in enumerate(own)
        ]
        return jax.tree.map(lambda *fields: np.stack(fields), *laid_out)

    @functools.cached_property
    def _own_rows(self) -> set[int]:
        shards = self._batch_sharding.addressable_devices_indices_map((1, self._padded_rows)).values()
        return {row for index in shards if index for row in range(self._padded_rows)[index[1]]}

    def placed(self, batch: Packed) -> Packed:
        return hosts.to_devices(batch, self._batch_sharding)

    def gradient(
        self, state: TrainState, teacher: TeacherParams, batch: Packed
    ) -> tuple[losses.Sums, Weights]:
        """Of the summed loss over one part."""
        student = self.student
        features = batch.features if teacher.body is None else self.teacher.read(teacher.body, batch)
        assert features is not None
        target = self.teacher.finish(teacher.top, features)

        def predict(trained: Weights) -> Prediction:
            return student.predict(trained | state.frozen, batch, target)

        output, backward, counted = jax.vjp(predict, state.trained, has_aux=True)
        sums, gradient = student.compare(output, counted, target.output, batch, state.frozen)
        return sums, backward(gradient)[0]

    def _step(self, state: TrainState, teacher: TeacherParams, parts: Packed) -> tuple[TrainState, Report]:
        def add(total: PyTree, part: Packed) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, self.gradient(state, teacher, part)), None

        if self.options.accumulation == 1:
            sums, gradient = self.gradient(state, teacher, jax.tree.map(lambda field: field[0], parts))
        else:
            zeros = (
                losses.Sums(*jnp.zeros((4, self.student.steps))),
                jax.tree.map(jnp.zeros_like, state.trained),
            )
            (sums, gradient), _ = jax.lax.scan(add, zeros, parts)
        # Dividing once gives every position the same weight, however the parts are filled.
        count = jnp.maximum(sums.positions @ self._step_weights, 1)
        gradient = jax.tree.map(lambda part: part / count, gradient)
        updates, optimiser = self._optimiser.update(gradient, state.optimiser, state.trained)
        trained: PyTree = optax.apply_updates(state.trained, updates)
        norms = optax.tree.norm(gradient), optax.tree.norm(trained)
        return TrainState(trained, state.frozen, optimiser), Report(
            sums, sums.loss @ self._step_weights / count, *norms
        )

    def trace(self, teacher: TeacherParams, batch: Packed) -> jax.stages.Traced:
        """The step as `(state, teacher, batch) -> (state, report)`. It needs only the arguments' shapes."""
        state, everywhere = _shardings(self.layout), sharding(self.mesh, ())
        inputs = state, _shardings(teacher), self._batch_sharding
        step = jax.jit(self._step, in_shardings=inputs, out_shardings=(state, everywhere), donate_argnums=0)
        return step.trace(self.layout, teacher, batch)

    def compile(self, teacher: TeacherParams, batch: Packed) -> jax.stages.Compiled:
        return self.trace(teacher, batch).lower().compile(dict(self.student.compiler_options) or None)

    def require_room(self, step: jax.stages.Compiled, room: float) -> None:
        """On a CPU, running out would get the process killed without a word."""
        analysis: PyTree = step.memory_analysis()
        if (needed := analysis.argument_size_in_bytes + analysis.temp_size_in_bytes) > room:
            raise SpecjaxError(
                f"a step needs {needed / 2**30:.1f} GiB on each device, which has {room / 2**30:.1f}; "
                f"{self.SMALLER}, {ELSEWHERE}"
            )


def _shardings(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, arrays)
