"""Trains EAGLE-3, DFlash and DSpark on the same answers for the same time, then times each as chain and tree.

    python -m experiments.block_drafts --train train.jsonl --test question.jsonl --minutes 60 --out runs/equal

The files are those that configs/distill_small.py names. A short run of each draft tells how many steps fit in
the time, so keep the machine quiet. Generating the answers, once, and measuring acceptance are not counted.
Two drafts that need no training are timed beside them. The same command resumes. The result is
OUT/block_drafts.json.
"""

import argparse
import json
from pathlib import Path

from experiments.common import DRAFT, machine, save_json
from specjax import distill, study
from specjax.utils.files import Json

CONFIGS = Path(__file__).parents[1] / "configs"
METHODS = ("eagle3", "dflash", "dspark")
TRIAL_STEPS = 6
VERIFIERS = ("block", "coupled")  # under gamma "auto", a chain and a tree; lookup alone is a chain in both


def step_seconds(run: distill.Distillation) -> list[float]:
    return run.metrics.query("kind == 'train'").seconds.tolist()


def train(method: str, minutes: float, out: Path, changes: Json) -> distill.Distillation:
    config = CONFIGS / f"distill_equal_{method}.py"
    brief = {"train.steps": TRIAL_STEPS, "eval.times": 1}
    seconds = sorted(step_seconds(distill.run(config, out / f"{method}-trial", **changes | brief)))
    steps = max(round(60 * minutes / seconds[len(seconds) // 2]), 1)
    return distill.run(config, out / method, **changes | {"train.steps": steps})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", required=True, help="prompts to train on")
    parser.add_argument("--test", required=True, help="prompts to time")
    parser.add_argument("--minutes", type=float, default=60, help="of training steps, for each draft")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--prompts", type=int, default=12, help="to time")
    parser.add_argument(
        "--changes",
        type=json.loads,
        default={},
        help='to the configs, as JSON: {"all": {"data.count": 4000}, "dspark": {"block.layers": 1}}',
    )
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    shared = {"data.prompts": args.train, "eval.prompts": args.test, "data.folder": args.out / "data"}
    shared |= args.changes.get("all", {})
    runs = {
        method: train(method, args.minutes, args.out, shared | args.changes.get(method, {}))
        for method in args.methods
    }
    config = runs[args.methods[0]].manifest["config"]
    drafts = {method: str(run.draft) for method, run in runs.items()} | {"135M": DRAFT, "lookup": "lookup"}
    timed = study.run(
        None,
        args.out / f"speed-{'-'.join(args.methods)}",
        target=config["target"],
        draft=list(drafts.values()),
        verifier=list(VERIFIERS),
        lookup=True,  # as `load` has it
        prompts=args.test,
        categories=[config["eval.focus"]],
        per_category=args.prompts,
        max_new_tokens=config["eval.max_new_tokens"],
    ).summary()

    rows = []
    for method, draft in drafts.items():
        seconds = step_seconds(runs[method]) if method in runs else []
        training = {"steps": len(seconds), "training_minutes": round(sum(seconds) / 60, 1)}
        for verifier in VERIFIERS:
            (cell,) = timed[(timed.draft == draft) & (timed.verifier == verifier)].to_dict("records")
            wanted = ("tokens_per_round", "speedup", "speedup_low", "speedup_high", "same_tokens")
            measured = {key: cell[key] for key in wanted}
            rows.append({"method": method, "verifier": verifier} | training | measured)
    save_json(args.out / "block_drafts.json", {"machine": machine(), "rows": rows})
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
