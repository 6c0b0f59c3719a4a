"""Prints the tables of a stored run of the standard workload.

python -m experiments.standard_tables experiments/results/standard_workload.json
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

Prompts = list[dict[str, Any]]


def _total(prompts: Prompts, system: str, field: str) -> float:
    return sum(prompt["systems"][system][field] for prompt in prompts)


def _speed(prompts: Prompts, system: str) -> float:
    return _total(prompts, system, "decoded") / _total(prompts, system, "decode_seconds")


def _spec_bench_speed(prompts: Prompts, system: str) -> float:
    """By Spec-Bench's formula: the mean of the questions' rates, with prefill counted."""
    runs = [prompt["systems"][system] for prompt in prompts]
    return statistics.mean(run["tokens"] / (run["prefill_seconds"] + run["decode_seconds"]) for run in runs)


def _plain(system: str) -> str:
    return f"{system.rpartition(' ')[0]} plain"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _by_system(prompts: Prompts, systems: list[str]) -> str:
    header = ["System", "Decode, tokens/s", "Over its plain decoding", "The same by Spec-Bench's formula"]
    rows = []
    for system in systems:
        prefill, decode = (_total(prompts, system, f"{part}_seconds") for part in ("prefill", "decode"))
        rows.append(
            [
                system,
                f"{_speed(prompts, system):.1f}",
                *(
                    f"{x(prompts, system) / x(prompts, _plain(system)):.2f}"
                    for x in (_speed, _spec_bench_speed)
                ),
                f"{sum(prompt['prompt_tokens'] for prompt in prompts) / prefill:.0f}",
                f"{prefill + decode:.0f}",
                f"{_total(prompts, system, 'same_as_plain')} of {len(prompts)}",
            ]
        )
    return _markdown([*header, "Prefill, tokens/s", "End to end, s", "Same tokens as its plain run"], rows)


def _by_task(prompts: Prompts, systems: list[str]) -> str:
    tasks = {
        prompt["task"]: [each for each in prompts if each["task"] == prompt["task"]] for prompt in prompts
    }
    rows = [
        [system, *(f"{_speed(some, system) / _speed(some, _plain(system)):.2f}" for some in tasks.values())]
        for system in systems
        if system != _plain(system)
    ]
    return _markdown(["Over its plain decoding", *tasks], rows)


def tables(prompts: Prompts) -> str:
    """Systems share a table only for prompts that all of them answered."""
    all_systems, on_every_prompt = list(prompts[0]["systems"]), list(prompts[-1]["systems"])
    parts = [_by_system(prompts, on_every_prompt), _by_task(prompts, on_every_prompt)]
    if all_systems != on_every_prompt:
        shared = [prompt for prompt in prompts if list(prompt["systems"]) == all_systems]
        parts.append(_by_system(shared, all_systems))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(tables(json.loads(Path(sys.argv[1]).read_text())["prompts"]))
