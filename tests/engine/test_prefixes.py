"""Prefix reuse: the same output, with fewer tokens read."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import pytest

import specjax
from specjax.core.loop import Loop
from specjax.core.verifiers import VERIFIERS
from specjax.engine.engine import serve
from specjax.engine.memory import bytes_per_device
from specjax.engine.outputs import RequestOutput
from specjax.engine.programs import Runtime
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.kernels.xla.backend import Backend
from specjax.models.sharding import make_mesh
from tests import tiny
from tests.drafters.test_heads import copy_of

pytestmark = tiny.on_cpu_only
V = 61


class Hashes(specjax.Model):
    """The next token is a hash of the whole text, so that any wrong slot shows."""

    vocabulary = V

    def logits(self, params, tokens):
        return 9.0 * (jnp.cumsum(tokens + 1, 1)[..., None] % V == jnp.arange(V))


class Recurrent(Hashes):
    """The same, from a running sum that cannot be cut back."""

    def init_cache(self, rows, capacity):
        return jnp.zeros(rows, jnp.int32)

    def forward(self, params, cache, span, taps=()):
        sums = cache[:, None] + jnp.cumsum(span.tokens + 1, 1)
        return 9.0 * (sums[..., None] % V == jnp.arange(V)), None, cache

    def commit(self, cache, span, path, count):
        return cache + jnp.where(replace(span, count=count).live, span.tokens + 1, 0).sum(1)

    def reset(self, cache):
        return cache * 0


class Ring(Hashes):
    def can_cut_back(self, read, keep):
        return read - keep <= 8


class Sums(specjax.Drafter):
    """Always right, if it has been shown every token once. It knows nothing of reuse."""

    def init(self, rows, capacity):
        return jnp.zeros(rows, jnp.int32)

    def prefill(self, params, state, chunk):
        return state + jnp.where(chunk.live, chunk.tokens + 1, 0).sum(1)

    def propose(self, params, state, context, width):
        state = state + context.last(1)[:, 0] + 1
        return specjax.Draft(state[:, None] % V), state

    def observe(self, params, state, committed):
        return state + jnp.where(committed.count > 1, committed.tokens[:, 0] + 1, 0)


PARTS = {
    "cuttable": lambda: (Hashes(), specjax.ModelDrafter(Hashes())),
    "ring": lambda: (Ring(), specjax.ModelDrafter(Hashes())),
    "recurrent": lambda: (Recurrent(), Sums()),
    "own drafter": lambda: (Hashes(), Sums()),
}


class SmallChunks(Backend):
    prefill_chunk = 32


@functools.cache
def compiled(kind, data):
    backend = SmallChunks(make_mesh({"data": data}))
    return ModelRunner(Loop(*PARTS[kind](), VERIFIERS["token"], 1), Runtime(backend), 2048)


def runner_of(kind, gibibytes=1.0, data=1):
    return compiled(kind, data).using(prefix_cache=gibibytes)


def answered(runner, prompts, batch_size=1, budget=20, n=1):
    """Checks the texts, and that the drafter's state is whole. Gives the texts, and the tokens spared."""
    requests = [Request(x, specjax.SamplingParams(budget, n=n)) for x in prompts]
    outputs = [RequestOutput(request, None) for request in requests]
    list(serve(runner, outputs, batch_size))
    texts = [output.request.prompt + output.tokens for output in outputs]
    for text, output in zip(texts, outputs, strict=True):
        assert all(text[n] == (sum(text[:n]) + n) % V for n in range(len(text) - budget, len(text)))
        assert output.stats.accepted == output.stats.proposed == budget // 2
    return texts, [output.stats.cached_tokens for output in outputs]


FIRST, MORE, OTHER = tiny.random_prompts(100, 30, 50, vocabulary=V)


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("cuttable", [119, 169, 70]),
        ("ring", [119, 169, 0]),
        ("recurrent", [96, 128, 0]),
        ("own drafter", [96, 128, 0]),
    ],
)
def test_a_later_turn_goes_on_from_the_earlier(kind, spared):
    runner = runner_of(kind)
    (text,), _ = answered(runner, [FIRST])
    (text,), second = answered(runner, [text + MORE])
    _, third = answered(runner, [text + MORE])
    assert second + third + answered(runner, [text[:70] + OTHER])[1] == spared
    assert answered(runner, [text[:70] + MORE])[1] == [70 if kind == "cuttable" else 64]


