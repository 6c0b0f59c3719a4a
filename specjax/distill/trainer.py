"""Steps of training, for any student and optax optimiser, on the mesh and rules of decoding."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float32

from specjax.api.decoder import Decoder
from specjax.core.protocols import PyTree
from specjax.distill import export, live
from specjax.distill.batches import FeatureReader, PackedBatch, Row, lay_out, pack, side_by_side
from specjax.distill.losses import Sums
from specjax.distill.optimisers import checked_optimiser
from specjax.distill.students.base import Arrays, Prediction, Trainable
from specjax.distill.teacher import Teacher, TeacherParams
from specjax.engine import hosts, memory
from specjax.models.network import Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

Totals = tuple[Sums, Weights]  # and the gradient of their weighted loss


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

    def is_finite(self) -> bool:
        return bool(np.isfinite([self.loss, self.gradient_norm, self.weight_norm]).all())

    def named(self) -> dict[str, float]:
        """On the host. `alpha`, `agreement` and `positions` are of a round's first draft."""
        alpha, agreement = (x / np.maximum(self.sums.positions, 1) for x in self.sums[1:3])
        found = {"loss": self.loss, "alpha": alpha[0], "agreement": agreement[0]}
        found |= {"positions": self.sums.positions[0], "gradient_norm": self.gradient_norm}
        found |= {f"agreement_{depth}": each for depth, each in enumerate(agreement, 1)}
        return {name: float(value) for name, value in found.items()}


