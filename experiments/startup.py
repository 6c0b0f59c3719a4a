"""Time to the first token of `make demo` with warm caches, and its peak memory. Linux only.

python -m experiments.startup --out experiments/results/startup.json
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import jax

from experiments.common import DRAFT, TARGET, machine, save_json
from specjax.api.loading import Setup
from specjax.engine.engine import SMALLEST_CAPACITY

PROMPT = "Write a Python function that checks whether a number is prime."


def run_demo() -> dict[str, float]:
    command = [sys.executable, "-m", "specjax", "generate", PROMPT, "--max-new-tokens", "256"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        first_token = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the demo failed")
    return {"first token, s": first_token, "peak memory, GB": usage.ru_maxrss * 1024 / 1e9}


def weights_and_caches() -> int:
    models = Setup.with_defaults(target=TARGET, draft=DRAFT).abstract_models()
    arrays = jax.eval_shape(lambda: [each.init_cache(1, SMALLEST_CAPACITY) for each in models])
    leaves = jax.tree.leaves((arrays, [each.params for each in models]))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    first, *warm = (run_demo() for _ in range(4))
    figures = {"first run": first, "warm runs": warm}
    figures["weights and caches, GB"] = weights_and_caches() / 1e9
    print(figures)
    if args.out:
        save_json(args.out, {"machine": machine(), **figures})


if __name__ == "__main__":
    main()