@pytest.mark.parametrize(("kind", "shared"), [("cuttable", 100), ("recurrent", 96)])
def test_a_batch_reads_a_common_start_and_twins_once(kind, shared):
    runner = runner_of(kind)
    assert answered(runner, [FIRST + MORE, FIRST + OTHER, OTHER], 2)[1] == [0, shared, 0]
    assert answered(runner, [MORE[:9]] * 3, 2, n=3)[1] == [0, 8, 8]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["cuttable", "recurrent"])
def test_on_replicas_across_capacities_and_with_calls_in_flight(kind, monkeypatch):
    runner = runner_of(kind, data=2)
    monkeypatch.setattr(runner.runtime, "overlaps", True)
    texts, _ = answered(runner, [FIRST, OTHER * 2], 2)
    assert min(answered(runner, [text + MORE for text in texts], 2)[1]) >= 96
    assert answered(runner, [FIRST[::-1]] * 4, 4, n=3)[1] == [0, 0, 99, 99]
    alone = runner_of(kind)
    (text,), _ = answered(alone, [FIRST])
    assert answered(alone, [text + OTHER * 20])[1][0] >= 96
    assert answered(alone, [text + MORE])[1][0] >= 96


def test_the_budget_holds_and_the_least_recently_used_goes():
    size = bytes_per_device(compiled("cuttable", 1).layout(1, 1024))
    runner = runner_of("cuttable", 2.5 * size / 2**30)
    prompts = [FIRST, OTHER, FIRST, MORE * 2, FIRST, OTHER]
    assert [answered(runner, [prompt])[1][0] for prompt in prompts] == [0, 0, 99, 0, 99, 0]
    assert bytes_per_device(runner.prefixes.states) == 2 * size
    assert answered(runner_of("cuttable", 0), [FIRST, FIRST])[1] == [0, 0]
    assert answered(runner.using(prefix_cache=1), [FIRST])[1] == [0]


def test_a_subclass_that_handles_its_state_is_not_cut_back_unless_it_says_how():
    def subclass(*methods):
        return type("Own", (specjax.ModelDrafter,), dict.fromkeys(methods) | {"__module__": "own"})(Hashes())

    assert subclass().can_cut_back(9, 5) and subclass("observe", "cut_back").can_cut_back(9, 5)
    assert not subclass("observe").can_cut_back(9, 5)
    assert not specjax.WrappedDrafter(Sums()).can_cut_back(9, 5)
    assert specjax.WrappedDrafter(specjax.LookupDrafter()).can_cut_back(9, 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "draft", "spared"),
    [
        ("llama", "qwen3", [159, 209, 140]),
        ("llama", "head-plain", [159, 209, 140]),
        ("llama", "block-dflash", [159, 209, 140]),
        ("gemma3_text", "lookup", [159, 209, 140]),
        ("gemma4_text", "assistant-plain", [128, 128, 128]),
        ("qwen3_5", "lookup", [159, 209, 128]),
        ("llama", "qwen3_5", [128, 128, 128]),
    ],
)
def test_the_output_is_bit_identical_on_the_cpu_kernels(tmp_path, target, draft, spared):
    """Three turns and a fork, under a verifier whose samples depend on the draft's distribution too."""
    target = copy_of(tiny.REFERENCE / target, tmp_path / "target", max_position_embeddings=256)
    draft = draft if draft == "lookup" else tiny.REFERENCE / draft
    decoder, chats = tiny.decoder(target, draft, gamma=3, dtype="bfloat16"), []
    for gibibytes in 0, 1:
        talk, text, results = decoder.using(prefix_cache=gibibytes), [], []
        for index, turn in enumerate(tiny.random_prompts(140, 30, 9, 5)):
            text = (text if index < 3 else text[:140]) + [63 + index, *turn[1:]]
            results += talk.generate([text], 20, 2.0, seed=0, logprobs=0, eos_token_ids=[])
            text += results[-1].tokens
        chats.append([(x.tokens, x.logprobs, x.stats.accepted) for x in results])
    assert chats[0] == chats[1]
    assert [result.stats.cached_tokens for result in results] == [0, *spared]


@pytest.mark.exhaustive
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_text_that_a_stop_string_ended_is_kept(talker, overlaps, monkeypatch):
    decoder = tiny.decoder(talker, "lookup").using(prefix_cache=1)
    monkeypatch.setattr(decoder._runner.runtime, "overlaps", overlaps)
    prompt = FIRST[:40]
    (first,) = decoder.generate([prompt], 300, stop="b", regex="abc{200}", eos_token_ids=tiny.END)
    later = [prompt + first.tokens + MORE]
    (second,), (fresh,) = (each.generate(later, 9) for each in (decoder, decoder.using(prefix_cache=0)))
    assert (first.text, second.stats.cached_tokens, second.tokens) == ("a", 41, fresh.tokens)
