"""Audits the real pair with right and wrong parts, and counts false alarms over many seeds on the toy pair.

    python -m experiments.audits --out audits.json

The same command resumes a stopped run.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from experiments.common import DRAFT, machine, save_json
from specjax import study
from specjax.loading import Setup
from specjax.study.auditing import TOKENS, Auditor
from specjax.study.bench import Bench
from specjax.study.config import read_experiment
from tests import wrong

LEVELS = (0.01, 0.05)


def audited(**changes: Any) -> dict[str, Any]:
    found = study.audit(**changes)
    return {"passed": found.passed, "findings": str(found).splitlines()}


def scored_before_filtering() -> dict[str, Any]:
    """A verifier is only ever handed filtered distributions, so this fault has to be made in the drafter."""
    (model,) = Setup.with_defaults(target=DRAFT).filled_models({})
    return audited(draft=wrong.ScoredBeforeFiltering(model))


def false_alarms(seeds: int) -> dict[str, Any]:
    bench = Bench(read_experiment(None, {"target": "toy:target", "draft": "toy:draft"}))
    auditor, (cell,) = Auditor(bench), bench.experiment.cells
    p_values = np.array([list(auditor.p_values(cell, TOKENS, seed).values()) for seed in range(seeds)])
    least = p_values.min(1) * p_values.shape[1]
    return {"seeds": seeds, "failed at level": {level: int((least < level).sum()) for level in LEVELS}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    cases = {
        "exact verifiers": functools.partial(audited, verifier=["token", "block", "coupled"]),
        "no residual": functools.partial(audited, verifier=wrong.NoResidual()),
        "lenient acceptance": functools.partial(audited, verifier=wrong.Lenient()),
        "q scored before filtering": scored_before_filtering,
        "false alarms": functools.partial(false_alarms, args.seeds),
    }
    record = json.loads(args.out.read_text()) if args.out.exists() else {"machine": machine()}
    for name, case in cases.items():
        if name not in record:
            record[name] = case()
            save_json(args.out, record)
        print(name, json.dumps(record[name], indent=1), flush=True)


if __name__ == "__main__":
    main()
