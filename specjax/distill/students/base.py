"""What the one trainer asks of every kind of student."""

import functools
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int
from safetensors.numpy import save

from specjax.api.loading import Setup
from specjax.core.protocols import Drafter, PyTree
from specjax.distill import losses
from specjax.distill.batches import Example, PackedBatch
from specjax.distill.config import DistillConfig
from specjax.distill.losses import FactoredLogits, Sums
from specjax.distill.teacher import Teacher, TeacherPass
from specjax.drafters.registry import drafter_for, network
from specjax.models.checkpoints.checkpoint import Checkpoint, read_config
from specjax.models.config import EMBEDDING, OUTPUT, ModelConfig
from specjax.models.model import has_output
from specjax.models.network import Network, Weights
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

Arrays = dict[str, np.ndarray]
WeightReader = Callable[[str], np.ndarray]
Prediction = tuple[FactoredLogits, Bool[Array, "B N K"]]
DEPTH_DECAY = 0.8  # the weight of each draft against the one before, as later drafts are reached less often
SCALE, SCALE_EXAMPLES = "fc.scale", 16


class CardHeader(NamedTuple):
    """What the model card says of a kind of draft."""

    title: str
    library: str
    tags: tuple[str, ...] = ()


class Trainable(ABC):
    """Its weights are a flat dict in the shapes of a checkpoint, so that they mean the same on every mesh."""

    card: CardHeader
    layout: dict[str, jax.ShapeDtypeStruct]
    taps: tuple[int, ...] = ()
    vocabulary: int  # tokens that it can draft
    depth = 1  # drafts in a row that are trained
    uses_target_output = False  # does its drafter call the target's final norm or output layer?
    tables: tuple[str, ...] = ()  # matrices that Muon leaves to AdamW
    compiler_options: Mapping[str, str | bool] = MappingProxyType({})  # for its step

    def __init__(self, options: DistillConfig, setup: Setup) -> None:
        self.options, self.setup, self.ops = options, setup, setup.backend.training
        self.dtype = jnp.dtype(options.train.dtype.replace("auto", self.ops.fastest_dtype))  # of its matmuls

    @property
    def depth_weights(self) -> Float32[Array, " K"]:
        """A loss that sees whole rounds is taken to weigh their drafts itself."""
        usual = 1.0 if losses.sees_rounds(self.options.train.loss) else DEPTH_DECAY
        return (usual if self.options.train.decay is None else self.options.train.decay) ** jnp.arange(
            self.depth
        )

    @property
    def borrowed(self) -> tuple[str, ...]:
        """The weights that are the target's wherever the draft is loaded."""
        return ()

    def completed(self, batch: PackedBatch, seeds: Sequence[Sequence[int]]) -> PackedBatch:
        """On the host, with whatever else it needs. Each row has a seed for its random choices."""
        return batch

    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        """Those of the target that its output layer covers, if they are not the first so many."""
        return None

    def compare(
        self, own: PyTree, counted: Array, teacher: FactoredLogits, batch: PackedBatch, frozen: Weights
    ) -> tuple[Sums, FactoredLogits]:
        """The sums for what `predict` gave, and the gradient of their weighted loss."""
        loss, temperature = self.options.train.loss, self.options.train.temperature
        ids = self.token_ids(frozen)
        return losses.compare(self.ops, loss, own, teacher, counted, self.depth_weights, ids, temperature)

    @abstractmethod
    def is_trained(self, name: str) -> bool: ...

    @abstractmethod
    def initial(self, teacher: Teacher, examples: Sequence[Example] = ()) -> WeightReader:
        """The weights that it starts from. A new draft takes some from the target and its answers."""

    @abstractmethod
    def predict(self, weights: Weights, batch: PackedBatch, teacher: TeacherPass) -> Prediction:
        """For each draft of a round, its guess at the token after each position, and which of those count."""

    @abstractmethod
    def drafter(self, weights: Arrays) -> Drafter:
        """With the weights as they are saved, so that what is measured is what users get."""

    def draft(self, weights: Arrays) -> Drafter | Checkpoint:
        """For `Decoder.using`."""
        return self.drafter(weights)

    @abstractmethod
    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        """The draft's folder, but for the model card."""


