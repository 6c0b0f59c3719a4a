"""A reasoning model's thought is kept apart from its answer, and a grammar starts after it."""

import functools
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

import specjax
from specjax.api.requests import requests_for
from specjax.cli.main import main
from specjax.core.processors import FREE, START
from specjax.engine.outputs import RequestOutput
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import tiny
from tests.tiny import END

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
THINK = "<think>", "</think>"
CHANNELS = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
# The template's ending, the added tokens, and whether they are special.
KINDS = {
    "opened": ("><think>\n", THINK, False),
    "opens": (">", THINK, False),
    "special": (">", THINK, True),
    "spelt out": ("><think>", (), False),
    "closed": ("><think>\n\n</think>\n\n", THINK, False),
    "harmony": ("<|start|>assistant", CHANNELS, True),
    "gemma": (">", ("<|channel>", "<channel|>"), True),
    "mistral": (">", ("[THINK]", "[/THINK]"), True),
    "none": (">", (), False),
}


def write_thinker(folder, kind):
    ending, names, special = KINDS[kind]
    tokenizer = Checkpoint(tiny.write_model(folder, tokenizer=True, vocab_size=END + 8)).tokenizer
    tokenizer.add_tokens([AddedToken(x, special=special) for x in names], special_tokens=special)
    tokenizer.add_tokens([">\n\n<"] * (kind == "spelt out"))  # a token that spans a mark's end
    tokenizer.chat_template = TURNS + ending
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda kind: Checkpoint(write_thinker(tmp_path_factory.mktemp("thinker"), kind)))


def prefilled(text):
    return [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]


def result_of(request, target, tokens):
    """As if the model wrote them. What is streamed must add up to the result."""
    output, text, thoughts = (
        RequestOutput(request.with_params(max_new_tokens=len(tokens)), target.tokenizer),
        "",
        [],
    )
    for token in tokens:
        if not output.finish_reason:
            output.add_round([token], 0, 0)
            text += "".join(piece.text for piece in output.take_pieces())
            thoughts.append(output.reasoning or "")
    assert text == output.result().text and all(map(thoughts[-1].startswith, thoughts))
    return output.result()


