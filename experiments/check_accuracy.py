"""The tokens per round that `specjax check` predicts for a stored sweep, beside those that it had.

python -m experiments.check_accuracy experiments/results/gamma_by_temperature --out check_accuracy.json

Its estimate is also replayed on the sweep's own rounds, whole and cut short, so that the texts are the same.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import specjax
from experiments.common import save_json
from specjax import study
from specjax.engine.outputs import RoundRecord
from specjax.study import checking

CUT = 36  # about what `check` has time for on a CPU


def replayed(rounds: pd.DataFrame, gamma: int, cut: float) -> float:
    counts = []
    for _, answers in rounds.groupby("prompt_id"):
        own = []
        for (width, _), answer in answers.groupby(["gamma", "seed"]):
            seen = answer[answer.tokens.cumsum() - answer.tokens < cut]
            records = [
                RoundRecord(x.tokens, x.proposed, x.accepted, notes=x.overlap) for x in seen.itertuples()
            ]
            own.append(checking.counts_of(records, [width] * len(seen), answer.tokens.sum()))
        counts.append(np.mean(own, 0))
    return float(checking.tokens_per_round(gamma)(np.array([counts]))[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=specjax.load_run, help="a run that sweeps gamma and temperature")
    parser.add_argument("--seconds", type=float, default=40, help="for each check")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    config, rounds = args.run.manifest["config"], args.run.rounds.query("gamma > 0")
    measured = args.run.summary().set_index(["temperature", "gamma"]).tokens_per_round
    rows = []
    for temperature, found in zip(
        config["temperature"], study.check(config, seconds=args.seconds), strict=True
    ):
        own = rounds[rounds.temperature == temperature]
        rows += [
            {"temperature": temperature, "gamma": each.gamma, "tokens": found.tokens}
            | {"measured": measured[temperature, each.gamma], "predicted": each.tokens_per_round}
            | {"low": each.low * each.round_cost, "high": each.high * each.round_cost}
            | {"replayed": replayed(own, each.gamma, np.inf), "replayed_cut": replayed(own, each.gamma, CUT)}
            for each in found.by_gamma.itertuples()
        ]
    table = pd.DataFrame(rows)
    save_json(args.out, {"rows": table.round(3).to_dict("records")})
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    main()
