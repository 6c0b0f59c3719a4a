"""Time to the first token of `make demo`, with no caches and with warm ones, and its peak memory. Linux only.

python -m experiments.startup --beside ANOTHER_CHECKOUT --out experiments/results/startup.json
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.common import machine, save_json

PROMPT = "Write a Python function that checks whether a number is prime."
WARM_RUNS = 3


def run_demo(checkout: Path, cache: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "specjax", "generate", PROMPT, "--max-new-tokens", "32"]
    environment = os.environ | {"SPECJAX_CACHE": str(cache)}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout, env=environment) as process:
        process.stdout.read(1)
        first_token = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the demo failed")
    return {"first token, s": first_token, "peak memory, GB": usage.ru_maxrss * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--beside", type=Path, help="a checkout of another commit, to take turns with")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1]} | ({"beside": args.beside} if args.beside else {})
    with tempfile.TemporaryDirectory() as caches:
        cold, *warm = (
            {name: run_demo(checkout, Path(caches, name)) for name, checkout in checkouts.items()}
            for _ in range(1 + WARM_RUNS)
        )
    figures = {"first run": cold, "warm runs": warm}
    print(figures)
    if args.out:
        save_json(args.out, {"machine": machine(), **figures})


if __name__ == "__main__":
    main()
