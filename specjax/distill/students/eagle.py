"""An EAGLE-3 head as the student, new or from a checkpoint."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from safetensors.numpy import save

from specjax.api.loading import Setup
from specjax.core.protocols import PyTree
from specjax.distill.batches import Packed
from specjax.distill.config import NEW_HEAD, HeadOptions, Recipe
from specjax.distill.losses import Output
from specjax.distill.students.base import Arrays, Card, InitialiserInputs, NetworkStudent, Prediction
from specjax.distill.students.features import SCALE, FeatureStudent
from specjax.distill.teacher import TeacherPass
from specjax.drafters.eagle import layouts
from specjax.drafters.eagle.config import HeadConfig, new_head, speculators_config, usual_taps
from specjax.drafters.eagle.network import Head
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class HeadStudent(FeatureStudent):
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
        super().__init__(recipe, setup, raw)
        self.taps, self.steps = self.config.taps, options.unroll

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        if not self._is_new:
            return self._as_stored()
        makers = self._from_target(inputs)
        makers["fc.weight"] = lambda: self._passing_on_one_tap(makers[SCALE]())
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
        weight = self._random(name)
        if "q_proj" in name:
            # The new token reaches the output only through attention, so a node starts by seeing itself.
            keys = self._drawn(name.replace("q_proj", "k_proj")).reshape(config.kv_heads, -1)
            return (weight + keys.repeat(config.heads // config.kv_heads, 0).reshape(shape)) / 2**0.5
        return weight

    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        return unrolled(self, weights, batch, teacher)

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


def unrolled(student: NetworkStudent, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
    """At place t, step k reads token t + k + 1, as when drafting from the features at t."""
    head, span = student.model.module(student.model.padded(student.folded(weights))), batch.span

    def step(head: Head, before: Array, texts: PyTree, ahead: int) -> tuple:
        later = replace(span, tokens=jnp.roll(span.tokens, -ahead, 1), offsets=span.offsets + ahead - 1)
        return head(student.ops, before, texts, later)

    apply = jax.checkpoint(step, static_argnums=3) if student.recipe.train.remat else step
    before = head.fuse(student.ops, teacher.features, span.live)
    texts, outputs = student.ops.texts(batch.positions, student.dtype), []
    for ahead in range(1, student.steps + 1):
        hidden, before, texts = apply(head, before, texts, ahead)
        outputs.append(jnp.roll(hidden, ahead, 1))
    output = Output(jnp.stack(outputs), weights[OUTPUT].astype(student.dtype))
    return output, batch.counted(student.steps, needs_features=True)
