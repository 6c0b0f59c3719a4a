"""What the host asks of the device, by counts: calls, shapes and widths. Most targets here are tables."""

import copy
import functools
import itertools
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import SpecjaxError
from specjax.core.loop import Loop
from specjax.core.verifiers import VERIFIERS
from specjax.engine import batch, memory, prefill
from specjax.engine.controller import Controller
from specjax.engine.engine import Engine, serve
from specjax.engine.outputs import RequestOutput
from specjax.engine.programs import Programs, Runtime
from specjax.engine.request import Request, Shape, shape_of
from specjax.engine.runner import ModelRunner
from specjax.engine.sampling_params import SamplingParams
from specjax.engine.transfer import Packed
from specjax.kernels.xla.backend import Backend
from specjax.models.sharding import make_mesh
from specjax.study.simulation import TableModel
from tests import tiny

pytestmark = tiny.on_cpu_only
VOCABULARY = 7
# A token is the sum of the two before it, and the target reads the earlier of them from its cache.
SUMS = 9 * np.eye(VOCABULARY, dtype="f")[np.add.outer(*[np.arange(VOCABULARY)] * 2) % VOCABULARY]


class FromItsState(specjax.Drafter):
    """Always right, as long as its own copy of the text is whole."""

    def init(self, rows, capacity):
        return jnp.zeros((rows, capacity), jnp.int32)

    def prefill(self, params, state, chunk):
        spoiled = chunk.count[:, None] == 0  # it has never been shown an empty chunk
        return jnp.where(spoiled, 0, chunk.write(state, chunk.tokens))

    def before_last(self, state, context):
        return jnp.take_along_axis(state, context.length[:, None] - 2, 1, mode="clip")

    def propose(self, params, state, context, width):
        text = [self.before_last(state, context), context.last(1)]
        for _ in range(width):
            text.append((text[-1] + text[-2]) % VOCABULARY)
        last = specjax.Span(context.last(1), context.length - 1, context.active.astype(jnp.int32))
        return specjax.Draft(jnp.concatenate(text[2:], 1)), self.observe(params, state, last)

    def observe(self, params, state, committed):
        return committed.write(state, committed.tokens)


class Backwards(FromItsState):
    """Writes from the end of the table that it began with. That grows well, and cannot be cut."""

    def init(self, rows, capacity):
        return super().init(rows, capacity), jnp.full((rows, 1), capacity - 1)

    def prefill(self, params, state, chunk):
        return self.observe(params, state, chunk)

    def before_last(self, state, context):
        return jnp.take_along_axis(state[0], state[1] - context.length[:, None] + 2, 1, mode="clip")

    def observe(self, params, state, committed):
        table, end = state
        slots = jnp.where(committed.live, end - committed.positions, table.shape[1])
        return table.at[jnp.arange(len(table))[:, None], slots].set(committed.tokens, mode="drop"), end


@functools.cache
def runner_of(drafter=FromItsState, data=1, is_auto=False):
    policy = Controller(12 * data, False) if is_auto else None
    loop = Loop(TableModel(SUMS), drafter(), VERIFIERS["coupled"], 11 if is_auto else 2, policy=policy)
    return ModelRunner(loop, Runtime(Backend(make_mesh({"data": data}))), 8192)


def overlapping(runner):
    other = copy.copy(runner)
    other.runtime = copy.copy(runner.runtime)
    other.runtime.overlaps = True
    return other


def outputs_of(lengths, budgets):
    prompts = tiny.random_prompts(*lengths, vocabulary=VOCABULARY)
    budgets = np.broadcast_to(budgets, len(prompts)).tolist()
    pairs = zip(prompts, budgets, strict=True)
    return [RequestOutput(Request(prompt, SamplingParams(budget)), None) for prompt, budget in pairs]


def served(runner, lengths, budgets, batch_size, **options):
    """Checks the texts, and that the drafter's state came through whole."""
    outputs = outputs_of(lengths, budgets)
    list(serve(runner, outputs, batch_size, **options))
    for output in outputs:
        text = np.array(output.request.prompt[-2:] + output.tokens)
        assert len(output.tokens) == output.request.budget
        assert (text[2:] == (text[:-2] + text[1:-1]) % VOCABULARY).all()
        assert output.stats.accepted == output.stats.proposed > 0
    return outputs


class Called(NamedTuple):
    name: str
    shape: Shape
    args: tuple


class Calls(list):
    def shapes(self, name):
        return [call.shape for call in self if call.name == name]

    def changes(self, name):
        return [shape for shape, _ in itertools.groupby(self.shapes(name))]