class Trainer:
    """Trains a decoder's draft in memory, against the target of the decoder that each `step` is given.

    `options` are the config's `student` (by default the decoder's draft), `layers`, `seed`, `head` and
    `block`, and from its `train` section `loss`, `temperature`, `decay`, `rows`, `length`, `embeddings`,
    `dtype` and `remat`. With `student="eagle3"` the decoder needs no draft, and the new head takes its
    vocabulary from the first step's answers and then the lowest ids. `specjax distill` gives a `Trainable`
    for the decoder, and keeps the state itself.
    """

    def __init__(
        self, decoder: Decoder | Trainable, optimiser: optax.GradientTransformation, **options: Any
    ) -> None:
        self.student = student = (
            decoder if isinstance(decoder, Trainable) else live.student_of(decoder, options)
        )
        self._optimiser = optimiser = checked_optimiser(optimiser, student)
        self.shape, self.mesh = student.options.train.batch_shape, student.setup.mesh
        self.teacher = Teacher(student.setup, student.taps)
        self._batch_sharding = sharding(self.mesh, (None, "rows"))
        trained: PyTree = {name: x for name, x in student.layout.items() if student.is_trained(name)}
        frozen: PyTree = {name: x for name, x in student.layout.items() if name not in trained}

        def beside_its_weight(path: tuple, moment: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = trained.get(getattr(path[-1], "key", "") if path else "")
            is_like = weight is not None and weight.shape == moment.shape
            return moment.update(sharding=weight.sharding if is_like else sharding(self.mesh, ()))

        moments = jax.tree.map_with_path(beside_its_weight, jax.eval_shape(optimiser.init, trained))
        self.layout = TrainState(trained, frozen, moments)  # shapes and shardings
        self._state: TrainState | None = None  # from the first `step` on
        self._saved: set[Path] = set()

    def step(
        self,
        decoder: Decoder,
        texts: Sequence[Sequence[int]],
        prompt_lengths: int | Sequence[int] = 1,
    ) -> tuple[Decoder, dict[str, float]]:
        """One update from all of `texts`. Gives a decoder that drafts with the new weights, and metrics.

        Texts are token ids, of which the first `prompt_lengths` count for nothing in the loss. They are
        packed, so their number and lengths compile nothing. One over `length` is trained in windows, in which
        the draft sees at least half of `length` back. One over the target's context is refused.

        A step goes on from the trainer's own float32 weights, and one whose loss is not finite is refused.
        The old decoder still works. The metrics are `loss`, `gradient_norm`, `alpha`, `agreement`,
        `agreement_K` for each depth, and the `positions` that counted.
        """
        teacher = live.LiveTeacher(decoder, self.student)
        examples, (_, size, length) = teacher.examples(texts, prompt_lengths, self.shape.length), self.shape
        rows = [[examples[index] for index in row] for row in pack([each.size for each in examples], length)]
        with memory.explained_exhaustion("give the Trainer fewer rows, or a shorter length"):
            if self._state is None:
                self._state, self._steps = self.start(self.student.initial(teacher, examples)), 0
            lent = {name: self._placed(name, teacher.weight) for name in self.student.borrowed}
            state, params = self._state._replace(frozen=self._state.frozen | lent), teacher.params()
            zeros, add, apply = self._in_pieces
            totals = zeros(state.trained)
            for first in range(0, len(rows), size):
                # Every host runs the target on every text, and then lays out its own rows.
                held = {id(x): teacher.features_of(x) for row in rows[first : first + size] for x in row}
                seed = self.student.options.seed, self._steps, first
                batch = self.batch(rows[first : first + size], lambda x, held=held: held[id(x)], seed)  # type: ignore[misc]
                totals = add(totals, state, params, self.placed(batch))
            state, metrics = apply(totals, state)
        if not (metrics := jax.device_get(metrics)).is_finite():
            raise SpecjaxError(
                "the loss or the weights are not finite, so the step was not taken; "
                "check the target's weights, or lower the learning rate"
            )
        decoder = live.drafting_with(decoder, self.student.draft(state.weights()))
        self._state, self._steps = state, self._steps + 1
        return decoder, metrics.named()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """The draft as `specjax distill` exports it, with no card. It replaces only what it saved there."""
        if self._state is None:
            raise SpecjaxError("there is nothing to save yet; take a step first")
        path, weights = Path(folder).expanduser().resolve(), self._state.weights()

        def write() -> None:
            if path not in self._saved and path.exists() and (path.is_file() or any(path.iterdir())):
                raise SpecjaxError(f"{str(path)!r} exists already; save the draft in a new folder")
            export.write_files(path, self.student.files(weights))

        hosts.on_first(write)
        self._saved.add(path)

    @functools.cached_property
    def _in_pieces(self) -> tuple[Callable, Callable, Callable]:
        """`update` as three programs, for any number of microbatches. They leave the old state whole."""
        state, everywhere = _shardings(self.layout), sharding(self.mesh, ())
        options = dict(self.student.compiler_options) or None
        jit = functools.partial(jax.jit, out_shardings=(everywhere, state.trained), compiler_options=options)

        def add(totals: Totals, state: TrainState, teacher: TeacherParams, batch: PackedBatch) -> Totals:
            return optax.tree.add(totals, self.gradient(state, teacher, jax.tree.map(lambda x: x[0], batch)))

        return (
            jit(self._zeros),
            jit(add, donate_argnums=0),
            jit(self._apply, out_shardings=(state, everywhere)),
        )

    def _placed(self, name: str, read: Callable[[str], np.ndarray]) -> Array:
        abstract = self.student.layout[name]
        return hosts.to_devices(np.array(read(name), abstract.dtype, order="C"), abstract.sharding)

    def start(self, read: Callable[[str], np.ndarray]) -> TrainState:
        trained, frozen = ({name: self._placed(name, read) for name in part} for part in self.layout[:2])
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
            batch = replace(batch, features=side_by_side(rows, shape, teacher.dtype, features_of))
        return jax.tree.map(lambda field: field.reshape(parts, -1, *field.shape[1:]), batch)

    def placed(self, batch: PackedBatch) -> PackedBatch:
        return hosts.to_devices(batch, self._batch_sharding)

    def gradient(self, state: TrainState, teacher: TeacherParams, batch: PackedBatch) -> Totals:
        """Of the summed loss over one microbatch."""
        target = self.teacher(teacher, batch)

        def predict(trained: Weights) -> Prediction:
            return self.student.predict(trained | state.frozen, batch, target)

        logits, backward, counted = jax.vjp(predict, state.trained, has_aux=True)
        sums, gradient = self.student.compare(logits, counted, target.logits, batch, state.frozen)
        return sums, backward(gradient)[0]

    def _zeros(self, trained: Weights) -> Totals:
        return Sums(*jnp.zeros((4, self.student.depth))), optax.tree.zeros_like(trained)

    def update(
        self, state: TrainState, teacher: TeacherParams, batch: PackedBatch
    ) -> tuple[TrainState, StepMetrics]:
        """A whole step as a pure function."""

        def add(totals: Totals, microbatch: PackedBatch) -> tuple[Totals, None]:
            return optax.tree.add(totals, self.gradient(state, teacher, microbatch)), None

        if len(batch.tokens) == 1:
            return self._apply(self.gradient(state, teacher, jax.tree.map(lambda x: x[0], batch)), state)
        return self._apply(jax.lax.scan(add, self._zeros(state.trained), batch)[0], state)

    def _apply(self, totals: Totals, state: TrainState) -> tuple[TrainState, StepMetrics]:
        sums, gradient = totals
        # Dividing once gives every position the same weight, however the microbatches are filled.
        count = jnp.maximum(sums.positions @ self.student.depth_weights, 1)
        gradient = jax.tree.map(lambda part: part / count, gradient)
        loss = sums.loss @ self.student.depth_weights / count
        updates, moments = self._optimiser.update(gradient, state.optimiser, state.trained, value=loss)
        trained: PyTree = optax.apply_updates(state.trained, updates)
        metrics = StepMetrics(sums, loss, optax.tree.norm(gradient), optax.tree.norm(trained))
        return TrainState(trained, state.frozen, moments), metrics

    def trace(self, teacher: TeacherParams, batch: PackedBatch) -> jax.stages.Traced:
        """`update` on the mesh, reusing the state's memory. It needs only the arguments' shapes."""
        state, everywhere = _shardings(self.layout), sharding(self.mesh, ())
        inputs = state, _shardings(teacher), self._batch_sharding
        step = jax.jit(self.update, in_shardings=inputs, out_shardings=(state, everywhere), donate_argnums=0)
        return step.trace(self.layout, teacher, batch)

    def compile(self, teacher: TeacherParams, batch: PackedBatch) -> jax.stages.Compiled:
        return self.trace(teacher, batch).lower().compile(dict(self.student.compiler_options) or None)


def _shardings(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, arrays)
