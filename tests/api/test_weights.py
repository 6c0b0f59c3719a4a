"""A target's weights out, in, and differentiated."""

import contextlib
import gc
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import specjax
from specjax.kernels.cpu import stored_panels
from specjax.models import likelihood
from specjax.models.checkpoints.weights import mapped_tensors
from tests import tiny

PROMPT = [3, 1, 4, 1, 5]
TEXTS = np.array(tiny.random_prompts(12, 12))
QUERY, EMBEDDING = "model.layers.1.self_attn.q_proj.weight", "model.embed_tokens.weight"
slow = pytest.mark.exhaustive


def plain(folder=tiny.LLAMA, **options):
    return tiny.decoder(folder, **options)


def moved(weights, size=0.05):
    random = np.random.default_rng(0)
    return {name: np.float32(x) + random.normal(0, size, x.shape).astype("f") for name, x in weights.items()}


def saved(source, weights, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "model.safetensors"
    save_file(
        {name: np.array(x, np.float32, order="C") for name, x in (mapped_tensors(path) | weights).items()},
        path,
    )
    return folder


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_token_logprobs_are_the_samplers_after_a_step_of_training():
    decoder, optimiser = plain(), optax.sgd(0.05)
    weights = decoder.weights
    loss = jax.jit(jax.value_and_grad(lambda weights: -decoder.token_logprobs(weights, TEXTS).mean()))
    before, gradients = loss(weights)
    weights = optax.apply_updates(weights, optimiser.update(gradients, optimiser.init(weights))[0])
    assert loss(weights)[0] < before and all(np.any(x) for x in gradients.values())
    (result,) = decoder.using(weights=weights).generate([PROMPT], 7, temperature=1.0, logprobs=0, seed=0)
    found = decoder.token_logprobs(weights, [PROMPT + result.tokens])[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(found, result.logprobs, atol=1e-4)


def test_a_replacement_compiles_nothing_and_the_old_decoder_stays():
    decoder = plain()
    before, new = tiny.tokens(decoder, [PROMPT], 8), jax.device_put(moved(decoder.weights, 0.3))
    with compilations() as seen:
        after = tiny.tokens(decoder.using(weights=new), [PROMPT], 8)
        assert tiny.tokens(decoder, [PROMPT], 8) == before != after
    assert not seen
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1)
    assert seen


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("llama", "gpt2", "qwen3_5_moe_text")],
        ("llama", {"model": 8}),
        *[
            pytest.param(x, {}, marks=slow)
            for x in (*tiny.FAMILIES[2:5], *tiny.LATER_FAMILIES[1:])
            if not x.endswith(("fp8", "mxfp4"))
        ],
        *[
            pytest.param(x, {"model": 3, "data": 2}, marks=slow)
            for x in ("gpt2", "qwen3_5", "gemma4", "gpt_oss")
        ],
        *[pytest.param("llama", {"kernels": x}, marks=slow) for x in ("xla", "gpu", "tpu")],
    ],
)
def test_weights_come_out_as_stored_and_go_in_as_if_loaded(family, options, tmp_path):
    decoder, stored = (
        plain(tiny.REFERENCE / family, **options),
        mapped_tensors(tiny.REFERENCE / family / "model.safetensors"),
    )
    weights = decoder.weights
    for name, x in weights.items():
        assert isinstance(x, jax.Array) and x.shape == stored[name].shape
        np.testing.assert_allclose(x, np.float32(stored[name]), atol=1e-6)
    for index, new in enumerate([moved(weights), dict(list(moved(weights).items())[1::3])]):
        loaded = plain(saved(tiny.REFERENCE / family, new, tmp_path / str(index)), **options)
        for given in new, jax.device_put(new):
            assert_same(decoder.using(weights=given).params, loaded.params)


