"""DFlash or DSpark as the student, new or from a checkpoint."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32

from specjax.api.loading import Setup
from specjax.core.protocols import Span
from specjax.core.trees import pick
from specjax.distill import anchors, block_losses
from specjax.distill.anchors import Anchored
from specjax.distill.batches import Packed, Row
from specjax.distill.block_losses import BlockOutput
from specjax.distill.config import BlockOptions, HeadOptions, Recipe
from specjax.distill.losses import Output, Sums
from specjax.distill.students.base import Arrays, Card, InitialiserInputs, Prediction
from specjax.distill.students.features import FeatureStudent
from specjax.distill.teacher import TeacherPass
from specjax.drafters.block.config import BlockConfig, spread_taps
from specjax.drafters.block.layouts import new_config
from specjax.kernels.xla.operations import rotate
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.network import Weights
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

SIZES = {"dflash": 16, "dspark": 7}  # as published, like the two below
TAPS, MARKOV_RANK = 5, 256
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class BlockStudent(FeatureStudent):
    config: BlockConfig
    tables = (MARKOV_IN, MARKOV_OUT, "confidence_head.proj.weight")
    # XLA's own GPU products take in the transposes around attention, and then cannot tile a block of 7.
    compiler_options = MappingProxyType({"xla_gpu_enable_triton_gemm": False})

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        options, self._is_new = recipe.block, recipe.student in SIZES
        if (
            recipe.layers
            or recipe.data.student_share
            or recipe.train.embeddings
            or recipe.head != HeadOptions()
        ):
            raise SpecjaxError(
                "layers, data.student_share, train.embeddings and head.* are not for a block draft; drop them"
            )
        if not self._is_new and options != BlockOptions(anchors=options.anchors, decay=options.decay):
            raise SpecjaxError(
                f"{recipe.student!r} has its shape already; of the block.* keys, set only anchors and decay"
            )
        super().__init__(recipe, setup, _new(recipe, setup) if self._is_new else setup.draft.raw)
        if self.config.selector_rank:
            raise SpecjaxError(
                f"{recipe.student!r} is a DFlash 2, which cannot be trained; give dflash or dspark"
            )
        self.taps, self.steps = self.config.taps, self.config.drafts
        name = "DSpark" if self.config.markov_rank else "DFlash"
        library = "speculators" if self.config.layout == "speculators" else "transformers"
        self.card = Card(f"A {name} draft", library, (name.lower(),))

    @property
    def step_weights(self) -> Float32[np.ndarray, " K"]:
        published = np.interp(self.config.size, (8, 10, 16), (4, 5, 7))
        return np.exp(-np.arange(self.steps) / (self.recipe.block.decay or published)).astype(np.float32)

    def initial(self, inputs: InitialiserInputs) -> Callable[[str], np.ndarray]:
        if not self._is_new:
            return self._as_stored()
        makers = self._from_target(inputs)
        return lambda name: makers[name]() if name in makers else self._drawn(name)

    def _drawn(self, name: str) -> np.ndarray:
        """The text reaches a block only through attention, so each head starts by favouring what is near.

        Queries and keys get one bias, in RoPE's fastest channels, and it lines up less as they lie apart.
        """
        shape, dim = self.layout[name].shape, self.config.head_dim
        if re.search("[qk]_proj.bias", name):
            return 3.0 * (np.arange(shape[0]) % dim < 3 * dim / 16)
        if re.search("[qk]_norm", name):
            return np.full(shape, 1.3 * (64 / dim) ** 0.25)
        if re.search("bias|o_proj|down_proj|markov_w2|confidence", name):
            return np.zeros(shape)
        if len(shape) == 1:
            return np.ones(shape)
        return self._random(name) * (shape[1] ** 0.5 if name == MARKOV_IN else 1)

    def completed(self, batch: Packed, rows: Sequence[Row], seeds: Sequence[Sequence[int]]) -> Anchored:
        return anchors.anchored(batch, rows, min(self.recipe.block.anchors, self.recipe.train.length), seeds)

    def predict(self, weights: Weights, batch: Packed, teacher: TeacherPass) -> Prediction:
        """The heads get the text's own token before each draft."""
        assert isinstance(batch, Anchored)
        module, ops, size = (
            self.model.module(self.model.padded(self.folded(weights))),
            self.ops,
            self.config.size,
        )
        rotation, dtype = module.rotation(batch.span), ops.texts(batch.positions, self.dtype).dtype
        contexts = [
            anchors.Texts(rotate(k, rotation).astype(dtype), v.astype(dtype), batch.anchors.clip(0))
            for k, v in module.context(ops, teacher.features, batch.span.live)
        ]
        places, counted = batch.places(self.steps)
        tokens, start = anchors.at(batch.tokens, places), pick(batch.positions, places[..., 0]).ravel()
        span = Span(module.block_of(tokens[..., 0].ravel()), start, jnp.full_like(start, size))
        hidden = module(ops, anchors.attend, contexts, span, self.recipe.train.remat)[0][
            :, size - self.steps :
        ]
        before = markov = confidence = None
        if module.markov_head is not None:
            before, markov = weights[MARKOV_IN][tokens], weights[MARKOV_OUT].astype(self.dtype)
        hidden = hidden.reshape(*places.shape, -1)
        if module.confidence_head is not None:
            confidence = module.confidence_head(hidden, before)
        finish = self.model.module({}).finished_logits
        return BlockOutput(
            hidden, weights[OUTPUT].astype(self.dtype), finish, before, markov, confidence
        ), counted

    def compare(
        self, output: Output, counted: Bool[Array, "B A K"], teacher: Output, batch: Packed, frozen: Weights
    ) -> tuple[Sums, Output]:
        assert isinstance(batch, Anchored) and isinstance(output, BlockOutput)
        places, labels, options = batch.places(self.steps)[0], batch.following, self.recipe.train
        if (ids := self.token_ids(frozen)) is not None:
            teacher = replace(teacher, matrix=teacher.matrix[ids])
            labels = jnp.full(self.config.vocabulary, -1).at[ids].set(jnp.arange(len(ids)))[labels]
        wanted = block_losses.Wanted(places, anchors.at(labels, places), counted)
        weights = jnp.asarray(self.step_weights)
        return block_losses.compare(
            self.ops, options.loss, output, teacher, wanted, weights, options.temperature
        )

    def published(self, weights: Arrays) -> Arrays:
        """Only DeepSpec stores what is the target's."""
        borrowed = {EMBEDDING} if "d2t" in weights else {EMBEDDING, OUTPUT}
        kept = weights.keys() if self.config.layout == "DeepSpec" else weights.keys() - borrowed
        return super().published({name: weight for name, weight in weights.items() if name in kept})


