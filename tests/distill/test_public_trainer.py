"""`specjax.distill.Trainer`, beside a decoder whose target changes."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import SpecjaxError
from specjax.distill import Trainer, live
from specjax.utils.user_code import import_object
from tests import tiny
from tests.distill.test_block_students import RECORDED
from tests.distill.test_own_parts import IN_MEMORY, STUDENT
from tests.distilling import PLAIN_HEAD

PROMPTS = [[97 + i, 100, 110 - i] for i in range(8)]
TEXTS = tiny.random_prompts(30, 9, 20, 12)
SMALL = {"length": 64, "dtype": "float32"}
exhaustive = pytest.mark.exhaustive


@contextlib.contextmanager
def nothing_compiles(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert not [record.message for record in caplog.records if record.message.startswith("Compiling")]


def rollouts(decoder, seed, temperature=0.0):
    """The texts, and their tokens a round."""
    results = decoder.generate(PROMPTS, max_new_tokens=40, temperature=temperature, seed=seed)
    rate = sum(len(each.tokens) for each in results) / sum(each.stats.rounds for each in results)
    return [prompt + each.tokens for prompt, each in zip(PROMPTS, results, strict=True)], rate


def trained(trainer, decoder, texts, steps):
    for _ in range(steps):
        decoder, metrics = trainer.step(decoder, texts, 3)
    return decoder, metrics


def with_other_output(decoder):
    output = np.asarray(decoder.weights["lm_head.weight"])
    return decoder.using(weights={"lm_head.weight": np.roll(output, 1, 0)})


@pytest.fixture(scope="module")
def medusa(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("own")).joinpath("medusa.py").write_text(STUDENT)
    return import_object("medusa.py:Medusa", folder)


def test_acceptance_rises_and_follows_a_target_that_changes_with_nothing_compiled(caplog, tmp_path):
    first = tiny.decoder("toy:target", "toy:draft", verifier="coupled")
    trainer = Trainer(first, optax.adam(3e-3), embeddings=True, **SMALL)
    texts, start = rollouts(first, 0)
    decoder = with_other_output(trainer.step(first, texts, 3)[0])
    with nothing_compiles(caplog):
        decoder, _ = trained(trainer, first, texts, 25)
        assert rollouts(decoder, 0)[0] == texts and rollouts(decoder, 0)[1] > 1.2 * start
        decoder = with_other_output(decoder)
        texts, stale = rollouts(decoder, 0)
        decoder, _ = trained(trainer, decoder, texts, 30)
        assert rollouts(decoder, 0)[0] == texts and rollouts(decoder, 0)[1] > 1.5 * stale
        assert rollouts(first, 0)[1] == start
        odd = tiny.random_prompts(2, 300, 1, 65, 66)
        assert trainer.step(decoder, odd)[1]["positions"] == sum(len(text) - 1 for text in odd)

    decoder, _ = trainer.step(decoder, texts)
    for _ in range(2):
        trainer.save(tmp_path / "draft")
    assert rollouts(decoder.using(draft=tmp_path / "draft"), 0) == rollouts(decoder, 0)
    with pytest.raises(SpecjaxError, match="exists already"):
        trainer.save(tmp_path)


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 60)), min_size=1, max_size=4), st.integers(8, 40)
)
def test_every_token_of_an_answer_counts_once(sizes, length):
    decoder = tiny.decoder("toy:target", "toy:draft", verifier="coupled")
    texts, prompts = [list(range(a + b + 1)) for a, b in sizes], [a for a, _ in sizes]
    examples = live.LiveTeacher(decoder, live.student_of(decoder, {})).examples(texts, prompts, length)
    counted = [token for each in examples for token in each.tokens[each.prompt_length :]]
    assert counted == [token for text, a in zip(texts, prompts, strict=True) for token in text[max(a, 1) :]]
    assert all(each.size <= length for each in examples)
    assert all(each.prompt_length >= min(each.tokens[each.prompt_length], length // 2) for each in examples)


@exhaustive
def test_a_step_is_that_of_a_run_and_a_new_trainer_goes_on_from_the_trained_weights():
    from specjax.distill.batches import Example
    from tests.distilling import Parts

    parts = Parts({"target": tiny.LLAMA, "student": PLAIN_HEAD, "train.rows": 4}, optimiser=optax.sgd(0.1))
    expected = [parts.step([[Example(text, 3)] for text in TEXTS]).named() for _ in range(2)]
    first = decoder = tiny.decoder(tiny.LLAMA, PLAIN_HEAD)
    for wanted in expected:
        decoder, metrics = Trainer(decoder, optax.sgd(0.1), rows=1, **SMALL).step(decoder, TEXTS, 3)
        assert metrics == pytest.approx(wanted, rel=1e-3)
        assert decoder._runner.programs.keys == first._runner.programs.keys


@exhaustive
def test_under_auto_the_format_and_what_the_controller_has_learnt_are_kept(caplog):
    decoder = specjax.load("toy:target", "toy:draft", draft_weights="int8", mesh={})
    trainer, (texts, _) = Trainer(decoder, optax.adam(1e-3), length=64), rollouts(decoder, 0, 1.0)
    before = decoder
    decoder, _ = trainer.step(decoder, texts)
    assert decoder.drafter.model.weight_format.bits == 8 and before._runner.learnt
    assert jax.tree.all(jax.tree.map(np.array_equal, decoder._runner.learnt, before._runner.learnt))
    assert not jax.tree.all(jax.tree.map(np.array_equal, decoder.params.drafter, before.params.drafter))
    with nothing_compiles(caplog):
        assert rollouts(trainer.step(decoder, texts[:3])[0], 0, 1.0)[0] == texts


@exhaustive
@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({"student": "eagle3", "head": {"vocabulary": 40}}, {"data": 2, "model": 2}),
        ({"student": "dflash", "block": {"layers": 1, "size": 4}, "loss": "dpace"}, {}),
    ],
)
def test_a_new_draft_learns_beside_a_decoder_that_had_none(options, mesh, caplog):
    decoder = specjax.load("toy:target", gamma=3, dtype="float32", mesh=mesh)
    trainer, (texts, _) = Trainer(decoder, optax.adam(1e-2), **SMALL, **options), rollouts(decoder, 0)
    decoder, _ = trained(trainer, decoder, texts, 2)
    start = rollouts(decoder, 0)[1]
    with nothing_compiles(caplog):
        decoder, metrics = trained(trainer, decoder, texts, 30)
        assert rollouts(decoder, 0)[0] == texts and rollouts(decoder, 0)[1] > 1.3 * start
    assert metrics["agreement_3"] > 0.3


@exhaustive
def test_a_prediction_head_trains_with_the_output_layer_that_the_target_has_now(tmp_path):
    first = specjax.load(
        tiny.REFERENCE / "qwen3_5", tiny.REFERENCE / "mtp-dense", gamma=2, dtype="float32", mesh={}
    )
    trainer = Trainer(first, optax.adam(3e-3), **SMALL)
    decoder, _ = trainer.step(first, TEXTS)
    name = next(name for name in decoder.weights if "lm_head" in name or "embed_tokens" in name)
    changed = {x: np.roll(decoder.weights[x], 1, 0) for x in (name, "lm_head.weight") if x in decoder.weights}
    decoder, start = trainer.step(decoder.using(weights=changed), TEXTS)
    decoder, end = trained(trainer, decoder, TEXTS, 10)
    assert end["loss"] < 0.8 * start["loss"] and decoder._runner.programs.keys == first._runner.programs.keys
    # A trainer that has never seen the old output layer finds the same loss.
    fresh = Trainer(decoder, optax.sgd(0), **SMALL).step(decoder, TEXTS)[1]
    assert fresh["loss"] == pytest.approx(trainer.step(decoder, TEXTS)[1]["loss"], rel=1e-4)


@exhaustive
@pytest.mark.parametrize("name", [name for name in RECORDED if "2" not in name])
def test_a_published_block_draft_keeps_its_programs(name):
    first = tiny.decoder(tiny.LLAMA, RECORDED[name], gamma=2)
    student = live.student_of(first, {})
    read = student.initial(live.LiveTeacher(first, student))
    weights = {name: np.asarray(read(name), x.dtype) for name, x in student.layout.items()}
    decoder = live.drafting_with(first, student.draft(weights))
    assert decoder._runner.programs.keys == first._runner.programs.keys
    assert jax.tree.all(jax.tree.map(np.array_equal, decoder.params.drafter, first.params.drafter))


@exhaustive
def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(IN_MEMORY, found := {})
    assert found["metrics"]["positions"] == sum(len(each.tokens) for each in found["results"])
    assert (tmp_path / "runs/in-memory-draft/model.safetensors").exists()


class Chain(specjax.Model):
    """Each token depends on the one before alone."""

    vocabulary, context, layers = 128, 256, 1

    def __init__(self, seed):
        keys = jax.random.split(jax.random.key(seed))
        self.params = {name: jax.random.normal(key, (128, 32)) for name, key in zip("io", keys, strict=True)}

    def forward(self, params, cache, span, taps=()):
        hidden = params["i"][span.tokens]
        return hidden, jnp.tile(hidden, len(taps)) if taps else None, cache

    def unembed(self, params, hidden, live):
        return hidden @ params["o"].T


@exhaustive
def test_a_student_of_ones_own_follows_a_target_of_ones_own(medusa, caplog):
    model = Chain(0)
    decoder = specjax.load(model, gamma=2, mesh={})
    trainer = Trainer(decoder, optax.adam(3e-2), student=medusa(2), **SMALL)
    decoder, _ = trained(trainer, decoder, TEXTS, 2)
    others = Chain(1).params
    rollouts(decoder, 0)
    for params in model.params, others:
        model.params = params
        with nothing_compiles(caplog):
            texts, start = rollouts(decoder, 0)
            decoder, _ = trained(trainer, decoder, texts, 25)
            assert rollouts(decoder, 0)[1] > 1.5 * start
    resumed = Trainer(decoder, optax.sgd(0), **SMALL).step(decoder, texts)[1]
    assert resumed == pytest.approx(trainer.step(decoder, texts)[1], rel=1e-4)


@exhaustive
def test_a_wrapped_draft_model_learns_from_a_target_that_gives_logits_alone():
    class Table(specjax.Model):
        vocabulary, context, params = 257, 64, jnp.eye(257) * 9

        def logits(self, params, tokens):
            return params[tokens]

    class Mine(specjax.WrappedDrafter):
        pass

    first = specjax.load(Table(), Mine("toy:draft"), gamma=2, dtype="float32", mesh={})
    trainer = Trainer(first, optax.adam(1e-2), embeddings=True, **SMALL)
    start = trainer.step(first, TEXTS, 3)[1]
    decoder, end = trained(trainer, first, TEXTS, 20)
    assert start["agreement"] < 0.2 and end["agreement"] > 0.8 and isinstance(decoder.drafter, Mine)
    assert not jax.tree.all(jax.tree.map(np.array_equal, decoder.params.drafter, first.params.drafter))


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        (tiny.LLAMA, {"draft_vocabulary": 64}),
        pytest.param(specjax.WrappedDrafter(tiny.LLAMA), {}, marks=exhaustive),
        pytest.param(PLAIN_HEAD, {}, marks=exhaustive),
        pytest.param(RECORDED["dspark"], {}, marks=exhaustive),
    ],
)
def test_training_starts_from_params_that_were_assigned_by_hand(draft, options):
    decoder = specjax.load(tiny.LLAMA, draft, gamma=2, dtype="float32", mesh={}, **options)

    def start():
        student = live.student_of(decoder, {})
        read = student.initial(live.LiveTeacher(decoder, student))
        return {name: np.array(read(name)) for name in student.layout}

    stored, params = start(), decoder.drafter.params
    decoder.drafter.params = params | {"norm.weight": 2 * params["norm.weight"]}
    np.testing.assert_equal(start(), stored | {"norm.weight": 2 * stored["norm.weight"]})


def test_mistakes_are_named_and_lose_nothing():
    decoder, adam = tiny.decoder("toy:target", "toy:draft", verifier="coupled"), optax.adam(1e-3)
    for arguments, options, message in [
        ((decoder.using(draft="lookup"), adam), {}, "LookupDrafter, which cannot be trained"),
        ((decoder, "adamw"), {}, "give one of optax"),
        ((decoder, optax.lbfgs()), {}, "needs no more than the gradient"),
        ((decoder, adam), {"epochs": 2}, "an option of Trainer"),
        ((specjax.load(Chain(0), mesh={}), adam), {"student": "eagle3"}, "a target of your own cannot"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            Trainer(*arguments, **options)
    trainer = Trainer(decoder, adam)
    for arguments, message in [
        ((decoder, []), "give a list of texts"),
        ((decoder, [[1, 2], "ab"]), "text 2: it is 'ab'"),
        ((decoder, [[1, 999]]), "999 is not a token id"),
        ((decoder, [[1] * 9000]), "exceed the context"),
        ((decoder, [[1, 2]], [1, 1]), "2 prompt_lengths for 1 texts"),
        ((decoder, [[1, 2]], 3), "its prompt length"),
        ((decoder, [[1, 2]], 2), "no text has a token after its prompt"),
        ((tiny.decoder(), [[1, 2]]), "another target"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            trainer.step(*arguments)
    with pytest.raises(SpecjaxError, match="take a step first"):
        trainer.save("unused")


@exhaustive
def test_a_step_that_is_not_finite_is_not_taken():
    decoder = tiny.decoder("toy:target", "toy:draft", verifier="coupled")
    trainer = Trainer(decoder, optax.sgd(0), **SMALL)
    _, before = trainer.step(decoder, TEXTS)
    huge = {"lm_head.weight": np.full_like(decoder.weights["lm_head.weight"], 3e38)}
    with pytest.raises(SpecjaxError, match="the step was not taken"):
        trainer.step(decoder.using(weights=huge), TEXTS)
    assert trainer.step(decoder, TEXTS)[1] == before


def test_old_targets_are_let_go_without_the_garbage_collector():
    decoder = specjax.load("toy:target", "toy:draft", gamma=2, dtype="float32", mesh={})
    trainer, weights, held = Trainer(decoder, optax.adam(1e-3), length=16, rows=1), decoder.weights, []
    gc.disable()
    try:
        for _ in range(5):
            decoder, _ = trainer.step(decoder.using(weights=weights), [[1, 2, 3, 4, 5]])
            held.append(sum(x.nbytes for x in jax.live_arrays()))
    finally:
        gc.enable()
    assert held[-1] <= held[1]
