"""On the CPU kernels, like layers are stacked and run in a loop."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.protocols import Span
from specjax.core.protocols.spans import PrefillSpan
from specjax.kernels.cpu.backend import CpuBackend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.model import LanguageModel
from tests import tiny

pytestmark = tiny.on_cpu_only


class Unrolled(CpuBackend):
    stacks_layers = False


def loaded(family, kind=CpuBackend, repeats=1):
    """With `repeats`, its layers come so many times over."""
    checkpoint = Checkpoint(tiny.REFERENCE / family)
    config, backend = checkpoint.config, kind(tiny.backend("cpu").mesh)
    read = checkpoint.weights(LanguageModel(config, "float32", backend).stored_shapes()).read
    model = LanguageModel(replace(config, layers=config.layers * repeats), "float32", backend)
    depth = len(config.layers)
    model.load_weights(
        lambda name: read(re.sub(r"(?<=^layers\.)\d+", lambda x: str(int(x[0]) % depth), name))
    )
    return model


def passes(model, taps=(0, 1, -1)):
    """A loop of passes over two rows, and its arguments."""
    tokens, count = np.array(tiny.random_prompts(5, 5), np.int32), np.array([5, 3], np.int32)

    def run(params, cache):
        def step(cache, start):
            span = Span(tokens, start * count, count)
            hidden, features, cache = model.forward(params, cache, span, taps)
            path = np.tile(np.arange(5, dtype=np.int32), (2, 1))
            return model.commit(cache, span, path, count), (hidden, features, model.pass_metrics(cache))

        return jax.lax.scan(step, cache, jnp.arange(3))

    return jax.jit(run, donate_argnums=1), model.params, jax.tree.map(jnp.copy, model.init_cache(2, 96))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5"])
def test_neither_the_program_nor_its_arguments_grow_with_depth(family):
    def size(repeats):
        program, *arguments = passes(loaded(family, repeats=repeats))
        return len(program.lower(*arguments).as_text().splitlines()), len(jax.tree.leaves(arguments))

    assert size(2) == size(5)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "qwen3_5_moe_text"])
def test_the_loop_gives_the_bits_of_unrolled_layers(family):
    stacked, unrolled = (
        program(*arguments)[1]
        for program, *arguments in (passes(loaded(family, x)) for x in (CpuBackend, Unrolled))
    )
    jax.tree.map(np.testing.assert_array_equal, stacked, unrolled)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5_moe_text"])
@pytest.mark.parametrize("tap", [1, -1])
def test_prefill_leaves_out_only_a_last_output_that_nothing_reads(family, tap):
    model = loaded(family)
    chunk = np.array(tiny.random_prompts(5, 5), np.int32), np.zeros(2, np.int32), np.array([5, 3], np.int32)
    whole, spared = (
        jax.jit(model.forward, static_argnums=3)(model.params, model.init_cache(2, 96), kind(*chunk), (tap,))
        for kind in (Span, PrefillSpan)
    )
    caches = len(whole[2]) - model.is_sparse
    jax.tree.map(np.testing.assert_array_equal, *((x[1], x[2][:caches]) for x in (whole, spared)))
    assert np.array_equal(whole[0], spared[0]) == (tap == -1)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5_moe_text"])
def test_no_matrix_or_cache_is_copied_whole_or_by_the_layer(family):
    program, params, cache = passes(loaded(family))
    text = program.lower(params, cache).compile().as_text()
    made = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|dynamic-slice|slice|gather|fusion)\(", text)
    matrices = {x.shape[1:] for name, x in params.items() if name.startswith("stacks.") and x.ndim > 4}
    caches = {x.shape[2:] for x in jax.tree.leaves(cache) if x.ndim == 5 and x.shape[3] > 3}
    assert made and matrices and caches
    held = tuple(",".join(map(str, shape)) for shape in matrices | caches)
    assert not [shape for shape in made if shape.endswith(held)]