@pytest.fixture
def calls(monkeypatch):
    seen, compiled = Calls(), Programs.compiled

    def spy(self, program, *args):
        seen.append(Called(program.__name__, shape_of(args[0]), args))
        return compiled(self, program, *args)

    monkeypatch.setattr(Programs, "compiled", spy)
    return seen


def test_short_prompts_share_a_call_and_long_ones_fill_their_own(calls):
    outputs = served(runner_of(), [20, 33, 2, 9, 300, 100], 5, 6)
    assert Counter(calls.shapes("prefill")) == {(4, 128): 1, (1, 1024): 3 + 1}
    per_token = [each.stats.prefill_seconds / each.stats.prompt_tokens for each in outputs]
    assert per_token == pytest.approx([per_token[0]] * 6)  # so that their sum is the time that it took


def test_replicas_prefill_at_the_same_time_and_send_each_other_no_cache(calls):
    runner = runner_of(data=2, is_auto=True)
    served(runner, [300, 130, 140, 310], 20, 4)
    assert calls.shapes("prefill") == [(2, 1024)] * (3 + 2)
    (*_, insert) = (call for call in calls if call.name == "insert")
    text = runner.programs.compiled(runner.programs.insert, *insert.args).as_text()
    assert not any(name in text for name in ("all-gather", "all-reduce", "all-to-all", "collective-permute"))