@pytest.mark.parametrize(
    "options",
    [
        {"target_weights": "int4", "dtype": "bfloat16"},
        {"target_weights": "int8"},
        pytest.param({"target_weights": "int4", "model": 2}, marks=slow),
        pytest.param({"target_weights": "int8", "kernels": "xla"}, marks=slow),
    ],
)
def test_a_quantised_target_gives_what_it_holds_and_quantises_what_it_gets(options, tmp_path):
    decoder, stored = plain(**options), plain().weights
    error = np.abs(np.float32(decoder.weights[QUERY]) - stored[QUERY]).max() / np.abs(stored[QUERY]).max()
    assert 0 < error < {"int4": 0.14, "int8": 0.01}[options["target_weights"]]
    for names in [], ["model.norm.weight"]:
        assert_same(decoder.using(weights={x: decoder.weights[x] for x in names}).params, decoder.params)
    new = moved({name: stored[name] for name in (QUERY, EMBEDDING)})
    assert_same(decoder.using(weights=new).params, plain(saved(tiny.LLAMA, new, tmp_path), **options).params)


@slow
@pytest.mark.parametrize("family", ["qwen3_moe-fp8", "gpt_oss-mxfp4"])
def test_weights_that_were_stored_as_codes_come_out_widened(family):
    decoder = plain(tiny.REFERENCE / family)
    assert not any(name.endswith(("_blocks", "_scales", "_scale_inv")) for name in decoder.weights)
    assert_same(decoder.using(weights=decoder.weights).weights, decoder.weights)


@pytest.mark.parametrize("options", [{}, {"model": 2}])
def test_any_float_type_goes_in_and_nothing_is_shared_with_the_caller(options):
    decoder = plain(**options)
    for dtype in jnp.bfloat16, np.float16, np.float32, np.float64:
        for make in np.full, lambda *arguments: jax.device_put(np.full(*arguments)):
            given = {name: make(x.shape, 0.5, dtype) for name, x in decoder.weights.items()}
            other = decoder.using(weights=given)
            for x in [*given.values(), *other.weights.values()]:
                x.fill(0) if isinstance(x, np.ndarray) else x.delete()
            assert all((np.asarray(x) == 0.5).all() for x in other.weights.values())


@slow
def test_on_a_mesh_weights_stay_on_the_devices_and_compile_only_once():
    decoder = plain(model=8, dtype="bfloat16")
    first, second = (jax.device_put(moved(decoder.weights, size)) for size in (0.1, 0.2))
    tiny.tokens(decoder.using(weights=first), [PROMPT], 4)
    with compilations() as seen:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr("specjax.models.placement.Placement.read")
            other = decoder.using(weights=second)
        tiny.tokens(other, [PROMPT], 4)
    assert not seen


def with_native_head(folder):
    head = mapped_tensors(tiny.REFERENCE / "mtp-dense" / "native" / "model.safetensors")
    return saved(tiny.REFERENCE / "qwen3_5", head, folder), "mtp"


def with_borrowing_head(folder):
    shutil.copytree(tiny.REFERENCE / "head-plain", folder)
    return tiny.LLAMA, tiny.change_weights(folder, lambda weights: weights.pop("embed_tokens.weight"))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda folder: (tiny.LLAMA, "self"), {"draft_vocabulary": 40}),
        (with_borrowing_head, {}),
        (with_native_head, {}),
        pytest.param(with_native_head, {"draft_weights": "int8", "draft_vocabulary": 40}, marks=slow),
        pytest.param(with_native_head, {"model": 2}, marks=slow),
        pytest.param(lambda folder: (tiny.LLAMA, "self"), {"model": 2}, marks=slow),
        pytest.param(lambda folder: (tiny.LLAMA, "self"), {"draft_weights": "full"}, marks=slow),
    ],
)
def test_drafts_that_borrow_follow_now_or_later(make, options, tmp_path):
    target, draft = make(tmp_path / "made")
    decoder = plain(target, draft=draft, **options)
    before, new = jax.tree.map(np.array, decoder.params), moved(decoder.weights)
    expected = plain(saved(target, new, tmp_path / "new"), draft=draft, **options).params
    for other in (
        decoder.using(weights=new),
        decoder.using(draft=None).using(weights=new).using(draft=draft),
        decoder.using(draft="lookup").using(weights=new, draft=draft, gamma=2),
        decoder.using(draft=specjax.WrappedDrafter(decoder.drafter)).using(weights=new),
        decoder.using(weights=moved(new)).using(draft=specjax.WrappedDrafter(draft)).using(weights=new),
    ):
        assert_same(other.params, expected)
    assert_same(decoder.params, before)


