"""An experiment's models and prompts. One target is in memory at a time, with the drafts of its cells."""

import functools
import gc
import logging
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from specjax.api import chats
from specjax.api.loading import Setup
from specjax.api.parts import is_controlled, verifier_name
from specjax.api.requests import requests_for
from specjax.core.loop import TraceHook
from specjax.core.protocols import Draft, Verifier
from specjax.core.trees import pick
from specjax.core.verifiers import VERIFIERS
from specjax.engine import memory
from specjax.engine.controller import Controller
from specjax.engine.engine import Engine, serve
from specjax.engine.fixed_tree import Tree
from specjax.engine.history import History
from specjax.engine.outputs import RequestOutput, RoundRecord
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.names import open_model
from specjax.models.sharding import sharding
from specjax.study.cells import AUTO, CONTROLLED, DECODING_KEYS, DRAFT_KEYS, REQUEST_KEYS, TARGET_KEYS, Cell
from specjax.study.config import Experiment
from specjax.study.prompt_sets import Conversation, choose_conversations
from specjax.study.protocols import FirstTokenAlone
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)


def overlap(draft: Draft, logp: Float32[Array, "B N V"]) -> Float32[Array, "B W"]:
    """Σ min(p, q) at each draft: the probability that one token drawn there is accepted."""
    assert draft.logq is not None
    before = logp[:, :-1] if draft.parents is None else pick(logp, draft.parents)
    return jnp.minimum(jax.nn.softmax(before), jax.nn.softmax(draft.logq)).sum(-1)


def reached(record: RoundRecord) -> int:
    """Drafts with no rejection before them. Later ones follow a text that was never written."""
    return min(record.proposed, record.accepted + 1)


