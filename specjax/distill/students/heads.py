"""Heads that draft from their own last hidden state: EAGLE-3, and a target's prediction head."""

import logging
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.api.loading import Setup
from specjax.core.protocols import PyTree
from specjax.distill.batches import PackedBatch
from specjax.distill.config import NEW_HEAD, DistillConfig
from specjax.distill.losses import FactoredLogits
from specjax.distill.students import base
from specjax.distill.students.base import Arrays, CardHeader, FeatureStudent, NetworkStudent, Prediction
from specjax.distill.teacher import TeacherPass
from specjax.drafters.eagle import layouts
from specjax.drafters.eagle.config import HeadConfig, new_head, speculators_config, taps_of_new_head
from specjax.drafters.mtp.checkpoint import MTP
from specjax.drafters.mtp.network import BORROWED
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.families import FAMILIES
from specjax.models.network import Weights

log = logging.getLogger(__name__)


class UnrolledStudent(NetworkStudent):
    def predict(self, weights: Weights, batch: PackedBatch, teacher: TeacherPass) -> Prediction:
        """At position t, depth k reads token t + k + 1, as when drafting from the features at t."""
        head, span = self.module(weights), batch.span

        def step(head: PyTree, before: Array, sequences: PyTree, ahead: int) -> tuple:
            later = replace(span, tokens=jnp.roll(span.tokens, -ahead, 1), offsets=span.offsets + ahead - 1)
            return head(self.ops, before, sequences, later)

        apply = jax.checkpoint(step, static_argnums=3) if self.options.train.remat else step
        before = head.fuse(self.ops, teacher.features, span.live)
        sequences, outputs = self.ops.sequences(batch.positions, self.dtype), []
        for ahead in range(1, self.depth + 1):
            hidden, before, sequences = apply(head, before, sequences, ahead)
            outputs.append(jnp.roll(hidden, ahead, 1))
        logits = FactoredLogits(jnp.stack(outputs, 2), weights[OUTPUT].astype(self.dtype))
        return logits, batch.counted(self.depth, needs_features=True)


class EagleStudent(FeatureStudent, UnrolledStudent):
    card = CardHeader("An EAGLE-3 head", "speculators", ("eagle3",))
    config: HeadConfig

    def __init__(self, options: DistillConfig, setup: Setup) -> None:
        target, head, self.is_new = setup.target, options.head, options.student == NEW_HEAD
        if self.is_new:
            options.require_keys_for("a head", "train.embeddings", "head.")
            taps = head.taps or taps_of_new_head(len(target.config.layers))
            base.require_fit("head", target.config, taps, head.kv_heads)
            raw = new_head(target, taps, head.vocabulary, head.kv_heads)
        else:
            options.require_keys_for("a head that has its shape already", "train.embeddings", "head.unroll")
            raw = speculators_config(setup.draft.raw, setup.draft_config, target)
        super().__init__(options, setup, raw)
        self.taps, self.depth = self.config.taps, head.unroll

    def _passing_on_one_tap(self, scale: Float[np.ndarray, " F"]) -> Float[np.ndarray, "H F"]:
        """Late features already mean something to the output layer, where random ones are noise."""
        last, width = len(self.setup.target.config.layers), self.config.hidden
        first = width * max((index for index, tap in enumerate(self.taps) if tap < last), default=0)
        size = np.sqrt(np.mean(scale[first : first + width] ** -2))
        return np.eye(width, len(scale), first, "f") / scale / size

    def _drawn(self, name: str, scale: Float[np.ndarray, " F"]) -> np.ndarray:
        shape, config = self.layout[name].shape, self.config
        if name == "fc.weight":
            return self._passing_on_one_tap(scale)
        if len(shape) == 1:
            return np.ones(shape)
        if re.search("o_proj|down_proj", name):
            return np.zeros(shape)
        weight = self._random(name)
        if "q_proj" in name:
            # The new token reaches the output only through attention, so a node starts by seeing itself.
            keys = self._random(name.replace("q_proj", "k_proj")).reshape(config.kv_heads, -1)
            return (weight + keys.repeat(config.heads // config.kv_heads, 0).reshape(shape)) / 2**0.5
        return weight

    def flat_files(self, weights: Arrays) -> dict[str, str | bytes]:
        """In SpecForge's layout and names, which every version of SGLang reads."""
        if setting := layouts.beyond_sglang(self.raw):
            log.warning("There is no flat export, as SGLang does not run a head with %s", setting)
            return {}
        tensors = {
            name.replace("layers.0.", "midlayer."): x
            for name, x in self.published(self._rounded(weights)).items()
            if name != EMBEDDING or not self.is_new  # every reader then takes the target's
        }
        return base.checkpoint_files(layouts.flat_config(self.raw), tensors)


class MtpStudent(UnrolledStudent):
    """The target's own head, or an exported one. It is unrolled as in FastMTP (Cai et al., 2025)."""

    card = CardHeader("A prediction head", "speculators", (MTP,))
    borrowed = BORROWED

    def __init__(self, options: DistillConfig, setup: Setup) -> None:
        options.require_keys_for("a prediction head, which keeps its shape and embeddings", "head.unroll")
        super().__init__(options, setup, setup.draft.raw)
        self.taps, self.depth = setup.draft_config.taps, options.head.unroll

    def is_trained(self, name: str) -> bool:
        return name not in BORROWED

    def published(self, weights: Arrays) -> Arrays:
        own = FAMILIES[self.config.family].published({k: x for k, x in weights.items() if k not in BORROWED})
        return {name.removeprefix("model."): weight for name, weight in own.items()}