def _new(recipe: Recipe, setup: Setup) -> Json:
    options, kind, target = recipe.block, str(recipe.student), setup.target.config
    layers = len(target.layers)
    taps = options.taps or sorted({min(tap, layers - 1) for tap in spread_taps(max(layers, 4), TAPS)})
    if taps[-1] > layers:
        raise SpecjaxError(f"layers {list(taps)} cannot be tapped; set block.taps to some from 0 to {layers}")
    # The last id is padding or the rarest token, and its embedding only has to differ from the anchors'.
    mask_token = target.vocabulary - 1 if options.mask_token is None else options.mask_token
    if mask_token >= target.vocabulary:
        raise SpecjaxError(f"block.mask_token is {mask_token}; give an id below {target.vocabulary:,}")
    if target.heads % (options.kv_heads or 1):
        raise SpecjaxError(f"block.kv_heads is {options.kv_heads}; give a divisor of {target.heads}")
    if options.markov_rank and kind != "dspark":
        raise SpecjaxError("block.markov_rank is set, and DFlash has no Markov head; set student to dspark")
    return new_config(
        setup.target,
        taps=list(taps),
        layers=options.layers,
        mlp=options.mlp or target.mlp,
        kv_heads=options.kv_heads,
        size=options.size or SIZES[kind],
        mask_token=mask_token,
        vocabulary=min(options.vocabulary or target.vocabulary, target.vocabulary),
        markov_rank=(options.markov_rank or MARKOV_RANK) if kind == "dspark" else 0,
    )
