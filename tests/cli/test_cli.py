import io
import json
import signal
import subprocess
from unittest import mock

import pytest

from specjax.api import decoder
from specjax.cli.main import main
from tests import tiny

SHOWN = tiny.PARROT_SAYS.replace("\x1b", "\\x1b")


@pytest.fixture
def generate(parrot, capsys):
    def run(*arguments):
        status = main(["generate", "--target", str(parrot), "--mesh", "model=1", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_text_goes_to_stdout_with_control_characters_spelt_out_and_statistics_to_stderr(generate, parrot):
    status, out, err = generate("Hello", "--draft", parrot, "--gamma", 4)
    assert (status, out, err.count("\n")) == (0, SHOWN + "\n", 1)
    assert err.startswith("13 tokens in") and "100% of drafts accepted" in err


def test_colours(generate, parrot):
    _, out, _ = generate("Hello", "--draft", parrot, "--gamma", 4, "--color", "--max-new-tokens", 2)
    assert out == "\x1b[32mH\x1b[0m\x1b[32mi\x1b[0m\n"


def test_a_prompt_file_gives_one_json_object_for_each_prompt(generate, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"turns": ["a", "b"]}\n\n{"question": "ccc"}\n')
    status, out, err = generate(
        "--prompts", path, "--json", "--draft", "none", "--stop", "é", "--batch-size", 1
    )
    first, second = map(json.loads, out.splitlines())
    assert (status, list(first)) == (0, ["text", "tokens", "finish_reason", "stats", "seed", "where"])
    assert second["where"] == "line 3" and "1 record(s) have later turns" in err
    assert (first["text"], first["finish_reason"]) == (tiny.PARROT_SAYS[:-2], "stop")
    assert (first["stats"]["prompt_tokens"], second["stats"]["prompt_tokens"]) == (8, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a PROMPT"),
        (("",), "empty"),
        (("a", "--top-p", 2), "top_p"),
        (("a", "--gamma", "x"), "or 'auto'"),
        (("a", "--mesh", "4"), "data=1,model=4"),
        (("a", "--json-schema", "nowhere.json"), "neither a JSON object nor a file"),
        (("a", "--logit-bias", "17"), "17=-100"),
        (("a", "--logprobs", 2), "add --json"),
        (("a", "--raw", "--system", "s"), "nowhere to go"),
        (("a", "--temp", 1), "unrecognized"),
        (("--prompts", "no\nsuch\x1bfile"), "cannot be read"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err and "\x1b" not in err


def test_a_bad_prompt_in_a_file_is_named_by_its_line(generate, tmp_path):
    (tmp_path / "prompts.txt").write_text("short\n\n" + "long" * 50)
    status, _, err = generate("--prompts", tmp_path / "prompts.txt")
    assert status == 2 and "line 3: its 207 tokens" in err


def test_bad_records_and_prompts_can_be_skipped_and_are_counted(generate, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(f"id;Topic\n1;a\n2;{'long' * 50}\n3;b\n")
    arguments = "--prompts", path, "--column", "On {topic}", "--json", "--batch-size", 1
    status, _, err = generate(*arguments)
    assert status == 2 and "skip" in err
    status, out, err = generate(*arguments, "--on-error", "skip")
    assert [json.loads(line)["finish_reason"] for line in out.splitlines()] == ["eos", "error", "eos"]
    assert status == 0 and "leave no room" in err and err.endswith("1 skipped\n")


def test_a_chat_keeps_its_turns_until_they_are_taken_back(parrot, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\\\nb\n\nc\n/undo\nd\n/clear\ne\n/exit\nf\n"))
    with mock.patch.object(decoder, "serve", wraps=decoder.serve) as serve:
        assert main(["chat", "--target", str(parrot), "--mesh", "model=1", "--system", "s"]) == 0
    assert capsys.readouterr().out == (SHOWN + "\n") * 4
    first = f"system:s<end>user:a\nb<end>assistant:{tiny.PARROT_SAYS}<end>"
    assert [x.tokenizer.decode(x.request.prompt) for call in serve.call_args_list for x in call.args[1]] == [
        "system:s<end>user:a\nb<end>>",
        first + "user:c<end>>",
        first + "user:d<end>>",
        "system:s<end>user:e<end>>",
    ]


def test_a_chat_refuses_bad_bytes_in_their_own_turn_and_tells_a_fresh_seed(parrot, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\ncaf\xe9\n"), "utf-8"))
    sampling = "--temperature", "0.01"
    assert main(["chat", "--target", str(parrot), "--mesh", "model=1", *sampling]) == 2
    out, err = capsys.readouterr()
    assert out == SHOWN + "\n" and "| seed " in err and "not valid Unicode" in err


def test_ctrl_c_stops_and_keeps_what_was_printed(parrot, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello\n" * 20_000)
    command = tiny.command(
        "generate", "--target", parrot, "--prompts", tmp_path / "prompts.txt", "--batch-size", 1
    )
    # Or a shell that runs the tests in the background would pass on "ignore SIGINT".
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        printed = [process.stdout.readline(), process.stdout.readline()]
        process.send_signal(signal.SIGINT)
        rest, err = process.communicate(timeout=60)
    assert printed == ["--- 1 of 20000 ---\n", SHOWN + "\n"] and "20000 of 20000" not in rest
    assert (process.returncode, err) == (130, "specjax: interrupted\n")


@tiny.on_cpu_only
def test_with_no_compiler_one_line_says_so_and_xla_answers(parrot, tmp_path):
    done = tiny.run_command(
        "generate", "a", "--target", parrot, CXX="no-such-compiler", SPECJAX_CACHE=str(tmp_path)
    )
    warning, _ = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (0, SHOWN + "\n") and "no C++ compiler" in warning
