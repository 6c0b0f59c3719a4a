"""The target in training: its answers, its features, and its output layer."""

import functools
import logging
import shutil
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from specjax.api.loading import Setup
from specjax.distill.answers import Generator
from specjax.distill.batches import Example, Packed, lay_out, pack
from specjax.distill.losses import Output
from specjax.distill.store import Store
from specjax.engine.request import Request
from specjax.kernels.protocols import Backend
from specjax.models.model import LanguageModel
from specjax.models.network import Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class Teacher:
    """Its features are the student's taps, and then the last layer's output, which gives its logits."""

    def __init__(self, setup: Setup, taps: tuple[int, ...]) -> None:
        self.setup, self.config = setup, setup.target.config
        self.model: LanguageModel = setup.abstract_models(setup.backend.unpacked)[0]
        self.ops = self.model.backend.training
        last = len(self.config.layers)
        self.layers = taps if last in taps else (*taps, last)
        self._last_at, self._tapped = self.layers.index(last), len(taps) * self.config.hidden
        self.output_name = "embed_tokens.weight" if self.config.tied else "lm_head.weight"

    def top_layout(self, dtype: Any) -> dict[str, Any]:
        """The final norm and the output layer: all that stored features still need."""
        layout = self.model.stored_layout()
        matrix = layout[self.output_name].update(dtype=dtype)
        return {name: abstract for name, abstract in layout.items() if name.startswith("norm.")} | {
            "output": matrix
        }

    def read(self, body: Weights, batch: Packed) -> Float32[Array, "B N F"]:
        texts = [self.ops.texts(batch.positions, self.model.dtype)] * len(self.config.layers)
        features: Any = self.model.module(body)(self.ops, texts, batch.span, self.layers)[1]
        return features

    def split(self, top: Weights, features: Float[Array, "B N F"]) -> tuple[Float32[Array, "B N _"], Output]:
        """What the student reads, and what it should match."""
        features = features.astype(jnp.float32)
        last = jnp.split(features, len(self.layers), -1)[self._last_at]
        hidden = self.model.module(top).norm(self.ops, last)
        return features[..., : self._tapped], Output(hidden, top["output"])


class LoadedTeacher(Teacher):
    """Reads its weights only when something is missing from the store, or training needs them."""

    def __init__(self, setup: Setup, taps: tuple[int, ...], store: Store, batch_size: int) -> None:
        super().__init__(setup, taps)
        identity = [setup.target.name, setup.target.revision(), self.model.dtype.name]
        self._store, self._reader = store, [identity, self.layers]
        self._models: dict[Any, LanguageModel] = {}
        self.generator = Generator(identity, lambda: self._filled(setup.backend), store, batch_size)
        self._read = jax.jit(self.read)

    def _filled(self, backend: Backend) -> LanguageModel:
        if backend not in self._models:
            self._models.clear()  # a backend may have a layout of its own, and one copy is enough
            self.generator.forget_weights()
            self._models[backend] = self.setup.load_models({}, backend)[0]
        return self._models[backend]

    def body(self) -> Weights:
        return self._filled(self.setup.backend.unpacked).params

    def unload_unless_needed(self, is_online: bool) -> None:
        self.generator.forget_weights()
        if not is_online or self.setup.backend.unpacked not in self._models:
            self._models.clear()

    @functools.cached_property
    def _stored(self) -> Any:
        return self.setup.stored_weights(self.setup.target, self.model)

    def weight(self, name: str) -> np.ndarray:
        return self._stored.read(self.output_name if name == "output" else name)

    def top(self, dtype: Any) -> Weights:
        def place(name: str, abstract: jax.ShapeDtypeStruct) -> Array:
            return jax.device_put(np.array(self.weight(name), abstract.dtype, order="C"), abstract.sharding)

        return {name: place(name, abstract) for name, abstract in self.top_layout(dtype).items()}

    def answer(self, requests: Sequence[Request], what: str, keep_features: bool) -> list[Example]:
        answers = self.generator.answer(requests, what, self.layers, self._keep if keep_features else None)
        examples = [
            Example(r.prompt + answer, len(r.prompt)) for r, answer in zip(requests, answers, strict=True)
        ]
        if keep_features:
            self.store_features(examples)
        return examples

    def _keep(self, tokens: list[int], features: Float[np.ndarray, "T-1 F"]) -> None:
        self._store.add_features(self._reader, tokens, features.astype(self.model.dtype))

    def features_of(self, example: Example) -> Float[np.ndarray, "T-1 F"]:
        return self._store.features(self._reader, example.tokens, self.config.hidden * len(self.layers))

    def live_features_of(self, example: Example, length: int) -> Float[np.ndarray, "T-1 F"]:
        return self._read_rows([[example]], length)[0, : example.size]

    def _read_rows(self, rows: list[list[Example]], length: int) -> Float[np.ndarray, "B N F"]:
        batch = lay_out(rows, self.setup.mesh.shape["data"], length)
        return np.asarray(self._read(self.body(), jax.device_put(batch, sharding(self.setup.mesh, ["rows"]))))

    def store_features(self, examples: Sequence[Example]) -> None:
        """Of texts that the target did not write, or wrote for a run that kept other features."""
        missing = [each for each in examples if not self._store.has_features(self._reader, each.tokens)]
        length = 1 << (max((each.size for each in missing), default=1) - 1).bit_length()
        rows = [[missing[index] for index in row] for row in pack([each.size for each in missing], length)]
        for first in range(0, len(rows), at_once := self.setup.mesh.shape["data"]):
            log.info("Storing the target's features: row %d of %d", first, len(rows), extra={"lasting": True})
            group = rows[first : first + at_once]
            for row, features in zip(group, self._read_rows(group, length), strict=False):
                ends = np.cumsum([each.size for each in row])
                for each, part in zip(row, np.split(features, ends), strict=False):
                    self._keep(each.tokens, part)

    def state_disk_cost(
        self, requests: Sequence[Request], given: Sequence[Example], more_tokens: int
    ) -> None:
        """Of the features that the store lacks."""
        answers = [self._store.answer(self.generator.identity, each) for each in requests]
        texts = [r.prompt + (answer or [0] * r.budget) for r, answer in zip(requests, answers, strict=True)]
        texts += [each.tokens for each in given]
        tokens = more_tokens + sum(len(x) for x in texts if not self._store.has_features(self._reader, x))
        needed = tokens * len(self.layers) * self.config.hidden * self.model.dtype.itemsize
        free, folder = shutil.disk_usage(self._store.folder).free, str(self._store.folder)
        cost = f"the target's features take up to {needed / 1e9:.2f} GB more in {folder!r}"
        if needed > free:
            raise SpecjaxError(f"{cost}, and {free / 1e9:.2f} GB is free; make room, or move data.folder")
        if needed:
            log.warning("Caching: %s", cost)
