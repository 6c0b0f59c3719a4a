"""The target in training: its answers, its features, and its output layer."""

import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from specjax.api.loading import Setup
from specjax.core.protocols import Model, PyTree, Span
from specjax.distill.answers import FeatureSink, Generator
from specjax.distill.batches import Example, FeatureReader, PackedBatch, lay_out, pack
from specjax.distill.losses import FactoredLogits
from specjax.distill.store import Store
from specjax.engine import hosts
from specjax.engine.identity import explained_faults
from specjax.engine.request import Request
from specjax.kernels.xla.backend import Backend
from specjax.models.checkpoints.names import OwnModel
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.model import LanguageModel, has_output
from specjax.models.network import Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class TeacherParams(NamedTuple):
    top: Weights  # the final norm and the output layer, or all of a target of the user's own
    body: Weights | None  # None if batches bring their features


class TeacherPass(NamedTuple):
    """The target on a batch."""

    features: Float32[Array, "B N F"]  # at the student's taps
    logits: FactoredLogits  # what the student should match
    final_norm: Callable[[Float32[Array, "B N H"]], Float32[Array, "B N H"]]


class Teacher:
    """Holds no weights. Its features are the student's taps, and then the last layer's output.

    For a target of the user's own, what its `forward` gives takes that output's place.
    """

    # A subclass knows where the weights are.
    weight: Callable[[str], np.ndarray]
    features_of: FeatureReader
    live_features_of: Callable[..., Float[np.ndarray, "T-1 F"]]

    def __init__(self, setup: Setup, taps: tuple[int, ...]) -> None:
        self.setup, self.config, self.is_own = setup, setup.target.config, isinstance(setup.target, OwnModel)
        self.model: LanguageModel = setup.abstract_models(setup.backend.unpacked)[0]
        last = len(self.config.layers)
        self.layers = taps if last in taps or self.is_own else (*taps, last)
        if self.is_own:
            self.dtype, (self.hidden, self._last_width) = jnp.dtype(jnp.float32), _widths(self.model)
            self._last_at = len(taps) * self.hidden
        else:
            self.ops, self.dtype = self.model.backend.training, self.model.dtype
            self.hidden = self._last_width = self.config.hidden
            self._last_at = self.layers.index(last) * self.hidden
        self._tapped = len(taps) * self.hidden
        self.feature_width = max(self._tapped, self._last_at + self._last_width)

    def top_layout(self, dtype: DTypeLike) -> PyTree:
        """The final norm and the output layer: all that stored features still need."""
        layout, names = self.model.stored_layout().items(), self.model.top_names
        return {name: x.update(dtype=dtype) if x.ndim > 1 else x for name, x in layout if name in names}

    def features(self, body: Weights, batch: PackedBatch) -> Float32[Array, "B N F"]:
        sequences = [self.ops.sequences(batch.positions, self.model.dtype)] * len(self.config.layers)
        features = self.model.module(body)(self.ops, sequences, batch.span, self.layers)[1]
        assert features is not None
        return features

    def __call__(self, params: TeacherParams, batch: PackedBatch) -> TeacherPass:
        features = batch.features if params.body is None else self.features(params.body, batch)
        features = jnp.asarray(features, jnp.float32)
        tapped, last = features[..., : self._tapped], features[..., self._last_at :][..., : self._last_width]
        if self.is_own:
            logits = FactoredLogits(last, None, functools.partial(self._unembed, params.top))
            return TeacherPass(tapped, logits, functools.partial(self.model.final_norm, params.top))
        module = self.model.module(params.top)
        final_norm, matrix = functools.partial(module.norm, self.ops), module.output_layer.matrix.weight
        logits = FactoredLogits(final_norm(last), jnp.asarray(matrix), module.finished_logits)
        return TeacherPass(tapped, logits, final_norm)

    def _unembed(self, params: PyTree, hidden: Float32[Array, "B *N H"]) -> Float32[Array, "B *N V"]:
        flat = hidden.reshape(len(hidden), -1, hidden.shape[-1])
        logits = self.model.unembed(params, flat, jnp.ones(flat.shape[:2], bool))
        return logits.reshape(*hidden.shape[:-1], -1)[..., : self.config.vocabulary]

    def top(self, dtype: DTypeLike) -> Weights:
        return {name: self._placed(name, abstract) for name, abstract in self.top_layout(dtype).items()}

    def _placed(self, name: str, abstract: jax.ShapeDtypeStruct) -> Array:
        """A mesh may need rows of padding. A tied model's embedding stands for its output layer here."""
        stored = self.weight(OUTPUT if name == EMBEDDING else name)
        padded = np.zeros(abstract.shape, abstract.dtype)
        padded[: len(stored)] = stored
        return hosts.to_devices(padded, abstract.sharding)


def _widths(model: Model) -> tuple[int, int]:
    """Of one tap, and of what `forward` gives. With no taps, the second stands for both."""

    def forward(params: PyTree) -> PyTree:
        span = Span(jnp.zeros((1, 2), jnp.int32), *jnp.array([[0], [2]], jnp.int32))
        return model.forward(params, model.init_cache(1, 64), span, (model.layers,) if model.layers else ())[
            :2
        ]

    with explained_faults():
        hidden, features = jax.eval_shape(forward, model.params)
    return (hidden if features is None else features).shape[-1], hidden.shape[-1]


