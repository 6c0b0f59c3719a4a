"""What the host adds to decoding, on models so small that little else is left.

    python -m experiments.host_overhead --out host_overhead.json

A call's cost depends on the number of arrays, so its models have as many layers as the default pair.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import specjax
from experiments.common import machine, save_json
from specjax.api.requests import requests_for
from specjax.core.state import State
from specjax.engine.runner import SMALLEST_CAPACITY, ModelRunner
from specjax.models.checkpoints import toy

LAYERS = {"target": 24, "draft": 30}  # of SmolLM2-1.7B and 135M
CALLS = 300
LONG_PROMPT, SHORT_PROMPT, NEW_TOKENS = 7900, 20, 32


def median_ms(call: Callable[[], object]) -> float:
    moments = [time.perf_counter()]
    for _ in range(CALLS):
        call()
        moments.append(time.perf_counter())
    return float(np.median(np.diff(moments))) * 1e3


def deep_toy(folder: Path, layers: int) -> str:
    """A config alone, which gets random weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(toy.CONFIG | {"num_hidden_layers": layers}))
    return f"random:{folder}"


def runtime_floor_ms(runner: ModelRunner, state: State) -> float:
    """For a program that takes the same buffers and does nothing. It uses `state` up."""
    arrays, weights = jax.tree.leaves(state), jax.tree.leaves(runner.params)
    nothing = jax.jit(lambda arrays, weights: arrays, donate_argnums=0, keep_unused=True)

    def call() -> None:
        arrays[:] = nothing(arrays, weights)
        arrays[0].block_until_ready()

    return median_ms(call)


def call_costs() -> dict[str, float]:
    """Of a call that runs no round, from its arguments to its trace on the host."""
    with tempfile.TemporaryDirectory() as folder:
        pair = [deep_toy(Path(folder, name), layers) for name, layers in LAYERS.items()]
        decoder = specjax.load(*pair, gamma=4, batch_size=1, mesh={}, prefix_cache=0)
    runner, (request,) = decoder._runner, requests_for(decoder._target, [[1]])
    states = [runner.prefilled([request], SMALLEST_CAPACITY)]

    def call() -> None:
        states[0] = runner.run(states[0], 0)[0]

    return {
        "weight arrays": len(jax.tree.leaves(runner.params)),
        "state arrays": len(jax.tree.leaves(states)),
        "a call, ms": median_ms(call),
        "the runtime's own share, ms": runtime_floor_ms(runner, states[0]),
    }


def long_prompt_costs(short_prompts: int) -> dict[str, float]:
    """Seconds for the whole queue, without compilation."""
    decoder, random = (
        specjax.load("toy:target", "toy:draft", gamma=4, mesh={}, prefix_cache=0),
        np.random.default_rng(0),
    )
    long = random.integers(97, 123, LONG_PROMPT).tolist()
    short = random.integers(97, 123, (short_prompts, SHORT_PROMPT)).tolist()

    def seconds(prompts: list[list[int]]) -> float:
        started = decoder._runner.clock()
        decoder.generate(prompts, NEW_TOKENS, eos_token_ids=[])
        return decoder._runner.clock() - started

    seconds([long, *short[:32]])  # a program's first calls are slow
    return {"long prompt first, s": seconds([long, *short]), "long prompt last, s": seconds([*short, long])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--short-prompts", type=int, default=1000)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    figures = call_costs() | long_prompt_costs(args.short_prompts)
    for name, value in figures.items():
        print(f"{name:32}{value:8.3g}")
    if args.out:
        save_json(args.out, {"machine": machine(), "short_prompts": args.short_prompts, "figures": figures})


if __name__ == "__main__":
    main()
