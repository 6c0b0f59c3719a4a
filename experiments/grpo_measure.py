"""Measures grpo.py. The parts run in this order, with one --out, and add to its results.json.

    python -m experiments.grpo_measure train --out runs/grpo     # the example, with its compilations counted
    python -m experiments.grpo_measure held_out --out runs/grpo  # the reward on other prompts, first and last
    python -m experiments.grpo_measure plain --out runs/grpo     # every step again, with no draft
    python -m experiments.grpo_measure history --out runs/grpo   # with a chain of three from history
    python -m experiments.grpo_measure heads --out runs/grpo     # with a frozen head and a trained one
    python -m experiments.grpo_measure times --out runs/grpo     # needs a quiet machine

notebooks/rollouts.ipynb plots the results.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import optax
from flax import serialization

import specjax
import specjax.distill
from experiments import grpo
from experiments.common import machine, save_json
from specjax.utils.files import write_atomically

Record = dict[str, Any]
HEAD = {
    "student": "eagle3",
    "head": {"vocabulary": 2048, "unroll": 2},
    "rows": 1,
    "length": 256,
    "remat": False,
}
HEAD_RATE, WARM_UP, EVERY = 2e-3, 12, 2
CHAIN = {"gamma": 3, "verifier": "coupled"}
REPEATS = {1: 4, 8: 3, 32: 2}  # by batch size
UNUSED_STEP = 10**6  # from here on, steps give noise that training never saw


class Stored:
    """A run's steps, each with its rollouts and the adapter that it ended with."""

    def __init__(self, config: grpo.Config, steps: int, out: Path) -> None:
        self.config, self.steps, self.out = config, steps, out

    def path(self, step: int) -> Path:
        return self.out / f"step_{step}.msgpack"

    def read(self, step: int) -> Record:
        return serialization.msgpack_restore(self.path(step).read_bytes())

    def policies(self, decoder: specjax.Decoder) -> Callable[[int], grpo.Weights]:
        """The weights that a step's rollouts have."""
        base = decoder.weights
        first = grpo.new_lora(base, self.config)
        return lambda step: grpo.adapted(base, self.read(step - 1)["lora"] if step else first)

    def again(self, decoder: specjax.Decoder, step: int) -> Record:
        results = grpo.roll_out(decoder, self.config, grpo.tasks_at(self.config, step), step)
        same = [x.tokens == tokens for x, tokens in zip(results, self.read(step)["answers"], strict=True)]
        return {"step": step, "same": sum(same), "answers": len(same)} | counts(results)


def counts(results: list[specjax.Result]) -> Record:
    return {"tokens": sum(len(x.tokens) for x in results), "rounds": sum(x.stats.rounds for x in results)}


def train(run: Stored) -> Iterator[Record]:
    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    started = time.perf_counter()
    for done in grpo.train(grpo.load(run.config), run.config, run.steps, run.out):
        record = {"step": done["step"], "reward": float(done["reward"]), "logprob_gap": float(done["gap"])}
        # Lowering comes before each compilation, and before each read of JAX's cache of them.
        record["compilations"] = sum(event.endswith("jaxpr_to_mlir_module_duration") for event in compiled)
        record |= counts(done["results"]) | {"seconds": time.perf_counter() - started}
        print(record, flush=True)
        lora = {name: list(pair) for name, pair in done["lora"].items()}
        saved = {"record": record, "lora": lora, "answers": [x.tokens for x in done["results"]]}
        write_atomically(run.path(done["step"]), serialization.msgpack_serialize(saved))
        compiled.clear()
        started = time.perf_counter()
    yield from (run.read(step)["record"] for step in range(run.steps))  # with those from before a resumption


def held_out(run: Stored) -> Iterator[Record]:
    decoder = grpo.load(run.config, None)
    policy = run.policies(decoder)
    for step in 0, run.steps:
        results = grpo.roll_out(decoder.using(weights=policy(step)), run.config, grpo.HELD_OUT, UNUSED_STEP)
        for task, result in zip(grpo.HELD_OUT, results, strict=True):
            yield {"step": step, "task": task, "reward": grpo.reward(task, result.text), "text": result.text}


