"""From names to a decoder, in two steps, so that mistakes are found before any weights are fetched."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from specjax.api import parts
from specjax.api.decoder import Decoder
from specjax.api.parts import AUTO
from specjax.api.weights import Replacement
from specjax.core.loop import Loop
from specjax.core.protocols import Drafter, Model, Policy, Processor, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.lookup import NoDrafter
from specjax.drafters.mtp.checkpoint import MTP, head_of
from specjax.drafters.mtp.network import MtpModel, WithBorrowed
from specjax.drafters.registry import drafter_for, method_of, network
from specjax.drafters.translated import TranslatedDrafter, Translation, translation
from specjax.drafters.wrapped import WrappedDrafter
from specjax.engine import hosts, memory
from specjax.engine.controller import Controller
from specjax.engine.costs import cost_table
from specjax.engine.fixed_tree import Tree
from specjax.engine.programs import Runtime
from specjax.engine.runner import ModelRunner
from specjax.kernels.selection import backend_being_built, choose_backend, start_building
from specjax.kernels.xla.backend import Backend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.names import Name, OwnModel, open_model
from specjax.models.checkpoints.tokenization import have_same_ids
from specjax.models.checkpoints.toy import Untrained
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.model import LanguageModel
from specjax.models.network import Network, WeightFormat
from specjax.models.sharding import make_mesh, sharding
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import COUNT, checked_number, choice, optional

log = logging.getLogger(__name__)

Loaded = dict[tuple[Checkpoint, WeightFormat], Any]
BITS = {"full": 0, "int8": 8, "int4": 4}
_OF_THE_TARGET = ("target", "dtype", "mesh", "target_weights")  # what `Decoder.using` cannot change


def load(
    target: Name | Model,
    draft: Name | Drafter | None = None,
    gamma: int | str | Policy = AUTO,
    verifier: str | Verifier = AUTO,
    dtype: str = "bfloat16",
    mesh: Mapping[str, int] | Mesh | None = None,
    batch_size: int = 8,
    *,
    shard_draft: bool = False,
    draft_weights: str = AUTO,
    draft_vocabulary: int | None = None,
    target_weights: str = "full",
    processors: Sequence[Processor | str] = (),
    prefix_cache: float = 1.0,
    lookup: bool | str = True,
) -> Decoder:
    """Loads a target model and its draft. An object of your own may also be named as `FILE.py:NAME`.

    Args:
        target: A hub id, a folder or a `Model`.
        draft: The hub id or folder of a small model, an EAGLE-3 head or a block draft; "lookup" or "history"
            for n-gram drafting; "mtp" for the target's multi-token prediction layer; "self" for a 4-bit copy
            of the target; or a `Drafter`. None decodes without speculation.
        gamma: The number of tokens to draft in each round, a `Tree` or a `Policy`. "auto" adapts the draft to
            the text and the machine, and stops drafting when it does not pay.
        verifier: "token", "block", "coupled" or a `Verifier`. "auto" chooses "block" if `gamma` is a number
            and the draft is not "history", and otherwise "coupled".
        dtype: "bfloat16" or "float32", for weights and caches.
        mesh: Sizes of the axes "data", "model" and "expert", or a `Mesh`. Default: all devices, on "model".
        batch_size: Rows decoded at once. Further prompts queue.
        shard_draft: Split a draft model over the mesh like the target, instead of copying it to each device.
        draft_weights: "full", "int8" or "int4". "auto" chooses "int4" for "self", "full" under a fixed gamma,
            and otherwise the fastest on this backend.
        draft_vocabulary: A draft model proposes only token ids below this. Heads with a vocabulary of their
            own refuse it.
        target_weights: "int8" or "int4" quantises the target. The output is then exactly the quantised
            model's.
        processors: Logits processors, applied in this order to both the target and the draft.
        prefix_cache: The memory for prefix caching, in GiB on each device. 0 turns it off.
        lookup: True adds prompt lookup's guess to the draft's tree, and "history" adds a guess from earlier
            answers. False adds none.
    """
    return Setup(**locals()).load()


class Setup:
    """The arguments of `load`, checked, with the models' configs and tokenizers."""

    draft: Any  # a Drafter, or whatever `open_model` gives
    draft_config: Any  # of a draft network, fitted to the target; its method says of which type
    _translation: Translation | None = None  # for a draft model with another tokenizer

    def __init__(
        self,
        devices: Sequence[jax.Device] | None = None,
        open_model: Callable[..., Any] = open_model,  # gives a Checkpoint, or a Shape to stand in for one
        **arguments: Any,
    ) -> None:
        """Any argument of `load` that is left out has its default."""
        given = {name: each.default for name, each in inspect.signature(load).parameters.items()} | arguments
        self.processors, self.gamma = parts.processors(given["processors"]), parts.gamma(given["gamma"])
        draft, self.lookup = parts.draft(given["draft"]), parts.lookup(given["lookup"])
        self.verifier = parts.verifier(given["verifier"], parts.is_controlled(self.gamma, draft))
        parts.require_trees(self.gamma, self.verifier)
        self.prefix_cache = checked_number("prefix_cache", given["prefix_cache"], (False, 0, 1e6))
        self.batch_size = checked_number("batch_size", given["batch_size"])
        if (dtype := given["dtype"]) not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
            raise SpecjaxError(f"dtype is {dtype!r:.80}; give bfloat16 or float32")
        self.dtype = dtype
        self.shard_draft = bool(given["shard_draft"])
        self.mesh = make_mesh(given["mesh"], devices)
        start_building(self.mesh)
        self.target_format = WeightFormat(BITS[choice("target_weights", given["target_weights"], list(BITS))])
        self._draft_weights = choice("draft_weights", given["draft_weights"], [AUTO, *BITS])
        self._draft_vocabulary = optional("draft_vocabulary", given["draft_vocabulary"], COUNT)
        # For `using`. Parts that were named are objects by now, so that they are made once.
        self._arguments = given | {"draft": draft, "gamma": self.gamma, "processors": self.processors}
        self._arguments |= {} if given["verifier"] == AUTO else {"verifier": self.verifier}
        if draft is None or self.gamma == 0:
            parts.require_nothing_idle(self.gamma, self.verifier)
            # With the coupled verifier and nothing to verify, a round is one seeded draw from the target.
            draft, self.verifier, self.gamma = NoDrafter(), VERIFIERS["coupled"], 0

        target = parts.target(given["target"])
        self.target = target if isinstance(target, Checkpoint) else open_model(target)
        if not (method := method_of(self.target.config)).stands_alone:
            cause = f"{self.target.name!r} is {method.description}"
            raise SpecjaxError(f"{cause}; give it as the draft of its own target")
        if self.target_format.bits or devices:
            self._require_checkpoint("be quantised" if self.target_format.bits else "be planned for")
        self._wrapper = draft if isinstance(draft, WrappedDrafter) and draft.inner_name else None
        self._set_draft(parts.draft(self._wrapper.inner_name) if self._wrapper else draft, open_model)

    def _set_draft(
        self, draft: Drafter | Checkpoint | Name | None, open_model: Callable[[Name], Checkpoint]
    ) -> None:
        if draft is None:
            raise SpecjaxError("the draft wraps nothing; give it a drafter, or a draft's name")
        if isinstance(draft, Drafter):
            parts.checked_taps(() if draft.taps is None else draft.taps, self.target)
            self.draft = draft
        elif draft == "self":
            self._require_checkpoint("draft for itself")
            stored = self.target.config.quantisation
            if self.target_format.bits == 4 or (stored and stored.scheme.kind == "int4"):
                raise SpecjaxError("an int4 target is its own 4-bit copy; give another draft than 'self'")
            self.draft, self.draft_config = self.target, self.target.config
            self._draft_weights = self._draft_weights.replace(AUTO, "int4")
        else:
            draft = head_of(self.target) if draft == MTP else draft
            self.draft = draft if isinstance(draft, Checkpoint) else open_model(draft)
            if (method := method_of(self.draft.config)).stands_alone:
                self._translation = self._translation_for(self.draft)
            else:
                self.target.require_same_tokenizer(self.draft)
                self._require_checkpoint(f"take {method.description}")
                if self._draft_vocabulary is not None and not method.may_be_cut:
                    raise SpecjaxError("a head has its own vocabulary; leave draft_vocabulary unset")
            self.draft_config = method.fit(self.draft.config, self.target.config, self.draft.name)

    def _translation_for(self, draft: Checkpoint) -> Translation | None:
        tokenizers = [getattr(model, "tokenizer", None) for model in (self.target, draft)]  # a Shape has none
        if have_same_ids(*tokenizers):
            return None
        if any(layer.is_recurrent for layer in draft.config.layers):
            raise SpecjaxError(
                f"{draft.name!r} has recurrent layers, and another tokenizer than {self.target.name!r}; "
                "choose a draft with attention alone, or with the target's tokenizer"
            )
        return translation(*tokenizers, self.target.config.vocabulary, draft.config.vocabulary)

    def _require_checkpoint(self, to: str) -> None:
        if isinstance(self.target, OwnModel):
            raise SpecjaxError(f"a target of your own cannot {to}; give a hub id or a folder for that")

    @functools.cached_property
    def backend(self) -> Backend:
        """It waits for the CPU kernels' build, and tries a GPU's, so every quicker check comes first."""
        return choose_backend(self.mesh)

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.backend)

    @property
    def _is_auto(self) -> bool:
        return self.gamma == AUTO or isinstance(self.gamma, Controller)

    def _draft_format(self, backend: Backend) -> WeightFormat:
        fastest = backend.draft_weights if self._is_auto else "full"
        if fastest == "int8" and self.target_format.bits and method_of(self.draft.config).stands_alone:
            fastest = "int4"  # beside a cheaper target, its steps cost more than the drafts that it loses
        cut = self._draft_vocabulary
        return WeightFormat(
            BITS[self._draft_weights.replace(AUTO, fastest)],
            cut if cut and cut < self.draft_config.vocabulary else None,
        )

    def abstract_models(self, backend: Backend | None = None) -> list[Any]:
        """The target and any draft model, as shapes. A target of the user's own is as they gave it."""
        backend = backend or self.backend
        models: list[Network | Model] = [
            self.target.model
            if isinstance(self.target, OwnModel)
            else LanguageModel(self.target.config, self.dtype, backend, True, self.target_format)
        ]
        if not isinstance(self.draft, Drafter):
            models.append(
                network(self.draft_config, self.dtype, backend, self.shard_draft, self._draft_format(backend))
            )
            if isinstance(head := models[1], MtpModel) and isinstance(models[0], Network):
                head.leave_to(models[0])
        return models

    def stored_weights(self, checkpoint: Checkpoint, model: Network) -> Any:
        """A head that comes with no embedding uses the target's."""

        @functools.cache
        def of_target() -> StoredWeights:
            return self.target.weights(self.abstract_models()[0].stored_shapes())

        stands_alone = method_of(model.config).stands_alone
        stored = checkpoint.weights(model.stored_shapes(), None if stands_alone else of_target)
        return WithBorrowed(stored, of_target()) if isinstance(model, MtpModel) else stored

    def load_models(self, loaded: Loaded, backend: Backend | None = None) -> list[Any]:
        """The target and any draft model. Those that are not in `loaded` are read, and added to it."""
        # The CPU kernels may go on compiling while weights download and load.
        expected = backend or backend_being_built(self.mesh) or self.backend
        models = list(zip((self.target, self.draft), self.abstract_models(expected), strict=False))
        networks = [(source, x) for source, x in models if isinstance(x, Network)]  # a user's own has weights
        self._require_agreement([model for _, model in networks])
        # The draft comes first, as its download is the shorter.
        missing = [(source, x) for source, x in networks[::-1] if (source, x.weight_format) not in loaded]
        held = [*loaded.values(), *(model for _, model in missing[::-1])]
        memory.require_room(held, self.mesh, memory.room_on_each_device(self.mesh))
        stored = [self.stored_weights(*pair) for pair in missing]
        if jax.process_count() > 1:  # a folder's first hash reads all of it
            revisions = [source.revision() for source, _ in missing if not isinstance(source, Untrained)]
            hosts.require_agreement("weights", revisions)
        for (source, model), weights in zip(missing, stored, strict=True):
            log.info("Loading %s", source.name)
            with memory.explained_exhaustion():
                model.identity = getattr(weights, "identity", None)  # random weights have none
                model.load_weights(weights.read)
                model.identity = None
            self._note_origin(source, model, weights)
        if backend is None and expected != self.backend:  # the build has failed
            for _, model in missing:
                model.params.clear()  # to make room
            return self.load_models(loaded, self.backend)
        target = loaded.get((self.target, self.target_format))
        for source, model in missing:
            if target and (stale := {x: its for x, its in model.borrowed.items() if its in target.replaced}):
                model = model.with_weights({name: target.weight(its) for name, its in stale.items()})
            loaded[source, model.weight_format] = model
        hosts.wait_for_all()
        return [loaded[source, x.weight_format] if isinstance(x, Network) else x for source, x in models]

    def _note_origin(self, source: Checkpoint, model: Network, weights: Any) -> None:
        model.target, model.borrowed = self.target, getattr(weights, "borrowed", {})
        if source is self.target:  # or its copy, as a draft
            model.published = weights.published(names := model.stored_shapes())
            model.borrowed = {name: name for name in names}

    def _require_agreement(self, networks: list[Network]) -> None:
        all_parts = self.draft, self.verifier, self._wrapper, self.gamma, *self.processors
        kinds = [type(part).__name__ for part in all_parts]
        gamma = self.gamma.max_gamma if isinstance(self.gamma, Policy) else self.gamma
        kinds += [str(self.lookup), str(self.gamma) * isinstance(self.gamma, Tree)]
        formats = [(x.config, x.dtype, x.split, x.weight_format) for x in networks]
        hosts.require_agreement(
            "models or options", formats, kinds, gamma, self.batch_size, self.mesh.shape, self.prefix_cache
        )

    def _drafter_for(self, model: Any, target: Any) -> Drafter:
        if isinstance(model, MtpModel):
            model.take_from(target)
        if self._translation is None:
            return drafter_for(model)
        tables = hosts.to_devices(self._translation, sharding(self.mesh, ()))
        return TranslatedDrafter(model, tables, model.config.context)

    def runner(self, models: list[Any], prefix_cache: float = 0) -> ModelRunner:
        target, *drafts = models
        drafter = self._drafter_for(drafts[0], target) if drafts else self.draft
        drafter = self._wrapper.around(drafter) if self._wrapper else drafter
        gamma = self.gamma
        if isinstance(gamma, str):
            ridge = self.backend.ridge * self.mesh.shape["data"]
            branches = self.verifier.takes_trees and target.takes_trees
            gamma = Controller(ridge, branches, block=drafter.block_size, learns=self.verifier.shares_noise)
        width, policy = (gamma, None) if isinstance(gamma, int) else (int(gamma.max_gamma), gamma)
        loop = Loop(
            target,
            drafter,
            self.verifier,
            width,
            policy=policy,
            processors=self.processors,
            lookup=self.lookup,
        )
        costs = cost_table if isinstance(policy, Controller) and policy.may_rest else None
        return ModelRunner(loop, self.runtime, self.target.config.context, prefix_cache, costs)

    def load(self, loaded: Loaded | None = None) -> Decoder:
        loaded = dict(loaded or {})
        models = self.load_models(loaded)
        runner = self.runner(models, self.prefix_cache)
        in_use = {key: x for key, x in loaded.items() if any(x is each for each in models)}
        ours = runner.loop.drafter

        def remake(**changes: object) -> Decoder:
            weights = changes.pop("weights", None)
            setup, kept, params = self._changed(changes), in_use, vars(ours).get("params")
            if weights is not None:
                with memory.explained_exhaustion(
                    "let go of earlier decoders, or give fewer weights at a time"
                ):
                    new = Replacement(models[0], weights)
                    kept = {key: new.successor(model) for key, model in in_use.items()}
                    setup._follow(new)
                params = new.swapped(params)
            other = setup.load(kept)
            is_same = "draft" not in changes and getattr(other.drafter, "model", None) in kept.values()
            if is_same and params is not None:  # which may have been assigned since
                other.drafter.params = params
            return other

        return Decoder(runner, self, remake)

    def _follow(self, new: Replacement) -> None:
        """What was given as an object gives way to its successor."""
        if isinstance(self.target, OwnModel):
            self.target = OwnModel(new.target, self.target.name)
        self.draft, self._arguments["draft"] = map(new.successor, (self.draft, self._arguments["draft"]))

    def _changed(self, changes: dict[str, Any]) -> "Setup":
        for name in changes:
            if name in _OF_THE_TARGET:
                raise SpecjaxError(f"`using` keeps the target as it is loaded; give {name} to specjax.load")
            choice("an argument of `using`", name, {"weights", *self._arguments} - {*_OF_THE_TARGET})
        arguments: dict[str, Any] = self._arguments | changes
        if arguments["draft"] in (None, "none") or arguments["gamma"] == 0:
            # Plain decoding leaves a verifier and a policy behind, unless they are asked for again.
            arguments |= (
                {"verifier": AUTO} | ({"gamma": AUTO} if isinstance(self.gamma, Policy) else {}) | changes
            )
        is_same_draft = "draft" not in changes and isinstance(self.draft, Checkpoint)
        arguments |= {"target": self.target, "mesh": self.mesh}
        other = Setup(open_model=(lambda name: self.draft) if is_same_draft else open_model, **arguments)
        other.backend, other.runtime = self.backend, self.runtime
        return other
