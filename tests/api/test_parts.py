"""Parts of the user's own, through public names alone. Most run on a target that is a table."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.api.requests import requests_for
from specjax.cli.main import main
from tests import tiny
from tests.api.test_errors import refused


class Counts(specjax.Model):
    """Counts up modulo 8. Its second choice is to skip a number."""

    vocabulary, context = 8, 64

    def __init__(self):
        self.params = sum(weight * np.roll(np.eye(8, dtype="f"), by, 1) for by, weight in ((1, 9), (2, 8)))

    def logits(self, params, tokens):
        return params[tokens]


class Adds(specjax.Drafter):
    def __init__(self, step=1):
        self.params = jnp.array(step)

    def propose(self, params, state, context, width):
        last = jax.vmap(lambda row: row.tokens[row.length - 1])(context)  # a context's arrays all lead with B
        tokens = (last[:, None] + params * jnp.arange(1, width + 1)) % 8
        return specjax.Draft(tokens, metrics={"first": tokens[:, 0]}), state


class Grows(specjax.Policy):
    """Starts with no draft, and adds to it after each round in which all stood."""

    max_gamma, widths = 5, (2,)
    params = np.int32(1)

    def init(self, rows):
        return jnp.zeros(rows, int)

    def choose(self, params, state, context):
        return jnp.where(context.tokens[:, 0] == 7, 1, state)

    def update(self, params, state, proposed, accepted):
        return state + params * (accepted == proposed)

    def metrics(self, state):
        return {"next": state}


class Forgives(specjax.Verifier):
    """Keeps so many first drafts whose raw logit is within `params` of the best."""

    def __init__(self, margin, times=2):
        self.params, self.times = jnp.float32(margin), times

    def init(self, rows, capacity):
        return jnp.full(rows, self.times)

    def verify_in_context(self, params, state, context, draft, scores, keys):
        first = scores.logits[:, 0]
        gap = first.max(-1) - jnp.take_along_axis(first, draft.tokens[:, :1], 1)[:, 0]
        kept = (gap <= params) & (state > 0)
        token = jnp.where(kept, scores.logp[:, 1].argmax(-1), scores.logp[:, 0].argmax(-1))
        return specjax.Verdict(kept * 1, token, metrics={"gap": gap, "at": context.length}), state - kept


def load(target=None, draft=None, gamma=2, **options):
    return specjax.load(target or Counts(), draft, gamma, mesh={}, **{"batch_size": 2} | options)


def rounds(decoder, prompts, budget):
    requests = requests_for(decoder._target, prompts, max_new_tokens=budget)
    outputs, progress = decoder._start(requests, False)
    list(progress)
    return [output.rounds for output in outputs]


def test_a_policy_sets_each_rows_length_and_parts_report_their_numbers():
    decoder = load(draft=Adds(), gamma=Grows())
    grown, held, again = rounds(decoder, [[0], [7], [0]], [27, 4, 3])
    assert [record.accepted for record in grown] == [0, 1, 2, 3, 4, 5, 5]
    assert [record.width for record in grown][2:] == [2, 5, 5, 5, 5]
    assert [record.metrics["next"] for record in grown] == [1, 2, 3, 4, 5, 6, 7]
    assert [record.metrics["first"] for record in grown][:4] == [1, 2, 4, 7]
    assert [record.accepted for record in held] == [1, 1]
    assert [record.accepted for record in again] == [0, 1]  # a reused row starts afresh
    ((plain,), _) = rounds(decoder, [[0], [1]], 1)
    assert plain.width == 0 and np.isnan(plain.metrics["first"]) and plain.metrics["next"] == 1


class Learns(specjax.Policy):
    """Drafts one more for each round that it has seen, in any request."""

    max_gamma, widths, params = 3, (1, 2), np.int32(0)

    def choose(self, params, state, context):
        return specjax.Choice(params)  # past the last width, it means that one

    def learn(self, params, record):
        return params + (record.count > 0).any()


def test_a_policy_chooses_for_the_whole_batch_and_learns_across_requests():
    decoder = load(draft=Adds(), gamma=Learns(), batch_size=1)
    assert [[x.width for x in each] for each in rounds(decoder, [[0], [0]], [3, 11])] == [[0, 1], [2, 3, 3]]
    assert [x.width for x in rounds(decoder.using(), [[0]], 3)[0]] == [0, 1]


class ForcesEvens(specjax.Processor):
    """After an odd token, the next must follow."""

    forced_width = 2

    def init(self, prompts):
        return prompts.tokens[:, 0]

    def update(self, params, state, token):
        return token

    def forced(self, params, state):
        return jnp.where(state % 2 == 1, (state + 1) % 8, -1)

    def process(self, params, state, logits):
        forced = self.forced(params, state)[:, None]
        return jnp.where((forced < 0) | (jnp.arange(8) == forced), logits, -jnp.inf)


def test_a_processor_has_its_forced_tokens_drafted_as_a_grammar_does():
    (result,) = load(processors=[ForcesEvens()]).generate([[1]], specjax.SamplingParams(6))
    assert (result.tokens, result.stats.rounds, result.stats.accepted) == ([2, 3, 4, 5, 6, 7], 3, 3)


def test_a_verifier_has_weights_state_the_context_and_raw_logits():
    decoder = load(draft=Adds(2), verifier=Forgives(1.5), batch_size=1)
    assert tiny.tokens(decoder, [[0], [0]], 6) == [[2, 3, 5, 6, 7, 0]] * 2
    assert [(x.metrics["gap"], x.metrics["at"]) for x in rounds(decoder, [[0]], 4)[0]] == [(1, 1), (1, 3)]

    (strict,) = decoder.using(verifier=Forgives(0.5)).generate([[0]], 6)
    (right,) = decoder.using(draft=Adds(1)).generate([[0]], 6)
    assert strict.tokens == right.tokens == [1, 2, 3, 4, 5, 6]
    assert (strict.stats.accepted, right.stats.accepted) == (0, 2)
    assert strict.stats.compile_seconds == right.stats.compile_seconds == 0
    assert tiny.tokens(decoder, [[0]], 2) == [[2, 3]]  # the first keeps its own weights

    (once,) = decoder.using(verifier=Forgives(1.5, times=1)).generate([[0]], 4)
    assert once.tokens == [2, 3, 4, 5] and once.stats.compile_seconds > 0


def test_parts_are_named_on_the_command_line(capsys):
    names = {"target": "Counts", "draft": "Adds", "gamma": "Grows"}
    options = [f"--{key}={__name__}:{name}" for key, name in names.items()]
    options += ["--verifier", "specjax:CoupledVerifier", "--mesh", "model=1"]
    assert main(["generate", "Hi", *options]) == 2
    assert f"'{__name__}:Counts' has no tokenizer" in capsys.readouterr().err
    loop = load(f"{__file__}:Counts", f"{__file__}:Adds", f"{__file__}:Grows")._runner.loop
    assert [type(x).__name__ for x in (loop.target, loop.drafter, loop.policy)] == list(names.values())


def test_a_target_of_ones_own_ends_at_its_end_tokens_and_its_context_and_gets_no_trees():
    target = Counts()
    target.end_tokens = (5,)
    decoder = load(target, specjax.ModelDrafter(Counts()), batch_size=1)
    assert tiny.tokens(decoder, [[0, 1]], 99) == [[2, 3, 4, 5]]
    (result,) = decoder.generate([[0, 1]], 99, eos_token_ids=[])
    assert result.tokens == [i % 8 for i in range(2, 64)] and result.stats.accepted == result.stats.proposed
    assert not decoder.using(gamma="auto").policy.branches


class Sums(Counts):
    """Recurrent: what it says follows from the sum of the text."""

    def init_cache(self, rows, capacity):
        return jnp.zeros(rows, int)

    def forward(self, params, cache, span, taps):
        return params[(cache[:, None] + span.tokens.cumsum(1)) % 8], None, cache

    def commit(self, cache, span, path, count):
        return cache + (span.tokens * replace(span, count=count).live).sum(1)

    def reset(self, cache):
        return cache * 0


@pytest.mark.exhaustive
def test_a_recurrent_target_commits_what_stood_and_is_reset():
    texts = [[1, 2, 3, 7, 1], [4], [5, 5]]
    results = load(Sums(), "lookup", 3, batch_size=2).generate(texts, 12)
    for text, result in zip(texts, results, strict=True):
        for token in result.tokens:
            assert token == (sum(text) + 1) % 8
            text.append(token)
    assert sum(x.stats.accepted for x in results) > 0
    assert any(x.stats.accepted < x.stats.proposed for x in results)


class Echo(specjax.Drafter):
    """Reports the token that the target's own top layers make of the last features."""

    taps = (-1,)

    def init(self, rows, capacity):
        return jnp.zeros((rows, capacity, tiny.Checkpoint(tiny.LLAMA).config.hidden))

    def read_features(self, params, state, span, features):
        return span.write(state, features)

    def propose(self, params, state, context, width):
        last = jnp.take_along_axis(state, context.length[:, None, None] - 2, 1)
        flat, nodes = (context.unembed(context.final_norm(x)) for x in (last[:, 0], last))
        metrics = {"flat": flat.argmax(-1), "nodes": nodes[:, 0].argmax(-1), "sum": last.sum((1, 2))}
        return specjax.Draft(context.last(width), metrics=metrics), state