class NetworkStudent(Trainable):
    """A draft that is built of this package's layers, and that `load` knows by its config."""

    is_new = False  # or does it start from a checkpoint?

    def __init__(self, options: DistillConfig, setup: Setup, raw: Json) -> None:
        super().__init__(options, setup)
        self.raw = raw | {"dtype": options.dtype}
        self.config = read_config(self.raw)
        self.model: Network = network(self.config, self.dtype.name, setup.backend.unpacked, True)
        self.layout = self.model.stored_layout()
        tokens = self.layout[OUTPUT if OUTPUT in self.layout else EMBEDDING].shape[0]
        self.vocabulary = min(tokens, setup.target.config.vocabulary)

    def is_trained(self, name: str) -> bool:
        return self.options.train.embeddings or not re.match("embed_|lm_head", name)

    def folded(self, weights: PyTree) -> PyTree:
        """The network's weights, from those that are trained or frozen."""
        return weights

    def module(self, weights: Weights) -> PyTree:
        return self.model.module(self.model.padded(self.folded(weights)))

    @abstractmethod
    def published(self, weights: Arrays) -> Arrays:
        """Under the names and in the shapes that other engines read."""

    def initial(self, teacher: Teacher, examples: Sequence[Example] = ()) -> WeightReader:
        return source_weights(self.setup)

    def _rounded(self, weights: Arrays) -> Arrays:
        dtype = jnp.dtype(self.options.dtype)
        return {
            name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in self.folded(weights).items()
        }

    def loaded(self, weights: Arrays) -> Network:
        """For decoding."""
        model = network(self.config, self.options.dtype, self.setup.backend, False)
        model.load_weights(self._rounded(weights).__getitem__)
        return model

    def drafter(self, weights: Arrays) -> Drafter:
        return drafter_for(self.loaded(weights))

    def draft(self, weights: Arrays) -> Checkpoint:
        return InMemory(self, {k: x for k, x in self._rounded(weights).items() if k not in self.borrowed})

    def files(self, weights: Arrays) -> dict[str, str | bytes]:
        return checkpoint_files(self.raw, self.published(self._rounded(weights)))


class InMemory(Checkpoint):
    """A student's folder as it would be saved, so that it loads in any format."""

    def __init__(self, student: NetworkStudent, weights: Arrays) -> None:
        vars(self).update(vars(student.setup.target if student.is_new else student.setup.draft))
        self.name = "the trained draft"
        if student.is_new or student.options.layers:  # any other keeps its config, and so its programs
            self.raw, self.config = student.raw, student.config
        self._weights, self._borrowed = weights, student.borrowed

    def weights(self, expected: dict[str, tuple[int, ...]], fallback_weights: Any = None) -> Any:
        is_tied = self._borrowed and not has_output(fallback_weights().read)
        borrowed = {name: EMBEDDING if name == OUTPUT and is_tied else name for name in self._borrowed}

        def read(name: str) -> np.ndarray:
            return fallback_weights().read(borrowed[name]) if name in borrowed else self._weights[name]

        return SimpleNamespace(read=read, borrowed=borrowed)

    def revision(self) -> str:
        return "in memory"


def source_weights(setup: Setup, teacher: Teacher | None = None) -> WeightReader:
    """What the draft borrows is the teacher's, which may have left its files behind."""
    stored = setup.stored_weights(setup.draft, setup.abstract_models()[1])
    borrowed = getattr(stored, "borrowed", {})
    return lambda name: (
        teacher.weight(name) if teacher and name in borrowed else np.asarray(stored.read(name))
    )


def checkpoint_files(config: Json, tensors: Arrays) -> dict[str, str | bytes]:
    saved = save({name: np.ascontiguousarray(x) for name, x in tensors.items()}, {"format": "pt"})
    return {"config.json": json.dumps(config, indent=1) + "\n", "model.safetensors": saved}


