"""From names to a decoder, in two steps, so that mistakes are found before any weights are fetched."""

import difflib
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from specjax.api.decoder import Decoder, defaults_of
from specjax.core.loop import Loop
from specjax.core.protocols import Drafter, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.eagle.config import HeadConfig
from specjax.drafters.eagle.drafter import HeadDrafter
from specjax.drafters.eagle.network import HeadModel
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.model import ModelDrafter
from specjax.drafters.none import NoDrafter
from specjax.engine import hosts, memory
from specjax.engine.controller import Controller
from specjax.engine.costs import cost_table
from specjax.engine.engine import Engine
from specjax.kernels.protocols import Backend
from specjax.kernels.selection import choose_backend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import open_model
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.config import ModelConfig
from specjax.models.model import LanguageModel
from specjax.models.network import AS_STORED, Network, WeightFormat
from specjax.models.sharding import make_mesh
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import checked_gamma, checked_number, choice, optional

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]
AUTO = "auto"
BITS = {"full": 0, "int8": 8, "int4": 4}


def load(
    target: Name,
    draft: Name | Drafter | None = None,
    gamma: int | str = AUTO,
    verifier: str | Verifier = AUTO,
    dtype: str = "bfloat16",
    mesh: Mapping[str, int] | Mesh | None = None,
    batch_size: int = 8,
    *,
    shard_draft: bool = False,
    draft_weights: str = AUTO,
    draft_vocabulary: int | None = None,
    target_weights: str = "full",
) -> Decoder:
    """Loads a target, and whatever drafts for it.

    Args:
        target: A hub id or a folder.
        draft: A model or an EAGLE-3 head by hub id or folder, "lookup", a `Drafter`, None, or "self" for a
            4-bit copy of the target.
        gamma: Tokens drafted in each round, or "auto" for whatever is fastest, none included.
        verifier: "token", "block", "coupled" or a `Verifier`. "auto" is "coupled", or with a number "block".
        dtype: "bfloat16" or "float32", for weights and caches.
        mesh: Sizes of the axes "data" and "model", or a `Mesh`. Default: all devices, on "model".
        batch_size: Rows decoded at once. Further prompts queue.
        shard_draft: Split a draft model over the mesh like the target, instead of copying it to each device.
        draft_weights: "full", "int8" or "int4". "auto" is "int4" for "self", "full" under a fixed gamma,
            and else the fastest.
        draft_vocabulary: A draft model proposes only the first so many tokens.
        target_weights: "int8" or "int4" makes the target another model, whose output is then the exact one.
    """
    weight_formats = draft_weights, draft_vocabulary, target_weights
    return Setup(target, draft, gamma, verifier, dtype, mesh, batch_size, shard_draft, *weight_formats).load()