def test_a_drafter_borrows_the_targets_top_layers_and_features_are_what_it_reads():
    plain, (prompt,) = tiny.decoder(), tiny.random_prompts(70)
    decoder = plain.using(draft=Echo(), gamma=1)
    ours, theirs = (jax.tree.leaves(each.params.target) for each in (decoder, plain))
    assert all(a is b for a, b in zip(ours, theirs, strict=True))

    (records,), (answer,) = rounds(decoder, [prompt], 6), tiny.tokens(plain, [prompt], 6)
    (features,) = decoder.features([prompt + answer], taps=(0, -1))
    first, last = np.split(features, 2, 1)
    embedding = tiny.load_file(tiny.LLAMA / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(first, embedding[prompt + answer])
    for record, done in zip(records[1:], np.cumsum([record.tokens for record in records]), strict=False):
        assert record.metrics["flat"] == record.metrics["nodes"] == answer[done - 1]
        assert record.metrics["sum"] == pytest.approx(last[len(prompt) + done - 2].sum(), abs=1e-3)

    loop, layout = decoder._runner.loop, decoder._runner.layout(1, 160)
    traced = jax.make_jaxpr(lambda params, state: loop.round(params, state, 1))(loop.initial_params(), layout)
    assert len(records) > 2 and not any(x is weight for x in traced.consts for weight in ours)


class FirstOnly(specjax.WrappedDrafter):
    def propose(self, params, state, context, width):
        draft, state = super().propose(params, state, context, width)
        return replace(draft, valid=draft.valid & (jnp.arange(width) == 0)), state


def test_a_built_in_drafter_is_wrapped_by_name_or_as_loaded():
    decoder = tiny.decoder().using(draft=FirstOnly(tiny.LLAMA))
    (result,) = decoder.generate([[1, 2, 3]], 10)
    assert (result.stats.rounds, result.stats.proposed, result.stats.accepted) == (5, 5, 5)
    inner = decoder.drafter.inner
    assert (
        isinstance(inner, specjax.ModelDrafter) and decoder.using(gamma=2).drafter.inner.model is inner.model
    )

    # Another checkpoint of the same shapes, or the loaded drafter itself, runs the same programs.
    for draft, is_right in ((FirstOnly(f"random:{tiny.LLAMA}"), False), (FirstOnly(inner), True)):
        (other,) = decoder.using(draft=draft).generate([[1, 2, 3]], 10)
        assert other.tokens == result.tokens and other.stats.compile_seconds == 0
        assert (other.stats.accepted == other.stats.proposed) == is_right


def changed(part, **members):
    return type(type(part).__name__, (type(part),), members | {"__init__": lambda self: None} | vars(part))()


def drafts(make):
    return changed(Adds(), propose=lambda self, params, state, context, width: (make(context, width), state))


def judges(verdict):
    return changed(specjax.TokenVerifier(), verify=lambda self, draft, logp, keys: verdict)


ONE = np.zeros(1, np.int32)
FAULTS = {
    "the tap 99 is out of range": {"target": tiny.LLAMA, "draft": changed(Adds(), taps=(99,))},
    "give taps from 0 to 2, or from -3 to -1": {"target": tiny.LLAMA, "draft": changed(Adds(), taps=(-4,))},
    "taps is 2; give a tuple": {"draft": changed(Adds(), taps=2)},
    "has no layers to tap": {"draft": changed(Adds(), taps=(0,))},
    "gave no features": {"target": changed(Counts(), layers=1), "draft": changed(Adds(), taps=(0,))},
    r"drafter's state has an array of shape \(3,\)": {"draft": changed(Adds(), init=lambda *_: jnp.ones(3))},
    r"drafter's state is None at first and int32\[1\]": {"draft": changed(Adds(), observe=lambda *_: ONE)},
    "drafter's params hold a str": {"draft": changed(specjax.LookupDrafter(), params={"a": "b"})},
    r"test_parts.py, line \d+\) failed with TypeError": {"draft": drafts(lambda c, w: c.last(2) + c.last(3))},
    r"metric 'a' has shape \(1, 2\)": {
        "draft": drafts(lambda c, w: specjax.Draft(c.last(w), metrics={"a": c.last(w)}))
    },
    "this target takes chains": {
        "draft": drafts(lambda c, w: specjax.Draft(c.last(w), parents=c.last(w))),
        "verifier": "coupled",
    },
    "two parts report the metric 'first'": {
        "verifier": judges(specjax.Verdict(ONE, ONE, None, {"first": 1}))
    },
    r"verdict's token has shape \(1, 1\)": {"verifier": judges(specjax.Verdict(ONE, ONE[None]))},
    "`verify` gave a tuple; make it return a Verdict": {"verifier": judges((ONE, ONE))},
    "define `verify` or `verify_in_context`": {"verifier": specjax.Verifier()},
    "verifier Forgives would never be called": {"draft": None, "verifier": Forgives(1)},
    "Forgives would never be called": {"gamma": 0, "verifier": Forgives(1)},
    "policy Grows would never be called": {"draft": None, "gamma": Grows()},
    r"policy's choice has shape \(2,\)": {"gamma": changed(Grows(), choose=lambda *_: jnp.ones(2))},
    r"round_widths are \(4, 2\)": {"gamma": changed(Grows(), round_widths=lambda *_: (4, 2))},
    "`learn` changes the shapes": {"gamma": changed(Grows(), learn=lambda *_: jnp.ones(2))},
    "max_gamma is 0": {"gamma": changed(Grows(), max_gamma=0)},
    "widths is 9": {"gamma": changed(Grows(), widths=(9,))},
    r"give an instance, Grows\(\)": {"gamma": Grows},
    "name a specjax.Policy": {"gamma": f"{__name__}:Adds"},
    "vocabulary is None": {"target": specjax.Model()},
    "an end token is 8": {"target": changed(Counts(), end_tokens=[8])},
    r"logits has shape \(1, 1, 8\), not \(1, 1, 9\)": {"target": changed(Counts(), vocabulary=9), "gamma": 0},
    "mend `logits`": {"target": changed(Counts(), logits=lambda self, params, tokens: params)},
    "params or taps of its own": {"draft": changed(FirstOnly("lookup"), params=ONE)},
    "your own cannot be quantised": {"target_weights": "int8"},
    "your own cannot draft for itself": {"draft": "self"},
    "your own cannot take an EAGLE-3 head": {"draft": tiny.REFERENCE / "head-plain"},
}


@pytest.mark.parametrize("pattern", FAULTS)
def test_a_faulty_part_is_refused_at_load(pattern):
    refused(pattern, load, **{"draft": Adds()} | FAULTS[pattern])


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"format": "specjax-student"}, r"give YourStudent\(\).load"),
        ({"speculators_model_type": "other"}, "'other' is not supported; use .*a block draft or"),
    ],
)
def test_a_draft_of_no_registered_kind(tmp_path, config, pattern):
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(pattern, load, draft=tmp_path)


