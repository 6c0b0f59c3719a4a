"""Whatever a decoder has been through, in whichever thread, it answers as a fresh plain one does."""

import contextlib
import functools
import itertools
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest

import specjax
from specjax.engine import batch
from specjax.engine.controller import TYPICAL
from specjax.engine.programs import Programs

STORY = "Once upon a time, in a land far away, there lived a fox who could count to three. "
# They share starts of many lengths, and the last outgrows the smallest cache.
PROMPTS = ["Hi", STORY, STORY + "One day", STORY[:50] + "nobody", STORY * 2, (STORY * 13)[:1010]]
SAMPLING = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.2}]
EXTRAS = [{}, {"stop": ["a", "e"]}, {"regex": "(yes|no)[a-f]{5,9}"}, {"presence_penalty": 1.0}]
USING = [{"prefix_cache": 0}, {"batch_size": 1}, {"draft": None}, {}]
HOST_CODE = tuple(str(Path(specjax.__file__).with_name(name)) for name in ("runner", "api"))


def load(folder, draft=None, **options):
    return specjax.load(folder, draft, dtype="float32", mesh={"model": 1}, **options)


@functools.cache
def compiled(folder, kind):
    """`using` makes a fresh decoder of it, with no compilation."""
    if kind == "plain":
        return load(folder, prefix_cache=0, batch_size=1)
    if kind == "lookup":
        return load(folder, "lookup", gamma=3, verifier="coupled", batch_size=2)
    return load(folder, folder, batch_size=2, draft_weights="int4")


def fresh(folder):
    return compiled(folder, "plain").using()


@contextlib.contextmanager
def interrupted_after(lines):
    """Ctrl-C, at that line of the package's host code."""
    count = itertools.count()

    def on_line(frame, event, _):
        # Python acts on no signal between the body of a `with` and its exit.
        is_exit = event == "line" and source_line(frame).lstrip().startswith("with ")
        if event == "line" and not is_exit and next(count) == lines:
            raise KeyboardInterrupt
        return on_line

    before = sys.gettrace()
    if lines is not None:
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(HOST_CODE) else None)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(before)


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def calls(seed, count, is_quick=False):
    """Each with its decoder's number, and the line at which a third are interrupted.

    Not from hypothesis, whose first examples are too plain to meet a kept text, and each takes seconds.
    """
    pick, quick = (random := Random(seed)).choice, slice(2 if is_quick else None)
    prompts, most = (PROMPTS[:-1], 1) if is_quick else (PROMPTS, 3)
    for _ in range(count):
        options = pick(SAMPLING) | pick(EXTRAS[quick]) | {"max_new_tokens": pick([1, 7, 40])}
        options |= {"seed": random.randrange(3), "raw": True}
        generate = "generate", random.choices(prompts, k=random.randint(1, most)), options, pick([1, 1, most])
        others = [
            ("open_stream", pick(prompts), options),
            ("read_stream", random.randrange(9), pick([1, 3, 40])),
            ("abandon_stream", random.randrange(9)),
            ("chat_on", options),
            ("score", pick(prompts)),
            ("features", pick(prompts)),
            ("using", pick(USING[quick])),
        ]
        lines = pick([None, None, int(100 * 40 ** random.random())])
        yield pick([generate] * 3 + others[:2] + others), pick([0, 0, random.randrange(9)]), lines


