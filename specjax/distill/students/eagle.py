"""An EAGLE-3 head as the student, new or from a checkpoint."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from safetensors.numpy import save

from specjax.api.loading import Setup
from specjax.core.protocols import PyTree
from specjax.distill.batches import Example, Packed
from specjax.distill.config import NEW_HEAD, HeadOptions, Recipe
from specjax.distill.losses import Output
from specjax.distill.students.base import Arrays, Card, InitialiserInputs, NetworkStudent, Prediction
from specjax.distill.teacher import TeacherPass
from specjax.drafters.eagle import layouts
from specjax.drafters.eagle.config import HeadConfig, new_head, speculators_config, usual_taps
from specjax.drafters.eagle.network import Head
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

SCALE = "fc.scale"
SCALE_EXAMPLES = 16


class HeadStudent(NetworkStudent):
    """`fc` is trained on features that `SCALE` has brought to one size, and is exported with it folded in."""

    card = Card("An EAGLE-3 head", "speculators", ("eagle3",))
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
        elif options != HeadOptions(unroll=options.unroll):
            raise SpecjaxError(
                f"{recipe.student!r} has its shape already; of the head.* keys, set only unroll"
            )
        else:
            raw = speculators_config(setup.draft.raw, setup.draft_config, target)
        super().__init__(recipe, setup, raw | {"dtype": recipe.dtype})
        self.taps, self.steps = self.config.taps, options.unroll
        self.layout[SCALE] = self.layout["norm.weight"].update(shape=self.layout["fc.weight"].shape[1:])

    def is_trained(self, name: str) -> bool:
        # Other engines may give a head the target's embedding in place of its own.
        return name not in (SCALE, "d2t", EMBEDDING) and super().is_trained(name)

    def folded(self, weights: PyTree) -> PyTree:
        others = {name: weight for name, weight in weights.items() if name != SCALE}
        return others | {"fc.weight": weights["fc.weight"] * weights[SCALE]}

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        if not self._is_new:
            stored = self.source_weights()
            return lambda name: np.ones(self.layout[SCALE].shape) if name == SCALE else stored.read(name)
        ids = _commonest(inputs.examples, self.config.vocabulary, self.config.draft_vocabulary)
        scale = _inverse_sizes(inputs)[: self.layout[SCALE].shape[0]]
        makers = {
            "d2t": lambda: ids - np.arange(len(ids)),
            OUTPUT: lambda: inputs.target("output")[ids],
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

    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        """At place t, step k reads token t + k + 1, as when drafting from the features at t."""
        head, span = self.model.module(self.model.padded(self.folded(weights))), batch.span

        def step(head: Head, before: Array, texts: PyTree, ahead: int) -> tuple:
            later = replace(span, tokens=jnp.roll(span.tokens, -ahead, 1), offsets=span.offsets + ahead - 1)
            return head(self.ops, before, texts, later)

        apply = jax.checkpoint(step, static_argnums=3) if self.recipe.train.remat else step
        before = head.fuse(self.ops, teacher.features, span.live)
        texts, outputs = self.ops.texts(batch.positions, self.dtype), []
        for ahead in range(1, self.steps + 1):
            hidden, before, texts = apply(head, before, texts, ahead)
            outputs.append(jnp.roll(hidden, ahead, 1))
        output = Output(jnp.stack(outputs), weights[OUTPUT].astype(self.dtype))
        return output, batch.counted(self.steps, needs_features=True)

    def token_ids(self, frozen: Weights) -> Int[Array, " D"] | None:
        return frozen["d2t"] + jnp.arange(len(frozen["d2t"])) if "d2t" in frozen else None

    def published(self, weights: Arrays) -> Arrays:
        if "d2t" not in weights:
            return weights
        offsets = weights["d2t"].astype(np.int64)
        covered = np.isin(np.arange(self.config.vocabulary), offsets + np.arange(len(offsets)))
        return weights | {"d2t": offsets, "t2d": covered}

    def flat_files(self, weights: Arrays) -> dict[str, str | bytes]:
        """In SpecForge's layout and names, which every version of SGLang reads."""
        if setting := layouts.beyond_sglang(self.raw):
            log.warning("There is no flat export, as SGLang does not run a head with %s", setting)
            return {}
        tensors = {
            name.replace("layers.0.", "midlayer."): np.ascontiguousarray(x)
            for name, x in self.published(self._rounded(weights)).items()
            if name != EMBEDDING or not self._is_new  # every reader then takes the target's
        }
        return {
            "config.json": json.dumps(layouts.flat_config(self.raw), indent=1) + "\n",
            "model.safetensors": save(tensors, {"format": "pt"}),
        }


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
