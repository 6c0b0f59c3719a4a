"""What `generate` promises, whatever the drafter and the batch."""

import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax.drafters.lookup import LookupDrafter
from specjax.engine import inspection
from tests import tiny
from tests.tiny import LLAMA, QWEN, decoder, random_prompts, tokens

(PROMPT,) = random_prompts(9)


def plain():
    return decoder(batch_size=1)


def self_drafted():
    return decoder(LLAMA, LLAMA, gamma=4, batch_size=1)


def batched():
    """Its draft is another model, so rows advance unevenly."""
    return decoder(LLAMA, QWEN, gamma=3, verifier="coupled", batch_size=4)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.3}], ids=str
)
def test_a_draft_that_is_the_target_is_always_accepted(options):
    (result,) = self_drafted().generate([PROMPT], 40, seed=0, **options)
    assert (result.stats.rounds, result.stats.proposed, result.stats.accepted) == (8, 32, 32)


def test_the_repetition_penalty_gives_the_tokens_of_plain_decoding():
    penalised = tokens(plain(), [PROMPT], 60, repetition_penalty=1.3)
    assert tokens(self_drafted(), [PROMPT], 60, repetition_penalty=1.3) == penalised
    assert penalised != tokens(plain(), [PROMPT], 60)


def test_a_prompt_of_one_token():
    (result,) = self_drafted().generate([[5]], 20)
    assert [result.tokens] == tokens(plain(), [[5]], 20) and result.stats.accepted == 16
    logits = tiny.logits_of(tiny.language_model(LLAMA), [[5, *result.tokens[:-1]]])
    assert result.tokens == logits[0].argmax(-1).tolist()


def test_every_token_can_be_the_end():
    (answer,) = tokens(plain(), [PROMPT], 20)
    for end in answer:
        (result,) = self_drafted().generate([PROMPT], 20, eos_token_ids=[end])
        assert (result.tokens, result.finish_reason) == (answer[: answer.index(end) + 1], "eos")
    first = min(answer.index(end) for end in (answer[9], answer[6]))
    assert tokens(self_drafted(), [PROMPT], 20, eos_token_ids=[answer[9], answer[6]]) == [answer[: first + 1]]


def test_nothing_after_the_end_is_counted():
    prompt, answer = tiny.expected("llama")["tokens"][:9], tiny.expected("llama")["greedy"]
    (result,) = decoder(LLAMA, LLAMA, gamma=5, batch_size=1).generate([prompt], 6, eos_token_ids=answer[2])
    stats = result.stats
    assert (len(result.tokens), stats.rounds, stats.proposed, stats.accepted) == (3, 1, 3, 3)


def test_budgets_are_met_exactly():
    (answer,) = tokens(plain(), [PROMPT], 5)
    for each in (self_drafted(), batched()):
        results = each.generate([PROMPT] * 6, list(range(6)))
        assert [(r.tokens, r.finish_reason) for r in results] == [(answer[:n], "length") for n in range(6)]


@pytest.mark.parametrize("length", [120, 126, 127])
def test_drafting_stops_at_the_end_of_the_context(length):
    prompts = random_prompts(length)
    (result,) = decoder(LLAMA, LLAMA, gamma=5, batch_size=1).generate(prompts, 50)
    assert ([result.tokens], result.finish_reason) == (tokens(plain(), prompts, 50), "length")
    assert len(result.tokens) == 128 - length


REQUESTS = st.fixed_dictionaries(
    {
        "prompts": st.lists(st.integers(0, 66), min_size=1, max_size=127),
        "max_new_tokens": st.integers(0, 30),
        "temperature": st.sampled_from([0.0, 0.5, 1.0]),
        "top_k": st.sampled_from([0, 3]),
        "top_p": st.sampled_from([1.0, 0.7]),
        "min_p": st.sampled_from([0.0, 0.2]),
        "repetition_penalty": st.sampled_from([1.0, 1.5]),
        "seed": st.integers(0, 2**70),
    }
)


@settings(max_examples=25)
@given(st.lists(REQUESTS, min_size=4, max_size=9))
def test_a_ragged_queue_gives_each_request_what_plain_decoding_gives_it_alone(requests):
    columns = {name: [request[name] for request in requests] for name in requests[0]}
    alone = [tokens(plain(), **{name: [value] for name, value in each.items()})[0] for each in requests]
    assert tokens(batched(), **columns) == alone


@pytest.mark.parametrize("verifier", [pytest.param("token", marks=pytest.mark.exhaustive), "block"])
def test_a_seed_gives_the_same_text_alone_in_a_batch_and_reordered(verifier):
    each, prompts = decoder(LLAMA, "lookup", verifier=verifier, batch_size=2), random_prompts(30, 9, 50)
    together = tokens(each, prompts, 30, temperature=1, seed=[1, 2, 3])
    assert tokens(each, prompts[::-1], 30, temperature=1, seed=[3, 2, 1]) == together[::-1]
    assert tokens(each, prompts[1:2], 30, temperature=1, seed=[2]) == together[1:2]


def test_one_seed_gives_each_prompt_its_own_stream_and_a_list_gives_exactly_that_seed():
    first, second = tokens(plain(), [PROMPT] * 2, 30, temperature=1, seed=7)
    assert first != second
    assert tokens(plain(), [PROMPT] * 2, 30, temperature=1, seed=[7, 7]) == [first, first]


