"""A draft model with another tokenizer."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import specjax
from specjax import study
from specjax.api.loading import Setup
from specjax.core.loop import Loop
from specjax.core.protocols import Span
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.translated import MOST_PIECES, TranslatedDrafter, Translation, translation
from specjax.engine.controller import Controller
from specjax.models.checkpoints.tokenization import have_same_ids, token_bytes
from tests import tiny
from tests.drafters.test_heads import Forced
from tests.toy import CAUGHT, FALSE_ALARM, fit, random_table

TEXT = "the cat and the dog went to the café, extraordinarily 世界世界\n\n"


def byte_level(size=400, end="<end>"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, special_tokens=[end])
    tokenizer.train_from_iterator([TEXT, *"ééé"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end)


def sentencepiece():
    """As Llama 2's."""
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theé", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(names)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    tokenizer.decoder = decoders.Sequence([*steps])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


KINDS = byte_level(), sentencepiece()
SPELLINGS = [token_bytes(kind) for kind in KINDS]


@settings(max_examples=50)
@given(strategies.lists(strategies.sampled_from([*TEXT.split(" "), " ", "🙂", "\ufffd", "Ġ"])).map("".join))
def test_a_text_is_the_same_bytes_after_translation(text):
    for ours, theirs in ((0, 1), (1, 0)):
        target, draft = KINDS[ours], KINDS[theirs]
        tokens = target.encode(text)
        assert b"".join(SPELLINGS[ours][token] for token in tokens) == text.encode()
        for token in tokens:
            pieces = translation(target, draft, len(target), len(draft)).pieces[token]
            spelt = b"".join(SPELLINGS[theirs][piece] for piece in pieces if piece >= 0)
            assert spelt == SPELLINGS[ours][token] or (pieces >= 0).sum() == MOST_PIECES


def test_tokens_are_matched_by_their_bytes_and_end_tokens_by_their_role():
    draft, target = KINDS
    columns = translation(target, draft, len(target) + 3, len(draft)).columns
    proposers = {"▁the": "Ġthe", "é": "Ã©", "<0x0A>": "Ċ", "<0xE4>": "ä", "t": "t", "</s>": "<end>"}
    assert draft.convert_ids_to_tokens(columns[target.convert_tokens_to_ids(list(proposers))]) == [
        *proposers.values()
    ]
    assert columns[target.convert_tokens_to_ids("<0x74>")] == -1  # "t" again
    assert (columns[-3:] == -1).all()


def test_another_name_for_a_special_token_needs_no_translation(talker, tmp_path):
    assert have_same_ids(byte_level(), byte_level(end="<stop>")) and have_same_ids(byte_level(270), KINDS[0])
    assert not have_same_ids(*KINDS)
    renamed = shutil.copytree(talker, tmp_path / "renamed")
    path = renamed / "tokenizer.json"
    path.write_text(path.read_text().replace("<end>", "<stop>"))
    setup = Setup(target=talker, draft=renamed, mesh={})
    assert type(setup.runner(setup.abstract_models()).loop.drafter) is specjax.ModelDrafter


