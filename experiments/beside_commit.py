"""The standard workload with the default pair, in this checkout and in another, a prompt each in turn.

python -m experiments.beside_commit --spec-bench question.jsonl --beside ANOTHER_CHECKOUT --out result.json
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from experiments.common import DRAFT, TARGET, machine, save_json
from experiments.standard_workload import NEW_TOKENS, choose_prompts
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.files import Json

# It runs in the other checkout too, so it uses only what every release has.
WORKER = f"""
import json, sys, specjax
decoder = specjax.load({TARGET!r}, {DRAFT!r}, batch_size=1, target_weights=sys.argv[1])
for line in sys.stdin:
    prompt, budget = json.loads(line)
    (result,) = decoder.generate([prompt], budget)
    print(json.dumps(vars(result.stats) | dict(tokens=result.tokens)), flush=True)
"""


def answer(worker: subprocess.Popen, prompt: list[int], budget: int) -> Json:
    print(json.dumps([prompt, budget]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--spec-bench", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--beside", type=Path, required=True, help="a checkout of another commit")
    parser.add_argument("--target-weights", default="full")
    parser.add_argument("--prompts", type=int, help="only the first so many")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    workload, tuning = choose_prompts(args.spec_bench, Checkpoint(TARGET))
    rows = []
    with ExitStack() as stack:
        workers, pipes = {}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for name, checkout in {"this": Path(__file__).parents[1], "beside": args.beside}.items():
            command = [sys.executable, "-c", WORKER, args.target_weights]
            workers[name] = stack.enter_context(subprocess.Popen(command, cwd=checkout, **pipes))
            answer(workers[name], tuning[0].tokens[:8], 4)  # costs are measured while the other is idle
        for index, prompt in enumerate(workload[: args.prompts]):
            order = sorted(workers, reverse=index % 2 == 1)
            found = {name: answer(workers[name], prompt.tokens, NEW_TOKENS) for name in order}
            about = {"task": prompt.task, "same_tokens": found["this"]["tokens"] == found["beside"]["tokens"]}
            rows += [
                about | {"checkout": name} | x | {"tokens": len(x["tokens"])} for name, x in found.items()
            ]
            save_json(args.out, {"machine": machine(), "rows": rows})
    total = pd.DataFrame(rows).groupby("checkout").sum(numeric_only=True)
    speeds = {"decode": total.decode_seconds, "end to end": total.decode_seconds + total.prefill_seconds}
    table = pd.DataFrame(speeds | {"a round": total.rounds}).rdiv(total.tokens, axis=0)
    prompt_tokens = sum(len(prompt.tokens) for prompt in workload[: args.prompts])
    print(table.assign(prefill=prompt_tokens / total.prefill_seconds).round(2))


if __name__ == "__main__":
    main()
