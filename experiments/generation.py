"""What prefix reuse saves, and what grammars and log-probabilities cost. The prompts are model-written.

python -m experiments.generation --out experiments/results/generation.json
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jsonschema

import specjax
from experiments.common import DRAFT, REPEATS, TARGET, machine, save_json

TURNS = 5
NOTE = "Day {}: the ferry left on time, the wind turned west, and we counted {} seals by the lighthouse. "
TEXT, AGE = {"type": "string", "maxLength": 40}, {"type": "integer", "minimum": 0, "maximum": 120}


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties)}


def some(items: dict, most: int) -> dict:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


TASKS = {
    "Invent a person.": record(
        name=TEXT, age=AGE, home_town=TEXT, occupation=TEXT, is_married={"type": "boolean"}
    ),
    "Judge the review 'Cold soup, kind staff'.": record(
        sentiment={"enum": ["good", "bad", "mixed"]}, reason=TEXT
    ),
    "Give a recipe for pancakes.": record(
        title=TEXT, ingredients=some(record(name=TEXT, grams={"type": "number"}), 4)
    ),
    "Plan a meeting.": record(
        date={"type": "string", "format": "date"}, room={"type": "string", "pattern": r"[A-Z]\d{3}"}
    ),
    "List some planets.": some({"anyOf": [TEXT, {"type": "null"}]}, 5),
}


def asked(task: str) -> str:
    return f"{task} Answer in JSON alone, by this schema: {json.dumps(TASKS[task])}"


def described(task: str) -> str:
    """With the schema in the prompt, an unconstrained model tends to copy it out instead of answering."""
    keys = ", ".join(TASKS[task].get("properties", ()))
    return (
        f"{task} Answer in JSON alone, as {f'an object with the keys {keys}' if keys else 'a list of names'}."
    )


def last_turn(decoder: specjax.Decoder, tokens: int) -> dict[str, float]:
    """The time to the first token of a chat's last turn, whose prompt has about so many tokens."""
    chat, day, budget = list[dict](), 1, tokens // 8
    for turn in range(1, TURNS + 1):
        # The user's messages are about as long as the answers, which are held to their budget.
        question = "Go on with this diary, in the same way. "
        while len(decoder.tokenizer.encode(question)) < (tokens - (TURNS - 1) * budget) // TURNS * 0.9:
            question, day = question + NOTE.format(day, day % 7 + 2), day + 1
        chat.append({"role": "user", "content": question})
        started = time.perf_counter()
        length = budget if turn < TURNS else 1
        (result,) = decoder.generate(chat, length, min_new_tokens=length)
        seconds = time.perf_counter() - started - result.stats.compile_seconds
        chat.append({"role": "assistant", "content": result.text})
    return {
        "seconds": seconds,
        "prompt tokens": result.stats.prompt_tokens,
        "cached": result.stats.cached_tokens,
    }


def speeds(decoder: specjax.Decoder, budget: int, prompt: Callable[[str], str]) -> dict[str, float]:
    """Greedy tokens a second after prefill, one request at a time. The ways take turns."""
    found: dict[str, list[float]] = {"neither": [], "json_schema": [], "logprobs=5": []}
    for _ in range(1 + REPEATS):
        for way, speeds_so_far in found.items():
            tokens = seconds = 0.0
            for task, schema in TASKS.items():
                options = {"json_schema": {"json_schema": schema}, "logprobs=5": {"logprobs": 5}}.get(way, {})
                started = time.perf_counter()
                (result,) = decoder.generate(prompt(task), budget, **options)
                seconds += time.perf_counter() - started - result.stats.prefill_seconds
                tokens += len(result.tokens)
            speeds_so_far.append(tokens / seconds)
    return {way: statistics.median(values[1:]) for way, values in found.items()}


def validity(decoder: specjax.Decoder, answers: int, budget: int) -> dict[str, int]:
    counts = {"valid": 0, "invalid": 0, "cut by the budget": 0}
    for task, schema in TASKS.items():
        for result in decoder.generate(
            asked(task), budget, 1.0, seed=0, n=answers // len(TASKS), json_schema=schema
        ):
            if result.finish_reason == "length":
                counts["cut by the budget"] += 1
                continue
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(result.text))
            counts["valid" if is_valid else "invalid"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--chat-tokens", type=int, default=2000)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--parts", nargs="+", choices=["reuse", "speed", "speed_described", "validity"])
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    decoder = specjax.load(args.target, args.draft)
    parts = {
        "reuse": lambda: {
            f"prefix_cache={size}": last_turn(decoder.using(prefix_cache=size), args.chat_tokens)
            for size in (0, 1)
        },
        "speed": lambda: speeds(decoder, args.max_new_tokens, asked),
        "speed_described": lambda: speeds(decoder, args.max_new_tokens, described),
        "validity": lambda: validity(decoder, args.answers, args.max_new_tokens),
    }
    figures = {}
    for name in args.parts or parts:
        figures[name] = parts[name]()
        print(name, figures[name], flush=True)
    if args.out:
        save_json(args.out, {"machine": machine(), "target": args.target, "draft": args.draft, **figures})


if __name__ == "__main__":
    main()
