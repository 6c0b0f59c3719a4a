"""What one step costs on this CPU: against the streaming rate, and by how many tokens it verifies.

    python -m experiments.step_costs --out step_costs.json

Everything is timed in the real loop, in turns, so that a drift in the machine's speed falls on all alike.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import specjax
from experiments.common import DRAFT, TARGET, FreeDrafter, machine, save_json, without_draft
from specjax.api.requests import requests_for
from specjax.engine.runner import ModelRunner
from specjax.kernels.cpu.build import thread_count

ROUNDS = 3  # in one turn


def streaming_rate(memory: np.ndarray) -> float:
    """Bytes a second, by the fastest of three ways to read `memory` once on all our threads.

    They keep one, two and several streams going on each thread. Which wins depends on the processor.
    """
    parts, seconds = np.split(memory, thread_count()), []
    with ThreadPoolExecutor(thread_count()) as pool:
        for read in (
            lambda: list(pool.map(np.max, parts)),
            lambda: list(pool.map(lambda part: np.vdot(*np.split(part, 2)), parts)),
            lambda: memory.reshape(-1, 8192) @ memory[0, :8192],
        ):
            started = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - started)
    time.sleep(0.3)  # BLAS's threads spin for a while
    return memory.nbytes / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--context", type=int, default=300, help="prompt tokens before the first step")
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    decoder = specjax.load(args.target, args.draft, gamma=4)
    runner = decoder._runner
    free = replace(runner.loop, drafter=FreeDrafter())
    loops = {"plain step": without_draft(runner.loop)}
    loops |= {f"verify {tokens}": replace(free, width=tokens - 1) for tokens in (2, 4, 5, 6, 8, 12)}
    loops[f"round at gamma {runner.loop.width}"] = runner.loop
    runners = {name: ModelRunner(loop, runner.runtime, runner.context) for name, loop in loops.items()}

    prompt = np.random.default_rng(0).integers(100, min(10_000, runner.loop.target.vocabulary), args.context)
    (request,) = requests_for(decoder._target, [prompt], max_new_tokens=10**6, eos_token_ids=[])
    capacity = runner.capacity_for(args.context + (args.turns + 1) * ROUNDS * (runner.loop.width + 1))
    states = {
        name: each.run(each.prefilled([request], capacity), ROUNDS)[0] for name, each in runners.items()
    }

    weight_bytes = sum(weight.nbytes for weight in jax.tree.leaves(runner.params.target))
    memory = np.ones((2 * thread_count(), max(weight_bytes // thread_count() // 2**16, 1) * 8192), np.float32)
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    rates = []
    for _ in range(args.turns):
        rates.append(streaming_rate(memory))
        for name, each in runners.items():
            started = time.perf_counter()
            states[name], _, rounds = each.run(states[name], ROUNDS)
            seconds[name].append((time.perf_counter() - started) / rounds)

    plain = np.array(seconds["plain step"])
    figures = {
        "streaming GB/s": np.median(rates) / 1e9,
        "plain step, weights GB/s": np.median(weight_bytes / plain) / 1e9,
        "plain step, share of streaming rate": np.median(weight_bytes / plain / rates),
        "plain step, ms": np.median(plain) * 1e3,
    }
    figures |= {f"{name}, in plain steps": np.median(seconds[name] / plain) for name in list(seconds)[1:]}
    for name, value in figures.items():
        print(f"{name:40}{value:8.2f}")
    if args.out:
        settings = {name: value for name, value in vars(args).items() if name != "out"}
        save_json(args.out, {"settings": settings, "machine": machine(), "medians": figures})


if __name__ == "__main__":
    main()
