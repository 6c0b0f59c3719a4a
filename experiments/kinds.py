"""Each kind of model beside Llama on this CPU: its rate of reading, five tokens' cost, and loading's peak.

    python -m experiments.kinds --out kinds.json

Weights are random. A model has its real layers, but few, and a vocabulary that is cut in the same proportion.
Each is written to the temporary folder (about 5 GB) and loaded in a process of its own. It then takes turns
with Llama in the real loop, so that a drift in the machine's speed falls on both alike. It needs Linux.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from experiments.common import FreeDrafter, machine, random_weight, save_json
from specjax.api.loading import Setup
from specjax.engine import memory
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.engine.sampling_params import SamplingParams
from specjax.models.checkpoints.shapes import BUILT_IN
from specjax.models.checkpoints.toy import stored_shapes
from specjax.models.families import FAMILIES, text_settings
from specjax.utils.files import Json

LLAMA, ROUNDS = "Llama-3.1-8B", 4  # rounds in one turn
CUTS: dict[str, Json] = {  # each keeps a whole period of its layers
    LLAMA: {"num_hidden_layers": 3},
    "Qwen3.5-9B": {"num_hidden_layers": 4},
    "Qwen3-30B-A3B": {"num_hidden_layers": 2},
    "Qwen3.5-35B-A3B": {"num_hidden_layers": 4, "num_experts": 64},  # of 256; a token reads as much
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 16},  # of 32
    "gemma-3-12b": {"num_hidden_layers": 6},
    "gemma-4-E2B": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
}
TOY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}


def write_model(name: str, folder: Path, is_toy: bool) -> None:
    whole, config = text_settings(BUILT_IN[name]), BUILT_IN[name] | CUTS[name]
    depth = config["num_hidden_layers"]
    config |= {"vocab_size": whole["vocab_size"] * depth // whole["num_hidden_layers"]} | (
        TOY if is_toy else {}
    )
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:depth]
    if "vocab_size_per_layer_input" in whole:
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    weights = {key: random_weight(key, shape, "bfloat16") for key, shape in stored_shapes(config).items()}
    published = FAMILIES[config["model_type"]].published(weights)
    save_file({key: np.ascontiguousarray(x) for key, x in published.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def loaded(folder: Path) -> tuple[ModelRunner, float]:
    """Also gives what loading added to the process at its peak, over the weights as they are held."""
    setup = Setup(target=folder, batch_size=1)
    setup.abstract_models()  # builds the kernels
    before = resident_bytes("VmRSS")
    models = setup.load_models({})
    return setup.runner(models), (resident_bytes("VmHWM") - before) / memory.bytes_per_device(
        models[0].params
    )


def measure(folder: Path, llama_folder: Path, context: int, turns: int) -> dict[str, float]:
    plain, peak = loaded(folder)
    verifying = plain.using(drafter=FreeDrafter(), width=4)
    runners = [plain, verifying, loaded(llama_folder)[0]]
    # Sampled, as a greedy random model soon repeats one token, whose experts would stay in the cache.
    prompt = np.random.default_rng(0).integers(0, 500, context).tolist()
    request = Request(prompt, SamplingParams(10**6, temperature=10.0))
    capacity = plain.capacity_for(context + (turns + 2) * ROUNDS * 5)
    states = [each.run(each.prefilled([request], capacity), ROUNDS)[0] for each in runners]

    seconds = np.zeros((len(runners), turns))
    for turn in range(turns):
        for index, each in enumerate(runners):
            started = time.perf_counter()
            states[index], trace, rounds = each.run(states[index], ROUNDS)
            seconds[index, turn] = (time.perf_counter() - started) / rounds
            assert not trace.failed.any()

    active, _, of_llama = (memory.bytes_read_by_a_pass(each.loop.target) for each in runners)
    return {
        "held GB": memory.bytes_per_device(plain.params) / 1e9,
        "active GB": active / 1e9,
        "active GB/s": float(np.median(active / seconds[0])) / 1e9,
        "share of Llama's rate": float(np.median(active / seconds[0] / (of_llama / seconds[2]))),
        "five tokens, in plain steps": float(np.median(seconds[1] / seconds[0])),
        "loading's peak, over held": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(CUTS), default=list(CUTS), metavar="MODEL")
    parser.add_argument("--context", type=int, default=128, help="prompt tokens before the first step")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--toy", action="store_true", help="tiny layers, which show only that it works")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as llama, tempfile.TemporaryDirectory() as other:
        write_model(LLAMA, Path(llama), args.toy)
        for name in args.only:
            if name != LLAMA:
                write_model(name, Path(other), args.toy)
            folders = Path(llama if name == LLAMA else other), Path(llama)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(measure, *folders, args.context, args.turns).result()
            print(
                name,
                *(f"  {key:30}{value:8.2f}" for key, value in results[name].items()),
                sep="\n",
                flush=True,
            )
            if args.out:
                settings = {"context": args.context, "turns": args.turns, "toy": args.toy}
                save_json(args.out, {"settings": settings, "machine": machine(), "medians": results})


if __name__ == "__main__":
    main()