class Bench:
    """Making one finds every mistake that can be found without weights."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self._open_model = experiment, functools.cache(open_model)
        self.date = str(date.today())  # a chat template's; a run that resumes puts its own here
        examples = {cell.prompt_set: cell for cell in experiment.cells}
        self.prompt_sets = {name: choose_conversations(experiment, cell) for name, cell in examples.items()}
        self._setups: dict[tuple, Setup] = {}
        self._target_in_memory: tuple | None = None
        self._loaded: dict[bool, dict] = {}  # by `shard_draft`
        self._runners: dict[Setup, ModelRunner] = {}
        self._variants: dict[tuple, ModelRunner] = {}
        self._learnt: dict[tuple, tuple[dict, History]] = {}
        self._has_warned = False
        for cell in experiment.cells:
            self.setup(cell)
        for cell in {cell.baseline.others: cell for cell in experiment.cells}.values():
            next(self.first_turns(cell))

    def conversations(self, cell: Cell) -> list[Conversation]:
        return self.prompt_sets[cell.prompt_set]

    def target(self, cell: Cell) -> Checkpoint:
        return self.setup(cell.baseline).target

    def has_own_verifier(self, cell: Cell) -> bool:
        return not isinstance(self.experiment.values["verifier"].get(cell.verifier, ""), str)

    def verifier(self, cell: Cell) -> Verifier:
        part = self.experiment.values["verifier"].get(cell.verifier, cell.verifier)
        if not isinstance(part, str):
            return part
        gamma = AUTO if cell.gamma == CONTROLLED else cell.gamma
        return VERIFIERS[verifier_name(part, is_controlled(gamma, self.experiment.value(cell, "draft")))]

    def setup(self, cell: Cell) -> Setup:
        """Fixed gammas and the built-in verifiers share one. A policy or a user's verifier may have state."""
        has_policy = cell.gamma == CONTROLLED
        keys = [*TARGET_KEYS, *(key for key in DRAFT_KEYS if cell.gamma and key != "policy")]
        is_apart = has_policy or self.has_own_verifier(cell)
        name = cell.labels(keys), cell.draft, is_apart and cell.verifier, has_policy and cell.gamma_name
        if name not in self._setups:
            widest = max(1, *(each.gamma for each in self.experiment.cells))
            arguments = {key: self.experiment.value(cell, key) for key in keys}
            arguments["draft"] = self.experiment.value(cell, "draft") if cell.gamma else None
            arguments["gamma"] = self.experiment.values["gamma"][cell.gamma_name] if has_policy else widest
            arguments["processors"] = self.experiment.processors
            if is_apart:
                arguments["verifier"] = self.verifier(cell)
            self._setups[name] = Setup(**arguments, open_model=self._open_model)
        return self._setups[name]

    def decoding(self, cell: Cell) -> dict[str, Any]:
        """Arguments of `generate`."""
        options = {key: self.experiment.value(cell, key) for key in DECODING_KEYS}
        options |= {key: self.experiment[key] for key in REQUEST_KEYS}
        variables = chats.checked_variables(options["chat_template_kwargs"])
        options["chat_template_kwargs"] = chats.fixed_date(self.target(cell), self.date) | variables
        return options | {"temperature": cell.temperature}

    def request(
        self, cell: Cell, seed: int, each: Conversation, answers: list[Json], **changes: Any
    ) -> Request:
        """A turn has the same seed in every cell."""
        stream = np.random.SeedSequence(seed, spawn_key=(each.prompt_id, len(answers)))
        options = {"seed": [int(stream.generate_state(1, np.uint64)[0])]}
        label = f"prompt {each.prompt_id}, turn {len(answers) + 1}"
        options = self.decoding(cell) | options | changes
        return requests_for(self.target(cell), [each.prompt_after(answers)], [label], **options)[0]

    def first_turns(self, cell: Cell, first_seed: int | None = None, **changes: object) -> Iterator[Request]:
        """Without end: every usable prompt, and then every one again with the next seed."""
        seed = self.experiment["seed"][0] if first_seed is None else first_seed
        while True:
            errors = []
            for each in self.conversations(cell):
                try:
                    request = self.request(cell, seed, each, [], **changes)
                except SpecjaxError as error:
                    errors.append(error)
                    continue
                if errors and not self._has_warned:
                    log.warning("Some prompts cannot be used. The first: %s", errors[0])
                    self._has_warned = True
                yield request
            if len(errors) == len(self.conversations(cell)):
                raise errors[0]
            seed += 1

    def warm_up_request(self, cell: Cell, budget: int) -> Request:
        request = next(self.first_turns(cell))
        return replace(request, prompt=request.prompt[:4]).with_params(
            max_new_tokens=min(request.budget, budget), eos_token_ids=()
        )

    def _loaded_runner(self, cell: Cell) -> ModelRunner:
        if (target := cell.labels(TARGET_KEYS)) != self._target_in_memory:
            self._loaded, self._runners, self._variants, self._learnt = {}, {}, {}, {}
            if self._target_in_memory is not None:
                gc.collect()  # a runner and its programs refer to each other
            self._target_in_memory = target
        if (setup := self.setup(cell)) not in self._runners:
            loaded = self._loaded.setdefault(setup.shard_draft, {})
            shared = setup.target, setup.target_format
            for other in self._loaded.values():
                loaded |= {shared: other[shared]} if shared in other else {}
            self._runners[setup] = setup.runner(setup.load_models(loaded))
        return self._runners[setup]

    def runner(self, cell: Cell, trace_hook: TraceHook = overlap, may_rest: bool = True) -> ModelRunner:
        """With `may_rest` off, gamma auto drafts in every round. Another target's runners are let go."""
        runner = self._loaded_runner(cell)
        if not cell.gamma:
            return runner
        is_auto = isinstance(runner.loop.policy, Controller)
        is_tree = isinstance(runner.loop.policy, Tree) and trace_hook is overlap
        key = runner, cell.verifier, cell.gamma, trace_hook, may_rest or not is_auto
        if key not in self._variants:
            changes: dict[str, Any] = {"trace_hook": trace_hook}
            if cell.gamma != CONTROLLED:
                changes["width"] = cell.gamma
                changes |= {} if self.has_own_verifier(cell) else {"verifier": self.verifier(cell)}
            elif is_auto and not may_rest:
                changes["policy"] = replace(cast(Controller, runner.loop.policy), may_rest=False)
            elif is_tree or (is_auto and self.verifier(cell).takes_trees):  # alpha is defined along a chain
                changes = {}
            if self.experiment["protocol"] and trace_hook is overlap:  # an audit is of the verifier itself
                changes["verifier"] = FirstTokenAlone(changes.get("verifier", runner.loop.verifier))
            self._variants[key] = runner.using(**changes)
            self._variants[key].history = History()
        return self._variants[key]

    def new_engine(self, cell: Cell, slots: int, prefix_cache: float = 0) -> Engine:
        """Refused before anything is allocated or compiled, if the shortest texts would not fit."""
        runner = self.runner(cell)
        rows, capacity = runner.rows_for(slots, slots), runner.capacity_for(1)
        shape = rows, runner.loop.width + 1, runner.loop.target.vocabulary // runner.mesh.shape["model"]
        logits = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(runner.mesh, ("rows",)))
        held = runner.params, runner.layout(rows, capacity), logits
        memory.require_room_for_caches(held, runner.mesh, rows, capacity)
        # No cell starts from what another has learnt, or finds the prompts that an earlier wave left.
        own = runner.using(prefix_cache=prefix_cache)
        own.learnt, own.history = self._learnt.setdefault((runner, cell), ({}, History()))
        return Engine(own, slots, low_latency=True)

    def new_output(self, cell: Cell, request: Request) -> RequestOutput:
        return RequestOutput(request, self.target(cell).tokenizer)

    def answer(
        self, cell: Cell, requests: list[Request], trace_hook: TraceHook = overlap
    ) -> list[RequestOutput]:
        """For audits, to which a round with no draft shows nothing."""
        outputs = [self.new_output(cell, request) for request in requests]
        for _ in serve(self.runner(cell, trace_hook, may_rest=False), outputs, cell.batch_size):
            pass
        return outputs
