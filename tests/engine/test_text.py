"""Text in and out: templates, streaming and stop strings."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.api.decoder import requests_for
from specjax.engine.outputs import RequestOutput
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import tiny
from tests.tiny import END, PARROT_SAYS

checkpoint = functools.cache(Checkpoint)


def test_prompt_forms(parrot):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    found = [request.prompt for request in requests_for(checkpoint(parrot), ["a", chat, [7, 8]])]
    assert found == [[*b"user:a", END, *b">"], [*b"system:s", END, *b"user:a", END, *b">"], [7, 8]]
    assert [request.prompt for request in requests_for(checkpoint(parrot), "ab", raw=True)] == [[*b"ab"]]


def test_a_result_holds_the_end_token_and_its_text_does_not(parrot):
    (result,) = tiny.decoder(parrot, parrot, gamma=4).generate("Hello")
    assert (result.text, result.finish_reason) == (PARROT_SAYS, "eos")
    assert result.tokens == [*PARROT_SAYS.encode(), END]
    assert tiny.decoder(parrot, parrot, gamma=4).generate([]) == []


def test_an_emoji_across_two_rounds_is_streamed_whole(parrot):
    pieces = list(tiny.decoder(parrot, parrot, gamma=4).stream("Hello"))
    assert pieces[0] == "Hi " and "".join(pieces) == PARROT_SAYS


def test_a_stop_string_ends_the_row_and_frees_it_for_the_next(parrot):
    decoder = tiny.decoder(parrot, parrot, gamma=4, batch_size=2)
    for result in decoder.generate(["a", "b", "c"], stop=["never", "i "]):
        assert (result.text, result.tokens, result.finish_reason) == ("H", [*b"Hi "], "stop")
        assert (result.stats.rounds, result.stats.proposed, result.stats.accepted) == (1, 3, 3)


def test_a_stop_string_can_be_a_special_token(parrot):
    (result,) = tiny.decoder(parrot, parrot, gamma=4).generate("a", stop="<end>", eos_token_ids=[])
    assert (result.text, result.tokens[-1], result.finish_reason) == (PARROT_SAYS, END, "stop")


def test_streams_can_be_interleaved_and_abandoned(parrot):
    decoder = tiny.decoder(parrot, parrot, gamma=4)
    first, second = decoder.stream("a"), decoder.stream("b")
    start = next(first)
    next(second)
    assert decoder.generate("c")[0].text == start + "".join(first) == PARROT_SAYS


def test_the_generation_config_gives_end_tokens_and_nothing_else(tmp_path):
    tiny.write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4], "temperature": 2.0}')
    (request,) = requests_for(Checkpoint(tmp_path), [[1]])
    assert (request.end_tokens, request.settings["temperature"]) == ((3, 4), 0)


LETTERS = "ab 🙂é日"


@given(
    st.text(LETTERS, min_size=1, max_size=30),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2),
    st.integers(1, 6),
)
def test_pieces_join_to_the_text_before_the_first_stop_string(parrot, text, stops, round_size):
    ids = [*text.encode(), END]
    output = RequestOutput(requests_for(checkpoint(parrot), "x", stop=stops)[0], checkpoint(parrot).tokenizer)
    streamed = ""
    while not output.finish_reason:
        output.add_round(ids[len(output.tokens) :][:round_size], 0, 0)
        streamed += "".join(piece.text for piece in output.take_pieces())
    # The first to be completed wins, and of those the one that began first.
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert streamed == output.result().text == text[: min(ends)[1] if ends else None]
    assert output.finish_reason == ("stop" if ends else "eos")


@pytest.mark.parametrize(("accepted", "last"), [(1, "resampled"), (2, "bonus")])
def test_pieces_know_where_their_tokens_came_from(parrot, accepted, last):
    output = RequestOutput(requests_for(checkpoint(parrot), "x")[0], checkpoint(parrot).tokenizer)
    output.add_round([*b"abc"[: accepted + 1]], 2, accepted)
    assert [piece.origin for piece in output.take_pieces()] == ["accepted"] * accepted + [last]
