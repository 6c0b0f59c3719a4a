"""A process holds a bounded number of programs and of mappings, however many it has compiled."""

import itertools
import weakref

import jax
import numpy as np
import pytest

import specjax
from specjax.engine import program_cache
from specjax.engine.program_cache import ProgramCache
from specjax.engine.transfer import Clock
from specjax.utils import machine
from tests import tiny

pytestmark = [tiny.on_cpu_only, pytest.mark.skipif(not machine.mappings(), reason="needs Linux")]


@pytest.fixture
def allow(monkeypatch):
    """Allows so many more mappings, and spares the programs that other tests share."""
    monkeypatch.setattr(program_cache, "COUNTING_SECONDS", 0)
    monkeypatch.setattr(program_cache._LIMIT, "caches", weakref.WeakSet())
    monkeypatch.setattr(program_cache._LIMIT, "_unreleased", 0)
    count = machine.mappings

    def allow(more):
        before = count()
        monkeypatch.setattr(machine, "mappings", lambda: count() - before)
        monkeypatch.setattr(program_cache, "MOST_MAPPINGS", more)

    allow(program_cache.MOST_MAPPINGS)  # whatever earlier tests have left
    return allow


def adder(number):
    return jax.jit(lambda x: x + number).lower(0).compile()


def test_the_least_recently_used_program_of_any_loop_goes(allow, monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_PROGRAMS", 3)
    shelves, compiled = (ProgramCache(), ProgramCache()), []
    for number in (0, 1, 2, 0, 3, 0, 2, 1):
        program = shelves[number % 2].get(number, lambda x=number: compiled.append(x) or adder(x), Clock())
        assert program(10) == 10 + number
    assert compiled == [0, 1, 2, 3, 1] and [set(each.programs) for each in shelves] == [{0, 2}, {1}]


def test_mappings_that_are_not_ours_do_not_cost_every_program_each_time(allow, monkeypatch):
    monkeypatch.setattr(machine, "mappings", lambda: 40_000)
    monkeypatch.setattr(machine, "most_mappings", lambda: 65_530)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    shelf = ProgramCache()
    for number in range(3):
        shelf.get(number, lambda x=number: adder(x), Clock())
    assert len(shelf.programs) == 3


@pytest.mark.exhaustive  # it costs the tests after it what they share
def test_what_jit_holds_is_let_go_too(allow):
    allow(60)
    add, most = jax.jit(lambda x: x + 1), 0
    for size in range(1, 80):
        assert add(np.zeros(size)).sum() == size
        most = max(most, machine.mappings())
    assert most < 120


class Counts(specjax.Model):
    vocabulary, context = 8, 4096

    def logits(self, params, tokens):
        return 9.0 * jax.nn.one_hot((tokens + 1) % 8, 8)


def test_a_loop_that_was_let_go_takes_its_mappings_along_and_is_compiled_again(allow):
    decoder = specjax.load(Counts(), mesh={"model": 1})
    assert tiny.tokens(decoder, [[1]], 3) == [[2, 3, 4]]
    held = machine.mappings()
    program_cache._LIMIT.keep(0)
    assert machine.mappings() < held - 50
    (again,) = decoder.generate([[1]], 3)
    assert again.tokens == [2, 3, 4] and again.stats.compile_seconds > 0


@pytest.mark.exhaustive
def test_a_program_serves_only_under_the_settings_of_jax_that_it_was_traced_with():
    class Precise(Counts):
        def logits(self, params, tokens):
            return super().logits(params, tokens + (jax.config.jax_default_matmul_precision == "highest"))

    decoder = specjax.load(Precise(), mesh={"model": 1})
    with jax.default_matmul_precision("highest"):
        assert tiny.tokens(decoder, [[1]], 2) == [[3, 5]]
    assert tiny.tokens(decoder, [[1]], 2) == [[2, 3]]


def resident_bytes():
    return 1024 * machine._figures(machine.PROC / "self/status", "RssAnon")[0]


@pytest.mark.exhaustive
def test_one_decoder_goes_through_120_loops_in_bounded_memory(allow, tmp_path):
    folder = tiny.write_model(tmp_path, num_hidden_layers=1, max_position_embeddings=16384)
    decoder = specjax.load(folder, "lookup", gamma=2, mesh={"model": 1}, batch_size=16, prefix_cache=0)
    (prompt,) = tiny.random_prompts(8200)
    extras = [{"logprobs": x, "min_new_tokens": y} for x in (None, 0, 1) for y in (0, 1)]
    answers, mappings, memory = {}, [], []
    allow(4000)
    for options, rows, length in itertools.product(extras, (1, 2, 4, 8, 16), (9, 1030, 2050, 4100)):
        answer = tiny.tokens(decoder, [prompt[:length]] + [[1]] * (rows - 1), 3, eos_token_ids=[], **options)
        assert answers.setdefault(length, answer[0]) == answer[0]
        mappings.append(machine.mappings())
        memory.append(resident_bytes())
    assert sum(key[0] == "decode" for key in decoder._runner.runtime.programs.last_used) == 120
    assert max(mappings) < 4000 + 1600 and max(memory[80:]) < max(memory[:40]) + 2**28
