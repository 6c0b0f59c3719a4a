"""What is trained on, what is held out, and in which order."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.api.requests import requests_for
from specjax.distill.batches import Example, Stream, StreamPosition, lay_out, pack
from specjax.distill.corpus import Sources
from specjax.distill.given import examples_of
from specjax.distill.store import Store
from specjax.inputs.prompt_files import read_documents
from specjax.models.checkpoints.names import open_model
from specjax.models.checkpoints.toy import END
from tests.distilling import recipe, write_lines

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.fixture(scope="module")
def target():
    return open_model("toy:target")


def labels(examples):
    """The tokens that are trained, each read off the position that predicts it."""
    batch = lay_out([examples], 1, 64)
    following = np.concatenate([example.tokens[1:] for example in examples])
    return following[np.flatnonzero(batch.trained[0])].tolist()


def test_exactly_the_positions_of_a_two_token_answer_are_trained():
    examples = [Example([1, 2, 3, 8, 9], 3), Example([4, 6, 7], 1)]
    batch = lay_out([examples], 2, 8)
    assert batch.tokens[0].tolist() == [1, 2, 3, 8, 4, 6, 0, 0]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 0, 1, 0, 0]
    assert np.argwhere(batch.trained).tolist() == [[0, 2], [0, 3], [0, 4], [0, 5]]
    assert labels(examples) == [8, 9, 6, 7]


def test_a_template_with_no_generation_markers_trains_each_answer(target):
    assert "generation %}" not in target.tokenizer.chat_template
    chat = [*CHAT, {"role": "user", "content": "More"}, {"role": "assistant", "content": "No"}]
    first, second = examples_of(chat, target, 64, {})
    assert (labels([first]), labels([second])) == ([*b"Yo", END], [*b"No", END])
    rendered = target.tokenizer.apply_chat_template(chat, tokenize=False)
    assert target.tokenizer.decode(list(second.tokens)) == rendered.removesuffix(">")


def test_long_text_is_trained_once_and_whole(target):
    text = "abcdefghijklmnopqrstuvwxyz"
    assert bytes(labels(list(examples_of(text, target, 8, {})))).decode() == text[1:]


@pytest.mark.parametrize(
    ("record", "document"),
    [
        ({"messages": CHAT}, CHAT),
        ({"Conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, CHAT),
        ({"question": "Hi", "Answer": "Yo"}, CHAT),
        ({"prompt": CHAT[:1], "completion": "Yo"}, CHAT),
        ({"instruction": "Hi", "instances": [{"input": "", "output": "Yo"}]}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"turns": CHAT}, CHAT),
        ({"body": {"prompt": "Hi", "response": "Yo"}}, CHAT),
        ({"question": "Hi"}, CHAT[:1]),
        ({"text": "Once"}, "Once"),
        ("Once", "Once"),
        ([5, 6], [5, 6]),
    ],
)
def test_given_records(tmp_path, record, document):
    (tmp_path / "given.jsonl").write_bytes(f"\ufeff{json.dumps(record)}\r\n\r\n".encode() * 2)
    assert [found.prompt for found in read_documents(tmp_path / "given.jsonl")] == [document] * 2


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_places_each_once_and_leaves_no_two_rows_that_could_be_one(sizes):
    rows = pack(sizes, 20)
    used = sorted(sum(sizes[index] for index in row) for row in rows)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert max(used, default=0) <= 20 and (len(used) < 2 or used[0] + used[1] > 20)


@given(st.integers(1, 30), st.integers(1, 5), st.integers(0, 20))
def test_a_stream_goes_on_from_its_position_and_deals_whole_epochs(count, at_once, stop):
    def stream():
        return Stream([Example([index] * 9, 1) for index in range(count)], 8, 3, 4, None)

    whole, _ = stream().take(StreamPosition(), 2 * count + stop * at_once)
    _, position = stream().take(StreamPosition(), stop * at_once)
    assert (
        stream().take(position, at_once)[0]
        == stream().take(StreamPosition(), (stop + 1) * at_once)[0][-at_once:]
    )
    for epoch in (whole[:count], whole[count : 2 * count]):
        assert sorted(example.tokens[0] for (example,) in epoch) == list(range(count))


def questions(target, requests):
    return [
        target.tokenizer.decode(request.prompt).split("<end>")[0].lower().strip("?! ") for request in requests
    ]


@given(st.integers(0, 1000))
def test_duplicates_do_not_cross_the_split(target, tmp_path_factory, seed):
    folder = tmp_path_factory.getbasetemp()
    spellings = [
        weight_format.format(i)
        for i in range(12)
        for weight_format in ("what is {}", "What is {}?", "what is {}")
    ]
    chats = [{"prompt": f"WHAT IS {i}!", "answer": "so"} for i in range(12)]
    files = {"data.prompts": write_lines(folder / "p.jsonl", spellings), "data.count": None}
    files["data.given"] = write_lines(folder / "g.jsonl", chats)
    corpus = Sources(recipe(files | {"seed": seed}), target).split()
    held, test, trained = (
        set(questions(target, part)) for part in (corpus.held_out, corpus.test, corpus.for_target)
    )
    assert (len(held), len(test), len(trained), len(held | test | trained)) == (4, 4, 4, 12)
    assert (len(corpus.for_target), len(corpus.given)) == (8, 4)
    assert {
        target.tokenizer.decode(list(example.tokens)).split("!")[0].lower() for example in corpus.given
    } == trained


def test_no_prompt_of_the_test_file_is_trained_on_even_if_it_is_not_used(target, tmp_path):
    rows = [{"prompt": f"q {i}", "category": "ab"[i % 2]} for i in range(20)]
    changes = {"data.prompts": write_lines(tmp_path / "p.jsonl", rows), "data.student_share": 0.25}
    changes |= {
        "eval.prompts": write_lines(tmp_path / "t.jsonl", rows[:8]),
        "eval.per_category": 1,
        "eval.focus": "b",
    }
    corpus = Sources(recipe(changes), target).split()
    assert corpus.categories == list("abbbb") and (len(corpus.for_target), len(corpus.for_student)) == (6, 2)
    used = questions(target, corpus.held_out + corpus.for_target + corpus.for_student)
    assert set(used) == {f"user:q {i}" for i in range(8, 20)}


def test_a_chat_is_asked_from_its_first_question_and_not_trained_if_a_later_one_is_tested(target, tmp_path):
    def chat(*asked):
        greeting = {"role": "assistant", "content": "Hello"}
        turns = [turn for each in asked for turn in (CHAT[0] | {"content": each}, CHAT[1])]
        return {"messages": [{"role": "system", "content": "S"}, greeting, *turns]}

    chats = [chat(f"a {i}") for i in range(6)] + [chat(f"b {i}", "Tested?") for i in range(6)]
    changes = {"data.given": write_lines(tmp_path / "g.jsonl", chats), "data.count": None}
    changes["eval.prompts"] = write_lines(tmp_path / "t.jsonl", ["tested", "other"])
    corpus = Sources(recipe(changes), target).split()
    assert len({tuple(each.prompt) for each in corpus.held_out}) == 4 and len(corpus.given) == 2


def test_given_text_is_cut_to_the_context(target, tmp_path):
    texts = write_lines(tmp_path / "g.jsonl", [f"{i} " * target.config.context for i in range(10)])
    corpus = Sources(recipe({"data.given": texts, "data.count": None, "train.length": 2**17}), target).split()
    assert max(len(each.tokens) for each in corpus.given) == target.config.context


@pytest.mark.parametrize(
    ("key", "records", "message"),
    [
        ("data.given", [], "the file is empty"),
        ("data.prompts", ["same"] * 20, "there are 1 distinct"),
        (
            "data.given",
            [{"question": f"q {i}"} for i in range(20)],
            "nothing to train on: every record has no answer",
        ),
        ("data.given", [{"question": f"q {i}", "answer": " "} for i in range(20)], "nothing to train on"),
        ("data.prompts", [f"{i} " * 40 for i in range(20)], "longer than train.length"),
        ("data.given", [{"prompt": [1, 2], "completion": [3]}] * 2, "trained whole, and takes no completion"),
        ("data.given", ["The same long opening. " * 9 + f"{i}" for i in range(20)], "there are 1 distinct"),
        ("data.prompts", ["Don't stop", "dont stop!", "Do n't stop"], "there are 1 distinct"),
        ("data.given", [[i, 999] for i in range(20)], "999 is not a token id"),
    ],
)
def test_data_that_cannot_be_trained_on(target, tmp_path, key, records, message):
    with pytest.raises(SpecjaxError, match=message):
        Sources(recipe({key: write_lines(tmp_path / "d.jsonl", records), "data.count": None}), target).split()


def test_the_store_outlives_a_torn_line_and_tells_authors_apart(target, tmp_path):
    first, second = requests_for(target, ["a", "b"])
    Store(tmp_path).add_answer("me", first, [1, 2], 0.5)
    with (tmp_path / "answers.jsonl").open("a") as file:
        file.write('{"key":"sha256:12","tok')
    Store(tmp_path).add_answer("me", second, [3], 0.5)
    store = Store(tmp_path)
    assert [store.answer("me", first), store.answer("me", second), store.answer("you", first)] == [
        [1, 2],
        [3],
        None,
    ]
