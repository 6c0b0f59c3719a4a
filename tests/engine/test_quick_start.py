"""What is kept on disk for the next process gives the same answers, and is made again if it is damaged."""

import os
import threading
import zlib
from unittest import mock

import jax
import numpy as np
import pytest

import specjax
from specjax.core.loop import Loop
from specjax.engine import compile_cache, stored_programs
from specjax.kernels.cpu import panels, stored_panels
from specjax.kernels.cpu.stored_panels import Block
from tests import tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Keeps even toys, and whatever the file system's pages."""
    tiny.backend("cpu")
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(stored_programs, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(stored_panels, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(stored_panels, "_bytes_in_huge_pages", iter(range(0, 2**50, 2**30)).__next__)
    return tmp_path


def written():
    for thread in threading.enumerate():
        if thread.name == "specjax-weights":
            thread.join()


def keep(identity):
    block = Block(100, identity)
    if not block.is_filled:
        block.memory[:100] = 7
        block.keep()
        written()
    assert (block.memory[:100] == 7).all()
    return block.is_filled


@pytest.mark.parametrize("content", [b"", b"\7" * 50, b"\0" * 2**21], ids=["empty", "cut", "overwritten"])
def test_damaged_weights_are_packed_again_once(cache, content):
    assert [keep("a"), keep("a")] == [False, True]
    (path,) = (cache / "weights").iterdir()
    path.write_bytes(content)
    assert [keep("a"), keep("a")] == [False, True]


def test_weights_are_not_kept_half_packed_past_the_budget_or_in_small_pages(cache, monkeypatch):
    Block(100, "never finished")
    assert not os.listdir(cache / "weights")
    monkeypatch.setenv("SPECJAX_WEIGHTS_GB", "0.003")
    assert [keep(name) for name in "aabba"] == [False, True, False, True, False]
    monkeypatch.setattr(stored_panels, "_bytes_in_huge_pages", lambda: 0)
    assert [keep("a"), keep("a")] == [False, False]


def test_a_second_load_packs_and_traces_nothing_until_the_weights_change(cache):
    folder = tiny.write_model(cache / "model")

    def answer():
        with (
            mock.patch.object(panels, "arrange", wraps=panels.arrange) as packed,
            mock.patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as traced,
        ):
            decoder = specjax.load(folder, mesh={"model": 1}, dtype="float32")
            (result,) = decoder.generate([[1, 2, 3]], 6, logprobs=1)
        written()
        return packed.called, traced.called, result.top_logprobs

    first = answer()
    assert first[:2] == (True, True) and answer() == (False, False, first[2])
    (path,) = (cache / "traced").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert answer() == (False, True, first[2])
    tiny.write_model(folder, seed=1)
    changed = answer()
    assert changed[:2] == (True, False) and changed[2] != first[2]


def test_a_loop_is_named_by_all_its_settings_and_a_users_code_by_nothing():
    def name(draft="lookup", **options):
        engine = tiny.decoder(tiny.LLAMA, draft, **options)._engine
        return stored_programs._name(engine.loop, engine.backend, [])

    class Mine(specjax.LookupDrafter):
        pass

    others = [
        {"gamma": 2},
        {"verifier": "token"},
        {"gamma": "auto"},
        {"dtype": "bfloat16"},
        {"draft": tiny.QWEN},
    ]
    names = {name(), *(name(**options) for options in others)}
    with jax.default_matmul_precision("highest"):
        assert len(names | {name()}) == len(others) + 2
    assert name(batch_size=3) == name()
    with pytest.raises(stored_programs._UnknownError):
        name(Mine())


def test_a_compiled_program_that_was_cut_short_is_dropped(tmp_path):
    whole = zlib.compress(np.random.default_rng(0).bytes(1000))
    (tmp_path / "whole-cache").write_bytes(whole)
    for cut in (0, 1, 500):
        (tmp_path / "cut-cache").write_bytes(whole[:cut])
        compile_cache.drop_damaged(tmp_path)
        assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]