@given(st.dictionaries(st.integers(0, 23), st.integers(0, 300), min_size=1), st.sampled_from([1, 2, 4]))
def test_every_prompt_is_read_once_on_its_replica_in_no_more_calls_than_alone(lengths, replicas):
    groups = list(prefill.groups(lengths, Shape(24, 1024), replicas, 128))
    assert sorted(row for group in groups for row in group.rows if row is not None) == sorted(lengths)
    together = 0
    for rows, chunk, capacity in groups:
        read = {place: row for place, row in enumerate(rows) if row is not None}
        assert all(place * replicas // len(rows) == row * replicas // 24 for place, row in read.items())
        assert len(rows) * chunk == replicas * 128 and all(lengths[row] < capacity for row in read.values())
        together += max(-(-lengths[row] // chunk) for row in read.values())
    assert together <= sum(max(-(-length // 128), 1) for length in lengths.values())


def test_the_cache_shrinks_once_a_long_prompt_has_left_and_grows_for_the_next(calls):
    served(runner_of(), [1500, 40, *[70] * 14, 1500], [5, 300, *[7] * 15], 6)
    assert calls.changes("decode") == [(6, 2048), (6, 1024), (6, 2048)]


def test_the_cache_stays_large_if_there_is_no_memory_for_both(calls, monkeypatch):
    monkeypatch.setattr(memory, "has_room", lambda *_: False)
    served(runner_of(), [1500, 40, *[70] * 14], [5, 300, *[7] * 14], 6)
    assert calls.changes("decode") == [(6, 2048)]


def test_a_state_that_would_not_survive_the_cut_is_not_cut(calls):
    served(runner_of(Backwards), [1500, 40, *[70] * 6], [5, 300, *[7] * 6], 2)
    assert calls.shapes("fits") and calls.changes("decode") == [(2, 2048)]


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_last_long_answers_are_drafted_as_widely_as_if_alone(calls, overlaps):
    runner = runner_of(data=2, is_auto=True)
    outputs = served(overlapping(runner) if overlaps else runner, [70] * 4, [20, 30, 400, 400], 4)
    assert calls.changes("decode") == [(4, 1024), (2, 1024)]
    assert (outputs[3].rounds[0].width, outputs[3].rounds[-1].width) == (5, 11)


def test_a_short_tail_and_a_fixed_gamma_get_no_program_of_their_own(calls):
    served(runner_of(data=2, is_auto=True), [70] * 4, [20, 30, 100, 100], 4)
    served(runner_of(), [70] * 6, [5] * 5 + [400], 6)
    assert calls.changes("decode") == [(4, 1024), (6, 1024)]


def test_a_batch_that_was_compacted_takes_newcomers_again():
    engine = Engine(runner_of(data=2, is_auto=True), 4, offline=True)
    first, *others = outputs_of([70] * 4, 400)
    engine.add(first)
    engine.step(1)
    engine.add(*others)
    engine.step(1)
    assert [record.width for record in first.rounds] == [11, 5] and len(engine.batch.running) == 4
    assert all(each.stats.accepted == each.stats.proposed > 0 for each in (first, *others))


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from([2, 30, 70, 890, 1500]), st.integers(2, 200)), min_size=6))
def test_overlapping_changes_no_round(requests):
    def rounds(runner):
        outputs = served(runner, *zip(*requests, strict=True), 6, streaming=True)
        return [[(*record[:5], record.rows) for record in each.rounds] for each in outputs]

    assert rounds(overlapping(runner_of())) == rounds(runner_of())


@pytest.mark.parametrize(("overlaps", "launched"), [(False, [1, 2, 3]), (True, [3, 4, 5])])
def test_text_is_made_after_the_next_calls_are_launched(calls, monkeypatch, overlaps, launched):
    monkeypatch.setattr(batch, "pace", lambda *_: 1)
    runner, outputs = overlapping(runner_of()) if overlaps else runner_of(), outputs_of([70] * 6, 30)
    seen = [(len(outputs[0].rounds), len(calls.shapes("decode"))) for _ in serve(runner, outputs, 6)]
    assert seen[:3] == list(enumerate(launched, 1))


def test_a_slow_reader_is_not_counted_as_decoding(monkeypatch):
    runner, outputs, away = overlapping(runner_of()), outputs_of([70] * 6, 30), []
    real = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + sum(away))
    monkeypatch.setattr(batch, "pace", lambda *_: 1)
    monkeypatch.setattr(runner.runtime, "receiver", type(runner.runtime.receiver)())
    for _ in serve(runner, outputs, 6):
        runner.runtime.receiver.wait()
        away.append(1e6)
    assert len(away) == 10 and 0 < outputs[0].stats.decode_seconds < 1e6


def test_stop_strings_and_streams_with_overlap(parrot, monkeypatch):
    decoder = tiny.decoder(parrot, parrot, gamma=4, batch_size=2)
    monkeypatch.setattr(decoder._runner.runtime, "overlaps", True)
    for result in decoder.generate(["a", "b", "c"], stop=["never", "i "]):
        assert (result.text, result.tokens, result.stats.rounds) == ("H", [*b"Hi "], 1)
    alone = tiny.decoder(parrot, parrot, gamma=4)
    monkeypatch.setattr(alone._runner.runtime, "overlaps", True)
    next(alone.stream("abandoned"))
    pieces = list(alone.stream("a"))
    assert pieces[0] == "Hi " and "".join(pieces) == tiny.PARROT_SAYS
    assert "".join(alone.stream("a", stop="🙂")) == "Hi "


def test_a_failure_with_overlap_names_its_prompt_and_spoils_no_later_one():
    good = runner_of()
    broken = good.using(good.params._replace(target=np.full_like(SUMS, np.nan)))
    with pytest.raises(SpecjaxError, match=r"prompt 1: .* not finite"):
        served(overlapping(broken), [70] * 6, 9, 6)
    served(overlapping(good), [70] * 6, 9, 6)


def test_the_programs_that_are_planned_are_those_that_run(calls):
    runner = runner_of(data=2, is_auto=True)
    served(runner, [70] * 4, 5, 4)
    for name, planned in ("decode", runner.lower_decode(4, 1024)), ("prefill", runner.lower_prefill(1024)):
        ran = next(call for call in calls if call.name == name)
        programs = runner.programs
        assert programs.lower(getattr(programs, name), *ran.args).as_text() == planned.as_text()
    assert prefill.bytes_beside(runner, 4, 1024) == memory.bytes_per_device(runner.layout(1, 1024))


class Counts(specjax.CoupledVerifier):
    """Adds its weight to its state in every round."""

    def __init__(self, weight):
        self.params = np.float32(weight)

    def init(self, rows, capacity):
        return jnp.zeros(rows)

    def verify_in_context(self, params, state, context, draft, scores, keys):
        return replace(self.verify(draft, scores.logp, keys), metrics={"sum": state + params}), state + params


def test_a_variant_has_its_verifiers_weights_and_state_and_shares_what_it_can():
    runner = runner_of()
    counting = runner.using(verifier=Counts(2))
    for output in served(counting, [70, 70], 9, 1):
        assert [record.metrics["sum"] for record in output.rounds] == [2, 4, 6]
    assert counting.using(verifier=VERIFIERS["block"]).params.verifier is None
    others = runner.using(verifier=VERIFIERS["block"], width=3), counting
    assert [each.programs.keys.prefill == runner.programs.keys.prefill for each in others] == [True, True]


def test_a_report_is_fetched_as_one_array_for_each_type():
    arrays = {"a": np.arange(6, dtype="i").reshape(2, 3), "b": np.array([True, False]), "none": None}
    arrays |= {"c": np.float32([np.inf, 0.1]), "d": np.int32(-4), "empty": np.zeros((2, 0), "f")}
    packed = jax.jit(Packed.of)(arrays)
    assert sorted(packed.buffers) == ["float32", "int32"]
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), packed.fetched(), arrays)
