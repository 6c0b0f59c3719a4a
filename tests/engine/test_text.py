"""Text in and out: templates, streaming and stop strings."""

import functools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from specjax.api.requests import requests_for
from specjax.engine.outputs import RequestOutput
from specjax.engine.request import Request
from specjax.engine.sampling_params import SamplingParams
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import SpecjaxError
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
    assert (request.end_tokens, request.params.temperature) == ((3, 4), 0)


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


@functools.cache
def sentencepiece():
    """Llama 2's scheme: a word's space is part of its token, and the text's first space is dropped."""
    names = ["<s>", "<|im_end|>", "▁", "▁▁▁▁", "▁a", "b", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence(list(steps))
    inner.add_special_tokens(names[:2])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def ids_of(words):
    names = [n for x in words for n in ([f"<0x{b:02X}>" for b in x.encode()] if x in "é🙂" else [x])]
    return sentencepiece().convert_tokens_to_ids(names)


def answered(prompt, answer, stop=()):
    output, streamed = (
        RequestOutput(Request(prompt, SamplingParams(len(answer), stop=stop)), sentencepiece()),
        "",
    )
    while not output.finish_reason:
        output.add_round([answer[len(output.tokens)]], 0, 0)
        streamed += "".join(piece.text for piece in output.take_pieces())
    assert streamed == output.result().text
    return output.result()


WORDS = st.lists(st.sampled_from(["<s>", "<|im_end|>", "▁", "▁▁▁▁", "▁a", "b", "\n", "é", "🙂"]), min_size=1)


@given(WORDS, WORDS)
@example(["b", "\n"], ["▁▁▁▁", "b"])
@example(["b", "<|im_end|>"], ["▁a"])
@example(["🙂"], ["é", "▁a"])
def test_prompt_and_text_are_what_both_decode_to(prompt, answer):
    decoded = functools.partial(sentencepiece().decode, skip_special_tokens=True)
    text = answered(ids_of(prompt), ids_of(answer)).text
    assert decoded(ids_of(prompt)) + text == decoded(ids_of(prompt + answer))


def test_an_answer_finishes_the_prompts_last_character():
    ids = ids_of(["b", "🙂", "▁a"])
    assert answered(ids[:3], ids[3:]).text == "🙂 a"


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|im_end|>\n", " ab", 4),
        ("b<|im_end|>", " a", 3),
        ("\n<s><s>b", " ab", 7),
        ("b\n", " a", 4),  # as the text shows it
        (">", " ab\nb a", 8),
    ],
)
def test_stop_strings_match_over_special_tokens(stop, text, count):
    answer = ids_of(["▁a", "b", "<|im_end|>", "\n", "<s>", "<s>", "b", "▁a"])
    result = answered(ids_of(["b"]), answer, (stop,))
    assert (result.text, len(result.tokens)) == (text, count)


def test_bad_prompts_are_skipped_when_asked(parrot):
    decoder, prompts = tiny.decoder(parrot, parrot, gamma=4), ["", "a", "a" * 10**4, [{"role": 1}]]
    with pytest.raises(SpecjaxError, match=r'prompt 1: it is empty.*on_error="skip"'):
        decoder.generate(prompts)
    results = decoder.generate(prompts, on_error="skip")
    assert [result.finish_reason for result in results] == ["error", "eos", "error", "error"]
    assert results[1].text == PARROT_SAYS and results[1].error is None
    assert results[2].error.startswith("prompt 3: ") and results[2].tokens == []


def test_a_lone_chat_is_one_prompt_and_takes_a_system_message(parrot):
    (request,) = requests_for(checkpoint(parrot), [{"role": "user", "content": "a"}], system="s")
    assert request.prompt == [*b"system:s", END, *b"user:a", END, *b">"]


def test_each_sampled_call_takes_a_fresh_seed_and_tells_it(parrot):
    sample = functools.partial(tiny.decoder(parrot, parrot, gamma=4).generate, "a", 20, temperature=1e3)
    (first,), (second,) = sample(), sample()
    assert first.tokens != second.tokens and first.tokens == sample(seed=first.seed)[0].tokens
    assert requests_for(checkpoint(parrot), "a") == requests_for(checkpoint(parrot), "a")


def test_an_unknown_option_gets_the_nearest_name(parrot):
    with pytest.raises(SpecjaxError, match="no option 'max_tokens'; did you mean 'max_new_tokens'"):
        tiny.decoder(parrot, parrot, gamma=4).generate("a", max_tokens=3)