def test_a_copy_of_another_target_does_not_follow():
    decoder = plain().using(draft=plain(tiny.QWEN, draft="self").drafter)
    assert_same(decoder.using(weights=moved(decoder.weights)).params.drafter, decoder.params.drafter)


@slow
def test_the_controller_keeps_its_history_and_prefixes_are_dropped():
    decoder = specjax.load("toy:target", "toy:draft", dtype="float32", mesh={})
    prompt = tiny.random_prompts(300)
    results = [decoder.generate(prompt, 12)[0] for _ in range(2)]
    learnt = decoder._runner.learnt
    assert results[1].stats.cached_tokens and learnt
    other = decoder.using(weights=moved(decoder.weights))
    with compilations() as seen:
        for each in other, other.using(draft="toy:draft"):
            assert_same(each._runner.learnt, learnt)
        assert not other.generate(prompt, 12)[0].stats.cached_tokens
    assert not seen and not decoder.using(draft="lookup")._runner.learnt


def test_a_decoder_under_auto_keeps_its_prefixes():
    decoder = plain(draft="lookup", gamma="auto")
    assert decoder._runner.prefixes is decoder._runner.prefixes


@tiny.on_cpu_only
def test_replaced_weights_are_never_kept_on_disk(monkeypatch):
    decoder, identities, make = plain(draft="self"), [], stored_panels.Block.__init__
    monkeypatch.setattr(stored_panels.Block, "__init__", lambda *x: identities.append(x[2]) or make(*x))
    decoder.using(weights=moved(decoder.weights))
    assert identities == [None, None]


@slow
def test_a_hundred_replacements_leak_nothing():
    def held():
        gc.collect()
        return np.array([tracemalloc.get_traced_memory()[0], sum(x.nbytes for x in jax.live_arrays())])

    decoder = plain()
    weights, marks = decoder.weights, []
    tiny.tokens(decoder, [PROMPT], 2)
    try:
        for step in range(100):
            decoder = decoder.using(weights=weights)
            tiny.tokens(decoder, [PROMPT], 2)
            if step == 69:  # it slows all down
                tracemalloc.start()
            marks += [held()] if step in (1, 79, 99) else []
    finally:
        tracemalloc.stop()
    assert marks[2][1] <= marks[0][1]
    assert marks[2][0] - marks[1][0] < 2 * sum(x.nbytes for x in weights.values())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"layers.1.self_attn.q_proj.weight": np.zeros(1)}, f"no weight .*{QUERY}"),
        ({"lm_head.weight": np.zeros(1)}, "its embedding is its output layer"),
        ({QUERY: np.zeros((2, 3))}, r"has shape \(2, 3\)"),
        ({QUERY: [1.0]}, "is a list"),
        ({"model.norm.weight": np.zeros(tiny.Checkpoint(tiny.LLAMA).config.hidden, int)}, "is int64"),
        ([], "give a flat dict"),
    ],
)
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        plain().using(weights=weights)
    with pytest.raises(specjax.SpecjaxError, match=message):
        plain().token_logprobs(weights, TEXTS)


