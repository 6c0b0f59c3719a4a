"""`draft="history"`. The table's greedy answer never repeats a token, so only other answers can draft it."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import SpecjaxError, Tree
from specjax.core.protocols.answers import prompt_keys
from specjax.engine import history
from specjax.study.simulation import TableModel
from tests import tiny

slow = pytest.mark.exhaustive
COUNTING = TableModel(9 * np.roll(np.eye(128, dtype="f"), 1, 1)[None])
PROMPT, OTHER, ANSWER = [100, 101, 0], [102, 101, 0], list(range(1, 41))


@functools.cache
def _loaded(batch_size=1, data=1, model=1, gamma=4):
    return specjax.load(
        COUNTING, "history", gamma, mesh={"data": data, "model": model}, batch_size=batch_size
    )


def fresh(**options):
    (decoder := _loaded(**options)).history.clear()
    return decoder


def rounds(decoder, prompts, count=40, **options):
    results = decoder.generate(prompts, count, **options)
    assert all(each.tokens == ANSWER[: len(each.tokens)] for each in results)
    return [each.stats.rounds for each in results]


def test_an_answer_drafts_the_next_to_its_own_prompt_alone_and_nothing_compiles():
    decoder = fresh()
    assert rounds(decoder, [PROMPT]) == [40]
    (again, other) = decoder.generate([PROMPT, OTHER], 40)
    assert (again.stats.rounds, other.stats.rounds) == (8, 40)
    assert again.stats.compile_seconds == other.stats.compile_seconds == 0


def test_siblings_that_finish_in_the_same_call_draft():
    assert rounds(fresh(), [PROMPT], n=3) == [40, 8, 8]


def test_it_outlasts_other_weights_and_drafts():
    rounds(decoder := fresh(), [PROMPT])
    assert rounds(decoder.using(draft=None).using(draft="history"), [PROMPT]) == [8]


@slow
def test_it_outlasts_new_weights_of_a_checkpoint_and_fills_from_a_stream(talker):
    decoder = tiny.decoder.__wrapped__(talker, "history")
    options = {"temperature": 1.0, "seed": 0, "max_new_tokens": 40, "eos_token_ids": []}
    text = "".join(decoder.stream("Hi", **options))
    (result,) = decoder.using(weights=decoder.weights).generate("Hi", **options)
    assert result.text == text and result.stats.rounds <= 12 and result.stats.compile_seconds == 0


@pytest.mark.parametrize(("gamma", "expected"), [(Tree(4, 2, 8), [2, 2]), (4, [2, 3])], ids=str)
def test_a_chain_follows_most_answers_and_a_tree_the_others_too(gamma, expected):
    decoder, found, wrong = fresh(gamma=gamma), [], [1, *range(50, 60)]
    for answers in ([ANSWER, ANSWER, wrong], [wrong, wrong, ANSWER]):
        decoder.history.clear()
        for answer in answers:
            decoder.history.add(PROMPT, answer)
        found += rounds(decoder, [PROMPT], 10)
    assert found == expected


@slow
def test_under_auto_it_drafts_trees(monkeypatch):
    monkeypatch.setattr("specjax.api.loading.cost_table", lambda x, _: (x.params.policy.costs, np.inf))
    first, second = rounds(fresh(gamma="auto"), [PROMPT], n=2)
    assert first == 40 and second <= 14


@slow
@tiny.on_cpu_only
def test_on_a_mesh_a_row_reads_answers_from_every_replica():
    decoder = fresh(batch_size=4, data=2, model=2)
    assert rounds(decoder, [PROMPT, OTHER, OTHER, OTHER]) == [40] * 4
    assert rounds(decoder, [OTHER, [5, 0], PROMPT, PROMPT]) == [8, 40, 8, 8]


@slow
def test_two_hosts_keep_the_same_answers(two_hosts, talker):
    options = [
        "--target",
        talker,
        "--draft",
        "history",
        "--gamma",
        "tree:4:1:4",
        "--dtype",
        "float32",
        "--json",
    ]
    options += ["--mesh", "data=2,model=2", "--batch-size", 2, "--n", 3, "--max-new-tokens", 40]
    first, second = two_hosts("generate", "Hi", *options, "--lookup", "false")
    out, err = first.communicate(timeout=300)
    assert (first.returncode, second.wait(60)) == (0, 0), err
    one, _, three = map(json.loads, out.splitlines())
    assert one["tokens"] == three["tokens"] and three["stats"]["rounds"] <= 10 < one["stats"]["rounds"]


@slow
def test_it_takes_the_place_of_lookup_in_a_tree():
    flat = specjax.ModelDrafter(TableModel(np.zeros((1, 1, 128), "f")))
    decoder = specjax.load(COUNTING, flat, Tree(2, 2, 4), mesh={"model": 1}, batch_size=1, lookup="history")
    first, second = rounds(decoder, [PROMPT], n=2)
    assert first >= 38 and second <= 14 and rounds(decoder.using(lookup=True), [PROMPT]) == [first]


def test_a_sampler_reads_the_answers_in_its_params():
    decoder, prompts = fresh(), (np.array([PROMPT, OTHER]), np.array([3, 3]))
    sample = jax.jit(decoder.sampler(max_new_tokens=40))
    first = sample(decoder.params, jax.random.key(0), *prompts)
    decoder.history.add(PROMPT, first.tokens[0])
    second = sample(decoder.params, jax.random.key(0), *prompts)
    assert (first.rounds.tolist(), second.rounds.tolist()) == ([40, 40], [8, 40])
    assert second.tokens.tolist() == [ANSWER] * 2 and sample._cache_size() == 1


def test_siblings_are_the_other_rows_with_the_same_prompt():
    tokens = jnp.array([[1, 2, 7, 8], [1, 3, 9, 9], [1, 2, 5, 6], [1, 2, 4, 0], [1, 2, 7, 8]])
    lengths, prompts = jnp.array([4, 4, 3, 4, 4]), jnp.array([2, 2, 2, 2, 3])
    found = specjax.Context(tokens, lengths, *[None] * 5, prompt_length=prompts).siblings(3).tolist()
    assert found[0] == [[1, 2, 5, -1], [1, 2, 4, 0], [-1] * 4] and found[1] == found[4] == [[-1] * 4] * 3
    assert found[3][:2] == [[1, 2, 7, 8], [1, 2, 5, -1]]


@slow
def test_rows_of_one_sampler_draft_for_each_other():
    """The texts are alike in both calls, but only in one are the rows siblings."""
    chances = np.full((128, 128), -30, "f")
    for token in range(128):
        chances[token, (token + 1) % 128], chances[token, (token + 9) % 128] = 2, 0
    decoder = specjax.load(TableModel(chances[None]), "history", 4, mesh={"model": 1})
    sample = jax.jit(decoder.sampler(max_new_tokens=40, temperature=1.0))
    alike, apart = (
        sample(
            decoder.params,
            jax.random.key(0),
            np.array([[100 + x * step, 0] for x in range(8)]),
            np.full(8, 2),
        )
        for step in (0, 1)
    )
    assert (alike.tokens == apart.tokens).all() and alike.rounds.sum() < 0.75 * apart.rounds.sum()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.lists(st.integers(0, 9), max_size=30)), min_size=1, max_size=12)
)
def test_it_keeps_the_latest_answers_within_its_limits(added):
    with pytest.MonkeyPatch.context() as patch:
        for name, limit in {"MOST_ANSWERS": 2, "MOST_PROMPTS": 3, "MOST_TOKENS": 48}.items():
            patch.setattr(history, name, limit)
        kept, expected = history.History(), {}
        for prompt, answer in added:
            kept.add([prompt], answer)
            expected[prompt] = [*expected.pop(prompt, []), [-1, prompt, *answer]][-2:]
        found = kept.answers().latest(prompt_keys(np.arange(5)[:, None], np.ones(5, int)), 48).tolist()
    held = [prompt for prompt in expected if max(found[prompt]) >= 0]
    assert 1 <= len(held) <= 3 and held == list(expected)[-len(held) :]
    for prompt in held:
        latest = expected[prompt][-1]
        assert (
            found[prompt][-len(latest) :] == latest
            and np.sum(np.diff(np.sign(np.add(found[prompt], 1))) > 0) <= 2
        )


@pytest.mark.parametrize("answer", ["text", [1, -1], [[1]], [0.5]])
def test_only_token_ids_are_added(answer):
    with pytest.raises(SpecjaxError, match="give a list of token ids"):
        history.History().add([1], answer)
