"""The time to replace all of a target's weights, beside the time to load them.

python -m experiments.replace_weights --out experiments/results/replace_weights.json
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import specjax
from experiments.common import TARGET, machine, save_json

REPEATS = 3


def best_of(make: Callable[[], object]) -> dict[str, float]:
    def once() -> tuple[float, float]:
        gc.collect()
        started = time.perf_counter(), time.process_time()
        made = make()
        jax.block_until_ready(getattr(made, "params", made))
        return time.perf_counter() - started[0], time.process_time() - started[1]

    return dict(zip(("seconds", "CPU seconds"), min(once() for _ in range(REPEATS)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    figures = {"load, with the cache of packed weights as it is": best_of(lambda: specjax.load(args.target))}
    os.environ["SPECJAX_WEIGHTS_GB"] = "0"
    figures["load, packing the weights"] = best_of(lambda: specjax.load(args.target))
    decoder = specjax.load(args.target)
    figures["read decoder.weights"] = best_of(lambda: decoder.weights)
    weights = decoder.weights
    figures["replace, from bfloat16"] = best_of(lambda: decoder.using(weights=weights))
    for name in weights:
        weights[name] = np.asarray(weights[name], np.float32)
    figures["replace, from float32"] = best_of(lambda: decoder.using(weights=weights))
    print(figures)
    if args.out:
        save_json(args.out, {"machine": machine(), "target": args.target, **figures})


if __name__ == "__main__":
    main()