@pytest.mark.parametrize(
    ("kind", "written", "options", "reasoning", "text"),
    [
        ("opened", "Halve 🙂.\n</think>\n\nYes.<end>", {}, "Halve 🙂.", "Yes."),
        ("spelt out", "a </b></</think>\n\n<b></think><end>", {}, "a </b></", "<b></think>"),
        ("opens", "\n<think>\nHalve.</think> Yes.<end>", {}, "Halve.", "Yes."),
        ("special", "<think>Halve.</think>Yes.<end>", {}, "Halve.", "Yes."),
        ("gemma", "<|channel>thought\nHalve.<channel|>Yes.<end>", {}, "Halve.", "Yes."),
        ("mistral", "[THINK]Halve.[/THINK]Yes.<end>", {}, "Halve.", "Yes."),
        ("opens", " <th is no <think><end>", {}, None, " <th is no <think>"),
        ("opens", "<th", {}, None, "<th"),
        ("opens", "Yes.<end>", {"prompts": "What is\n<think>?"}, None, "Yes."),
        (
            "opens",
            "ve.</think>Yes.<end>",
            {"prompts": "a<end>assistant\n<think>Hal", "raw": True},
            "ve.",
            "Yes.",
        ),
        ("opens", "ve.</think>Yes.<end>", {"prompts": prefilled("<think>Hal")}, "ve.", "Yes."),
        (
            "opens",
            "So.<end>",
            {"prompts": "The format is:\n<think> a\nExplain it.\n", "raw": True},
            None,
            "So.",
        ),
        ("opens", "So.<end>", {"prompts": "<think> is a tag.", "raw": True}, None, "So."),
        ("opens", "<think>a</think>b", {"prompts": "a<end>assistant\n", "raw": True}, "a", "b"),
        ("closed", "Yes.<end>", {}, None, "Yes."),
        ("none", "<think>a</think>b<end>", {}, None, "<think>a</think>b"),
        ("opened", "Cut sho", {}, "Cut sho", ""),
        ("opened", "a</think>b<end>", {"separate_reasoning": False}, None, "a</think>b"),
        ("opened", "a.\nb.</think>\nYes.\nNo.", {"stop": [".", "\n"]}, "a.\nb.", "Yes"),
        ("opened", "a</think>b", {"stop": "</think>"}, "a", ""),
        ("opened", "a<end>b", {"stop": "<end>", "eos_token_ids": []}, "a", ""),
        ("harmony", f"{ANALYSIS}Halve it.{FINAL}Yes.<end>", {}, "Halve it.", "Yes."),
        ("harmony", f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}b{FINAL}c", {}, "a\n\nb", "c"),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}<end>", {}, None, "{}"),
        ("harmony", "<|channel|>final <|constrain|>17.5<end>", {}, None, "17.5"),
        ("harmony", "<|channel|>commentary to=fn.add json<|message|>{}<end>", {}, None, "to=fn.add {}"),
        ("harmony", f"{ANALYSIS}a<|end|><|start|>assis", {}, "a", ""),
        ("harmony", "Yes.<end>", {}, None, "Yes."),
        ("harmony", " upon a time", {"prompts": "Once <|", "raw": True}, None, " upon a time"),
        ("harmony", f"b{FINAL}c", {"prompts": f"<|start|>assistant{ANALYSIS}a", "raw": True}, "b", "c"),
        ("harmony", "c", {"prompts": f"{ANALYSIS}a{FINAL}b", "raw": True}, None, "c"),
    ],
)
def test_the_thought_and_the_answer(model, kind, written, options, reasoning, text):
    target, options = model(kind), dict(options)
    (request,) = requests_for(target, options.pop("prompts", "a"), **options)
    result = result_of(request, target, target.tokenizer.encode(written))
    assert (result.reasoning, result.text) == (reasoning, text)


@pytest.mark.parametrize("kind", ["opens", "harmony"])
def test_a_raw_prompt_stops_at_the_first_stop_string(model, kind):
    (request,) = requests_for(model(kind), "Q: a\nA:", raw=True, stop="\n")
    assert result_of(request, model(kind), [*b"\nb"]).tokens == [*b"\n"]


@pytest.mark.parametrize("begun", ["It is", "<think>a</think>It is"])
def test_a_grammar_allows_no_thought_once_the_answer_has_begun(model, begun):
    (request,) = requests_for(model("opens"), prefilled(begun), regex="Y|N")
    assert np.flatnonzero(following(request.automaton, START) >= 0).tolist() == [*b"NY"]


REGEX = r"<t?|\n?y"  # its starts are those of a mark, and of the gap after one


def following(automaton, state):
    return automaton.table[state * automaton.stride + automaton.classes]


@pytest.mark.parametrize(
    ("kind", "written", "is_allowed"),
    [
        ("opened", "any 🙂 thought</think>\n\ny<end>", True),
        ("opened", "y<end>", False),
        ("opened", "a</think>n", False),
        ("spelt out", "<</think>\n\n<t<end>", True),
        ("opens", "<think>a</think>y<end>", True),
        ("opens", "<t<end>", True),
        ("opens", "n", False),
        ("closed", "<think>", False),
        ("gemma", "<|channel>thought\na<channel|>y<end>", True),
        ("harmony", f"{ANALYSIS}Halve it.{FINAL}y<end>", True),
        ("harmony", f"{ANALYSIS}Halve it.{FINAL}n", False),
        ("harmony", "y", False),
    ],
)
def test_a_grammar_starts_after_the_thought(model, kind, written, is_allowed):
    state, (request,) = START, requests_for(model(kind), "a", regex=REGEX)
    for token in model(kind).tokenizer.encode(written):
        state = following(request.automaton, state)[token] if state >= 0 else state
    assert state == (FREE if is_allowed else -1)


