"""Prints the tables of a stored run of the standard workload.

python -m experiments.standard_tables experiments/results/standard_workload_zen4.json
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

OURS, PLAIN = "specjax speculative", "specjax plain"
Prompts = list[dict[str, Any]]


def _total(prompts: Prompts, system: str, field: str) -> float:
    return sum(prompt["systems"][system][field] for prompt in prompts)


def _speed(prompts: Prompts, system: str) -> float:
    return _total(prompts, system, "decoded") / _total(prompts, system, "decode_seconds")


def _spec_bench_speed(prompts: Prompts, system: str) -> float:
    """By Spec-Bench's formula: the mean of the questions' rates, with prefill counted."""
    runs = [prompt["systems"][system] for prompt in prompts]
    return statistics.mean(run["tokens"] / (run["prefill_seconds"] + run["decode_seconds"]) for run in runs)


def _gains(prompts: Prompts) -> str:
    decode, spec_bench = (x(prompts, OURS) / x(prompts, PLAIN) for x in (_speed, _spec_bench_speed))
    return f"Over plain: {decode:.2f} times by decode speed, {spec_bench:.2f} by Spec-Bench's formula."


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _by_system(prompts: Prompts, systems: list[str]) -> str:
    header = ["System", "Decode, tokens/s", "Ours is faster by", "Prefill, tokens/s", "End to end, s"]
    rows = []
    for system in systems:
        prefill, decode = (_total(prompts, system, f"{part}_seconds") for part in ("prefill", "decode"))
        rows.append(
            [
                system,
                f"{_speed(prompts, system):.1f}",
                f"{_speed(prompts, OURS) / _speed(prompts, system):.2f}",
                f"{sum(prompt['prompt_tokens'] for prompt in prompts) / prefill:.1f}",
                f"{prefill + decode:.0f}",
                f"{_total(prompts, system, 'same_as_plain')} of {len(prompts)}",
            ]
        )
    return _markdown([*header, "Same tokens as its own plain run"], rows)


def _by_task(prompts: Prompts, systems: list[str]) -> str:
    rows = []
    for task in dict.fromkeys(prompt["task"] for prompt in prompts):
        chosen = [prompt for prompt in prompts if prompt["task"] == task]
        gain = _speed(chosen, OURS) / _speed(chosen, PLAIN)
        rows.append([task, *(f"{_speed(chosen, system):.1f}" for system in systems), f"{gain:.2f}"])
    return _markdown(["Decode, tokens/s", *systems, "Our gain over plain"], rows)


def tables(prompts: Prompts) -> str:
    """Systems share a table only for prompts that all of them answered."""
    all_systems, on_every_prompt = list(prompts[0]["systems"]), list(prompts[-1]["systems"])
    parts = [_by_system(prompts, on_every_prompt), _by_task(prompts, all_systems[:4]), _gains(prompts)]
    if all_systems != on_every_prompt:
        shared = [prompt for prompt in prompts if list(prompt["systems"]) == all_systems]
        parts.append(_by_system(shared, all_systems))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(tables(json.loads(Path(sys.argv[1]).read_text())["prompts"]))
