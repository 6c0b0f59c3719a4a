"""Tables, compressed files, the shapes of public data sets, and bad records among good ones."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.inputs import json_records, records
from specjax.inputs.prompt_files import read_documents, read_prompts
from specjax.utils.errors import SpecjaxError
from tests.inputs.test_prompt_files import ANSWER, HI, SYSTEM, prompts_of, repeatable, turn

TABLE = [["prompt", "category"], ['Say "hi", then\nstop', "chat"], ["NA", "007"], ["Où; quand ?", "chat"]]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"Left": {}}}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"Left": 1}}}
CALLING = turn("assistant", "") | {"tool_calls": [CALL]}


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")

    def write_file(content, name="p.jsonl"):
        content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write_file


def delimited(rows, sign=","):
    csv.writer(text := io.StringIO(), delimiter=sign).writerows(rows)
    return text.getvalue().encode()


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def cells_of(found):
    return [[row.prompt, row.category] for row in found]


RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
FORMATS = {
    "p.csv": delimited(TABLE),
    "p.tsv": delimited(TABLE, "\t"),
    "p.tab": delimited(TABLE, "\t").decode().encode("utf-16"),  # a spreadsheet's "Unicode text"
    "p.xlsx": workbook([["Notes"], ["None"]], TABLE),
    "p.parquet": parquet(RECORDS),
    "p.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_prompts_compressed_or_not(write, name):
    for ending, pack in PACKERS.items():
        assert cells_of(read_prompts(write(pack(FORMATS[name]), name + ending))) == TABLE[1:]
    if name != "p.xlsx":
        assert cells_of(read_prompts(write(zipped(**{name: FORMATS[name]}), "p.zip"))) == TABLE[1:]


@settings(repeatable, max_examples=60)
@given(
    texts=st.lists(st.text('ab,;|\t"\n é').map("x{}".format), min_size=1, max_size=4),
    sign=st.sampled_from([",", ";", "\t", None]),
    title=st.sampled_from([[], [["Prompts for March"]], [["Prompt"], []], [["By", "me"], ["", "", ""]]]),
    case=st.sampled_from([str.lower, str.upper, " {} ".format]),
    gap=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_a_table_survives_any_way_of_saving(write, texts, sign, title, case, gap):
    rows = [*title, [case("id"), case("prompt"), case("category")]]
    for text in texts:
        rows += [*gap, ["1", text, "text"]]
    path = write(delimited(rows, sign), "p.csv") if sign else write(workbook(rows), "p.xlsx")
    assert cells_of(read_prompts(path)) == [[text, "text"] for text in texts]


def test_a_chat_in_parquet_or_in_a_cell_is_the_chat(write):
    other = {"type": "function", "function": {"name": "add", "arguments": {"right": 2}}}
    chats = [[HI, CALLING, turn("tool", "1")], [HI, CALLING | {"tool_calls": [other]}, turn("tool", "2")]]
    assert prompts_of(read_prompts(write(parquet([{"messages": x} for x in chats]), "p.parquet"))) == chats
    table = delimited([["messages"], *([json.dumps(x)] for x in chats)])
    assert prompts_of(read_prompts(write(table, "p.csv"))) == chats


@pytest.mark.parametrize(
    ("record", "prompt", "follow_ups"),
    [
        (
            {"prompt": "Translate to French.", "input": "Good morning"},
            "Translate to French.\n\nGood morning",
            (),
        ),
        ({"question": "Who?", "context": "Al did."}, "Who?\n\nAl did.", ()),
        ({"query": "Who?", "context": ["Al.", "Bo."], "input": float("nan")}, "Who?\n\nAl.\n\nBo.", ()),
        ({"prompt": "Add: 1 2", "input": "1 2"}, "Add: 1 2\n\n1 2", ()),
        ({"question": "Who?", "passage": "Al.", "choices": ["Al", 2]}, "Who?\n\nAl.\n\nA. Al\nB. 2", ()),
        ({"question": "Who?", "context": {"title": ["É"]}}, 'Who?\n\n{"title": ["É"]}', ()),
        *(
            ({"question": "Al or Bo?"} | choices, f"Al or Bo?\n\n{lines}", ())
            for choices, lines in [
                ({"choices": "['Al', 'Bo']"}, "A. Al\nB. Bo"),
                ({"choices": {"text": ["Al", "Bo"], "label": ["1", "2"]}}, "1. Al\n2. Bo"),
                ({"options": {"a": "Al", "b": "Bo"}}, "a. Al\nb. Bo"),
                ({"options": ["A)Al", "B)Bo"]}, "A)Al\nB)Bo"),
                ({"A": "Al", "B": "Bo", "C": None, "D": None}, "A. Al\nB. Bo"),
                ({"Option A": "Al", "Option B": "Bo"}, "A. Al\nB. Bo"),
            ]
        ),
        ({"question": "Who?\n(a) Al\n(b) Bo", "choices": ["Al", "Bo"]}, "Who?\n(a) Al\n(b) Bo", ()),
        ({"input": "Who?", "context": "Al."}, "Who?\n\nAl.", ()),
        ({"instruction": "Hi", "system": "Be brief"}, [SYSTEM, HI], ()),
        ({"question": "Hi", "System Prompt": "Be brief"}, [SYSTEM, HI], ()),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, [HI, ANSWER, HI], ()),
        ({"messages": [HI], "tools": TOOLS}, {"messages": [HI], "tools": TOOLS}, ()),
        ({"query": "Hi", "tools": json.dumps(TOOLS)}, {"messages": [HI], "tools": TOOLS}, ()),
        ({"messages": [HI | {"name": "Al", "time": None}], "tools": []}, [HI | {"name": "Al"}], ()),
        ({"prompt": ["turn 1", "turn 2"]}, "turn 1", ("turn 2",)),
        ({"conversation": [HI, ANSWER]}, [HI], ()),
        *(({key: "Hi"}, "Hi", ()) for key in ("problem", "query", "text", "inputs")),
        ({"input_ids": [1, 2]}, [1, 2], ()),
        ({"turns": [{"content": "Hi"}]}, "Hi", ()),
        ({"turns": [SYSTEM, HI, ANSWER, turn("user", "More")]}, [SYSTEM, HI], ("More",)),
        ({"turns": [ANSWER, {"from": "human", "value": "Hi"}]}, [ANSWER, HI], ()),
        ({"turns": ["Hi", "More"], "system": "Be brief"}, [SYSTEM, HI], ("More",)),
    ],
)
def test_all_that_belongs_to_a_prompt_is_in_it(write, caplog, record, prompt, follow_ups):
    for copies in (1, 2):
        found = read_prompts(write([record] * copies))
        assert [(row.prompt, row.follow_ups) for row in found] == [(prompt, follow_ups)] * copies
    is_joined = isinstance(prompt, str) and record.get("question", prompt) != prompt
    assert ["joined" in message for message in caplog.messages] == [True, True] * is_joined


@pytest.mark.parametrize(
    ("key", "name", "value"),
    [
        ("prompt", "article", "GOLD TEXT"),
        ("prompt", "choices", ["a", "b"]),
        ("prompt", "context", {"user_id": 7}),
        ("question", "choices", ["model reply"]),
        ("question", "options", "--fast"),
    ],
)
def test_what_may_be_no_part_of_a_prompt_is_left_out(write, caplog, key, name, value):
    assert prompts_of(read_prompts(write([{key: "Hi", name: value}] * 2))) == ["Hi"] * 2
    assert f"left out the field(s) {name!r}" in caplog.text


def test_tool_calls_reach_the_template_in_one_form(write):
    as_text = CALL | {"function": {"name": "add", "arguments": '{"Left": 1}'}}
    spellings = [
        [HI, {"role": "assistant", "content": None, "tool_calls": [as_text]}, turn("tool", "1")],
        [HI, {"role": "assistant", "function_call": as_text["function"]}, turn("function", 1)],
        [HI, {"from": "function_call", "value": json.dumps(CALL["function"])}, turn("observation", "1")],
    ]
    found = read_documents(write([{"messages": chat} for chat in spellings]))
    assert prompts_of(found) == [[HI, CALLING, turn("tool", "1")]] * 3


def test_a_field_that_is_left_out_is_named_once(write, caplog):
    rows = [{"question": "Hi", "Tags": ["a"], "options": {"seed": 1}, "answer": 0, "empty": None}] * 3
    assert prompts_of(read_prompts(write(json.dumps({"version": 2, "data": rows})))) == ["Hi"] * 3
    (message,) = caplog.messages
    assert "left out the field(s) 'Tags', 'options', 'version';" in message


@pytest.mark.parametrize(
    ("column", "prompt"),
    [
        ("frage 1", "Wer?"),
        (r"{Frage 1}\n{choices.text}", "Wer?\nAl\nBo"),
        ("{{{choices.text[1]}}}: {n}{hint}", "{Bo}: 3"),
        ("chat", [HI]),
    ],
)
def test_a_column_or_a_template_names_the_prompt(write, column, prompt):
    row = {"Frage 1": "Wer?", "choices": {"text": ["Al", "Bo"]}, "n": 3, "hint": None, "chat": [HI, ANSWER]}
    assert prompts_of(read_prompts(write([row | {"prompt": "Not this"}]), column)) == [prompt]


def test_columns_of_a_table_to_train_on(write):
    path = write("Title\nFrage;Antwort\nHi;Hello\n", "p.csv")
    assert prompts_of(read_documents(path, "frage", "{antwort}")) == [[HI, ANSWER]]
    assert prompts_of(read_documents(path, "{frage}: {antwort}")) == ["Hi: Hello"]


@pytest.mark.parametrize("name", ["p.txt", "p.TXT", "p.md"])
def test_plain_text_is_as_typed(write, name):
    lines = [r'"C:\new\table"', r'"\u0041"']
    assert prompts_of(read_prompts(write("\n".join(lines), name))) == lines
    assert prompts_of(read_prompts(write(gzip.compress(lines[0].encode()), f"{name}.gz"))) == lines[:1]


@pytest.mark.parametrize("sign", ["\t", ";", ",", "|"])
@pytest.mark.parametrize("name", ["p.txt", "stdin"])
def test_a_table_under_another_name_is_one_once_its_column_is_named(write, sign, name):
    rows = [["Question ID", "Prompt"], ["1", "Why?"], ["2", "How?"]]
    path = write("\n".join(map(sign.join, rows)), name)
    with pytest.raises(SpecjaxError, match="looks like a table's header; name the file"):
        read_prompts(path)
    assert prompts_of(read_prompts(path, "prompt")) == ["Why?", "How?"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Why?", "Rename this column:\ttext", "How?"],
        ["Why?", "Rename this column:\ttext"],
        ["Use these in a poem: cat, problem, dog", "Say one, two, three"],
        ["cat, problem, dog", "Why?", "Well, how?"],
        ["Translate this word, text, into French", "Name red, green, blue", "Count one, two, three"],
        ["Name three rivers", "Define token, prompt, and context", "Name red, green, blue"],
        ["Define token, prompt, and context", "Name red, green, blue"],
    ],
)
def test_prose_with_a_columns_name_in_it_is_no_table(write, lines):
    for name in ("p.txt", "p.prompts", "stdin"):
        assert prompts_of(read_prompts(write("\n".join(lines), name))) == lines


def test_lists_in_a_table_that_pandas_wrote(write):
    rows = [{"turns": ["It's one", "Two"]}, {"prompt": [SYSTEM, HI]}, {"messages": [HI], "tools": TOOLS}]
    found, expected = (read_prompts(x) for x in (write(pd.DataFrame(rows).to_csv(), "p.csv"), write(rows)))
    assert [(x.prompt, x.follow_ups) for x in found] == [(x.prompt, x.follow_ups) for x in expected]
    texts = ["['a' 'b']", "[{1: b'2'}]", "{[]}", "[" * 500, r"['\d']"]
    assert prompts_of(read_prompts(write([{"turns": text} for text in texts]))) == texts


@pytest.mark.parametrize("tools", ["calculator", ["calculator", "search"]])
def test_tools_that_are_only_named_are_left_out(write, caplog, tools):
    assert prompts_of(read_prompts(write([{"prompt": "Hi", "tools": tools}] * 2))) == ["Hi"] * 2
    assert "left out the field(s) 'tools'" in caplog.text


def test_tabs_under_no_known_header_are_pointed_out(write, caplog):
    assert len(read_prompts(path := write("Frage\tArt\nHi\tchat\n", "p.txt"))) == 2
    assert "if it is a table, name its column" in caplog.text
    assert prompts_of(read_prompts(path, "frage")) == ["Hi"]


@pytest.mark.parametrize(("name", "lead"), [("p.csv", "1,"), ("p.tsv", "")])
def test_a_quote_that_may_have_swallowed_rows_is_pointed_out(write, caplog, name, lead):
    path = write(f'{"id," * bool(lead)}prompt\n{lead}"a\n{lead}b\n{lead}5"', name)
    assert prompts_of(read_prompts(path)) == [f"a\n{lead}b\n{lead}5"]
    assert "line 2: a quote joins 3 lines" in caplog.text


def between(bad):
    return b'{"prompt": "a"}\n' + bad + b'\n{"prompt": "b"}'


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (between(b'{"conversations": []}'), "p.jsonl", "line 2: the chat has no user turn"),
        (between(b'{"prompt": NaN, "input": "c"}'), "p.jsonl", "line 2: 'prompt' is empty"),
        (between(b'{"prompt": "c", "input":'), "p.jsonl", "line 2: invalid JSON"),
        (between(b'{"prompt": "c", "prompt": "d"}'), "p.jsonl", "line 2: 'prompt' appears twice"),
        (between(b'{"prompt": "caf\xe9"}'), "p.jsonl", "line 2: not UTF-8"),
        ('[null, "a", "b"]', "p.json", "item 1: the prompt is empty"),
        (pd.DataFrame({"prompt": ["a", None, "b"]}).to_csv(), "p.csv", "line 3: 'prompt' is empty"),
        (pd.DataFrame({"prompt": ["a", None, "b"]}).to_parquet(), "p.parquet", "row 2: 'prompt' is empty"),
        ("prompt\na\nHi, you\nb", "p.csv", r"line 3: it has 2 cell\(s\), and the header 1"),
        ("prompt\tid\na\t1\nHalf\nb\t2", "p.tsv", r"line 3: it has 1 cell\(s\), and the header 2"),
        ('prompt\na\n"Hi" he said\nb', "p.tsv", "line 3: its quotes do not pair up"),
        (
            workbook([["prompt"], ["a"], ["=A2"], ["b"]]),
            "p.xlsx",
            "row 3: cell A3 has a formula with no saved",
        ),
        (between(b'{"prompt": "c", "input":'), "p.json", "line 2: invalid JSON"),
        (workbook([["prompt"], ["a"], ["#N/A"], ["b"]]), "p.xlsx", "row 3: cell A3 shows '#N/A'"),
    ],
    ids=lambda value: "" if len(value) > 12 else None,
)
def test_one_bad_record_is_named_and_can_be_skipped(write, caplog, content, name, message):
    with pytest.raises(SpecjaxError, match=f'{name}\': {message}.*; .*on_error="skip"'):
        read_prompts(path := write(content, name))
    assert prompts_of(read_prompts(path, on_error="skip")) == ["a", "b"]
    assert "skipped 1 of 3 records" in caplog.text


@pytest.mark.parametrize(
    ("content", "name", "column", "message"),
    [
        ("Frage,Art\nHi,question\n", "p.csv", None, r"no header names .* \['Frage', 'Art'\]"),
        ("prompt,Prompt\na,b\n", "p.csv", None, "'prompt' appears twice"),
        ('prompt\n"a\nb\nc', "p.csv", None, "line 2: its quotes do not pair up"),
        ('id\tprompt\n1\ta\n2\t"b\n3\tc\n4\t5"', "p.tsv", None, "line 3: a quote joins 3 lines"),
        ('[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "p.json", None, "invalid JSON"),
        ('{"frage": "a"}', "p.jsonl", "{farge}", "no column 'farge'; did you mean 'frage'"),
        ('{"a": {"b": 1}}', "p.jsonl", "{a}", "'a' is not text; name a part"),
        (gzip.compress(FORMATS["p.jsonl"])[:-12], "p.jsonl.gz", None, "damaged or cut short"),
        (PACKERS[".zst"](FORMATS["p.jsonl"])[:-12], "p.jsonl.zst", None, "damaged or cut short"),
        (FORMATS["p.parquet"][:-12], "p.parquet", None, "cannot be read as Parquet"),
        (FORMATS["p.xlsx"][:-30], "p.xlsx", None, "damaged or cut short"),
        (zipped(a="a", b="b"), "p.zip", None, "archive of 2 file"),
    ],
    ids=lambda value: "" if len(value or "") > 12 else None,
)
def test_what_skipping_cannot_mend_is_refused(write, content, name, column, message):
    with pytest.raises(SpecjaxError, match=f"^[^\n]*{name}': .*{message}[^\n]*$"):
        read_prompts(write(content, name), column, "skip")


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped(p=content)])
def test_the_size_limit_is_of_what_a_file_unpacks_to(write, monkeypatch, pack):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 1000)
    with pytest.raises(SpecjaxError, match="over 1,000 bytes"):
        read_prompts(write(pack(b"a\n" * 501), "p.txt"))


CONTAINERS = {
    "lines": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "list": lambda rows: json.dumps(rows, ensure_ascii=False),
    "wrapped": lambda rows: json.dumps({"about": {"v": 1.5}, "data": rows, "end": [1]}, ensure_ascii=False),
    "indented": lambda rows: json.dumps({"anything": rows}, indent=1),
}


@repeatable
@given(
    texts=st.lists(st.text(max_size=60).filter(str.strip), min_size=2, max_size=6),
    container=st.sampled_from(list(CONTAINERS)),
    window=st.integers(1, 200),
)
def test_where_the_window_ends_makes_no_difference(write, texts, container, window):
    path = write(
        CONTAINERS[container]([{"n": -1.5e10, "ok": True, "prompt": text} for text in texts]), "p.json"
    )
    whole = read_prompts(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "WINDOW", window)
        patch.setattr(records, "_HEAD", window + 1)
        assert read_prompts(path) == whole and prompts_of(whole) == texts


@pytest.mark.parametrize("container", ["lines", "list", "wrapped"])
def test_conversations_take_less_than_twice_their_size(write, monkeypatch, container):
    monkeypatch.setattr(json_records, "WINDOW", 2**14)
    chat = [turn("user", "Why? " * 20), turn("assistant", "So. " * 100 + "🙂")]
    path = write(CONTAINERS[container]([{"messages": chat}] * 2000), "p.json")
    tracemalloc.start()
    try:
        found, peak = read_documents(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) == 2000 and peak < 2 * path.stat().st_size


def test_reading_text_imports_no_large_library(write):
    code = "import sys; from specjax.inputs.prompt_files import read_prompts; read_prompts(sys.argv[1]); "
    code += "print({'pandas', 'pyarrow', 'openpyxl', 'jax', 'transformers'} & {*sys.modules})"
    assert (
        subprocess.check_output([sys.executable, "-c", code, write(FORMATS["p.csv"], "p.csv")]) == b"set()\n"
    )
