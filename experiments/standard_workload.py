"""specjax beside llama.cpp and transformers on a CPU, with the same threads, in each precision.

    python -m experiments.standard_workload --spec-bench question.jsonl --llama-cpp llama.cpp/build/bin \\
        --target-gguf Q4_0.gguf Q8_0.gguf BF16.gguf --draft-gguf 135M-Q4_0.gguf 135M-Q8_0.gguf --out out.json

Four prompts from each of Spec-Bench's six tasks, 128 new tokens, greedy, batch 1. The precisions run one
after another. In each, every system answers a prompt before any starts the next, so that a drift in the
machine's speed falls on all alike. The same command resumes a stopped run, and prints its tables.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import specjax
from experiments.common import DRAFT, TARGET, machine, save_json
from experiments.peers import LlamaCpp, Timing, Transformers
from experiments.standard_tables import tables
from specjax.api.requests import requests_for
from specjax.inputs.prompt_files import read_prompts
from specjax.kernels.cpu.build import thread_count
from specjax.models.checkpoints.checkpoint import Checkpoint

TASKS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
PER_TASK, NEW_TOKENS = 4, 128
# llama.cpp's longest draft, and the confidence below which it stops drafting.
DRAFT_SETTINGS = ((3, 0.0), (1, 0.0), (2, 0.0), (4, 0.0), (7, 0.0), (3, 0.4), (7, 0.4), (7, 0.7))
SHORT_TASKS, TUNING_TOKENS = ("conversation", "translation", "qa", "math_reasoning"), 40
PRECISIONS = {"BF16": "bfloat16", "Q8_0": "int8", "Q4_0": "int4"}  # ours, for each name of a GGUF file

System = Callable[[list[int], int], Timing]


@dataclass(frozen=True)
class Prompt:
    task: str
    where: str
    tokens: list[int]


def choose_prompts(
    path: Path, target: Checkpoint, tasks: Sequence[str] = TASKS
) -> tuple[list[Prompt], list[Prompt]]:
    """The workload, with the tasks taking turns, and a few other short rows to tune llama.cpp on."""
    by_task: dict[str, list[Prompt]] = {task: [] for task in tasks}
    for row in read_prompts(path):
        task = row.category if row.category in TASKS else "conversation"
        if task in tasks:
            by_task[task].append(Prompt(task, row.where, requests_for(target, [row.prompt])[0].prompt))
    if min(map(len, by_task.values())) < 2 * PER_TASK:
        raise specjax.SpecjaxError(f"{path} lacks rows of some task; give Spec-Bench's question.jsonl")
    workload = [rows[len(rows) * i // PER_TASK] for i in range(PER_TASK) for rows in by_task.values()]
    return workload, [by_task[task][1] for task in SHORT_TASKS if task in tasks]


def tune_llama_cpp(
    server: Callable[..., LlamaCpp], settings: list[tuple[str, int, float]], prompts: list[Prompt]
) -> list[dict[str, Any]]:
    """Tokens a second under each draft setting, fastest first."""
    with ExitStack() as stack:
        servers = [stack.enter_context(server(*setting, share_weights=True)) for setting in settings]
        for each in servers:
            each.run(prompts[0].tokens[:8], 4)
        timings = [[each.run(prompt.tokens, TUNING_TOKENS) for each in servers] for prompt in prompts]
    found = [
        {"draft": draft, "draft_max": most, "draft_p_min": least, "tokens_per_second": _speed(runs)}
        for (draft, most, least), runs in zip(settings, zip(*timings, strict=True), strict=True)
    ]
    return sorted(found, key=lambda setting: -setting["tokens_per_second"])


def tune_attention(server: Callable[..., LlamaCpp], prompt: list[int]) -> dict[str, float]:
    """Plain decoding's tokens a second. Whether flash attention is faster depends on the processor."""
    with server(flash_attention=True) as flash, server(flash_attention=False) as unfused:
        turns = [[each.run(prompt, TUNING_TOKENS) for each in (flash, unfused)] for _ in range(2)]
    return dict(zip(("flash", "unfused"), map(_speed, zip(*turns, strict=True)), strict=True))


def _speed(runs: Iterable[Timing]) -> float:
    return sum(run.decoded for run in runs) / sum(run.decode_seconds for run in runs)


def our_systems(precision: str) -> dict[str, System]:
    weights = precision.replace("bfloat16", "full")
    speculative = specjax.load(TARGET, DRAFT, batch_size=1, prefix_cache=0, target_weights=weights)
    plain = speculative.using(draft=None)

    def run(decoder: specjax.Decoder, prompt: list[int], budget: int) -> Timing:
        (result,) = decoder.generate([prompt], budget)
        stats = result.stats
        return Timing(result.tokens, len(result.tokens), stats.prefill_seconds, stats.decode_seconds)

    return {
        f"specjax {precision} plain": functools.partial(run, plain),
        f"specjax {precision} speculative": functools.partial(run, speculative),
    }