class Says(specjax.Verifier):
    """With three arguments, it can only close over its weights."""

    def __init__(self, token):
        self.params = np.array([token])

    def verify(self, draft, logp, keys):
        return specjax.Verdict(jnp.zeros(len(logp), jnp.int32), jnp.tile(self.params, len(logp)))


def test_weights_that_a_part_closes_over_are_not_left_behind():
    first = load(draft=Adds(), gamma=1, verifier=Says(3))
    answers = [tiny.tokens(each, [[1]], 2) for each in (first, first.using(verifier=Says(2)))]
    assert answers == [[[3, 3]], [[2, 2]]]


class Bans(specjax.Processor):
    def __init__(self, token, how):
        mask = np.where(np.arange(8) == token, -np.inf, 0).astype("f")
        self.change = {
            "jit": jax.jit(lambda x: x + mask),
            "loop": lambda x: jax.lax.fori_loop(0, 1, jax.jit(lambda _, y: y + mask), x),
            "callback": lambda x: jax.pure_callback(lambda y: y + mask, x, x, vmap_method="expand_dims"),
        }[how]

    def process(self, params, state, logits):
        return self.change(logits)


@pytest.mark.parametrize(
    "how", ["jit", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("loop", "callback"))]
)
def test_nor_is_what_it_closes_over_further_inside(how):
    decoder = load()
    assert [tiny.tokens(decoder.using(processors=[Bans(x, how)]), [[1]], 2) for x in (2, 3)] == [
        [[3, 4]],
        [[2, 4]],
    ]


