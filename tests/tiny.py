"""Tiny checkpoints, and decoders that tests share because each takes seconds to compile."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax.core.protocols import Span
from specjax.kernels.cpu import build
from specjax.kernels.cpu.backend import CpuBackend
from specjax.kernels.xla.backend import Backend
from specjax.models import families
from specjax.models.checkpoints import toy
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import END, write_tokenizer
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh

REFERENCE = Path(__file__).parent / "reference"
FAMILIES = ("llama", "llama3", "qwen2", "qwen3", "mistral", "gpt2")
# tests/record_families.py made these. The first four are one of each kind.
LATER_FAMILIES = ("qwen3_5_moe_text", "gemma4", "gpt_oss-mxfp4", "granitemoehybrid", "qwen3_5", "qwen3_moe")
LATER_FAMILIES += ("qwen3_moe-fp8", "gpt_oss", "gemma3", "gemma3_text", "gemma4_text", "granite", "smollm3")
LATER_FAMILIES += ("ministral", "gemma4_unified")
LLAMA, QWEN = REFERENCE / "llama", REFERENCE / "qwen3"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARROT_SAYS = "Hi 🙂\x1b[é!"  # no byte comes twice
CONFIG = toy.CONFIG | {"max_position_embeddings": 128}

on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU backend")


def expected(family):
    return np.load(REFERENCE / family / "expected.npz")


@functools.cache
def decoder(target=LLAMA, draft=None, kernels="auto", data=1, model=1, **options):
    options = {"dtype": "float32", "gamma": 4, "mesh": {"data": data, "model": model}} | options
    chosen = mock.patch.dict(os.environ, SPECJAX_KERNELS=kernels)
    if kernels in ("gpu", "tpu"):
        chosen = mock.patch("specjax.api.loading.Setup.backend", backend(kernels, options["mesh"]))
    with chosen:
        return specjax.load(target, draft, **options)


def tokens(decoder, prompts, *arguments, **options):
    return [result.tokens for result in decoder.generate(prompts, *arguments, **options)]


def random_prompts(*lengths, vocabulary=64):
    random = np.random.default_rng(0)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def context_of(active):
    """What a policy sees of rows that have just begun long answers."""
    zeros = np.zeros(len(active), np.int32)
    return specjax.Context(
        zeros[:, None], zeros + 1, active, *[None] * 3, 0, remaining=zeros + 128, unread=zeros
    )


def backend(name="xla", mesh=None):
    """Not `choose_backend`, so that no kernel can give way to XLA and pass for it."""
    mesh = make_mesh(mesh or {})
    if name == "gpu":
        from specjax.kernels.gpu.backend import GpuBackend

        return GpuBackend(mesh, variant=0)
    if name.startswith("tpu"):
        from specjax.kernels.tpu.backend import TpuBackend

        return TpuBackend(mesh, variant=0 if name == "tpu" else "xla")
    if name == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("needs the CPU backend")
    assert name != "cpu" or build.load()
    return {"xla": Backend, "cpu": CpuBackend}[name](mesh)


def language_model(folder, kernels="xla", dtype="float32", mesh=None):
    checkpoint = Checkpoint(folder)
    model = LanguageModel(checkpoint.config, dtype, backend(kernels, mesh))
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    return model


def logits_of(model, texts, params=None):
    """After every token of equally long texts, in one pass."""
    texts = np.array(texts, np.int32)
    span = Span(texts, np.zeros(len(texts), np.int32), np.full(len(texts), texts.shape[1], np.int32))

    @jax.jit
    def forward(params):
        hidden, *_ = model.forward(params, model.init_cache(len(texts), -(-texts.shape[1] // 32) * 32), span)
        return model.unembed(params, hidden, span.live)

    return forward(params or model.params)


def write_model(folder, seed=0, tokenizer=False, **changes):
    folder.mkdir(exist_ok=True)
    config, random = CONFIG | changes, np.random.default_rng(seed)
    if config["vocab_size"] <= END:
        config["eos_token_id"] = None
    (folder / "config.json").write_text(json.dumps(config))
    shapes = toy.stored_shapes(config)
    weights = {name: random.normal(len(shape) == 1, 0.3, shape).astype("f") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    if tokenizer:
        write_tokenizer(folder)
    return folder


def write_like(family, folder):
    """A random model of one of LATER_FAMILIES, with a byte tokenizer."""
    folder.mkdir(exist_ok=True)
    config = families.with_layers(json.loads((REFERENCE / family / "config.json").read_text()))
    config |= {key: END + 1 for key in config if key.startswith("vocab_size")} | {
        "max_position_embeddings": 2304
    }
    (folder / "config.json").write_text(json.dumps(config))
    random, shapes = np.random.default_rng(0), toy.stored_shapes(config)
    weights = {name: random.normal(len(shape) == 1, 0.3, shape).astype("f") for name, shape in shapes.items()}
    published = families.FAMILIES[config["model_type"]].published(weights)
    save_file({name: np.ascontiguousarray(x) for name, x in published.items()}, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def write_parrot(folder):
    def follow_the_script(weights):
        for name, weight in weights.items():
            if name != "embed_tokens.weight":
                weight[:] = name == "norm.weight"
        script = [*f">{PARROT_SAYS}".encode(), END]
        weights["lm_head.weight"][script[1:]] = weights["embed_tokens.weight"][script[:-1]]

    return change_weights(write_model(folder, tokenizer=True), follow_the_script)


def command(*arguments):
    return [sys.executable, "-m", "specjax", *map(str, arguments)]


def run_command(*arguments, **environment):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | environment, timeout=300
    )