@tiny.on_cpu_only
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_bfloat16_is_bit_identical_to_plain_decoding_with_the_cpu_kernels(talker, temperature):
    prompts = random_prompts(1, 20, 7, 130, 300)  # the first three share a prefill call
    options = {"max_new_tokens": 500, "temperature": temperature, "seed": [1] * 5, "eos_token_ids": []}
    reference = tokens(decoder(talker, dtype="bfloat16", batch_size=1), prompts, **options)
    for batch_size in (1, 4):
        speculative = decoder(talker, talker, verifier="coupled", dtype="bfloat16", batch_size=batch_size)
        results = speculative.generate(prompts, **options)
        assert [result.tokens for result in results] == reference
        # The draft reads one token at a time and the target five, so any rounding apart would show here.
        assert all(result.stats.accepted == result.stats.proposed == 400 for result in results)


def test_a_cache_grows_and_shrinks_without_changing_the_text(talker, monkeypatch):
    each, capacities = decoder(talker, talker, batch_size=2), []
    launch = each._runner.launch

    def watched(state, *arguments):
        capacities.append(state.rows.tokens.shape[1])
        return launch(state, *arguments)

    monkeypatch.setattr(each._runner, "launch", watched)
    prompts, budgets = random_prompts(800, 10, 1500, 10, 10, 10), [300, 300, 100, 300, 300, 300]
    results = each.generate(prompts, budgets, eos_token_ids=[])
    assert [capacity for capacity, _ in itertools.groupby(capacities)] == [1024, 2048, 1024]
    assert all(result.stats.accepted >= 0.98 * result.stats.proposed for result in results)
    model = tiny.language_model(talker)
    for prompt, result in zip(prompts, results, strict=True):
        logits = np.asarray(tiny.logits_of(model, [prompt + result.tokens])[0, len(prompt) - 1 : -1])
        np.testing.assert_allclose(logits[np.arange(len(logits)), result.tokens], logits.max(-1), atol=1e-2)


def test_new_settings_and_prompts_compile_nothing(caplog):
    each = batched()
    each.generate(random_prompts(3, 4, 5, 6, 7), 5)
    caplog.clear()
    with jax.log_compiles():
        results = each.generate(
            random_prompts(90, 1, 30, 40, 2), 33, temperature=0.7, top_k=5, top_p=0.9, min_p=0.1, seed=9
        )
        assert not [record for record in caplog.records if "ompil" in record.getMessage()]
        jax.jit(lambda x: x + 1)(1)
        assert [record for record in caplog.records if "ompil" in record.getMessage()]
    assert all(result.stats.compile_seconds == 0 < result.stats.decode_seconds for result in results)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.exhaustive)])
def test_the_loop_copies_no_cache(kernels, dtype):
    runner = decoder(LLAMA, QWEN, kernels, dtype=dtype, gamma=2)._runner
    program = runner.lower_decode(3, 1024).compile()
    assert inspection.cache_copies(program, runner.layout(3, 1024)) == []


def test_a_copied_cache_would_be_seen():
    runner = plain()._runner
    layout = runner.layout(3, 1024)

    def keeps_the_old_keys(state, params):
        def step(_, carry):
            state, _ = carry
            return runner.loop.round(params, state, 0)[0], state.cache[0].keys

        return jax.lax.fori_loop(0, state.rows.limit[0], step, (state, state.cache[0].keys))

    assert inspection.cache_copies(jax.jit(keeps_the_old_keys).lower(layout, runner.params).compile(), layout)


def test_non_finite_logits_are_an_error_in_the_target_and_harmless_in_the_draft(tmp_path):
    broken = shutil.copytree(LLAMA, tmp_path / "broken")
    tiny.change_weights(broken, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].fill(np.nan))
    with pytest.raises(specjax.SpecjaxError, match=r"prompt 1: .* not finite"):
        decoder(broken, batch_size=1).generate([PROMPT], 5)
    assert tokens(decoder(LLAMA, broken, gamma=4, batch_size=1), [PROMPT], 30) == tokens(
        plain(), [PROMPT], 30
    )


class CountsWhatItSees(specjax.Drafter):
    """Knows the answer, but finds its place in it only through `prefill` and `observe`."""

    def __init__(self, text):
        self.params = np.array(text + [0] * 8)

    def init(self, rows, capacity):
        return jnp.ones(rows, jnp.int32)

    def prefill(self, params, state, chunk):
        return state + chunk.count

    def observe(self, params, state, committed):
        return state + committed.count

    def propose(self, params, state, context, width):
        return specjax.Draft(params[state[:, None] + jnp.arange(width)]), state


def test_a_drafter_from_outside_the_package_gets_batching():
    (answer,) = tokens(plain(), [PROMPT], 30)
    each = decoder(LLAMA, CountsWhatItSees(PROMPT + answer), batch_size=2)
    results = each.generate([PROMPT + answer[:given] for given in (0, 3, 9)], [20, 7, 15])
    assert [result.tokens for result in results] == [answer[:20], answer[3:10], answer[9:24]]
    assert all(result.stats.accepted == result.stats.proposed > 0 for result in results)


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 2, 4, 5, 6, 2], [4, 5, 6]),  # the latest of equals
        ([8, 1, 2, 1], [2, 1, 2]),  # a repetition goes on
        ([1, 2, 3], []),
        ([0], []),
    ],
)
def test_lookup_copies_what_followed(text, draft):
    row = jnp.array([text + [0] * (16 - len(text))])
    context = specjax.Context(row, jnp.array([len(text)]), *[None] * 5)
    found, _ = LookupDrafter().propose(None, None, context, 3)
    assert found.tokens[found.valid].tolist() == draft
