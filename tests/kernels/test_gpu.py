"""The accelerators' kernels in the real loop, and the GPU's tiles. With no chip, they are interpreted."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.kernels.gpu import attention, matmul, tiles
from specjax.kernels.quantiser import SCHEMES
from tests import tiny
from tests.kernels.test_backends import BF16, F32

slow = pytest.mark.exhaustive
PROMPTS = tiny.random_prompts(9, 70)
OPTIONS = {"max_new_tokens": 24, "temperature": [0, 1], "seed": [1, 2]}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"gamma": "auto", "draft_weights": "int8"}, marks=slow),
        pytest.param(
            {"gamma": "auto", "data": 2, "model": 2, "shard_draft": True, "draft_weights": "int8"},
            marks=[slow, tiny.on_cpu_only],
        ),
        pytest.param(
            {"model": 3, "verifier": "coupled", "draft_weights": "int4"}, marks=[slow, tiny.on_cpu_only]
        ),
    ],
    ids=["trees", "mesh", "uneven mesh"],
)
@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_speculation_gives_the_tokens_of_plain_decoding_on_another_backend(name, options, monkeypatch):
    monkeypatch.setattr("specjax.api.loading.cost_table", None)  # typical costs, on a real card too
    size = options.get("data", 1)
    results = tiny.decoder.__wrapped__(tiny.QWEN, tiny.QWEN, name, batch_size=size, **options).generate(
        PROMPTS, **OPTIONS
    )
    assert [each.tokens for each in results] == tiny.tokens(
        tiny.decoder(tiny.QWEN, batch_size=1), PROMPTS, **OPTIONS
    )
    assert sum(each.stats.accepted for each in results) > 15


@slow
@pytest.mark.parametrize("gamma", [4, 39])
def test_in_bfloat16_a_chain_gives_the_very_tokens_of_plain_decoding(talker, gamma):
    options = {"max_new_tokens": 320, "temperature": [0, 1], "seed": [1, 2], "eos_token_ids": []}
    load = functools.partial(tiny.decoder, talker, kernels="gpu", dtype="bfloat16", batch_size=1)
    results = load(draft=talker, gamma=gamma, verifier="coupled").generate(PROMPTS, **options)
    assert [each.tokens for each in results] == tiny.tokens(load(), PROMPTS, **options)
    # The draft reads one token at a time, so any rounding apart from the target's chain would show here.
    assert all(each.stats.accepted == each.stats.proposed for each in results)


@given(
    st.tuples(st.integers(1, 2**16), st.integers(1, 2**19), st.integers(1, 2**15)),
    st.sampled_from([F32, BF16]),
    st.sampled_from([0, 4, 8]),
    st.integers(1, 2),
)
def test_the_rules_tiling_is_pipelined_and_fits_any_card(sizes, dtype, bits, matrices):
    weight = SCHEMES[bits].shapes((1, 1), dtype) if bits else np.zeros((), dtype)
    tile = matmul.tiling(*sizes, [[weight] * matrices])
    stage = (tile.rows * dtype.itemsize + matrices * tile.outputs * (bits / 8 or dtype.itemsize)) * tile.depth
    assert 2 * stage <= tile.stages * stage <= tiles.SHARED_BYTES
    assert all(side >= 16 and side.bit_count() == 1 for side in tile[:3])


def test_a_steps_tile_reads_whole_cache_lines_of_each_row():
    weights = {16: np.zeros((), BF16)} | {bits: SCHEMES[bits].shapes((1, 1), BF16) for bits in (8, 4)}
    for bits, weight in weights.items():
        assert matmul.tiling(1, 4096, 4096, [[weight]]).depth * bits // 8 in (128, 256)


def test_stretches_cover_every_slot_once_and_a_short_text_has_many():
    slots = jax.numpy.arange(5000)
    stretch = attention._stretch_of(slots)
    assert ((attention._first_slot(stretch) <= slots) & (slots < attention._first_slot(stretch + 1))).all()
    assert stretch[511] == 7