@pytest.fixture(scope="module")
def backwards(talker, tmp_path_factory):
    """The talker itself, with its bytes numbered the other way."""

    def renumber(weights):
        for name in ("embed_tokens.weight", "lm_head.weight"):
            weights[name][:256] = weights[name][255::-1].copy()

    folder = shutil.copytree(talker, tmp_path_factory.mktemp("backwards") / "model")
    tiny.write_tokenizer(folder, order=range(255, -1, -1))
    return tiny.change_weights(folder, renumber)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        pytest.param({"data": 2, "model": 2, "shard_draft": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_target_under_other_ids_is_always_accepted(talker, backwards, options):
    decoder = tiny.decoder(talker, backwards, **options)
    for prompts in (["a", "Hello there", "x" * 150], ["x" * 140 + "yz" * 5, "a"]):
        results = decoder.generate(prompts, 21, temperature=1.0, seed=0, eos_token_ids=[])
        assert all(result.stats.accepted == result.stats.proposed > 15 for result in results)
    assert results[0].stats.cached_tokens > 100


@pytest.mark.parametrize(("context", "is_ready"), [(128, True), (40, False)])
def test_it_reads_unshared_tokens_in_pieces_while_they_fit(talker, context, is_ready):
    target, model = KINDS[0], tiny.language_model(talker)
    tables = translation(target, tiny.Checkpoint(talker).tokenizer, len(target), 257)
    drafter, prompt = TranslatedDrafter(model, tables, context), target.encode(TEXT[:39] * 2)
    tokens = jnp.zeros(64, int).at[: len(prompt) + 3].set([*prompt, *target.convert_tokens_to_ids([*"xyz"])])

    class Unfiltered(Forced):
        def draw(self, logits, step, drafts):
            return self.tokens[0, self.length + step], logits

    @jax.jit
    def draft(params):
        state = drafter.prefill(
            params, drafter.init(1, 64), Span(tokens[None, :8], jnp.array([0]), jnp.array([7]))
        )
        length, seen = jnp.array([len(prompt)]), jnp.zeros((1, len(target)))
        text = Unfiltered(tokens[None], length, length > 0, None, seen, None, len(target))
        return drafter.propose(params, drafter.propose(params, state, text, 3)[1], text, 3)[0]

    drafted, spelt = draft(drafter.params), [*(TEXT[:39] * 2 + "xy").encode()]
    assert len(prompt) < 0.7 * len(spelt) and (drafted.valid == is_ready).all()
    if is_ready:
        expected = np.where(
            tables.columns >= 0, tiny.logits_of(model, [spelt])[0, -3:][:, tables.columns], -np.inf
        )
        np.testing.assert_allclose(drafted.logq[0], expected, atol=1e-4)


def on_tables(kind=TranslatedDrafter):
    """The draft lacks the target's token 1, and has two that the target lacks."""
    pieces = np.array([[3, -1], [1, 2], [0, -1]], np.int32)
    return kind(random_table(1, 4), Translation(np.array([3, -1, 0], np.int32), pieces), 64)


@pytest.mark.parametrize(
    ("verifier", "is_controlled"),
    [
        ("block", False),
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in (("token", False), ("coupled", True))),
    ],
)
def test_whole_answers_follow_the_target(verifier, is_controlled):
    policy = Controller(6 * 20_000, True) if is_controlled else None
    loop = Loop(random_table(0), on_tables(), VERIFIERS[verifier], 5 if policy else 2, policy=policy)
    for options in ({}, {"temperature": 0.6, "top_k": 2}):
        assert fit(loop, [0, 1, 2, 0, 1], 4, **options) > FALSE_ALARM


@pytest.mark.exhaustive
def test_they_do_not_if_q_is_left_in_the_order_of_the_drafts_ids():
    class Unordered(TranslatedDrafter):
        def propose(self, params, state, context, width):
            draft, state = super().propose(params, state, context, width)
            return draft.replace(logq=draft.logq[..., ::-1]), state

    loop = Loop(random_table(0), on_tables(Unordered), VERIFIERS["token"], 2)
    assert fit(loop, [0, 1, 2, 0, 1], 4) < CAUGHT


@pytest.mark.exhaustive
def test_check_run_and_audit_take_such_a_pair(talker, backwards, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Hello"}) + "\n")
    pair = {"target": str(talker), "draft": str(backwards), "dtype": "float32", "mesh": {}, "gamma": 3}
    pair |= {"prompts": str(prompts), "max_new_tokens": 16}
    assert study.run(None, tmp_path / "run", **pair).summary().alpha.dropna().min() > 0.99
    assert study.audit(None, tokens=128, **pair).passed
    assert "different: it drafts the 257 of" in str(study.check(None, **pair))
