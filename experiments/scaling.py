"""Time and peak memory of `specjax run`, report included, as the prompts grow in number.

    python -m experiments.scaling --out scaling.json

The models are toys, so that the cost of a run's own bookkeeping is not hidden behind theirs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.common import machine, save_json
from specjax.inputs.prompt_files import BUILT_IN

CONFIG = Path(__file__).parents[1] / "configs" / "smoke.py"


def measure(copies: int) -> dict[str, float]:
    lines = BUILT_IN["builtin:tasks"].read_text().splitlines(keepends=True) * copies
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(lines))
        command = [sys.executable, "-m", "specjax", "run", str(CONFIG), "--out", f"{folder}/run"]
        command += [f"--config.prompts={prompts}", "--config.per_category=None", "--config.temperature=0"]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit("the run failed")
    return {"prompts": len(lines), "seconds": round(seconds, 1), "peak_bytes": usage.ru_maxrss * 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10, 30], help="of the built-in prompts")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    measure(1)  # fills the compilation cache
    rows = [measure(copies) for copies in args.copies]
    save_json(args.out, {"machine": machine(), "rows": rows})
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