class LoadedTeacher(Teacher):
    """Reads its weights only when something is missing from the store, or training needs them."""

    def __init__(self, setup: Setup, taps: tuple[int, ...], store: Store, batch_size: int) -> None:
        super().__init__(setup, taps)
        identity = [setup.target.name, setup.target.revision(), self.model.dtype.name]
        identity += [f"int{bits}"] if (bits := setup.target_format.bits) else []
        self._store, self._reader = store, [identity, self.layers]
        self._models: dict[Backend, LanguageModel] = {}
        self.generator = Generator(identity, lambda: self._loaded(setup.backend), store, batch_size)
        self._read = jax.jit(self.features)

    def _loaded(self, backend: Backend) -> LanguageModel:
        if backend not in self._models:
            self._models.clear()  # a backend may have a layout of its own, and one copy is enough
            self.generator.forget_weights()
            self._models[backend] = self.setup.load_models({}, backend)[0]
        return self._models[backend]

    def body(self) -> Weights:
        return self._loaded(self.setup.backend.unpacked).params

    def unload_unless_needed(self, is_online: bool) -> None:
        self.generator.forget_weights()
        if not is_online or self.setup.backend.unpacked not in self._models:
            self._models.clear()

    @functools.cached_property
    def _stored(self) -> StoredWeights:
        return self.setup.stored_weights(self.setup.target, self.model)

    def weight(self, name: str) -> np.ndarray:
        """As the target holds it. A tied model's output layer is its embedding."""
        name = EMBEDDING if name == OUTPUT and not has_output(self._stored.read) else name
        return self.model.rounded(name, self._stored.read(name))

    def params(self, dtype: DTypeLike, is_online: bool) -> TeacherParams:
        """For training."""
        return TeacherParams(self.top(dtype), self.body() if is_online else None)

    def decoding_top(self) -> Weights:
        """For `self.model`'s own `final_norm` and `unembed`."""
        return {name: self._placed(name, self.model.widened_layout(name)) for name in self.model.top_names}

    def answer(self, requests: Sequence[Request], what: str, with_features: bool) -> list[Example]:
        sink = FeatureSink(self.layers, self._add_features) if with_features else None
        answers = zip(requests, self.generator.answer(requests, what, sink), strict=True)
        examples = [Example(request.prompt + answer, len(request.prompt)) for request, answer in answers]
        if with_features:
            self.store_features(examples)
        return examples

    def _add_features(self, tokens: Sequence[int], features: Float[np.ndarray, "T-1 F"]) -> None:
        self._store.add_features(self._reader, tokens, features.astype(self.model.dtype))

    def features_of(self, example: Example) -> Float[np.ndarray, "T-1 F"]:
        return self._store.features(self._reader, example.tokens, self.feature_width)

    def live_features_of(self, example: Example, length: int) -> Float[np.ndarray, "T-1 F"]:
        return self._read_rows([[example]], length)[0, : example.size]

    def _read_rows(self, rows: list[list[Example]], length: int) -> Float[np.ndarray, "B N F"]:
        batch = lay_out(rows, self.setup.mesh.shape["data"], length)
        batch = hosts.to_devices(batch, sharding(self.setup.mesh, ["rows"]))
        return hosts.to_host(self._read(self.body(), batch))

    def store_features(self, examples: Sequence[Example]) -> None:
        """Of sequences that the target did not write, or wrote for a run that kept other features."""
        stored = hosts.on_first(lambda: [self._store.has_features(self._reader, x.tokens) for x in examples])
        missing = [each for each, is_stored in zip(examples, stored, strict=True) if not is_stored]
        length = 1 << (max((each.size for each in missing), default=1) - 1).bit_length()
        rows = [[missing[index] for index in row] for row in pack([each.size for each in missing], length)]
        for first in range(0, len(rows), at_once := self.setup.mesh.shape["data"]):
            log.info("Storing the target's features: row %d of %d", first, len(rows), extra={"lasting": True})
            hosts.stop_if_terminated()
            group = rows[first : first + at_once]
            for row, features in zip(group, self._read_rows(group, length), strict=False):
                ends = np.cumsum([each.size for each in row])
                for each, part in zip(row, np.split(features, ends), strict=False):
                    self._add_features(each.tokens, part)

    def state_disk_cost(
        self, requests: Sequence[Request], given: Sequence[Example], more_tokens: int
    ) -> None:
        """Of the features that the store lacks."""
        answers = [self._store.answer(self.generator.identity, each) for each in requests]
        sequences: list[Sequence[int]] = [
            r.prompt + (answer or [0] * r.budget) for r, answer in zip(requests, answers, strict=True)
        ]
        sequences += [each.tokens for each in given]
        tokens = more_tokens + sum(len(x) for x in sequences if not self._store.has_features(self._reader, x))
        needed = tokens * self.feature_width * self.model.dtype.itemsize
        free, folder = shutil.disk_usage(self._store.folder).free, str(self._store.folder)
        cost = f"the target's features take up to {needed / 1e9:.2f} GB more in {folder!r}"
        if needed > free:
            raise SpecjaxError(f"{cost}, and {free / 1e9:.2f} GB is free; make room, or move data.folder")
        if needed:
            log.warning("Caching: %s", cost)
