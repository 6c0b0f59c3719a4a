"""End to end with XLA's default options, which `make test` otherwise trades for quicker compilation."""

import json

import pytest

from tests import tiny

SAMPLED = "--temperature", "0.9", "--top-p", "0.9", "--seed", "3"


def generated(model, *flags):
    arguments = (
        "generate",
        "one two one two one",
        "--target",
        model,
        "--max-new-tokens",
        40,
        "--json",
        "-n",
        2,
    )
    done = tiny.run_command(*arguments, *SAMPLED, *flags, XLA_FLAGS="")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def plain(talker):
    return [result["tokens"] for result in generated(talker, "--draft", "none")]


def test_chains_give_the_samples_of_plain_decoding(talker, plain):
    results = generated(talker, "--draft", "self", "--gamma", 3, "--verifier", "coupled")
    assert [result["tokens"] for result in results] == plain and plain[0] != plain[1]
    assert all(0 < result["stats"]["accepted"] < result["stats"]["proposed"] for result in results)


def test_so_does_gamma_auto(talker, plain):
    assert [result["tokens"] for result in generated(talker, "--draft", "lookup")] == plain