def plain(run: Stored, draft: str | None = None, **options: Any) -> Iterator[Record]:
    decoder = grpo.load(run.config, draft, **options)
    policy = run.policies(decoder)
    for step in range(run.steps):
        decoder = decoder.using(weights=policy(step))
        yield run.again(decoder, step)


def history(run: Stored) -> Iterator[Record]:
    """As a chain of the heads' length, where the example leaves each round's draft to the controller."""
    return plain(run, "history", **CHAIN)


def heads(run: Stored) -> Iterator[Record]:
    """A new EAGLE-3 head warms up on the first policy. One copy stays so, and one learns from every step."""
    config, decoder = run.config, grpo.load(run.config, None)
    policy, trainer = run.policies(decoder), specjax.distill.Trainer(decoder, optax.adam(HEAD_RATE), **HEAD)

    def learn(decoder: specjax.Decoder, step: int, answers: list[list[int]]) -> specjax.Decoder:
        prompts = [grpo.prompt(decoder, task) for task in grpo.tasks_at(config, step)]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        for half in 0, 1:  # two updates for the price of one
            decoder, _ = trainer.step(decoder, texts[half::2], [len(x) for x in prompts[half::2]])
        return decoder

    for step in range(UNUSED_STEP, UNUSED_STEP + WARM_UP):
        results = grpo.roll_out(decoder, config, grpo.tasks_at(config, step), step)
        frozen = learn(decoder, step, [x.tokens for x in results])
    frozen = trained = frozen.using(**CHAIN)
    for step in range(run.steps):
        trained = trained.using(weights=(weights := policy(step)))
        if step % EVERY == 0:
            yield {"draft": "frozen head"} | run.again(frozen.using(weights=weights), step)
            yield {"draft": "trained head"} | run.again(trained, step)
        trained = learn(trained, step, run.read(step)["answers"])
    trainer.save(run.out / "head")


def times(run: Stored) -> Iterator[Record]:
    """Of the last policy, under gamma "auto". History has earlier answers to the same prompts."""
    loaded = grpo.load(run.config, None, prefix_cache=0)
    policy = run.policies(loaded)
    before, last = policy(run.steps - 1), policy(run.steps)
    drafts = {"plain": None, "history": "history", "trained head": run.out / "head"}
    for rows, repeats in REPEATS.items():
        group = min(rows, run.config.group)
        config = replace(run.config, prompts=rows // group, group=group)
        tasks, decoders = grpo.tasks_at(config, 0), {}
        for name, draft in drafts.items():
            decoder = loaded.using(draft=draft, batch_size=rows, weights=before)
            if draft == "history":
                decoder.history.clear()  # it has these very answers, from the smaller batches
            grpo.roll_out(decoder, config, tasks, UNUSED_STEP)  # also compiles
            decoders[name] = decoder.using(weights=last)
        for repeat in range(1, repeats + 1):
            answers = []
            for name, decoder in decoders.items():
                started = time.perf_counter()
                results = grpo.roll_out(decoder, config, tasks, UNUSED_STEP + repeat)
                seconds = time.perf_counter() - started - max(x.stats.compile_seconds for x in results)
                answers.append([x.tokens for x in results])
                record = {"rows": rows, "draft": name, "repeat": repeat, "seconds": seconds}
                yield record | counts(results) | {"is_same": answers[-1] == answers[0]}


PARTS = {part.__name__: part for part in (train, held_out, plain, history, heads, times)}


def main(argv: list[str] | None = None) -> None:
    flags = grpo.parser(__doc__)
    flags.add_argument("part", choices=PARTS)
    given = vars(flags.parse_args(argv))
    part, steps, out = (given.pop(name) for name in ("part", "steps", "out"))
    run, path, records = Stored(grpo.Config(**given), steps, out), out / "results.json", []
    if part != "train" and not (path.exists() and json.loads(path.read_text())["config"] == given):
        flags.error(f"{out} has no finished run with these settings; run the part `train` first")
    for record in PARTS[part](run):
        records.append(record)
        if part != "train":
            print(record, flush=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    # The last part's machine stays, as that part is the timed one.
    save_json(path, results | {"machine": machine(), "config": asdict(run.config), part: records})


if __name__ == "__main__":
    main()
