"""How far quantised targets are from the bfloat16 model, beside llama.cpp's, and how large they are.

    python -m experiments.quantised_quality --spec-bench question.jsonl --llama-cpp llama.cpp/build/bin \\
        --target-gguf BF16.gguf Q8_0.gguf Q4_K_M.gguf Q4_0.gguf --out quantised_quality.json

The text is Spec-Bench's news articles, in pieces of 512 tokens, of which the second halves are scored, as
llama-perplexity does. Each engine is compared with its own bfloat16 model. The same command resumes.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float32, Int

from experiments.common import TARGET, machine, save_json
from specjax.api.loading import BITS
from specjax.core.protocols import Span
from specjax.inputs.prompt_files import read_prompts
from specjax.kernels.cpu.build import thread_count
from specjax.kernels.selection import choose_backend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.model import LanguageModel
from specjax.models.network import WeightFormat
from specjax.models.sharding import make_mesh

LENGTH, PIECES = 512, 4
SCORED = slice(LENGTH // 2, LENGTH - 1)
Figures = dict[str, float]


def news(path: Path) -> str:
    rows = [row.prompt for row in read_prompts(path) if row.category == "summarization"]
    return "\n\n".join(row if isinstance(row, str) else row[0]["content"] for row in rows)


def load(weights: str) -> LanguageModel:
    checkpoint, backend = Checkpoint(TARGET), choose_backend(make_mesh({"model": 1}))
    model = LanguageModel(checkpoint.config, "bfloat16", backend, True, WeightFormat(BITS[weights]))
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    return model


def logprobs(model: LanguageModel, pieces: Int[np.ndarray, "P T"]) -> Float32[np.ndarray, "P scored V"]:
    @jax.jit
    def of_piece(params: dict, tokens: np.ndarray) -> jax.Array:
        span = Span(tokens[None], np.zeros(1, np.int32), np.full(1, LENGTH, np.int32))
        hidden, *_ = model.forward(params, model.init_cache(1, LENGTH), span)
        return jax.nn.log_softmax(model.unembed(params, hidden[:, SCORED], span.live[:, SCORED])[0])

    return np.stack([of_piece(model.params, piece) for piece in pieces])


def compared(found: np.ndarray, exact: np.ndarray, pieces: Int[np.ndarray, "P T"]) -> Figures:
    kl = (np.exp(exact) * (exact - found)).sum(-1)
    likelihood = np.take_along_axis(found, pieces[:, 1:, None][:, SCORED], -1)
    figures = {"perplexity": np.exp(-likelihood.mean()), "kl": kl.mean(), "kl_error": kl.std() / kl.size**0.5}
    return {name: float(value) for name, value in figures.items()}


def of_llama_cpp(programs: Path, gguf: Path, text: Path, exact: Path) -> Figures:
    """The first model's log-probabilities are kept in `exact`, for the later ones."""
    is_first = not exact.exists()
    options = {"model": gguf, "file": text, "ctx-size": LENGTH, "batch-size": LENGTH, "chunks": PIECES}
    options |= {"threads": thread_count(), "kl-divergence-base": exact}
    command = [programs / "llama-perplexity", *(x for name in options for x in (f"--{name}", options[name]))]
    command += [] if is_first else ["--kl-divergence"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    search = functools.partial(re.search, string=done.stdout + done.stderr)
    perplexity = search(r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) +([\d.]+)")[1]
    kl, error = (0, 0) if is_first else search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)").groups()
    return {"perplexity": float(perplexity), "kl": float(kl), "kl_error": float(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--spec-bench", type=Path, required=True, help="Spec-Bench's question.jsonl, or part of it")
    add("--llama-cpp", type=Path, required=True, help="the folder that holds llama-perplexity")
    add("--target-gguf", type=Path, nargs="+", required=True, help=f"{TARGET} in each form, BF16 first")
    add("--out", type=Path, required=True)
    args = parser.parse_args()
    record = {"target": TARGET, "file": args.spec_bench.name, "machine": machine(), "systems": {}}
    record = json.loads(args.out.read_text()) if args.out.exists() else record
    systems, text = record["systems"], news(args.spec_bench)
    tokens = Checkpoint(TARGET).tokenizer.encode(text, add_special_tokens=False)
    pieces = np.array(tokens[: PIECES * LENGTH], np.int32).reshape(PIECES, LENGTH)

    ours = {"specjax bfloat16": "full", "specjax int8": "int8", "specjax int4": "int4"}
    if ours.keys() - systems.keys():
        exact = None
        for name, weights in ours.items():
            found = logprobs(model := load(weights), pieces)
            exact = found if exact is None else exact
            size = sum(x.nbytes for x in jax.tree.leaves(model.params))
            systems[name] = compared(found, exact, pieces) | {"bytes": size}
        save_json(args.out, record)
    theirs = {f"llama.cpp {path.stem}": path for path in args.target_gguf}
    if theirs.keys() - systems.keys():
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "text.txt")).write_text(text)
            for name, gguf in theirs.items():
                figures = of_llama_cpp(args.llama_cpp, gguf, file, Path(folder, "exact"))
                systems[name] = figures | {"bytes": gguf.stat().st_size}
        save_json(args.out, record)
    print(pd.DataFrame(systems).T.round(4))


if __name__ == "__main__":
    main()
