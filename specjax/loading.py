"""From names to a decoder, in two steps, so that mistakes are found before any weights are fetched."""

import difflib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from specjax import hosts, memory
from specjax.decoder import Decoder, defaults_of
from specjax.drafters.eagle import HeadDrafter
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.model import ModelDrafter
from specjax.drafters.none import NoDrafter
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.kernels import build, cpu, xla
from specjax.loop import Loop
from specjax.models.checkpoint import Checkpoint
from specjax.models.config import ModelConfig
from specjax.models.head import HeadModel
from specjax.models.head_config import HeadConfig
from specjax.models.model import LanguageModel
from specjax.models.network import Network
from specjax.models.sharding import make_mesh
from specjax.models.weights import StoredWeights
from specjax.protocols import Drafter, Verifier
from specjax.requests import checked_number
from specjax.verifiers import VERIFIERS

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]


def load(
    target: Name,
    draft: Name | Drafter | None = None,
    gamma: int = 4,
    verifier: str | Verifier = "block",
    dtype: str = "bfloat16",
    mesh: Mapping[str, int] | Mesh | None = None,
    batch_size: int = 8,
    *,
    shard_draft: bool = False,
) -> Decoder:
    """Loads a target, and whatever drafts for it.

    Args:
        target: A hub id or a folder.
        draft: A model or an EAGLE-3 head by hub id or folder, "lookup", a `Drafter`, or None (plain).
        gamma: Tokens drafted in each round.
        verifier: "token", "block", "coupled" or a `Verifier`.
        dtype: "bfloat16" or "float32", for weights and caches.
        mesh: Sizes of the axes "data" and "model", or a `Mesh`. Default: all devices, on "model".
        batch_size: Rows decoded at once. Further prompts queue.
        shard_draft: Split a draft model over the mesh like the target, instead of copying it to each device.
    """
    return Setup(target, draft, gamma, verifier, dtype, mesh, batch_size, shard_draft).load()


class Setup:
    """The arguments of `load`, checked, with the models' configs and tokenizers."""

    def __init__(
        self,
        target: Name,
        draft: Any,
        gamma: int,
        verifier: Any,
        dtype: Any,
        mesh: Any,
        batch_size: int,
        shard_draft: bool,
        devices: Sequence[Any] | None = None,
        open_model: Callable[[Name], Any] = Checkpoint,
    ) -> None:
        self.gamma, self.batch_size = checked_number("gamma", gamma), checked_number("batch_size", batch_size)
        verifier = VERIFIERS.get(verifier, verifier) if isinstance(verifier, str) else verifier
        if not isinstance(verifier, Verifier):
            raise SpecjaxError(f"verifier is {verifier!r:.80}; give {', '.join(VERIFIERS)} or a Verifier()")
        if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
            raise SpecjaxError(f"dtype is {dtype!r:.80}; give bfloat16 or float32")
        if not isinstance(draft, str | os.PathLike | Drafter | None):
            raise SpecjaxError(f"draft is {draft!r:.80}; give a model's name, 'lookup', a Drafter() or None")
        self.verifier, self.dtype, self.shard_draft = verifier, dtype, bool(shard_draft)
        self.mesh = make_mesh(mesh, devices)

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
        elif difflib.get_close_matches(str(draft), ["lookup"], cutoff=0.8) and not os.path.exists(draft):
            raise SpecjaxError(f"draft is {draft!r}; did you mean 'lookup'?")
        else:
            self.draft = open_model(draft)
            self.target.require_same_tokenizer(self.draft)
            self.draft_config = self.draft.config
            if isinstance(self.draft.config, HeadConfig):
                self.draft_config = self.draft.config.fitted_to(self.target.config, self.draft.name)

    @classmethod
    def with_defaults(cls, **arguments: Any) -> "Setup":
        return cls(**defaults_of(load) | arguments)

    def blank_models(self, ops: ModuleType = xla) -> list[Any]:
        """The target and any draft model, as shapes."""
        models: list[Network] = [LanguageModel(self.target.config, self.dtype, self.mesh, ops)]
        if not isinstance(self.draft, Drafter):
            models.append(network(self.draft_config, self.dtype, self.mesh, ops, self.shard_draft))
        return models

    def engine(self, models: list[Any]) -> Engine:
        drafter = drafter_for(models[1]) if models[1:] else self.draft
        loop = Loop(models[0], drafter, self.verifier, self.gamma)
        return Engine(loop, self.mesh, self.target.config.context)

    def load(self) -> Decoder:
        return Decoder(self.engine(self.filled_models({})), self.target, self.batch_size)

    def stored_weights(self, checkpoint: Checkpoint, model: Network) -> StoredWeights:
        """A head that comes with no embedding uses the target's."""

        def of_target() -> StoredWeights:
            return self.target.weights(self.blank_models()[0].stored_shapes())

        return checkpoint.weights(model.stored_shapes(), of_target if isinstance(model, HeadModel) else None)

    def filled_models(self, loaded: dict[Checkpoint, Any], ops: ModuleType | None = None) -> list[Any]:
        """The target and any draft model. Those that are not in `loaded` are read, and added to it."""
        models, checkpoints = self.blank_models(ops or choose_kernels(self.mesh)), (self.target, self.draft)
        # Every file is checked before any is read, and the draft's first, as its download is the shorter.
        pairs = [pair for pair in zip(checkpoints, models, strict=False) if pair[0] not in loaded][::-1]
        held = [*loaded.values(), *(model for _, model in pairs[::-1])]
        memory.require_room(held, self.mesh, memory.room_on_each_device(self.mesh))
        configs = [(model.config, model.dtype, model.split) for model in models]
        options = [type(part).__name__ for part in (self.draft, self.verifier)], self.gamma, self.batch_size
        hosts.require_agreement("models or options", configs, options, self.mesh.shape)
        stored = [self.stored_weights(*pair) for pair in pairs]
        hosts.require_agreement("weights", [weights.sample() for weights in stored])
        for (checkpoint, model), weights in zip(pairs, stored, strict=True):
            log.info("Loading %s", checkpoint.name)
            with memory.explained_exhaustion():
                model.fill(weights.read)
            loaded[checkpoint] = model
        hosts.wait_for_all()
        return [loaded[checkpoint] for checkpoint in checkpoints[: len(models)]]


def network(config: ModelConfig, dtype: str, mesh: Mesh, ops: ModuleType, split: bool) -> Network:
    return (HeadModel if isinstance(config, HeadConfig) else LanguageModel)(config, dtype, mesh, ops, split)


def drafter_for(model: Any) -> Drafter:
    return HeadDrafter(model) if isinstance(model, HeadModel) else ModelDrafter(model)


def choose_kernels(mesh: Mesh) -> ModuleType:
    """Our C++ on a single CPU device, if it builds. XLA everywhere else."""
    choice = os.environ.get("SPECJAX_KERNELS") or "auto"
    if choice not in ("auto", "xla"):
        raise SpecjaxError(f"SPECJAX_KERNELS is {choice!r}; set it to auto or xla")
    one_cpu = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
    return cpu if choice == "auto" and one_cpu and build.load() else xla
