"""An experiment's models and prompts. Each model loads once, however many cells use it."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from specjax.api.decoder import requests_for
from specjax.api.loading import Setup
from specjax.core.loop import TraceHook
from specjax.core.protocols import Draft
from specjax.core.trees import pick
from specjax.engine.controller import Controller
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput, RoundRecord
from specjax.engine.request import Request
from specjax.engine.scheduler import serve
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import open_model
from specjax.models.model import LanguageModel
from specjax.study.cells import CONTROLLED, PLAIN, Cell
from specjax.study.config import Experiment
from specjax.study.prompt_sets import Conversation, choose_conversations
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


def overlap(draft: Draft, logp: Float32[Array, "B N V"]) -> Float32[Array, "B W"]:
    """Σ min(p, q) at each draft: the chance that one token drawn there can be accepted."""
    assert draft.logq is not None
    before = logp[:, :-1] if draft.parents is None else pick(logp, draft.parents)
    return jnp.minimum(jax.nn.softmax(before), jax.nn.softmax(draft.logq)).sum(-1)


def reached(record: RoundRecord) -> int:
    """Drafts with no rejection before them. Later ones follow a text that never came to be."""
    return min(record.proposed, record.accepted + 1)


class Bench:
    """Making one finds every mistake that can be found without weights."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.conversations = experiment, choose_conversations(experiment)
        keys = "target", "dtype", "mesh", "shard_draft", "draft_weights", "draft_vocabulary", "target_weights"
        shared = {key: experiment[key] for key in keys} | {"open_model": functools.cache(open_model)}
        self._setup = functools.partial(Setup.with_defaults, **shared)
        self.setups = {
            name: self._setup(draft=draft, gamma=1)
            for name, draft in {**experiment.drafts, PLAIN: None}.items()
        }
        self.target: Checkpoint = self.setups[PLAIN].target
        self._loaded: dict[tuple, LanguageModel] = {}
        self._engines: dict[tuple, Engine] = {}
        self._variants: dict[tuple, Engine] = {}
        self._has_warned = False
        next(self.first_turns(experiment.cells[0]))

    def request(
        self, cell: Cell, seed: int, each: Conversation, answers: list[str], **changes: Any
    ) -> Request:
        """A turn has the same seed in every cell."""
        stream = np.random.SeedSequence(seed, spawn_key=(each.prompt_id, len(answers)))
        options = {"temperature": cell.temperature, "seed": [int(stream.generate_state(1, np.uint64)[0])]}
        label = f"prompt {each.prompt_id}, turn {len(answers) + 1}"
        options = self.experiment.decoding | options | changes
        return requests_for(self.target, [each.prompt_after(answers)], [label], **options)[0]

    def first_turns(self, cell: Cell, first_seed: int | None = None, **changes: Any) -> Iterator[Request]:
        """Without end: every usable prompt, and then every one again with the next seed."""
        seed = self.experiment["seed"][0] if first_seed is None else first_seed
        while True:
            errors = []
            for each in self.conversations:
                try:
                    request = self.request(cell, seed, each, [], **changes)
                except SpecjaxError as error:
                    errors.append(error)
                    continue
                if errors and not self._has_warned:
                    log.warning("Some prompts cannot be used. The first: %s", errors[0])
                    self._has_warned = True
                yield request
            if len(errors) == len(self.conversations):
                raise errors[0]
            seed += 1

    def warm_up_request(self, cell: Cell, budget: int) -> Request:
        request = next(self.first_turns(cell))
        return replace(request, prompt=request.prompt[:4], budget=min(request.budget, budget), end_tokens=())

    def _loaded_engine(self, draft: str, controlled_by: str | None) -> Engine:
        """Fixed gammas and their verifiers share one. A controller has its own state and form of draft."""
        key = draft, controlled_by
        if key not in self._engines:
            setup = self.setups[draft]
            if controlled_by:
                setup = self._setup(
                    draft=self.experiment.drafts[draft], verifier=self.experiment.verifiers[controlled_by]
                )
            self._engines[key] = setup.engine(setup.load_models(self._loaded))
        return self._engines[key]

    def engine(self, cell: Cell, trace_hook: TraceHook = overlap, may_rest: bool = True) -> Engine:
        """With `may_rest` off, gamma auto drafts in every round."""
        if not cell.gamma:
            return self._loaded_engine(PLAIN, None)
        is_controlled, verifier = cell.gamma == CONTROLLED, self.experiment.verifiers[cell.verifier]
        key = cell.draft, cell.verifier, cell.gamma, trace_hook, may_rest or not is_controlled
        if key not in self._variants:
            engine = self._loaded_engine(cell.draft, cell.verifier if is_controlled else None)
            changes: dict[str, Any] = {"trace_hook": trace_hook}
            if not is_controlled:
                changes |= {"verifier": verifier, "width": cell.gamma}
            elif not may_rest:
                changes["policy"] = replace(cast(Controller, engine.loop.policy), may_rest=False)
            elif verifier.takes_trees:  # alpha is defined along a chain
                changes = {}
            self._variants[key] = engine.variant(**changes)
        return self._variants[key]

    def new_output(self, request: Request) -> RequestOutput:
        return RequestOutput(request, self.target.tokenizer)

    def answer(
        self, cell: Cell, requests: list[Request], trace_hook: TraceHook = overlap
    ) -> list[RequestOutput]:
        """For audits, to which a round with no draft shows nothing."""
        outputs = [self.new_output(request) for request in requests]
        for _ in serve(self.engine(cell, trace_hook, may_rest=False), outputs, cell.batch_size):
            pass
        return outputs