class Life:
    """Each method is a call, and checks what it gives."""

    def __init__(self, folder, decoder):
        self.folder, self.decoders, self.streams, self.history = folder, [decoder], [], [1] * 40

    def generate(self, decoder, prompts, options, n):
        results = decoder.generate(prompts, n=n, **options)
        with interrupts_held():
            expected = fresh(self.folder).generate(prompts, n=n, **options)
        assert [(x.tokens, x.text) for x in results] == [(x.tokens, x.text) for x in expected]
        return results

    def chat_on(self, decoder, options):
        (result,) = self.generate(decoder, [self.history], options, 1)
        self.history = [*self.history, *result.tokens, 2]

    def open_stream(self, decoder, prompt, options):
        stream = decoder.stream(prompt, **options)
        with interrupts_held():
            self.streams.append((stream, fresh(self.folder).generate([prompt], **options)[0].text))
        self.read_stream(decoder, -1, 1)

    def read_stream(self, _, index, count):
        if self.streams:
            stream, rest = self.streams.pop(index % len(self.streams))  # an interrupt ends it
            pieces = list(itertools.islice(stream, count))
            text = "".join(pieces)
            assert rest.startswith(text) if len(pieces) == count else rest == text
            self.streams.append((stream, rest.removeprefix(text)))

    def abandon_stream(self, _, index):
        if self.streams:
            del self.streams[index % len(self.streams)]

    def score(self, decoder, prompt):
        found = decoder.score(prompt, ["yes", "no"], raw=True)
        with interrupts_held():
            assert found == compiled(self.folder, "plain").score(prompt, ["yes", "no"], raw=True)

    def features(self, decoder, prompt):
        found = decoder.features(prompt, raw=True)
        with interrupts_held():
            np.testing.assert_array_equal(found, compiled(self.folder, "plain").features(prompt, raw=True))

    def using(self, decoder, changes):
        is_plain = changes == {"draft": None}  # which would be compiled anew each time
        self.decoders.append(
            fresh(self.folder).using(prefix_cache=1) if is_plain else decoder.using(**changes)
        )

    def run(self, calls):
        for (name, *arguments), index, lines in calls:
            with interrupted_after(lines):
                getattr(self, name)(self.decoders[index % len(self.decoders)], *arguments)
        for _ in list(self.streams):
            self.read_stream(None, 0, 99)
        with ThreadPoolExecutor(1) as other:  # no turn was left taken
            assert all(other.submit(is_free, each._runner.runtime.lock).result() for each in self.decoders)


def is_free(lock):
    return lock.acquire(blocking=False) and not lock.release()


@contextlib.contextmanager
def interrupts_held():
    before = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.fixture
def short_calls(monkeypatch):
    """A toy would give its whole answer at once."""
    monkeypatch.setattr(batch, "pace", lambda *_: 2)


def test_calls_that_interleave_and_are_interrupted(talker, short_calls):
    Life(talker, compiled(talker, "lookup").using()).run(calls(0, 60, is_quick=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kind", ["lookup", "auto"])
def test_calls_of_every_kind(talker, short_calls, monkeypatch, kind, overlaps, seed):
    monkeypatch.setattr("specjax.api.loading.cost_table", lambda *_: (TYPICAL, np.inf))
    decoder = compiled(talker, kind).using()
    monkeypatch.setattr(decoder._runner.runtime, "overlaps", overlaps)
    Life(talker, decoder).run(calls(seed + 10 * overlaps, 100))


@pytest.mark.exhaustive
def test_what_one_decoder_compiles_for_an_option_serves_its_siblings(talker):
    first, second = (fresh(talker).generate("a", 2, presence_penalty=1.0, seed=0)[0] for _ in range(2))
    assert first.tokens == second.tokens and second.stats.compile_seconds == 0


def test_threads_take_turns(talker, short_calls, monkeypatch):
    decoder, prompts = compiled(talker, "lookup").using(), PROMPTS[:-1]
    options = {"max_new_tokens": 7, "temperature": 1.0, "seed": 1, "raw": True}
    expected = [fresh(talker).generate([prompt], **options)[0].text for prompt in prompts]

    inside, crowds, run = set(), set(), Programs.call

    def watched(*arguments):
        inside.add(threading.get_ident())
        try:
            return run(*arguments)
        finally:
            crowds.add(len(inside))
            inside.remove(threading.get_ident())

    def call(number):
        prompt = prompts[number % len(prompts)]
        with interrupted_after(40 * number if number % 7 == 6 else None):
            if number % 2:
                return "".join(decoder.stream(prompt, **options))
            return decoder.generate([prompt], **options)[0].text
        return call(number + len(prompts))

    monkeypatch.setattr(Programs, "call", watched)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(call, range(100))) == expected * 20 and crowds == {1}
    finally:
        sys.setswitchinterval(interval)
