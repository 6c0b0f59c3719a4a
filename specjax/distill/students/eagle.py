"""What is trained: a language model, whole or cut down, or an EAGLE-3 head."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int
from transformers import AutoConfig

from specjax.api.loading import Setup, network
from specjax.core.protocols import PyTree
from specjax.distill.batches import Example, Packed
from specjax.distill.config import NEW_HEAD, HeadOptions, Recipe
from specjax.distill.losses import Output
from specjax.drafters.eagle.config import (
    HeadConfig,
    new_head,
    parse_model_or_head,
    speculators_config,
    usual_taps,
)
from specjax.models.config import EMBEDDING, ModelConfig
from specjax.models.families import FAMILIES
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError

Arrays = dict[str, np.ndarray]
SCALE = "fc.scale"
SCALE_EXAMPLES = 16
LATER_STEP_WEIGHT = (
    0.8  # of each step of an unroll, against the one before: later drafts are reached less often
)


@dataclass(frozen=True)
class InitialiserInputs:
    """What a new head starts from."""

    target: Callable[[str], np.ndarray]  # reads a weight; "output" is the output layer
    examples: Sequence[Example]
    features_of: Callable[[Example], Float[np.ndarray, "T F"]]


class Student(ABC):
    """Its weights have the shapes of a checkpoint, so that they mean the same on every mesh."""

    taps: tuple[int, ...] = ()
    steps = 1

    def __init__(self, recipe: Recipe, setup: Setup, raw: dict[str, Any], config: ModelConfig) -> None:
        self.recipe, self.setup, self.raw, self.config = recipe, setup, raw, config
        self.ops = setup.backend.training
        dtype = recipe.train.dtype.replace("auto", self.ops.fastest_dtype)
        self.model: Any = network(config, dtype, setup.backend.unpacked, True)
        self.output_name = EMBEDDING if config.tied else "lm_head.weight"
        self.layout: dict[str, Any] = self.model.stored_layout()

    def is_trained(self, name: str) -> bool:
        return self.recipe.train.embeddings or not re.match("embed_|lm_head", name)

    def finished(self, weights: Any) -> Any:
        """The draft's weights, from the trained and the frozen ones."""
        return weights

    @abstractmethod
    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]: ...

    @abstractmethod
    def predict(
        self, weights: Weights, batch: Packed, features: Float32[Array, "B N F"]
    ) -> tuple[Output, Bool[Array, "K B N"]]:
        """For each step of the unroll, its guess at the token after each position, and which count."""

    @abstractmethod
    def token_ids(self, weights: Weights) -> Int[Array, " D"] | None:
        """Those of the target that its output layer covers, if not all."""

    @abstractmethod
    def exported(self, weights: Arrays) -> Arrays: ...

    def _source_weights(self) -> Any:
        return self.setup.stored_weights(self.setup.draft, self.setup.abstract_models()[1])


class ModelStudent(Student):
    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        raw, count = dict(setup.draft.raw), len(setup.draft.config.layers)
        if recipe.head != HeadOptions():
            raise SpecjaxError(
                f"the head.* keys are set, but the student is a model; set student to {NEW_HEAD}"
            )
        if recipe.layers:
            if max(recipe.layers) >= count:
                raise SpecjaxError(f"layers has {max(recipe.layers)}; give layers from 0 to {count - 1}")
            if kinds := AutoConfig.for_model(**raw).to_dict().get("layer_types"):
                raw["layer_types"] = [kinds[layer] for layer in recipe.layers]
            raw[FAMILIES[raw["model_type"]].depth_key] = len(recipe.layers)
        raw["architectures"] = [FAMILIES[raw["model_type"]].architecture]
        raw |= {key: recipe.dtype for key in ("dtype", "torch_dtype")}
        super().__init__(recipe, setup, raw, parse_model_or_head(raw))
        self._shared = min(self.config.vocabulary, setup.target.config.vocabulary)

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        stored, kept = self._source_weights(), self.recipe.layers or range(len(self.config.layers))
        return lambda name: stored.read(re.sub(r"(?<=^layers\.)\d+", lambda i: str(kept[int(i[0])]), name))

    def predict(
        self, weights: Weights, batch: Packed, features: Float32[Array, "B N F"]
    ) -> tuple[Output, Bool[Array, "K B N"]]:
        texts = [self.ops.texts(batch.positions, self.model.dtype)] * len(self.config.layers)
        module = self.model.module(self.model.padded(weights))
        hidden, *_ = module(self.ops, texts, batch.span, remat=self.recipe.train.remat)
        matrix = weights[self.output_name][: self._shared].astype(self.model.dtype)
        return Output(hidden[None], matrix), batch.trained[None]

    def token_ids(self, weights: Weights) -> Int[Array, " D"] | None:
        return jnp.arange(self._shared) if self._shared < self.setup.target.config.vocabulary else None

    def exported(self, weights: Arrays) -> Arrays:
        return FAMILIES[self.config.family].published(weights)