class Setup:
    """The arguments of `load`, checked, with the models' configs and tokenizers."""

    def __init__(
        self,
        target: Name,
        draft: Any,
        gamma: int | str,
        verifier: Any,
        dtype: Any,
        mesh: Any,
        batch_size: int,
        shard_draft: bool,
        draft_weights: str,
        draft_vocabulary: int | None,
        target_weights: str,
        devices: Sequence[Any] | None = None,
        open_model: Callable[[Name], Any] = open_model,
    ) -> None:
        self.gamma, self.batch_size = checked_gamma(gamma), checked_number("batch_size", batch_size)
        if isinstance(verifier, str):
            verifier = VERIFIERS.get(verifier_name(verifier, self.gamma == AUTO), verifier)
        if not isinstance(verifier, Verifier):
            raise SpecjaxError(
                f"verifier is {verifier!r:.80}; give auto, {', '.join(VERIFIERS)} or, in Python, a Verifier()"
            )
        if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
            raise SpecjaxError(f"dtype is {dtype!r:.80}; give bfloat16 or float32")
        if not isinstance(draft, str | os.PathLike | Drafter | None):
            raise SpecjaxError(f"draft is {draft!r:.80}; give a model's name, 'lookup', a Drafter() or None")
        if isinstance(draft, str) and not os.path.exists(draft):
            for meant in difflib.get_close_matches(draft.lower(), ["lookup", "self"], cutoff=0.8):
                if draft != meant:
                    raise SpecjaxError(f"draft is {draft!r}; did you mean {meant!r}?")
        self.verifier, self.dtype, self.shard_draft = verifier, dtype, bool(shard_draft)
        self.mesh = make_mesh(mesh, devices)
        self.target_format = WeightFormat(BITS[choice("target_weights", target_weights, list(BITS))])
        self._draft_weights = choice("draft_weights", draft_weights, [AUTO, *BITS])
        self._draft_vocabulary = optional("draft_vocabulary", draft_vocabulary, (True, 1, math.inf))

        self.target = open_model(target)
        if isinstance(self.target.config, HeadConfig):
            raise SpecjaxError(
                f"{self.target.name!r} is an EAGLE-3 head; give it as the draft of its own target"
            )
        self.draft: Any  # a Drafter, or a model like the target
        if draft is None or draft == "none" or self.gamma == 0:
            # With the coupled verifier and nothing to verify, a round is one seeded draw from the target.
            self.draft, self.verifier, self.gamma = NoDrafter(), VERIFIERS["coupled"], 0
        elif draft == "lookup":
            self.draft = LookupDrafter()
        elif isinstance(draft, Drafter):
            self.draft = draft
        elif draft == "self":
            if target_weights == "int4":
                raise SpecjaxError("an int4 target is its own 4-bit copy; give another draft than 'self'")
            self.draft, self.draft_config = self.target, self.target.config
            self._draft_weights = self._draft_weights.replace(AUTO, "int4")
        else:
            self.draft = open_model(draft)
            self.target.require_same_tokenizer(self.draft)
            self.draft_config = self.draft.config
            if isinstance(self.draft.config, HeadConfig):
                self.draft_config = self.draft.config.fitted_to(self.target.config, self.draft.name)
                if draft_vocabulary is not None:
                    raise SpecjaxError("a head has its own vocabulary; leave draft_vocabulary unset")

    @classmethod
    def with_defaults(cls, **arguments: Any) -> "Setup":
        return cls(**defaults_of(load) | arguments)

    @functools.cached_property
    def backend(self) -> Backend:
        """Kernels are built and checked on first use, after every quicker check."""
        return choose_backend(self.mesh)

    def _draft_format(self) -> WeightFormat:
        fastest = self.backend.draft_weights if self.gamma == AUTO else "full"
        cut = self._draft_vocabulary
        return WeightFormat(
            BITS[self._draft_weights.replace(AUTO, fastest)],
            cut if cut and cut < self.draft_config.vocabulary else None,
        )

    def abstract_models(self, backend: Backend | None = None) -> list[Any]:
        """The target and any draft model, as shapes."""
        backend = backend or self.backend
        models: list[Network] = [
            LanguageModel(self.target.config, self.dtype, backend, True, self.target_format)
        ]
        if not isinstance(self.draft, Drafter):
            models.append(
                network(self.draft_config, self.dtype, backend, self.shard_draft, self._draft_format())
            )
        return models

    def engine(self, models: list[Any]) -> Engine:
        target, *drafts = models
        drafter, context = drafter_for(drafts[0]) if drafts else self.draft, self.target.config.context
        if isinstance(self.gamma, int):
            return Engine(Loop(target, drafter, self.verifier, self.gamma), self.backend, context)
        policy = Controller(self.backend.ridge * self.mesh.shape["data"], self.verifier.takes_trees)
        loop = Loop(target, drafter, self.verifier, policy.widths(1)[-1], policy=policy)
        return Engine(loop, self.backend, context, cost_table)

    def load(self) -> Decoder:
        return Decoder(self.engine(self.load_models({})), self.target, self.batch_size)

    def stored_weights(self, checkpoint: Checkpoint, model: Network) -> StoredWeights:
        """A head that comes with no embedding uses the target's."""

        def of_target() -> StoredWeights:
            return self.target.weights(self.abstract_models()[0].stored_shapes())

        return checkpoint.weights(model.stored_shapes(), of_target if isinstance(model, HeadModel) else None)

    def load_models(
        self, loaded: dict[tuple[Checkpoint, WeightFormat], Any], backend: Backend | None = None
    ) -> list[Any]:
        """The target and any draft model. Those that are not in `loaded` are read, and added to it."""
        models, checkpoints = self.abstract_models(backend), (self.target, self.draft)
        # Every file is checked before any is read, and the draft's first, as its download is the shorter.
        keys = [
            (checkpoint, model.weight_format) for checkpoint, model in zip(checkpoints, models, strict=False)
        ]
        pairs = [(key[0], model) for key, model in zip(keys, models, strict=True) if key not in loaded][::-1]
        held = [*loaded.values(), *(model for _, model in pairs[::-1])]
        memory.require_room(held, self.mesh, memory.room_on_each_device(self.mesh))
        configs = [(model.config, model.dtype, model.split, model.weight_format) for model in models]
        options = [type(part).__name__ for part in (self.draft, self.verifier)], self.gamma, self.batch_size
        hosts.require_agreement("models or options", configs, options, self.mesh.shape)
        stored = [self.stored_weights(*pair) for pair in pairs]
        hosts.require_agreement("weights", [weights.sample() for weights in stored])
        for (checkpoint, model), weights in zip(pairs, stored, strict=True):
            log.info("Loading %s", checkpoint.name)
            with memory.explained_exhaustion():
                model.load_weights(weights.read)
            loaded[checkpoint, model.weight_format] = model
        hosts.wait_for_all()
        return [loaded[key] for key in keys]


def network(
    config: ModelConfig,
    dtype: str,
    backend: Backend,
    split: bool,
    weight_format: WeightFormat = AS_STORED,
) -> Network:
    kind = HeadModel if isinstance(config, HeadConfig) else LanguageModel
    return kind(config, dtype, backend, split, weight_format)


def verifier_name(name: str, is_controlled: bool) -> str:
    """Under `coupled` the controller's choices cannot change a text, and drafts may be trees."""
    return name if name != AUTO else "coupled" if is_controlled else "block"


def drafter_for(model: Any) -> Drafter:
    return HeadDrafter(model) if isinstance(model, HeadModel) else ModelDrafter(model)
