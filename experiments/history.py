"""Tokens a round of `draft="history"` and of lookup, on repeated answers to the same prompts.

    python experiments/history.py PROMPTS.jsonl

Under `coupled` a text does not depend on its draft. So the answers are sampled once and kept, and each draft
is replayed on them. Every answer takes its turn as the latest.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import save_json

import specjax
from specjax.api.requests import requests_for
from specjax.core import stages, trees
from specjax.core.loop import Loop
from specjax.core.protocols.answers import Answers
from specjax.core.state import Params, Rows
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.history import HistoryDrafter
from specjax.drafters.lookup import LookupDrafter
from specjax.engine.history import History
from specjax.engine.request import Request, rows_of
from specjax.inputs.prompt_files import read_prompts
from specjax.models.checkpoints.names import open_model

RESULTS = Path(__file__).parent / "results"
EARLIER, NEW_TOKENS, CAPACITY = 8, 192, 1024
SHAPES = {"chain of 4": (4, None), "tree of 15": (15, specjax.Tree(15, 15, 15))}  # lookup has only chains


def replayer(drafter: specjax.Drafter, vocabulary: int, width: int, tree: specjax.Tree | None) -> Callable:
    """Counts the rounds of a row whose tokens hold the whole answer, up to its limit."""
    target = specjax.Model()
    target.vocabulary = vocabulary
    loop = Loop(target, drafter, VERIFIERS["coupled"], width, policy=tree)

    @jax.jit
    def rounds(whole: Rows, answers: Answers) -> jax.Array:
        def one_round(now: tuple[jax.Array, int]) -> tuple[jax.Array, int]:
            length, count = now
            tokens = jnp.where(jnp.arange(CAPACITY) < length[:, None], whole.tokens, 0)
            state = loop.init(replace(whole, tokens=tokens, length=length))
            params = Params(None, None, history=answers)
            context = loop.context(params, state, None, loop.choose(params, state))
            _, span = stages.complete(drafter.propose(None, None, context, width)[0], context, target, True)
            on_path = span.branches[1] if span.branches else jnp.tri(width + 1, dtype=bool)
            is_right = span.live & (span.tokens == trees.pick(whole.tokens, span.positions))
            stands = (is_right[:, None] | ~on_path).all(-1)
            return jnp.where(stands, span.positions, 0).max(1) + 2, count + 1

        return jax.lax.while_loop(lambda now: now[0][0] < whole.limit[0], one_round, (whole.length, 0))[1]

    return rounds


def sampled(target: str, file: str, count: int) -> list[dict]:
    decoder, prompts = specjax.load(target, batch_size=18), [x.prompt for x in read_prompts(file)[:count]]
    ids = [x.prompt for x in requests_for(open_model(target), prompts) for _ in range(EARLIER + 1)]
    if max(map(len, ids)) + NEW_TOKENS > CAPACITY:
        raise SystemExit(f"a prompt has over {CAPACITY - NEW_TOKENS} tokens; give shorter ones")
    options = {"temperature": 1.0, "seed": list(range(len(ids))), "use_generation_config": False}
    results = decoder.generate(ids, max_new_tokens=NEW_TOKENS, **options)
    return [{"prompt": x, "seed": y.seed, "answer": y.tokens} for x, y in zip(ids, results, strict=True)]


def replayed(target: str, kept: list[dict]) -> dict[str, dict[str, list[int]]]:
    """The rounds of each prompt's answers together, by shape and draft."""
    size, group = open_model(target).config.vocabulary, EARLIER + 1
    found: dict[str, dict[str, list[int]]] = {}
    for shape, (width, tree) in SHAPES.items():
        lookup, history = (replayer(x, size, width, tree) for x in (LookupDrafter(), HistoryDrafter()))
        drafts = {"lookup": (lookup, 0)} | {f"history of {n}": (history, n) for n in (0, 1, EARLIER)}
        for name, (rounds, earlier) in drafts.items():
            counts = found.setdefault(shape, {})[name] = [0] * (len(kept) // group)
            for index, each in enumerate(kept):
                answers, text = History(), each["prompt"] + each["answer"]
                for back in range(earlier, 0, -1):
                    answers.add(
                        each["prompt"], kept[index - index % group + (index - back) % group]["answer"]
                    )
                rows = rows_of(
                    [Request(each["prompt"], specjax.SamplingParams(len(each["answer"])))], CAPACITY, size
                )
                rows = replace(rows, tokens=np.array([text + [0] * (CAPACITY - len(text))], np.int32))
                counts[index // group] += int(rounds(rows, answers.answers()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of them")
    parser.add_argument("--count", type=int, default=6, help="of its first prompts")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--answers", type=Path, default=Path("build/history_answers.json"))
    parser.add_argument("--out", type=Path, default=RESULTS / "history.json")
    args = parser.parse_args()
    about = {"target": args.target, "prompts": Path(args.prompts).name, "count": args.count}
    if not args.answers.exists():
        save_json(args.answers, about | {"answers": sampled(args.target, args.prompts, args.count)})
    kept = json.loads(args.answers.read_text())
    if any(kept[key] != value for key, value in about.items()):
        parser.error(f"{args.answers} holds the answers of another target or other prompts; give --answers")
    tokens, rounds = sum(len(x["answer"]) for x in kept["answers"]), replayed(args.target, kept["answers"])
    for shape, drafts in rounds.items():
        for name, counts in drafts.items():
            ratios = np.divide(drafts["lookup"], counts)
            print(
                f"{shape}, {name}: {tokens / sum(counts):.2f} tokens a round, "
                f"{sum(drafts['lookup']) / sum(counts):.3f} times lookup's "
                f"({ratios.min():.2f} to {ratios.max():.2f} by prompt)"
            )
    save_json(args.out, about | {"tokens": tokens, "rounds": rounds})


if __name__ == "__main__":
    main()
