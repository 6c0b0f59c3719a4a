"""GRPO (Shao et al., 2024) with LoRA, on speculative rollouts. It teaches a model to list numbers.

    python -m experiments.grpo --out runs/grpo

Run it again to resume. docs/guides/rollouts.md explains it, and grpo_measure.py measures it.
"""

import argparse
import itertools
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from filelock import FileLock
from flax import serialization

import specjax

Task = tuple[int, int]  # the first and the last number to list
Weights = dict[str, jax.Array]
Lora = dict[str, tuple[jax.Array, jax.Array]]


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 2  # in a step
    group: int = 4  # answers to each
    max_new_tokens: int = 64
    temperature: float = 0.8
    rank: int = 8
    learning_rate: float = 1e-3
    seed: int = 0


TASKS = [(first, first + 9 + first % 3) for first in (np.random.default_rng(0).permutation(70) + 11).tolist()]
TRAIN, HELD_OUT = TASKS[:12], TASKS[12:44]


def reward(task: Task, answer: str) -> float:
    """The share of neighbours that are right. Numbers too many cost as much as numbers too few."""
    wanted, given = range(task[0], task[1] + 1), [int(x) for x in re.findall(r"[0-9]+", answer)]
    right = set(itertools.pairwise(wanted)) & set(itertools.pairwise(given))
    return len(right) / (max(len(wanted), len(given)) - 1)


def prompt(decoder: specjax.Decoder, task: Task) -> list[int]:
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"List all the numbers from {task[0]} to {task[1]}."},
    ]
    return decoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def load(config: Config, draft: str | None = "history", **options: Any) -> specjax.Decoder:
    rows = config.prompts * config.group
    return specjax.load(config.model, draft, **{"dtype": "float32", "batch_size": rows} | options)


def tasks_at(config: Config, step: int) -> list[Task]:
    """A task for each answer, group by group."""
    first = step * config.prompts
    return [TRAIN[(first + row // config.group) % len(TRAIN)] for row in range(config.prompts * config.group)]


def roll_out(decoder: specjax.Decoder, config: Config, tasks: list[Task], step: int) -> list[specjax.Result]:
    return decoder.generate(
        [prompt(decoder, task) for task in tasks],
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature,
        seed=jax.random.fold_in(jax.random.key(config.seed), step),  # new noise at every step
        logprobs=0,
        logprobs_mode="processed",
        use_generation_config=False,  # its penalties would sample another policy than the loss has
    )


def new_lora(base: Weights, config: Config) -> Lora:
    random, rank = np.random.default_rng(config.seed), config.rank
    shapes = {name: x.shape for name, x in base.items() if re.search(r"[qkvo]_proj\.weight", name)}
    return {
        name: (np.zeros((outputs, rank), "f"), random.normal(0, inputs**-0.5, (rank, inputs)).astype("f"))
        for name, (outputs, inputs) in shapes.items()
    }


@jax.jit
def adapted(base: Weights, lora: Lora) -> Weights:
    """Only the weights that LoRA changes."""
    return {name: base[name] + up @ down for name, (up, down) in lora.items()}


def as_batch(prompts: list[list[int]], results: list[specjax.Result], length: int) -> tuple[np.ndarray, ...]:
    """The texts, the sampler's log-probabilities, and where the answers are. One shape compiles once."""
    tokens = np.zeros((len(results), length), np.int32)
    sampled, mask = np.zeros((2, len(results), length - 1), np.float32)
    for row, (ids, result) in enumerate(zip(prompts, results, strict=True)):
        tokens[row, : len(ids) + len(result.tokens)] = ids + result.tokens
        answer = slice(len(ids) - 1, len(ids) - 1 + len(result.tokens))
        sampled[row, answer], mask[row, answer] = result.logprobs, 1
    return tokens, sampled, mask


def train(decoder: specjax.Decoder, config: Config, steps: int, out: Path) -> Iterator[dict[str, Any]]:
    """Yields each step before it is saved. `decoder` has the model as it was published."""
    base = decoder.weights
    length = max(len(prompt(decoder, task)) for task in TRAIN) + config.max_new_tokens
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(config.learning_rate))
    token_logprobs = decoder.token_logprobs

    def loss(lora: Lora, base: Weights, batch: tuple, advantages: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens, sampled, mask = batch
        log_ratio = mask * (token_logprobs(base | adapted(base, lora), tokens, config.temperature) - sampled)
        ratio = jnp.exp(log_ratio)
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return -(gain * mask).sum() / mask.sum(), abs(log_ratio).max()

    @jax.jit
    def update(lora: Lora, moments: optax.OptState, *data: Any) -> tuple[Lora, optax.OptState, jax.Array]:
        gradient, gap = jax.grad(loss, has_aux=True)(lora, *data)
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(lora, updates), moments, gap

    lora, path = new_lora(base, config), out / "state.msgpack"
    state = {"config": asdict(config), "step": 0, "lora": lora, "moments": optimiser.init(lora)}
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / "lock", timeout=0):
        if path.exists():
            state = serialization.from_bytes(state, path.read_bytes())
        if state["config"] != asdict(config):
            raise SystemExit(f"{out} has a run with {state['config']}; give those settings, or another --out")
        for step in range(state["step"], steps):
            lora, moments = jax.device_get((state["lora"], state["moments"]))
            decoder, tasks = decoder.using(weights=adapted(base, lora)), tasks_at(config, step)
            results = roll_out(decoder, config, tasks, step)

            rewards = np.array([reward(task, x.text) for task, x in zip(tasks, results, strict=True)], "f")
            groups = rewards.reshape(-1, config.group)
            advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 0.05)
            batch = as_batch([prompt(decoder, task) for task in tasks], results, length)
            lora, moments, gap = update(lora, moments, base, batch, advantages.reshape(-1, 1))

            yield {"step": step, "results": results, "reward": rewards.mean(), "gap": gap, "lora": lora}
            state |= {"step": step + 1, "lora": lora, "moments": moments}
            (unfinished := path.with_suffix(".part")).write_bytes(serialization.to_bytes(state))
            unfinished.replace(path)


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("--out", type=Path, required=True)
    flags.add_argument("--steps", type=int, default=24)
    for name, default in asdict(Config()).items():
        flags.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    return flags


def main(argv: list[str] | None = None) -> None:
    given = vars(parser(__doc__).parse_args(argv))
    steps, out, config = given.pop("steps"), given.pop("out"), Config(**given)
    for done in train(load(config), config, steps, out):
        tokens, rounds = np.sum([(len(x.tokens), x.stats.rounds) for x in done["results"]], 0)
        print(f"step {done['step']}: reward {done['reward']:.2f}, {tokens / rounds:.2f} tokens a round")


if __name__ == "__main__":
    main()
