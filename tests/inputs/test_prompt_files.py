import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.inputs import records
from specjax.inputs.json_records import MAX_NESTING
from specjax.inputs.prompt_files import FilePrompt, read_prompts
from specjax.utils.errors import SpecjaxError

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def turn(role, content):
    return {"role": role, "content": content}


HI = turn("user", "Hi")
SYSTEM = turn("system", "Be brief")
ANSWER = turn("assistant", "Hello")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def write_and_read(content, name="prompts.jsonl"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(folder / name)

    return write_and_read


def prompts_of(found):
    return [entry.prompt for entry in found]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("Hi", "Hi"),
        ([5, 0, 7], [5, 0, 7]),
        ([SYSTEM, HI, ANSWER], [SYSTEM, HI]),
        ({"turns": ["Hi"]}, "Hi"),
        ({"Prompt": " Hi\n"}, " Hi\n"),
        ({"prompt": [HI]}, [HI]),
        ({"prompt": [1, 2]}, [1, 2]),
        ({"prompt": None, "question": "Hi", "tags": ["a", "b"]}, "Hi"),
        ({"messages": [HI, ANSWER, HI, ANSWER, turn("assistant", None)]}, [HI, ANSWER, HI]),
        ({"messages": [turn("user", [{"type": "text", "text": "a"}, "b"])]}, [turn("user", "a\nb")]),
        ({"custom_id": "1", "body": {"messages": [turn("developer", "Be brief"), HI]}}, [SYSTEM, HI]),
        ({"conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}, [HI]),
        ({"system": "Be brief", "conversations": [{"from": "human", "value": "Hi"}]}, [SYSTEM, HI]),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n\n1 2"),
        ({"instruction": "Add", "input": " "}, "Add"),
        ({"instruction": "Add", "context": "1 2"}, "Add\n\n1 2"),
        ({"instruction": "Add", "instances": [{"input": "1 2"}, {"input": "3"}]}, "Add\n\n1 2"),
    ],
)
@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p"])
def test_each_record_shape_reads_in_each_container(read, record, expected, name):
    name = "p.json" if isinstance(record, str) else name  # with no suffix, quotes are text
    line = json.dumps(record)
    assert read(f"{line}\n\n{line}\n", name) == [
        FilePrompt(expected, "line 1"),
        FilePrompt(expected, "line 3"),
    ]
    for indent in (None, 2):
        assert read(json.dumps(record, indent=indent), name) == [FilePrompt(expected, "line 1")]
        for document in ([record], {"version": 1, "data": [record]}, {"anything": [record]}):
            assert read(json.dumps(document, indent=indent), name) == [FilePrompt(expected, "item 1")]


def test_later_turns_are_kept(read):
    assert read('{"turns": ["Hi", "More", "Bye"]}') == [FilePrompt("Hi", "line 1", None, ("More", "Bye"))]


def test_category_is_kept(read):
    assert read('{"category": "qa", "turns": ["Hi"]}') == [FilePrompt("Hi", "line 1", "qa")]


@pytest.mark.parametrize(
    "line",
    [
        "[INST] Hi",
        "{name} left",
        '{"a": 1} is JSON?',
        "[1, 2] is sorted",
        '"Hi" he said',
        "42",
        "a\u2028b\x85c",
    ],
)
def test_prose_stays_prose(read, line):
    assert read(f"{line}\n \nNext", "p.txt") == [FilePrompt(line, "line 1"), FilePrompt("Next", "line 3")]


def test_joined_files_keep_no_byte_order_mark(read):
    assert prompts_of(read("\ufeffa\n\ufeffb\n", "p.txt")) == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "p.txt", "file is empty"),
        ("[]", "p.json", "list of records is empty"),
        ("prompt\nHi", "p.XLS", "xls files are not read"),
        (b"PAR1\0\0", "p", "cannot be read as Parquet"),
        (b"ELF\0\0", "p", "binary"),
        (b"fine\ncaf\xe9", "p.txt", "line 2: not UTF-8"),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "p", "line 2: invalid JSON"),
        ('{"prompt": "a\n', "p.jsonl", "invalid JSON .*line 1"),
        ("{'prompt': 'a'}", "p.txt", "looks like JSON; name it .json"),
        ('# title\n{"prompt": "a"}', "p.txt", "looks like JSON; name it .json"),
        ('[\n"a"\n"b"\n]', "p", "invalid JSON .*line 3"),
        ('{"prompt": "a", "Prompt": "b"}', "p.json", "appears twice"),
        ('{"data": ["a"], "prompt": "b"}', "p.json", "both in 'data' and beside it"),
        ('["a", " "]', "p.json", "item 2: the prompt is empty"),
        ('{"words": "a", "tags": ["b"]}', "p.json", "no prompt in the fields"),
        ('{"prompt": 3}', "p.json", "not text"),
        ('["a", "b"]\n["c"]', "p.json", "neither a chat nor token ids"),
        ("[1, true]", "p.json", "neither a chat nor token ids"),
        ("[1, -1]", "p.json", "neither a chat nor token ids"),
        ('"\\ud83d"', "p.json", "lone surrogate"),
        (json.dumps([ANSWER]), "p.json", "no user turn"),
        (json.dumps([turn("narrator", "a")]), "p.json", "unknown role 'narrator'"),
        (json.dumps([turn("user", [{"type": "image_url"}])]), "p.json", "part of message 1 is not text"),
        pytest.param("[" * 100_000, "p.json", "nested over", id="far too deep"),
        pytest.param(
            "[" * (MAX_NESTING + 2) + "]" * (MAX_NESTING + 2), "p.json", "nested over", id="too deep"
        ),
    ],
)
def test_refusals_name_file_cause_and_remedy(read, content, name, message):
    with pytest.raises(SpecjaxError, match=f"^[^\n]*{name}': .*{message}[^\n]*$") as caught:
        read(content, name)
    assert "; " in str(caught.value)


