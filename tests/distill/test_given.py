"""Training tokens and their mask come from the rendered conversation, at a date that the run fixes."""

import copy
import json
import tracemalloc
from datetime import date, datetime

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from specjax import SpecjaxError
from specjax.distill import given, runner
from specjax.distill.corpus import Sources
from specjax.distill.trainer import Trainer
from specjax.inputs.prompt_files import read_documents
from specjax.models.checkpoints.names import open_model
from specjax.runs.provenance import date_of
from specjax.utils import files, machine
from tests.distilling import Killed, kill, recipe, run, write_lines
from tests.inputs.test_prompt_files import repeatable, turn

TURNS = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n{% endfor %}"
)
TEMPLATE = "{{ tools | tojson if tools }}" + TURNS + "{% if add_generation_prompt %}<assistant>\n{% endif %}"
ASK, YES = turn("user", "Is it so"), turn("assistant", "Yes")


def with_template(template):
    """A toy whose tokenizer, as SentencePiece's do, puts a space before a text's first word."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    pieces.train_from_iterator(["Yes it is so No"], trainer)
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    target = copy.copy(open_model("toy:target"))
    target.tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces, chat_template=template, eos_token="</s>"
    )
    target.end_tokens = (1,)
    return target


@pytest.fixture(scope="module")
def target():
    return with_template(TEMPLATE)


def trained(document, target):
    examples = given.examples_of(document, target, 400, {})
    return ["".join(target.tokenizer.convert_ids_to_tokens(x.tokens[x.prompt_length :])) for x in examples]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "Yes</s>"),
        (TEMPLATE.replace(">\n{", ">: {"), "▁Yes</s>"),  # the prompt's last space joins the answer
        (TEMPLATE.replace("<assistant>\n", "<assistant>\n<think>"), "Yes</s>"),
        ("{{ 'Be brief' if messages | length == 1 }}" + TEMPLATE, "Yes</s>"),
    ],
)
def test_an_answer_has_the_tokens_of_the_whole_chat(template, expected):
    target = with_template(template)
    tokenizer = target.tokenizer
    assert tokenizer.tokenize("Yes") == ["▁Yes"] and trained([ASK, YES], target) == [expected]
    (example,) = given.examples_of([ASK, YES], target, 400, {})
    assert (
        list(example.tokens) == tokenizer.apply_chat_template([ASK, YES])["input_ids"][: len(example.tokens)]
    )


def test_with_no_template_an_answer_follows_its_line():
    assert trained([ASK, YES], with_template(None)) == ["Yes</s>"]


@pytest.mark.parametrize("said", [None, "", "So"])
def test_all_that_the_assistant_wrote_is_trained_and_nothing_that_a_tool_did(target, tmp_path, said):
    call = {"function": {"name": "f", "arguments": '{"X":1}'}}
    chat = [ASK, turn("assistant", said) | {"tool_calls": [call]}, turn("tool", "No"), YES]
    (row,) = read_documents(write_lines(tmp_path / "g.jsonl", [{"messages": chat, "tools": [{"name": "g"}]}]))
    assert trained(row.prompt, target) == [
        (said or "") + '{"name":▁"f",▁"arguments":▁{"X":▁1}}</s>',
        "Yes</s>",
    ]
    first = next(given.examples_of(row.prompt, target, 400, {}))
    assert target.tokenizer.decode(list(first.tokens)).startswith('[{"name": "g"}]')


@pytest.mark.parametrize("mark", [{"weight": 0}, {"Weight": 0.0}, {"loss": False}])
def test_a_turn_that_is_not_to_be_learnt_is_context(target, tmp_path, mark):
    chat = [ASK, turn("assistant", "No") | mark, ASK, YES | {"weight": 1}]
    (row,) = read_documents(write_lines(tmp_path / "g.jsonl", [{"messages": chat}]))
    (example,) = given.examples_of(row.prompt, target, 400, {})
    assert trained(row.prompt, target) == ["Yes</s>"] and "No" in target.tokenizer.decode(
        list(example.tokens)
    )
    with pytest.raises(SpecjaxError, match=r"the weight 0\.5; give 0 or 1"):
        read_documents(write_lines(tmp_path / "g.jsonl", [{"messages": [ASK, YES | {"weight": 0.5}]}]))


@repeatable
@for_all(
    st.lists(st.sampled_from(["Yes", "it", "is\n", "so.", " No", "</s>"]), min_size=1), st.integers(6, 40)
)
def test_text_read_in_pieces_has_the_tokens_of_the_whole(target, words, piece):
    text = " ".join(f"{word} so" for word in words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given, "PIECE", piece)
        found = [token for each in given.examples_of(text, target, 8, {}) for token in each.tokens[1:]]
    assert [0, *found] == target.tokenizer.encode(text)


@pytest.mark.parametrize("key", ["text", "answer"])
@pytest.mark.parametrize("word", ["Yes it is so ", "Yesitisso"])
def test_a_long_record_is_never_tokenized_at_once(target, monkeypatch, key, word):
    sizes, encode, text = [], target.tokenizer.encode, word * 12_000
    monkeypatch.setattr(given, "PIECE", 500)
    monkeypatch.setattr(target.tokenizer, "encode", lambda x, **o: sizes.append(len(x)) or encode(x, **o))
    document = text if key == "text" else [ASK, turn("assistant", text)]
    tracemalloc.start()
    try:
        examples, peak = (
            list(given.examples_of(document, target, 400, {})),
            tracemalloc.get_traced_memory()[1],
        )
    finally:
        tracemalloc.stop()
    assert examples and max(sizes) < 2100 and peak < 8 * len(text)


def test_later_answers_that_find_no_room_are_counted(target, tmp_path, caplog):
    rows = [[turn("user", f"q {i}"), YES, turn("user", "No " * 99), YES, ASK, YES] for i in range(12)]
    changes = {"data.given": write_lines(tmp_path / "g.jsonl", rows), "data.count": None}
    assert len(Sources(recipe(changes), target).split().given) == 4
    assert "Leaving out 8 later answer(s) past train.length (64 tokens)" in caplog.text


def test_a_record_that_the_template_refuses_can_be_skipped(tmp_path, caplog):
    target = with_template("{{ raise_exception('No') if messages[0].content == 'q 3' }}" + TEMPLATE)
    rows = [{"Frage": f"q {i}", "Antwort": "so"} for i in range(20)] + [{"Frage": None}]
    changes = {"data.given": write_lines(tmp_path / "g.jsonl", rows[:20]), "data.count": None}
    changes |= {"data.given_column": "frage", "data.answer_column": "antwort"}
    with pytest.raises(SpecjaxError, match=r"g.jsonl': line 4: the chat template refused .*on_error"):
        Sources(recipe(changes), target).split()
    write_lines(tmp_path / "g.jsonl", rows)
    corpus = Sources(recipe(changes | {"data.on_error": "skip"}), target).split()
    assert len(corpus.given + corpus.held_out + corpus.test) == 19
    assert "skipped 1 of 21" in caplog.text and "Skipped 1 record(s) that the target" in caplog.text
    with pytest.raises(SpecjaxError, match=r"data.column is a column of data.prompts.*use data.given_column"):
        recipe(changes | {"data.column": "frage"})


@for_all(st.lists(st.lists(st.text() | st.dictionaries(st.text(), st.integers()), max_size=3), max_size=3))
def test_the_hash_of_a_runs_data_is_what_it_always_was(lists):
    assert files.digest_of_lists(map(iter, lists)) == files.digest(lists)


def test_a_messages_bookkeeping_changes_neither_the_hash_nor_the_split(target, tmp_path):
    def sources(extra):
        rows = [[turn("user", f"q {i}") | extra] for i in range(12)]
        return Sources(recipe({"data.prompts": write_lines(tmp_path / "p.jsonl", rows)}), target)

    plain, marked = sources({}), sources({"country": "Peru"})
    assert plain.digest() == marked.digest() and plain.split() == marked.split()


def test_a_template_writes_the_date_that_it_is_given(tmp_path):
    target = with_template("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    rows = write_lines(tmp_path / "g.jsonl", [{"question": f"q {i}", "answer": "so"} for i in range(12)])
    corpus = Sources(recipe({"data.given": rows, "data.prompts": rows}), target, "2001-02-03").split()
    texts = [x.prompt for x in corpus.for_target + corpus.test] + [list(x.tokens) for x in corpus.given]
    assert {target.tokenizer.decode(text)[:11] for text in texts} == {"03 Feb 2001"}
    starts = []
    with pytest.raises(Killed):
        Sources(recipe(), target, "2001-02-03").split(lambda asked: starts.append(asked[0].prompt) or kill())
    assert target.tokenizer.decode(starts[0]).startswith("03 Feb 2001")


def test_a_run_takes_its_date_from_its_manifest_or_else_its_data_folder(tmp_path, monkeypatch):
    dates = []
    monkeypatch.setattr(runner, "_Run", lambda *_: kill())
    monkeypatch.setattr(runner, "Sources", lambda *x: dates.append(x[2]) or Sources(*x))

    def begin(name, data):
        with pytest.raises(Killed):
            run(tmp_path / name, {"data.folder": tmp_path / data})
        return [
            files.read_json(tmp_path / x)["date"] for x in (f"{name}/manifest.json", f"{data}/store.json")
        ]

    before = str(date.today())
    assert begin("first", "data") in ([before] * 2, [str(date.today())] * 2)
    marker = tmp_path / "data/store.json"
    files.write_json(marker, files.read_json(marker) | {"date": "2001-02-03"})
    assert begin("second", "data") == begin("second", "other") == dates[1:] == ["2001-02-03"] * 2


def test_a_run_from_before_dates_were_recorded_has_that_of_its_start(tmp_path):
    started = datetime(2001, 2, 3, 12).astimezone().isoformat()
    (path := tmp_path / "manifest.json").write_text(json.dumps({"started": started}))
    assert date_of(tmp_path / "missing.json", path) == "2001-02-03"


@pytest.mark.parametrize(
    "changes",
    [
        {"train.rows": 65536},
        {"train.length": 2**17, "train.rows": 64},
        {"train.accumulation": 65536, "train.rows": 64},
        pytest.param({"train.rows": 4096}, marks=pytest.mark.exhaustive),  # only the compiler can tell
    ],
)
def test_a_step_that_cannot_fit_is_refused_before_any_work(tmp_path, monkeypatch, changes):
    for name in ("free_bytes", "room_bytes"):
        monkeypatch.setattr(machine, name, lambda: 2**29)
    with pytest.raises(SpecjaxError, match=r"a step .*needs .* GiB.*train\.rows"):
        run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("length", "free_gib"), [(64, 3), (512, 200)])
def test_attention_that_cannot_fit_is_refused_without_compiling(tmp_path, monkeypatch, length, free_gib):
    for name in ("free_bytes", "room_bytes"):
        monkeypatch.setattr(machine, name, lambda: free_gib * 2**30)
    monkeypatch.delattr(Trainer, "compile")
    with pytest.raises(SpecjaxError, match=r"65,536 rows .*needs over"):
        run(tmp_path / "run", {"train.rows": 65536, "train.length": length})
