"""What each technique adds, and what `gamma="auto"` does where speculation cannot pay.

    python -m experiments.techniques --spec-bench question.jsonl --out techniques.json [SUITE ...]

All the systems of a suite decode the same prompts at once, a few tokens each in turn, so that a drift in
the machine's speed falls on all alike. The same command resumes, and prints the tables of what has run.
"""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from experiments.common import DRAFT, TARGET, machine, save_json
from experiments.standard_workload import NEW_TOKENS, SHORT_TASKS, TASKS, choose_prompts
from specjax.api.loading import Setup
from specjax.api.requests import requests_for
from specjax.core.state import State
from specjax.engine.request import Request, chunks_of
from specjax.engine.runner import ModelRunner
from specjax.models.checkpoints.names import open_model

TURN_SECONDS = 0.25
SYSTEMS: dict[str, dict[str, object]] = {
    "plain": {"draft": None},
    "gamma 4": {"gamma": 4},
    "gamma 4, int8": {"gamma": 4, "draft_weights": "int8"},
    "+ stopping and the controller": {"verifier": "block"},
    "+ trees": {"lookup": False},
    "auto": {},
    "int4": {"draft_weights": "int4"},
    "lookup": {"draft": "lookup"},
    "self": {"draft": "self"},
    "random draft": {"draft": f"random:{DRAFT}"},
}


class Suite(NamedTuple):
    systems: Sequence[str]  # the others are compared with the first
    prompts: int
    temperature: float = 0.0
    tasks: Sequence[str] = TASKS
    new_tokens: int = NEW_TOKENS


SUITES = {
    "techniques": Suite(list(SYSTEMS), 6),
    "sampled": Suite(["plain", "auto"], 12, temperature=1.0),
    "random, short": Suite(["plain", "random draft", "lookup"], 16, tasks=SHORT_TASKS, new_tokens=16),
}


class Race:
    """The target's weights, and its reading of a prompt, are shared by all systems."""

    def __init__(self) -> None:
        self._open, self._loaded = functools.cache(open_model), dict[tuple, object]()
        self.target = self._open(TARGET)
        self._runners: dict[str, tuple[ModelRunner, Callable]] = {}

    def runner(self, name: str) -> tuple[ModelRunner, Callable]:
        """And its drafter's prefill."""
        if name not in self._runners:
            options = {"target": TARGET, "draft": DRAFT, "open_model": self._open} | SYSTEMS[name]
            setup = Setup(**options)
            runner = setup.runner(setup.load_models(self._loaded))
            self._runners[name] = runner, jax.jit(runner.loop.drafter.prefill, donate_argnums=1)
        return self._runners[name]

    def forget(self) -> None:
        """A suite's first request meets a controller that has learnt nothing."""
        self._runners = {name: (runner.using(), prefill) for name, (runner, prefill) in self._runners.items()}

    def _start(self, name: str, read: State, requests: list[Request]) -> tuple[State, float]:
        """With the seconds that it adds to the target's prefill."""
        runner, prefill = self.runner(name)
        runner = runner.for_requests(requests)
        runner.prepare(len(requests))

        def prefilled(length: int) -> tuple[State, float]:
            state = jax.block_until_ready(runner.start(jax.tree.map(np.array, read.rows)))
            drafter, started = state.drafter, runner.clock()
            for chunk in chunks_of([x.prompt[:-1][:length] for x in requests], runner.backend.prefill_chunk):
                drafter = jax.block_until_ready(prefill(runner.params.drafter, drafter, chunk))
            return replace(state, drafter=drafter), runner.clock() - started

        prefilled(1)  # compiles
        is_spared = runner.break_even is not None and not read.rows.draft_prefill_pays(runner.break_even)
        state, seconds = prefilled(0 if is_spared else runner.context)
        state = replace(state, cache=jax.tree.map(jnp.copy, read.cache))
        return runner.run(state, 0)[0], seconds

    def run(self, names: Sequence[str], requests: list[Request]) -> dict[str, dict[str, Any]]:
        plain, longest = self.runner("plain")[0], max(len(x.prompt) + x.budget for x in requests)
        started = plain.clock()
        read = plain.prefilled(requests, plain.capacity_for(longest + 16))
        shared, states, found = plain.clock() - started, {}, dict[str, Any]()
        for name in names:
            states[name], seconds = self._start(name, read, requests)
            found[name] = {"prefill": shared + seconds, "decode": 0.0, "tokens": 0, "steps": 0}
            found[name] |= {"widths": [], "counts": []}
        while going := [name for name in names if np.any(states[name].rows.active)]:
            name = min(going, key=lambda name: found[name]["tokens"])
            runner, record = self.runner(name)[0].for_requests(requests), found[name]
            rounds = max(1, round(TURN_SECONDS * len(record["widths"]) / (record["decode"] or 1)))
            started = runner.clock()
            states[name], trace, rounds = runner.run(states[name], rounds)
            record["decode"] += runner.clock() - started
            record["tokens"] += int(trace.count[:rounds].sum())
            record["steps"] += int(trace.steps[:rounds, 0].sum())
            record["widths"] += trace.width[:rounds, 0].tolist()
            record["counts"] += trace.count[:rounds].sum(1).tolist()
        for name in names:
            found[name]["same"] = np.array_equal(*(states[x].rows.tokens for x in (name, names[0])))
        return found


def summary(races: list[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(
        {"task": race["task"], "system": name} | found
        for race in races
        for name, found in race["systems"].items()
    )
    total = frame.groupby("system", sort=False).sum(numeric_only=True)
    speed, whole = total.tokens / total.decode, total.tokens / (total.decode + total.prefill)
    table = {"tokens/s": speed, "ratio": speed / speed.iloc[0], "end to end": whole / whole.iloc[0]}
    table |= {"tokens/round": total.tokens / total.rounds, "steps/round": total.steps / total.rounds}
    table |= {"plain rounds": total.plain_rounds / total.rounds, "same text": total.same / len(races)}
    for task, part in frame.groupby("task", sort=False):
        sums = part.groupby("system", sort=False).sum(numeric_only=True)
        table[task] = sums.tokens / sums.decode / (sums.tokens / sums.decode).iloc[0]
    return pd.DataFrame(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all of {list(SUITES)}")
    parser.add_argument("--spec-bench", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    record = json.loads(args.out.read_text()) if args.out.exists() else {"machine": machine(), "suites": {}}
    if record.get("machine") != machine() or "suites" not in record:
        parser.error(f"{args.out} holds another run, or one on other hardware; choose another --out")
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {list(SUITES)}")

    race = Race()
    for title in args.suites or SUITES:
        race.forget()
        suite, races = SUITES[title], record["suites"].setdefault(title, [])
        workload, _ = choose_prompts(args.spec_bench, race.target, suite.tasks)
        for prompt in workload[len(races) : suite.prompts]:
            options = {"max_new_tokens": suite.new_tokens, "temperature": suite.temperature}
            requests = requests_for(race.target, [prompt.tokens], seed=len(races), **options)
            found = race.run(suite.systems, requests)
            for each in found.values():
                each |= {"rounds": len(each.pop("counts")), "plain_rounds": each.pop("widths").count(0)}
            races.append({"task": prompt.task, "systems": found})
            save_json(args.out, record)
        print(f"\n{title}\n{summary(races).round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
