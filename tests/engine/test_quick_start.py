"""What is kept on disk for the next process gives the same answers, and is made again if it is damaged."""

import os
import subprocess
import sys
import sysconfig
import threading
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import specjax
from specjax.core import sampling
from specjax.core.loop import Loop
from specjax.engine import program_cache, stored_programs
from specjax.kernels.cpu import panels, stored_panels
from specjax.kernels.cpu.stored_panels import Block
from specjax.kernels.quantised import Scheme
from specjax.utils import paths, user_code
from tests import tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Keeps even toys, and whatever the file system's pages, as if this process were our command."""
    tiny.backend("cpu")
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(user_code, "may_have_run", lambda: False)
    monkeypatch.setattr(stored_programs, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(stored_panels, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(stored_panels, "PUBLISH_AFTER_SECONDS", 0)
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


def test_a_process_that_patches_neither_gives_its_work_to_a_clean_one_nor_takes_theirs(cache, monkeypatch):
    folder, argmax = tiny.write_model(cache / "model"), sampling.argmax

    def answer(is_patched):
        with monkeypatch.context() as patches:
            patches.setattr(user_code, "may_have_run", lambda: is_patched)
            patches.setattr(sampling, "argmax", lambda x: argmax(x) * (not is_patched))
            (tokens,) = tiny.tokens(specjax.load(folder, mesh={"model": 1}, dtype="float32"), [[1, 2, 3]], 3)
        written()
        return any(tokens), len([*cache.glob("traced/*"), *cache.glob("weights/*")])

    assert [answer(x) for x in (True, False, True)] == [(False, 0), (True, 2), (False, 2)]


def test_only_our_command_with_no_file_of_the_users_can_name_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr(user_code, "_imported", set())
    for hook in ("sitecustomize", "usercustomize"):
        monkeypatch.delitem(sys.modules, hook, raising=False)

    def is_named(*command):
        monkeypatch.setattr(sys, "orig_argv", ["python", *command])
        return paths.running_code("flax") is not None

    assert is_named("-m", "specjax", "chat") and is_named(f"{sysconfig.get_path('scripts')}/specjax")
    others = [], ["mine.py"], ["-c", "specjax"], ["-m", "pdb", "-m", "specjax"], [str(tmp_path / "specjax")]
    assert not any(is_named(*command) for command in others)
    with mock.patch.dict(sys.modules, sitecustomize=SimpleNamespace(__file__=str(tmp_path / "site.py"))):
        assert not is_named("-m", "specjax")
    with mock.patch.object(paths.source_digest, "__wrapped__", lambda: "edited since"):
        assert not is_named("-m", "specjax")
    user_code.import_object("json:loads", tmp_path)
    assert not is_named("-m", "specjax")


@tiny.on_cpu_only
@pytest.mark.exhaustive
def test_the_real_command_keeps_its_trace_and_a_script_that_calls_it_does_not(tmp_path):
    folder = tiny.write_model(tmp_path / "model", tokenizer=True, intermediate_size=2**17)
    (tmp_path / "kernels").symlink_to(paths.cache_folder("kernels"))
    arguments = ["generate", "a", "--target", str(folder), "--draft", "none", "--dtype", "float32"]
    script = ["-c", "from specjax.cli.main import main; raise SystemExit(main())"]

    def traces_after(*start):
        command = [sys.executable, *start, *arguments, "--max-new-tokens", "2"]
        subprocess.run(command, env=os.environ | {"SPECJAX_CACHE": str(tmp_path)}, check=True)
        return [(path, path.stat().st_mtime_ns) for path in tmp_path.glob("traced/*")]

    assert not traces_after(*script)
    assert len(first := traces_after("-m", "specjax")) == 1 and traces_after("-m", "specjax") == first


def test_the_files_that_were_used_longest_ago_go(tmp_path):
    for age, name in enumerate("bca"):
        (tmp_path / name).write_bytes(bytes(5000))
        os.utime(tmp_path / name, (2**32 - age, 0))
    (tmp_path / ".stamp").touch()
    paths.trim(tmp_path, 14_000)
    assert sorted(os.listdir(tmp_path)) == [".stamp", "b", "c"]


def test_the_compiled_programs_on_disk_are_bounded(cache, monkeypatch):
    for name in "abc":
        (paths.cache_folder("programs") / f"{name}-cache").write_bytes(zlib.compress(b"whole"))
    monkeypatch.setattr(program_cache, "MOST_BYTES", 2 * 4096)
    monkeypatch.setattr(program_cache, "_configure", lambda *_: None)
    monkeypatch.setattr(program_cache, "_FOLDER", "jax_default_device")  # which is unset
    assert program_cache.turn_on() and len(list(cache.glob("programs/*-cache"))) == 2


def test_a_loop_is_named_by_all_its_settings_and_a_users_code_by_nothing(cache):
    def name(draft="lookup", changes=(), **options):
        loop = tiny.decoder(tiny.LLAMA, draft, **options)._runner.loop
        return stored_programs.file_name(replace(loop, **dict(changes)), [])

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
    assert name(Mine()) is None and name(changes={"trace_hook": lambda draft, logp: logp}) is None


def test_a_loop_is_named_by_how_its_weights_are_quantised_too(cache):
    loop = tiny.decoder(tiny.LLAMA, "lookup")._runner.loop
    alike = [Scheme(kind, 64).shapes((16, 64), "float32") for kind in ("int8", "fp8", "int8")]
    first, other, same = (stored_programs.file_name(loop, [matrix]) for matrix in alike)
    assert other != first == same


def test_a_compiled_program_that_was_cut_short_is_dropped(tmp_path):
    whole = zlib.compress(np.random.default_rng(0).bytes(1000))
    (tmp_path / "whole-cache").write_bytes(whole)
    for cut in (0, 1, 500):
        (tmp_path / "cut-cache").write_bytes(whole[:cut])
        program_cache.drop_damaged(tmp_path)
        assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]
