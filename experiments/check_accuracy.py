"""What `specjax check` predicts for the gamma sweep, beside what that sweep measured on the same machine.

python -m experiments.check_accuracy experiments/results/gamma_by_temperature --out check_accuracy.json
"""

import argparse
from pathlib import Path

import pandas as pd

import specjax
from experiments.common import machine, save_json
from specjax import study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=specjax.load_run, help="a run that sweeps gamma and temperature")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    config = args.run.manifest["config"]
    predictions = zip(config["temperature"], study.check(config), strict=True)
    predicted = pd.concat(each.by_gamma.assign(temperature=t, tokens=each.tokens) for t, each in predictions)
    measured = args.run.summary()[["temperature", "gamma", "tokens_per_round", "speedup"]]
    table = predicted.merge(measured, on=["temperature", "gamma"], suffixes=("", "_measured"))
    table["error"] = table.speedup / table.speedup_measured - 1
    save_json(args.out, {"machine": machine(), "rows": table.round(3).to_dict("records")})
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    main()