def measure(args: argparse.Namespace, gguf: Path, record: dict[str, Any], stack: ExitStack) -> None:
    workload, tuning = choose_prompts(args.spec_bench, Checkpoint(TARGET))
    server, theirs = (
        functools.partial(LlamaCpp, args.llama_cpp, gguf, thread_count()),
        f"llama.cpp {gguf.stem}",
    )
    done = sum(f"{theirs} plain" in prompt["systems"] for prompt in record["prompts"])
    if done == len(workload):
        return
    drafts = {path.name: path for path in args.draft_gguf}

    if theirs not in record["tuning"]:
        print(f"Finding the best settings for {theirs}", file=sys.stderr)
        joined = [token for prompt in tuning for token in prompt.tokens]  # about as long as the mean prompt
        record["tuning"][theirs] = {"attention": tune_attention(server, joined)}
    tuned = record["tuning"][theirs]
    server = functools.partial(
        server, flash_attention=tuned["attention"]["flash"] > tuned["attention"]["unfused"]
    )

    def drafted(draft: str, draft_max: int, draft_p_min: float, **options: Any) -> LlamaCpp:
        return server(drafts[draft], draft_max, draft_p_min, **options)

    if "settings" not in tuned:
        tuned["forms"] = tune_llama_cpp(drafted, [(name, *DRAFT_SETTINGS[0]) for name in drafts], tuning)
        settings = [(tuned["forms"][0]["draft"], *each) for each in DRAFT_SETTINGS]
        tuned["settings"] = tune_llama_cpp(drafted, settings, tuning)
        save_json(args.out, record)
    best = tuned["settings"][0]

    systems = our_systems(PRECISIONS[gguf.stem])
    llama_plain = stack.enter_context(server())
    llama_drafted = stack.enter_context(drafted(best["draft"], best["draft_max"], best["draft_p_min"]))
    systems |= {f"{theirs} plain": llama_plain.run, f"{theirs} speculative": llama_drafted.run}
    record.setdefault("versions", {"specjax": version("specjax"), "llama.cpp": llama_plain.version})
    if gguf.stem == "BF16" and done < args.transformers_prompts:
        peer = Transformers(TARGET, DRAFT, thread_count())
        for mode in ("plain", "assisted", "lookup"):
            systems[f"transformers bfloat16 {mode}"] = functools.partial(peer.run, mode)
        record["versions"] |= {name: version(name) for name in ("transformers", "torch")}
    for system in systems.values():
        system(tuning[0].tokens[:8], 4)

    for index in range(done, len(workload)):
        prompt, runs = workload[index], {}
        names = [name for name in systems if index < args.transformers_prompts or "transformers" not in name]
        for name in names[index % len(names) :] + names[: index % len(names)]:
            print(f"Prompt {index + 1} of {len(workload)}: {name}", file=sys.stderr)
            runs[name] = systems[name](prompt.tokens, NEW_TOKENS)
        if index == len(record["prompts"]):
            about = {"task": prompt.task, "row": prompt.where, "prompt_tokens": len(prompt.tokens)}
            record["prompts"].append(about | {"systems": {}})
        record["prompts"][index]["systems"] |= {
            name: asdict(runs[name])
            | {"tokens": len(runs[name].tokens)}
            | {"same_as_plain": runs[name].tokens == runs[f"{name.rpartition(' ')[0]} plain"].tokens}
            for name in names
        }
        save_json(args.out, record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--spec-bench", type=Path, required=True, help="Spec-Bench's question.jsonl, or part of it")
    add("--llama-cpp", type=Path, required=True, help="the folder that holds a native llama-server")
    add("--target-gguf", type=Path, nargs="+", required=True, help=f"{TARGET}, in each precision to be timed")
    add("--draft-gguf", type=Path, nargs="+", required=True, help=f"{DRAFT}, in each form to be tried")
    add("--transformers-prompts", type=int, default=0, help="time it too, in bfloat16, on the first so many")
    add("--out", type=Path, required=True)
    args = parser.parse_args()
    if any(path.stem not in PRECISIONS for path in args.target_gguf):
        parser.error(f"name each target's file after its precision: {', '.join(PRECISIONS)}")

    settings = {"target": TARGET, "draft": DRAFT, "threads": thread_count(), "file": args.spec_bench.name}
    record = {"settings": settings, "machine": machine(), "tuning": {}, "prompts": []}
    if args.out.exists():
        record = json.loads(args.out.read_text())
        if (record.get("settings"), record.get("machine")) != (settings, machine()):
            parser.error(f"{args.out} holds a run with other settings or hardware; choose another --out")
    for gguf in args.target_gguf:
        with ExitStack() as stack:
            try:
                measure(args, gguf, record, stack)
            except specjax.SpecjaxError as error:
                parser.error(str(error))
    print(tables(record["prompts"]))


if __name__ == "__main__":
    main()
