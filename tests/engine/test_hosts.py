"""Two real processes, with two devices each."""

import functools
import itertools
import json
import os
import threading

import pytest

from specjax.cli.main import main
from tests import tiny


@pytest.fixture
def start(two_hosts):
    return functools.partial(two_hosts, "generate")


def test_two_processes_give_the_tokens_of_one_and_only_the_first_prints(start, talker, tmp_path):
    prompts = ["a", "bb", "c" * 200, "dddd", "e"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    arguments = ["--target", talker, "--draft", "lookup", "--dtype", "float32", "--batch-size", 2, "--json"]
    arguments += ["--temperature", 1, "--max-new-tokens", 40, "--stop", "e", "--stop", "a", "--stop", "B"]
    arguments += ["--seed", 0]
    first, second = start(*arguments, "--prompts", tmp_path / "prompts.txt", "--mesh", "data=2,model=2")
    expected = tiny.decoder(talker, batch_size=1, verifier="coupled").generate(
        prompts, 40, 1, seed=0, stop=["e", "a", "B"]
    )
    out, err = first.communicate(timeout=300)
    assert (first.returncode, second.communicate(timeout=60), second.returncode) == (0, ("", ""), 0), err
    assert [json.loads(line)["tokens"] for line in out.splitlines()] == [result.tokens for result in expected]
    assert {"stop", "length"} <= {result.finish_reason for result in expected}


@pytest.mark.exhaustive
def test_two_processes_share_a_fresh_seed_and_tell_it(start, talker):
    first, _ = start("a", "--target", talker, "--dtype", "float32", "--temperature", 1, "--json")
    found = json.loads(first.communicate(timeout=300)[0])
    assert found["seed"] and [found["tokens"]] == tiny.tokens(
        tiny.decoder(talker), "a", temperature=1, seed=found["seed"]
    )


@pytest.mark.exhaustive
def test_a_seed_for_one_process_alone_is_refused(start, parrot):
    for process in start("a", "--target", parrot, "--temperature", 1, second=["--seed", "1"]):
        assert "were given different" in process.communicate(timeout=120)[1] and process.returncode == 2


@pytest.mark.exhaustive
def test_a_late_process_is_waited_for_and_a_spinner_does_not_hide_the_answer(start, parrot, monkeypatch):
    monkeypatch.setenv("LATE", "40")
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    threading.Thread(target=lambda: [os.read(screen, 4096) for _ in itertools.count()], daemon=True).start()
    first, _ = start("a", "--target", parrot, "--max-new-tokens", 2, stderr=terminal)
    assert (first.communicate(timeout=300)[0], first.returncode) == ("Hi\n", 0)


def test_a_process_that_never_comes(start, parrot, monkeypatch):
    monkeypatch.setenv("JOIN", "1")
    (alone,) = start("a", "--target", parrot, count=1)
    _, err = alone.communicate(timeout=120)
    assert (alone.returncode, err.count("\n")) == (2, 1) and "were not found" in err


@pytest.mark.exhaustive
@pytest.mark.parametrize("what", ["prompts or settings", "weights"])
def test_processes_that_disagree_say_so(start, parrot, tmp_path, what):
    other = (
        ["--target", str(tiny.write_model(tmp_path, tokenizer=True))]
        if what == "weights"
        else ["--seed", "1"]
    )
    processes = start("a", "--target", parrot, second=other)
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert all(process.returncode for process in processes) and f"different {what}" in "".join(errors)


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_exits_with_an_error(start, parrot, tmp_path, victim):
    (tmp_path / "prompts.txt").write_text("Hello\n" * 5000)
    processes = start("--target", parrot, "--prompts", tmp_path / "prompts.txt", "--batch-size", 1)
    assert processes[0].stdout.readline().startswith("--- 1 of") and processes[0].stdout.readline()
    processes[victim].terminate()
    _, err = processes[1 - victim].communicate(timeout=120)
    assert processes[1 - victim].returncode and err and "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--num-processes", 2], "give all of"),
        (["--coordinator", "127.0.0.1", "--num-processes", 2, "--process-id", 0], "HOST:PORT"),
        (["--coordinator", "127.0.0.1:1", "--num-processes", 2, "--process-id", 2], "count them from 0"),
    ],
)
def test_mistakes_are_found_before_waiting(arguments, message, capsys):
    assert main(["generate", "a", "--target", str(tiny.LLAMA), *map(str, arguments)]) == 2
    assert message in capsys.readouterr().err
