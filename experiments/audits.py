"""Audits the real pair with right and wrong parts, and counts false alarms over many seeds on the toy pair.

    python -m experiments.audits --out audits.json

The same command resumes a stopped run.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments.common import DRAFT, machine, save_json
from specjax import study
from specjax.api.loading import Setup
from specjax.study.auditing import TOKENS, Auditor
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from tests import wrong

LEVELS = (0.01, 0.05)


def audited(**changes: Any) -> dict[str, Any]:
    found = study.audit(**{"gamma": 4} | changes)
    return {"passed": found.passed, "findings": str(found).splitlines()}


def scored_before_filtering() -> dict[str, Any]:
    """A verifier is only ever handed filtered distributions, so this fault has to be made in the drafter."""
    (model,) = Setup(target=DRAFT).load_models({})
    return audited(draft=wrong.ScoredBeforeFiltering(model))


def least_levels(seeds: range) -> Iterator[float]:
    """For each seed, the level above which an audit of the toy pair would fail."""
    bench = Bench(read_experiment(None, {"target": "toy:target", "draft": "toy:draft", "gamma": 4}))
    auditor, (cell,) = Auditor(bench), bench.experiment.cells
    for seed in seeds:
        p_values = auditor.p_values(cell, TOKENS, seed).values()
        yield round(min(1, min(p_values) * len(p_values)), 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1100)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    cases = {
        "exact verifiers": functools.partial(audited, verifier=["token", "block", "coupled"]),
        "gamma auto": functools.partial(audited, gamma="auto", verifier=["coupled", "block"]),
        "no residual": functools.partial(audited, verifier=wrong.NoResidual()),
        "lenient acceptance": functools.partial(audited, verifier=wrong.Lenient()),
        "q scored before filtering": scored_before_filtering,
    }
    record = json.loads(args.out.read_text()) if args.out.exists() else {"machine": machine()}
    for name, case in cases.items():
        if name not in record:
            record[name] = case()
            save_json(args.out, record)
        print(name, json.dumps(record[name], indent=1), flush=True)

    found = record.setdefault("least level by seed", [])
    for level in least_levels(range(len(found), args.seeds)):
        found.append(level)
        save_json(args.out, record)
    for level in LEVELS:
        print(f"At level {level}, {sum(each < level for each in found)} of {len(found)} audits failed")


if __name__ == "__main__":
    main()