def test_sampling_params_stand_for_the_options():
    decoder, (short, long) = load(), map(specjax.SamplingParams, (1, 3))
    assert tiny.tokens(decoder, [[0], [4]], [short, long]) == [[1], [5, 6, 7]]
    assert tiny.tokens(decoder, [[0], [4]], long, eos_token_ids=2) == [[1, 2], [5, 6, 7]]
    refused("differ in n,", decoder.generate, [[0], [4]], [short, replace(short, n=2)])
    refused("seed is None", decoder.generate, [[0]], seed=[None])


def test_what_using_and_features_refuse_and_allow():
    decoder = load(draft=Adds(), gamma=Grows(), verifier=Forgives(1))
    refused("give dtype to specjax.load", decoder.using, dtype="float32")
    refused("did you mean 'gamma'", decoder.using, gama=1)
    refused("never be called", decoder.using, draft=None, verifier=Forgives(1))
    refused("the tap 3 is out of range", tiny.decoder().features, [[1]], taps=(3,))
    refused("taps is empty", tiny.decoder().features, [[1]], taps=())
    for plain in (decoder.using(draft=None), decoder.using(gamma=0), load(verifier="token")):
        assert plain.generate([[1]], 2)[0].stats.plain_rounds == 2 and plain.tokenizer is None
