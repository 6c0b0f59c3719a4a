"""Checks and times the real programs, on random weights. What is timed has texts that are all zeros."""

import functools
import math
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.api.decoder import Decoder
from specjax.api.loading import Setup, load
from specjax.core import trees
from specjax.core.protocols import PyTree, Span, TreeSpan
from specjax.distill.batches import Example
from specjax.distill.config import read_distill_config
from specjax.distill.planning import abstract_step
from specjax.engine import memory
from specjax.engine.controller import FULL, Controller
from specjax.engine.request import Request, rows_of
from specjax.engine.runner import ModelRunner
from specjax.engine.sampling_params import SamplingParams
from specjax.kernels.selection import choose_backend
from specjax.models.checkpoints import toy
from specjax.models.checkpoints.shapes import Shape

Figures = dict[str, float]  # by unit
REPEATS = 3
# The longer prompt ends a few slots before a seam between blocks of the cache.
PROMPT_LENGTHS, NEW_TOKENS = (5, 245), 32
SAMPLED: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 0.9}


def random_weight(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Each row is the one before it, shifted. Drawing 8 billion numbers would take minutes."""
    if len(shape) == 1:
        return np.full(shape, name != "d2t", np.float32)
    rows, random = math.prod(shape[:-1]), np.random.default_rng(list(name.encode()))
    noise = random.uniform(-0.03, 0.03, rows + shape[-1]).astype(jnp.dtype(dtype))
    return np.lib.stride_tricks.sliding_window_view(noise, shape[-1])[:rows].reshape(shape)


def best_seconds(work: Callable[[], object]) -> float:
    """The first call compiles, and does not count."""
    return min(timeit.repeat(work, number=1, repeat=1 + REPEATS)[1:])


def inexact_modes(folder: Path, head_dim: int, mesh: Mesh) -> list[str]:
    """Does the loop, with this chip's kernels, graphs and collectives, give plain decoding's tokens?

    On a small model with the target's heads. In float32, rounding is too small to decide a token.
    """
    folder.mkdir()
    toy.write_toy(folder, toy.CONFIG | {"hidden_size": 128, "intermediate_size": 256, "head_dim": head_dim})
    random = np.random.default_rng(0)
    prompts = [random.integers(256, size=length).tolist() for length in PROMPT_LENGTHS]
    options: dict = {"max_new_tokens": NEW_TOKENS, "temperature": [1, 0], "seed": 0, "eos_token_ids": []}
    plain = load(folder, dtype="float32", mesh=mesh, batch_size=len(prompts))
    expected = [result.tokens for result in plain.generate(prompts, **options)]

    def is_exact(decoder: Decoder) -> bool:
        results = decoder.generate(prompts, **options)
        return [each.tokens for each in results] == expected and any(each.stats.accepted for each in results)

    # The model's 4-bit copy is right often enough to be accepted, and wrong often enough to be rejected.
    auto = plain.using(draft="self")
    decoders = {
        "chains": plain.using(draft="self", gamma=4, verifier="coupled"),
        "trees": auto.using(gamma=replace(cast(Controller, auto.policy), may_rest=False)),
    }
    return [mode for mode, decoder in decoders.items() if not is_exact(decoder)]


class Benchmark:
    def __init__(self, folders: dict[str, Path], mesh: Mesh, is_cut_down: bool) -> None:
        self.folders, self.mesh, self.is_cut_down = folders, mesh, is_cut_down
        self.backend = choose_backend(mesh)
        self.dtype, self._rounds = ("float32", 2) if is_cut_down else ("bfloat16", 16)
        self._models: dict[str, Any] = {}
        self._runner = functools.cache(self._new_runner)

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes a second that one device reads, while all of them sum an array of their own."""
        size, spread = 2**28 if self.is_cut_down else 2**31, PartitionSpec(self.mesh.axis_names)
        ones = jnp.ones((self.mesh.size * size // 2**15, 2**13), device=NamedSharding(self.mesh, spread))
        add_up = jax.jit(lambda x: x.sum(1))
        return size * 8 / best_seconds(lambda: jax.block_until_ready([add_up(ones) for _ in range(8)]))

    def _setup(self, role: str, gamma: int | str) -> Setup:
        """`role` is that of the draft, or "target" for none. A form may lead it, as in "int8 draft"."""
        *form, model = role.split()
        draft = None if model == "target" else self.folders[model]
        options: dict = {"dtype": self.dtype, "mesh": self.mesh, "open_model": Shape}
        options |= {f"{model}_weights": form[0]} if form else {}
        return Setup(target=self.folders["target"], draft=draft, gamma=gamma, **options)

    def _model(self, role: str) -> Any:
        """A language model, or for "head" a head's network."""
        if role not in self._models:
            model = self._setup(role, "auto" if role == "head" else 1).abstract_models()[-1]
            room = memory.room_on_each_device(self.mesh)
            memory.require_room([*self._models.values(), model], self.mesh, room)
            shapes = model.stored_shapes()
            model.load_weights(lambda name: random_weight(name, shapes[name], self.dtype))
            self._models[role] = model
        return self._models[role]

    def _new_runner(self, role: str, gamma: int | str) -> ModelRunner:
        roles = [role] if role.endswith("target") else ["target", role]
        return self._setup(role, gamma).runner(list(map(self._model, roles)))

    def _floor(self, role: str, rows: int, context: int) -> float:
        """Seconds to read a model's weights, and its rows' keys and values."""
        model, shape = self._model(role), self.mesh.shape
        caches = jax.eval_shape(lambda: model.init_cache(rows, context))
        ways = shape["data"] * (shape["model"] if model.split else 1)
        cached = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches)) / ways
        return (memory.bytes_read_by_a_pass(model) + cached) / self.bandwidth

    def _round_seconds(
        self, runner: ModelRunner, rows: int, context: int, sampled: bool = False, costs: PyTree = None
    ) -> float:
        """The first call compiles, and lets a draft catch up with the text."""
        rows, written = runner.rows_for(rows, rows), (1 + REPEATS) * self._rounds * (runner.loop.width + 1)
        request = Request([0] * context, SamplingParams(written, **(SAMPLED if sampled else {})))
        capacity, seconds = runner.capacity_for(context + written), []
        state = runner.start(rows_of([request] * rows, capacity, runner.loop.target.logit_width))
        for _ in range(1 + REPEATS):
            started = runner.clock()
            state, trace, rounds = runner.run(state, self._rounds, costs)
            seconds.append((runner.clock() - started) / rounds)
            if trace.failed.any():
                raise FloatingPointError("the logits are not finite")
        return min(seconds[1:])

    def plain(self, rows: int, context: int) -> Figures:
        runner = self._runner("target", 0)
        seconds, rows = self._round_seconds(runner, rows, context), runner.rows_for(rows, rows)
        floors = seconds / self._floor("target", rows, context)
        return {"ms": 1e3 * seconds, "floors": floors, "tokens/s": rows / seconds}

    def fixed_round(self, gamma: int, context: int, sampled: bool = False) -> Figures:
        runner = self._runner("draft", gamma)
        seconds, rows = self._round_seconds(runner, 1, context, sampled), runner.rows_for(1, 1)
        floor = self._floor("target", rows, context) + gamma * self._floor("draft", rows, context)
        return {"ms": 1e3 * seconds, "floors": seconds / floor}

    def auto(self, rows: int, context: int, sampled: bool = False) -> Figures:
        """A random head is never right, so each width is forced in turn, with its deepest tree."""
        runner, found = self._runner("head", "auto"), {}
        for index, width in enumerate(runner.loop.widths(runner.rows_for(rows, rows))):
            costs = runner.params.policy.costs._replace(trial=np.array([index, FULL], np.int32))
            found[f"ms at width {width}"] = 1e3 * self._round_seconds(runner, rows, context, sampled, costs)
        return found

    def model_pass(self, role: str, nodes: int, context: int, is_tree: bool = False) -> Figures:
        """One model alone, with its output layer, in a loop that is compiled as the real one is."""
        model, runner = self._model(role), self._runner(role, 1)
        ones = jnp.ones(rows := runner.rows_for(1, 1), np.int32)
        span = Span(jnp.zeros((rows, nodes), np.int32), ones * context, ones * nodes)
        if is_tree:
            ancestor_mask = trees.ancestry(ones[:, None] * (np.arange(nodes - 1) // 2))
            span = TreeSpan(
                span.tokens, span.start, span.count, span.start, ancestor_mask, ancestor_mask.sum(-1) - 1
            )

        @functools.partial(jax.jit, donate_argnums=1, compiler_options=self.backend.loop_compiler_options)
        def passes(params: PyTree, cache: PyTree, span: Span) -> tuple[PyTree, Span]:
            def one(_: int, carry: tuple[PyTree, Span]) -> tuple[PyTree, Span]:
                hidden, _, cache = model.forward(params, *carry)
                never = model.unembed(params, hidden, span.live).max(-1) > 1e30  # so that nothing is skipped
                return cache, replace(span, tokens=carry[1].tokens + never)

            return jax.lax.fori_loop(0, self._rounds, one, (cache, span))

        state = runner.empty(rows, runner.capacity_for(context + nodes))
        cache = state.cache if role.endswith("target") else state.drafter.cache
        seconds = _repeated(lambda cache: passes(model.params, cache, span)[0], cache) / self._rounds
        return {"ms": 1e3 * seconds, "floors": seconds / self._floor(role, rows, context)}

    def prefill(self, length: int) -> Figures:
        runner, request = self._runner("target", 0), Request([0] * length, SamplingParams(1))
        seconds = best_seconds(
            lambda: runner.release(runner.prefilled([request], runner.capacity_for(length)))
        )
        return {"ms": 1e3 * seconds, "tokens/s": length / seconds}

    def training_step(self, length: int) -> Figures:
        """With the target's pass over a row for each replica, and five unrolled drafts."""
        rows = self.mesh.shape["data"]
        changes = {"target": self.folders["target"], "student": self.folders["head"], "dtype": self.dtype}
        changes |= {"mesh": dict(self.mesh.shape), "head.unroll": 5}
        changes |= {"train.length": length, "train.rows": rows}
        trainer, teacher, _ = abstract_step(read_distill_config(None, changes), list(self.mesh.devices.flat))

        def placed(weights: PyTree) -> dict[str, jax.Array]:
            return {
                name: jax.device_put(np.array(random_weight(name, x.shape, self.dtype), x.dtype), x.sharding)
                for name, x in weights.items()
            }

        body = self._model("target").params if self.backend.unpacked == self.backend else placed(teacher.body)
        teacher, layout = teacher._replace(top=placed(teacher.top), body=body), trainer.student.layout
        batch = trainer.placed(trainer.batch([[Example([0] * (length + 1), 1)]] * rows))
        state = trainer.start(lambda name: random_weight(name, layout[name].shape, self.dtype))
        step = trainer.compile(teacher, batch)
        seconds = _repeated(lambda state: step(state, teacher, batch)[0], state)
        return {"ms": 1e3 * seconds, "tokens/s": rows * length / seconds}


def _repeated(step: Callable[[PyTree], PyTree], state: PyTree) -> float:
    """Seconds for a step that uses up its state."""
    held = [state]
    return best_seconds(lambda: held.append(jax.block_until_ready(step(held.pop()))))
