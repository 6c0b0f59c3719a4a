"""Times the XLA form on this machine's GPUs or TPUs, with random weights, in under five minutes.

    python -m experiments.accelerator --out accelerator.json

Each time stands beside its floor: the bytes that a device must read, over the rate at which it was
measured to read. With no accelerator, it runs cut-down models on the CPU, in float32.
"""

import argparse
import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from experiments.common import machine, save_json, without_draft
from specjax import SpecjaxError
from specjax.api.loading import Setup
from specjax.cli.options import mesh_sizes
from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Span
from specjax.engine import memory
from specjax.engine.engine import Engine, idle_rows
from specjax.models.checkpoints.shapes import Shape
from specjax.models.families import parse_config
from specjax.models.model import LanguageModel

DEADLINE_SECONDS = 280
REPEATS = 3


def best_seconds(work: Callable[[], Any]) -> float:
    """The first call compiles."""
    seconds = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:])


def bandwidth(mesh: Mesh, size: int) -> float:
    """Bytes a second that one device reads, while all of them sum `size` bytes each."""
    spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    ones = jnp.ones((mesh.size * size // 2**15, 2**13), jnp.float32, device=spread)
    add_up = jax.jit(lambda x: x.sum(1))
    return size * 8 / best_seconds(lambda: [add_up(ones) for _ in range(8)])


def randomise(model: LanguageModel) -> None:
    @functools.cache
    def maker(abstract: jax.ShapeDtypeStruct) -> Callable:
        def make(key: jax.Array) -> jax.Array:
            return jax.random.uniform(key, abstract.shape, abstract.dtype, -0.03, 0.03) + (abstract.ndim == 1)

        return jax.jit(make, out_shardings=abstract.sharding)

    abstracts = enumerate(model.params.items())
    model.params = {name: maker(abstract)(jax.random.key(index)) for index, (name, abstract) in abstracts}


class Bench:
    """One batch size. Every row starts with `context` tokens behind it."""

    def __init__(self, engine: Engine, rows: int, context: int, steps: int) -> None:
        self.engine, self.rows, self.context, self.steps = engine, engine.rows_for(rows, rows), context, steps

    def _state(self, engine: Engine) -> PyTree:
        capacity = engine.capacity_for(self.context + (1 + REPEATS) * self.steps)
        rows: Any = idle_rows(self.rows, capacity, engine.loop.target.logit_width)
        rows.length[:], rows.limit[:], rows.active[:] = self.context, capacity, True
        return engine.start(rows)

    def round_seconds(self, loop: Loop) -> float:
        engine = Engine(loop, self.engine.backend, self.engine.context)
        state, seconds = self._state(engine), []
        for _ in range(1 + REPEATS):
            started = time.perf_counter()
            state, trace, rounds = engine.run(state, self.steps)
            seconds.append((time.perf_counter() - started) / rounds)
            assert not trace.failed.any()
        return min(seconds[1:])

    def pass_seconds(self, model: LanguageModel, nodes: int) -> float:
        """The model alone, with its output layer."""

        @functools.partial(jax.jit, donate_argnums=1)
        def passes(params: PyTree, cache: PyTree, span: Span) -> PyTree:
            def one(_: int, carry: tuple[PyTree, Span]) -> tuple[PyTree, Span]:
                hidden, _, cache = model.forward(params, *carry)
                never = model.unembed(params, hidden, span.live).max(-1) > 1e30  # so that nothing is skipped
                return cache, replace(span, tokens=carry[1].tokens + never)

            return jax.lax.fori_loop(0, self.steps, one, (cache, span))

        state, ones = self._state(self.engine), np.ones(self.rows, np.int32)
        cache = state.cache if model is self.engine.loop.target else state.drafter.cache
        carry = [cache, Span(np.zeros((self.rows, nodes), np.int32), ones * self.context, ones * nodes)]

        def work() -> PyTree:
            carry[0], span = passes(model.params, *carry)
            return span

        return best_seconds(work) / self.steps

    def floor_bytes(self, model: LanguageModel) -> float:
        layout = self.engine.layout(self.rows, 1024)
        cache = layout.cache if model is self.engine.loop.target else layout.drafter.cache
        return memory.bytes_read_by_a_pass(model) + memory.bytes_per_device(cache) * self.context / 1024


def measurements(bench: Bench, models: list[LanguageModel], gammas: list[int], rate: float) -> Iterator[dict]:
    target_floor, draft_floor = (bench.floor_bytes(model) / rate for model in models)

    def row(name: str, gamma: int, seconds: float, floor: float) -> dict:
        return {
            "what": name,
            "batch": bench.rows,
            "gamma": gamma,
            "ms": seconds * 1e3,
            "floors": seconds / floor,
        }

    plain = bench.round_seconds(without_draft(bench.engine.loop))
    yield row("plain step", 0, plain, target_floor)
    draft = bench.pass_seconds(models[1], 1)
    yield row("draft pass", 0, draft, draft_floor)
    for gamma in gammas:
        verify = bench.pass_seconds(models[0], gamma + 1)
        yield row("verify pass", gamma, verify, target_floor)
        whole = bench.round_seconds(replace(bench.engine.loop, width=gamma))
        outside = {"outside the models": 1 - (verify + gamma * draft) / whole}
        yield row("round", gamma, whole, target_floor + gamma * draft_floor) | outside


def transformers_passes(shape: Shape, args: argparse.Namespace) -> dict[tuple[int, int], float]:
    """Milliseconds for a pass of the target, by batch and gamma: eager, with SDPA, on one device."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    device, config, found = "cpu" if jax.default_backend() == "cpu" else "cuda", shape.config, {}
    if device == "cuda" and not torch.cuda.is_available():
        return {}
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.raw), dtype=dtype).eval()

        def one_pass(cache: Any, batch: int, nodes: int) -> float:
            logits = model(torch.zeros((batch, nodes), dtype=torch.long), cache=cache).logits
            cache.crop(-nodes)
            return logits.max().item()

        for batch in args.batches:
            cache = DynamicCache()
            past = torch.zeros((batch, config.kv_heads, args.context, config.head_dim), dtype=dtype)
            for layer in range(len(config.layers)):
                cache.update(past, past, layer)
            for gamma in (0, *args.gammas):
                found[batch, gamma] = 1e3 * best_seconds(functools.partial(one_pass, cache, batch, gamma + 1))
    model = cache = past = None
    torch.cuda.empty_cache()
    return found


def cut_down(name: str) -> Shape:
    """A sixteenth of the layers and of the vocabulary."""
    shape = Shape(name)
    layers, vocabulary = math.ceil(len(shape.config.layers) / 16), shape.config.vocabulary // 16
    shape.raw = shape.raw | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    shape.config = parse_config(shape.raw)
    return shape


def main() -> None:
    started = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU first
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--target", default="Llama-3.1-8B", help="a built-in shape, or a folder with config.json")
    add("--draft", default="Llama-3.2-1B")
    add("--mesh", type=mesh_sizes)
    add("--batches", type=int, nargs="+", default=[1, 8])
    add("--gammas", type=int, nargs="+", default=[4, 2, 6])
    add("--context", type=int, default=512)
    add("--out", type=Path)
    args = parser.parse_args()

    small = jax.default_backend() == "cpu"
    try:
        arguments = {"target": args.target, "draft": args.draft, "mesh": args.mesh, "gamma": 4}
        arguments["dtype"] = "float32" if small else "bfloat16"
        setup = Setup.with_defaults(**arguments, open_model=cut_down if small else Shape)
        models, room = setup.abstract_models(), memory.room_on_each_device(setup.mesh)
        memory.require_room(models, setup.mesh, room)
    except SpecjaxError as error:
        parser.error(str(error))
    with_peer = importlib.util.find_spec("torch") and setup.mesh.size == 1
    peer = transformers_passes(setup.target, args) if with_peer else {}
    rate = bandwidth(setup.mesh, 2**28 if small else 2**30)
    for model in models:
        randomise(model)
    kind = setup.mesh.devices.flat[0].device_kind
    print(f"{setup.mesh.size} x {kind}, reading {rate / 1e9:.0f} GB/s each" + ", cut-down models" * small)

    benches = [Bench(setup.engine(models), rows, args.context, 2 if small else 16) for rows in args.batches]
    # The batch sizes take turns, so that the deadline costs each its last gammas.
    turns = [measurements(bench, models, args.gammas, rate) for bench in benches] * (2 + 2 * len(args.gammas))
    rows, longest = [], 0.0
    for turn in turns:
        if (before := time.monotonic()) + 1.5 * longest > started + DEADLINE_SECONDS:
            print(f"Out of time, with {len(turns) - len(rows)} left: ask for fewer --batches or --gammas")
            break
        rows.append(row := next(turn))
        longest = max(longest, time.monotonic() - before)
        line = "{what:12} batch {batch:<3} gamma {gamma:<2} {ms:8.2f} ms {floors:6.2f} x floor".format(**row)
        if "outside the models" in row:
            line += f"   {row['outside the models']:.1%} outside the models"
        elif row["what"] != "draft pass" and (row["batch"], row["gamma"]) in peer:
            row["transformers ms"] = peer[row["batch"], row["gamma"]]
            line += f"   transformers {row['transformers ms']:.2f} ms"
        print(line, flush=True)
    if args.out:
        settings = {name: value for name, value in vars(args).items() if name != "out"} | {"cut down": small}
        devices = {"kind": kind, "count": setup.mesh.size, "GB/s": rate / 1e9}
        save_json(args.out, {"settings": settings, "machine": machine(), "devices": devices, "rows": rows})


if __name__ == "__main__":
    main()