def test_wrong_calls_are_refused():
    decoder, weights = plain(), plain().weights
    for arguments, message in [
        (({}, TEXTS), "is missing"),
        ((weights, TEXTS[0]), "give ids of shape"),
        ((weights, [[1, 2], [3]]), "pad the rows"),
        ((weights, TEXTS + 999), "give ids below"),
        ((weights, np.zeros((1, 10**6), int)), "beyond the context"),
        ((weights, TEXTS, 0), "above 0"),
    ]:
        with pytest.raises(specjax.SpecjaxError, match=message):
            decoder.token_logprobs(*arguments)
    with pytest.raises(specjax.SpecjaxError, match="outside jit"):
        jax.jit(lambda weights: decoder.using(weights=weights).params)(weights)


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(x, {}) for x in ("gpt2", "mistral", "gemma3", *tiny.LATER_FAMILIES[:4])],
        ("qwen3", {"model": 3, "data": 2}),
        *[("qwen3", {"kernels": x}) for x in ("xla", "gpu", "tpu")],
    ],
)
def test_token_logprobs_and_their_gradient_in_chunks(family, options, monkeypatch):
    monkeypatch.setattr(likelihood, "CHUNK_LOGITS", 100)
    monkeypatch.setattr(likelihood, "NARROWEST_CHUNK", 8)
    decoder, texts = plain(tiny.REFERENCE / family, **options), TEXTS[:, :11]
    weights = decoder.weights
    found, back = jax.jit(lambda x: jax.vjp(lambda x: decoder.token_logprobs(x, texts), x))(weights)
    np.testing.assert_allclose(found, decoder.score(texts[:, :1].tolist(), texts[:, 1:].tolist()), atol=1e-4)
    (gradient,) = jax.device_get(jax.jit(lambda back: back(jnp.ones_like(found)))(back))
    size = np.sqrt(sum((x**2).sum() for x in gradient.values()))

    def total(step):
        other = decoder.using(
            weights={k: np.asarray(weights[k]) + step / size * x for k, x in gradient.items()}
        )
        return np.sum(other.score(texts[:, :1].tolist(), texts[:, 1:].tolist()))

    assert (total(2e-4) - total(-2e-4)) / 4e-4 == pytest.approx(size, rel=0.02)


@slow
def test_a_gradient_never_holds_all_the_logits(tmp_path):
    decoder = plain(tiny.write_model(tmp_path, vocab_size=60_000, num_hidden_layers=1), dtype="bfloat16")
    tokens = np.zeros((64, 128), np.int32)
    gradient = jax.jit(jax.grad(lambda weights: decoder.token_logprobs(weights, tokens).sum()))
    held = gradient.lower(decoder.weights).compile().memory_analysis().temp_size_in_bytes
    assert held < tokens.size * 60_000 * 4 / 6


class Bigram(specjax.Model):
    vocabulary, context = 64, 32

    def __init__(self):
        self.params = {"layer": {"table": np.random.default_rng(0).normal(size=(64, 64))}, "gain": 2.0}

    def logits(self, params, tokens):
        return params["gain"] * params["layer"]["table"][tokens]


def test_a_model_of_the_users_own():
    model = Bigram()
    decoder, table = (
        specjax.load(model, specjax.ModelDrafter(model), 2, mesh={}),
        model.params["layer"]["table"],
    )
    weights, padded = decoder.weights, np.pad(TEXTS, ((0, 0), (0, 1)), constant_values=-1)
    expected = jax.nn.log_softmax(2 * table / 0.5)[TEXTS[:, :-1], TEXTS[:, 1:]]
    found = jax.jit(decoder.token_logprobs)(weights, padded, 0.5)
    np.testing.assert_allclose(found, np.pad(expected, ((0, 0), (0, 1))), atol=1e-5)
    before = tiny.tokens(decoder, [[0]], 4)
    with pytest.raises(specjax.SpecjaxError, match="pad the rows on the right"):
        decoder.token_logprobs(weights, [[-1, 1, 2]])
    assert np.isnan(jax.jit(decoder.token_logprobs)(weights, np.array([[-1, 1, 2]]))).all()
    new = {"layer.table": np.roll(np.eye(64, dtype=np.float16), -1, 1), "gain": np.float32(-9)}
    new["layer.table"] *= -1
    with compilations() as seen:
        other = decoder.using(weights=new)
        assert tiny.tokens(other.using(batch_size=2), [[0]], 4) == [[63, 62, 61, 60]]
    assert_same(other.params.drafter, other.params.target)
    assert not seen and tiny.tokens(decoder, [[0]], 4) == before and model.params["layer"]["table"] is table