@pytest.mark.parametrize("kind", ["opens", "special", "spelt out", "harmony", "gemma"])
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_whatever_the_grammar_lets_end_has_an_answer_that_matches(model, kind, seed):
    (request,) = requests_for(model(kind), "a", regex=REGEX)
    random, state, tokens = np.random.default_rng(seed), START, []
    while state != FREE:
        states = following(request.automaton, state)
        choices = np.unique(states[states >= 0])
        state = choices[-1] if random.random() < 0.5 else random.choice(choices)  # to finish long marks
        tokens.append(int(random.choice(np.flatnonzero(states == state))))
    result = result_of(request, model(kind), tokens)
    assert result.finish_reason == "eos" and re.fullmatch(REGEX, result.text)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["opened", "harmony"])
def test_speculation_gives_the_thoughts_and_answers_of_plain_decoding(model, kind):
    target = model(kind)
    closing = target.tokenizer.convert_tokens_to_ids("</think>" if kind == "opened" else "<|end|>")
    options = {
        "temperature": 1.0,
        "seed": 0,
        "n": 8,
        "logit_bias": {closing: 5},
        "regex": r"\[\d{2}, true\]",
    }
    prompt = target.tokenizer.encode("><think>" if kind == "opened" else f"<|start|>assistant{ANALYSIS}")
    plain, drafted = (
        tiny.decoder(target.name, draft, gamma=gamma, verifier="coupled").generate([prompt], 110, **options)
        for draft, gamma in [(None, 0), (target.name, 3)]
    )
    assert [x.tokens for x in plain] == [x.tokens for x in drafted] and any(x.reasoning for x in drafted)
    ended = [x.text for x in drafted if x.finish_reason == "eos"]
    assert len(ended) > 3 and all(re.fullmatch(options["regex"], text) for text in ended)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Thinks "Hm", and answers "Ok"."""

    def follow_the_script(weights):
        for name, weight in weights.items():
            if name != "embed_tokens.weight":
                weight[:] = name == "norm.weight"
        script = [*b">", END + 1, *b"Hm", END + 2, *b"\nOk", END]
        weights["lm_head.weight"][script[1:]] = weights["embed_tokens.weight"][script[:-1]]

    return tiny.change_weights(write_thinker(tmp_path_factory.mktemp("scripted"), "opens"), follow_the_script)


def test_a_stream_is_the_answer_and_a_cut_thought_is_warned_of(thinker, caplog):
    decoder = tiny.decoder(thinker, gamma=0)
    assert "".join(decoder.stream("a")) == "Ok" and not caplog.text
    (result,) = decoder.generate("a", 2)
    assert (result.reasoning, result.text) == ("H", "") and "raise max_new_tokens" in caplog.text
    caplog.clear()
    (result,) = decoder.generate("a", eos_token_ids=[ord("m")])
    assert result.finish_reason == "eos" and "1 result(s) ended in a thought" in caplog.text


def test_a_chat_shows_the_thought_on_stderr_and_keeps_the_answer_alone(thinker, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    prompts, start = [], specjax.Decoder._start
    monkeypatch.setattr(
        specjax.Decoder, "_start", lambda *x, **y: prompts.append(x[1][0].prompt) or start(*x, **y)
    )
    assert main(["chat", "--target", str(thinker), "--mesh", "model=1"]) == 0
    out, err = capsys.readouterr()
    assert out == "Ok\nOk\n" and err.splitlines()[::2] == ["Hm", "Hm"]
    assert prompts[1] == [*b"user:a", END, *b"assistant:Ok", END, *b"user:b", END, *b">"]
    assert main(["generate", "a", "--json", "--target", str(thinker), "--mesh", "model=1"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"text": "Ok", "reasoning": "Hm"}.items()