def test_missing_files_and_folders_are_refused(tmp_path):
    for path in (tmp_path / "missing.txt", tmp_path):
        with pytest.raises(SpecjaxError, match="cannot be read"):
            read_prompts(path)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 4)
    assert prompts_of(read("abcd", "p.txt")) == ["abcd"]
    with pytest.raises(SpecjaxError, match="over 4 bytes"):
        read("abcde", "p.txt")


@repeatable
@given(
    texts=st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    name=st.sampled_from(["p.jsonl", "p.json", "p"]),
    as_array=st.booleans(),
)
def test_text_survives_any_way_of_saving(read, texts, encoding, newline, name, as_array):
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    content = "[\n" + ",\n".join(lines) + "\n]" if as_array else "\n".join(lines)
    assert prompts_of(read(("\ufeff" + content.replace("\n", newline)).encode(encoding), name)) == texts


KEYS = "turns messages conversations prompt instruction instances input body data role content category"
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, "", "user", "a\nb", HI, ANSWER]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(repeatable, max_examples=400)
@given(content=st.binary() | JSON_VALUES.map(json.dumps), name=st.sampled_from(["p.json", "p.txt"]))
def test_any_file_gives_prompts_or_a_one_line_error(read, content, name):
    try:
        found = read(content, name)
    except SpecjaxError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert found and all(prompts_of(found))


def test_an_answer_is_kept_as_it_was_written(read):
    text = '{"Prompt": "a", "Answer": {"Key": [1, {"B": 2}]}}\n{"prompt": "b", "answer": 0}\n{"prompt": "c"}'
    assert [row.answer for row in read(text, "p.jsonl")] == [{"Key": [1, {"B": 2}]}, 0, None]


def test_quoted_lines_of_plain_text_keep_their_quotes(read):
    assert prompts_of(read('"To be"\n"C:\\new"', "p.txt")) == ['"To be"', '"C:\\new"']