class HeadStudent(Student):
    """`fc` is trained on features that `SCALE` has brought to one size, and is exported with it folded in."""

    config: HeadConfig

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        target, options, self._is_new = setup.target, recipe.head, recipe.student == NEW_HEAD
        if recipe.layers or recipe.data.student_share:
            raise SpecjaxError(
                "layers and data.student_share need a model as the student, not a head; unset them"
            )
        if self._is_new:
            layers = len(target.config.layers)
            taps = options.taps or usual_taps(layers)
            if list(taps) != sorted(set(taps)) or taps[-1] > layers:
                raise SpecjaxError(
                    f"layers {list(taps)} cannot be tapped; set head.taps to some from 0 to {layers}"
                )
            if target.config.heads % (options.kv_heads or 1):
                raise SpecjaxError(
                    f"head.kv_heads is {options.kv_heads}; give a divisor of {target.config.heads}"
                )
            raw = new_head(target, taps, options.vocabulary, options.kv_heads)
        elif replace(options, unroll=HeadOptions.unroll) != HeadOptions():
            raise SpecjaxError(
                f"{recipe.student!r} has its shape already; of the head.* keys, set only unroll"
            )
        else:
            raw = speculators_config(setup.draft.raw, setup.draft_config, target)
        super().__init__(recipe, setup, raw | {"dtype": recipe.dtype}, parse_model_or_head(raw))
        self.taps, self.steps = self.config.taps, options.unroll
        self.layout[SCALE] = self.layout["norm.weight"].update(shape=self.layout["fc.weight"].shape[1:])

    def is_trained(self, name: str) -> bool:
        # Other engines may give a head the target's embedding in place of its own.
        return name not in (SCALE, "d2t", EMBEDDING) and super().is_trained(name)

    def finished(self, weights: Any) -> Any:
        others = {name: weight for name, weight in weights.items() if name != SCALE}
        return others | {"fc.weight": weights["fc.weight"] * weights[SCALE]}

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        if not self._is_new:
            stored = self._source_weights()
            return lambda name: np.ones(self.layout[SCALE].shape) if name == SCALE else stored.read(name)
        ids = _commonest(inputs.examples, self.config.vocabulary, self.config.draft_vocabulary)
        scale = _inverse_sizes(inputs)[: self.layout[SCALE].shape[0]]
        makers = {
            "d2t": lambda: ids - np.arange(len(ids)),
            "lm_head.weight": lambda: inputs.target("output")[ids],
            EMBEDDING: lambda: inputs.target(EMBEDDING),
            "norm.weight": lambda: inputs.target("norm.weight"),
            SCALE: lambda: scale,
            "fc.weight": lambda: self._passing_on_one_tap(scale),
        }
        return lambda name: makers[name]() if name in makers else self._drawn(name)

    def _passing_on_one_tap(self, scale: Float[np.ndarray, " F"]) -> Float[np.ndarray, "H F"]:
        """Late features already mean something to the output layer, where random ones are noise."""
        last, width = len(self.setup.target.config.layers), self.config.hidden
        first = width * max((index for index, tap in enumerate(self.taps) if tap < last), default=0)
        return (
            np.eye(width, len(scale), first, "f")
            / scale
            / np.sqrt(np.mean(scale[first : first + width] ** -2))
        )

    def _drawn(self, name: str) -> np.ndarray:
        shape, config = self.layout[name].shape, self.config
        if len(shape) == 1:
            return np.ones(shape)
        if re.search("o_proj|down_proj", name):
            return np.zeros(shape)
        random = np.random.default_rng([self.recipe.seed, zlib.crc32(name.encode())])
        weight = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        if "q_proj" in name:
            # The new token reaches the output only through attention, so a node starts by seeing itself.
            keys = self._drawn(name.replace("q_proj", "k_proj")).reshape(config.kv_heads, -1)
            return (weight + keys.repeat(config.heads // config.kv_heads, 0).reshape(shape)) / 2**0.5
        return weight

    def predict(
        self, weights: Weights, batch: Packed, features: Float32[Array, "B N F"]
    ) -> tuple[Output, Bool[Array, "K B N"]]:
        """At place t, step k reads token t + k + 1, as when drafting from the features at t."""
        head, span = self.model.module(self.model.padded(weights)), batch.span

        def step(head: Any, before: Array, texts: PyTree, ahead: int) -> tuple:
            later = replace(span, tokens=jnp.roll(span.tokens, -ahead, 1), offsets=span.offsets + ahead - 1)
            return head(self.ops, before, texts, later)

        apply = jax.checkpoint(step, static_argnums=3) if self.recipe.train.remat else step
        before, texts = (
            head.fuse(self.ops, features, span.live),
            self.ops.texts(batch.positions, self.model.dtype),
        )
        outputs, counted = [], []
        for ahead in range(1, self.steps + 1):
            hidden, before, texts = apply(head, before, texts, ahead)
            outputs.append(jnp.roll(hidden, ahead, 1))
            # The chain's first draft must be part of the answer too, and of the same text.
            counted.append(batch.trained & jnp.roll(batch.trained, ahead - 1, 1) & (batch.positions >= ahead))
        return Output(jnp.stack(outputs), weights[self.output_name].astype(self.model.dtype)), jnp.stack(
            counted
        )

    def token_ids(self, weights: Weights) -> Int[Array, " D"] | None:
        return weights["d2t"] + jnp.arange(len(weights["d2t"])) if "d2t" in weights else None

    def exported(self, weights: Arrays) -> Arrays:
        if "d2t" not in weights:
            return weights
        offsets = weights["d2t"].astype(np.int64)
        covered = np.isin(np.arange(self.config.vocabulary), offsets + np.arange(len(offsets)))
        return weights | {"d2t": offsets, "t2d": covered}


def _commonest(examples: Sequence[Example], vocabulary: int, count: int) -> Int[np.ndarray, " count"]:
    """In rising order. Among unseen tokens low ids win, as tokenizers number the common ones first."""
    seen = np.zeros(vocabulary)
    for example in examples:
        np.add.at(seen, example.tokens[example.prompt_length :], 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count])


def _inverse_sizes(inputs: InitialiserInputs) -> Float[np.ndarray, " F"]:
    # A text's first token has outsize features.
    sample = [inputs.features_of(example)[1:] for example in inputs.examples[:SCALE_EXAMPLES]]
    features = np.concatenate(sample).astype(np.float32)
    squares = (features**2).sum(0) / max(len(features), 1)
    return 1 / np.sqrt(squares + 1e-3 * squares.mean() + 1e-12)


def choose_student(recipe: Recipe, **where: Any) -> Student:
    """`where` is any `open_model` and `devices` for the `Setup`."""
    draft = None if recipe.student == NEW_HEAD else recipe.student
    if draft in ("none", "lookup", "self"):
        raise SpecjaxError(f"student is {draft!r}, which has no weights; give a model, a head or {NEW_HEAD}")
    setup = Setup.with_defaults(
        target=recipe.target,
        draft=draft,
        gamma=recipe.eval.gamma,
        dtype=recipe.dtype,
        mesh=recipe.mesh,
        **where,
    )
    is_head = draft is None or isinstance(setup.draft.config, HeadConfig)
    return HeadStudent(recipe, setup) if is_head else ModelStudent(recipe, setup)