class FeatureStudent(NetworkStudent):
    """It reads the target's features, and its output layer may cover only some tokens.

    `fc` is trained on features that `SCALE` has brought to one size, and is exported with it folded in.
    """

    def __init__(self, options: DistillConfig, setup: Setup, raw: Json) -> None:
        super().__init__(options, setup, raw)
        self.layout[SCALE] = self.layout["norm.weight"].update(shape=self.layout["fc.weight"].shape[1:])

    def is_trained(self, name: str) -> bool:
        # Other engines may give a draft the target's embedding in place of its own.
        return name not in (SCALE, "d2t", EMBEDDING) and super().is_trained(name)

    def folded(self, weights: PyTree) -> PyTree:
        others = {name: weight for name, weight in weights.items() if name != SCALE}
        return others | {"fc.weight": weights["fc.weight"] * weights[SCALE]}

    def initial(self, teacher: Teacher, examples: Sequence[Example] = ()) -> WeightReader:
        (width,) = self.layout[SCALE].shape
        if not self.is_new:
            stored = source_weights(self.setup, teacher)
            return lambda name: np.ones(width) if name == SCALE else stored(name)
        ids = _commonest(examples, self.config.vocabulary, self.vocabulary)
        live = functools.partial(teacher.live_features_of, length=self.options.train.length)
        features_of = teacher.features_of if self.options.data.cache_features else live
        scale = _inverse_sizes(map(features_of, examples[:SCALE_EXAMPLES]))[:width]
        known = {"d2t": ids - np.arange(len(ids)), SCALE: scale}

        def read(name: str) -> np.ndarray:
            if name in (OUTPUT, EMBEDDING, "norm.weight"):
                return teacher.weight(name)[ids] if name == OUTPUT else teacher.weight(name)
            return known[name] if name in known else self._drawn(name, scale)

        return read

    @abstractmethod
    def _drawn(self, name: str, scale: Float[np.ndarray, " F"]) -> np.ndarray:
        """A new draft's weight, of those that are not the target's."""

    def _random(self, name: str) -> Float[np.ndarray, "O K"]:
        """A matrix that keeps the size of its input."""
        shape = self.layout[name].shape
        random = np.random.default_rng([self.options.seed, zlib.crc32(name.encode())])
        return random.standard_normal(shape, np.float32) / shape[1] ** 0.5

    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        return frozen["d2t"] + jnp.arange(len(frozen["d2t"])) if "d2t" in frozen else None

    def published(self, weights: Arrays) -> Arrays:
        if "d2t" not in weights:
            return weights
        offsets = weights["d2t"].astype(np.int64)
        covered = np.isin(np.arange(self.config.vocabulary), offsets + np.arange(len(offsets)))
        return weights | {"d2t": offsets, "t2d": covered}


def require_fit(section: str, target: ModelConfig, taps: Sequence[int], kv_heads: int | None) -> None:
    """Of a new draft, whose keys are in that section of the config."""
    if list(taps) != sorted(set(taps)) or taps[-1] > len(target.layers):
        remedy = f"set {section}.taps to some from 0 to {len(target.layers)}"
        raise SpecjaxError(f"layers {list(taps)} cannot be tapped; {remedy}")
    if target.heads % (kv_heads or 1):
        raise SpecjaxError(f"{section}.kv_heads is {kv_heads}; give a divisor of {target.heads}")


def _commonest(examples: Sequence[Example], vocabulary: int, count: int) -> Int[np.ndarray, " count"]:
    """In rising order. Among unseen tokens low ids win, as tokenizers number the common ones first."""
    seen = np.zeros(vocabulary)
    for example in examples:
        np.add.at(seen, np.asarray(example.tokens[example.prompt_length :]), 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count])


def _inverse_sizes(sample: Iterable[np.ndarray]) -> Float[np.ndarray, " F"]:
    # A sequence's first token has outsize features.
    features = np.concatenate([each[1:] for each in sample]).astype(np.float32)
    squares = (features**2).sum(0) / max(len(features), 1)
    return 1 / np.sqrt(squares + 1e-3 * squares.mean() + 1e-12)
