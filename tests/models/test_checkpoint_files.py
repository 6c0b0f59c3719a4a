"""What lies beside a model's weights: tokenizers and end tokens. And the cached toy models."""

import io
import json

import pytest
import sentencepiece

from specjax import SpecjaxError
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.names import open_model
from tests import tiny

TEXT = "The quick brown fox jumps over the lazy dog, and the dog sleeps on."


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}),  # Vicuna's
        ("llama", None),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ],
)
def test_a_sentencepiece_model_alone_gives_its_own_ids(tmp_path, family, settings):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9),
        model_writer=stored,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"model_type": family, "vocab_size": 310}))
    (tmp_path / "tokenizer.model").write_bytes(stored.getvalue())
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, theirs = Checkpoint(tmp_path).tokenizer, sentencepiece.SentencePieceProcessor()
    theirs.LoadFromSerializedProto(stored.getvalue())
    for text in (TEXT, "the  fox\nsleeps é🙂"):
        assert tokenizer.encode(text, add_special_tokens=False) == theirs.encode(text)
        assert tokenizer.decode(theirs.encode(text)) == text


def chat_model(folder, ending, **settings):
    """Its config ends a text with token 0. `<end>` is 256, and `<turn>` is 257."""
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | {"vocab_size": 258, "eos_token_id": 0}))
    tiny.write_tokenizer(folder)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + ending + "{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"extra_special_tokens": ["<turn>"]}))
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("ending", "settings", "expected"),
    [
        ("{{ eos_token }}", {"eos_token": "<end>"}, (0, 256)),
        (" <turn>\n", {}, (0, 257)),
        ("<turn><end>", {"eos_token": "<end>"}, (0, 256, 257)),
        ("\n\nUser<turn>", {}, (0,)),
        ("{{ raise_exception('no') }}", {"eos_token": "<end>"}, (0, 256)),
        ("", {"eos_token": "<end>", "chat_template": None}, (0,)),
    ],
)
def test_a_chat_also_ends_where_the_tokenizer_ends_a_turn(tmp_path, ending, settings, expected):
    model = chat_model(tmp_path, ending, **settings)
    assert (model.end_tokens, model.chat_end_tokens) == ((0,), expected)


def test_the_template_may_be_the_processors(tmp_path):
    template = "{{ messages[-1].content }}<turn>"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert chat_model(tmp_path, "", chat_template=None).chat_end_tokens == (0, 257)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_damaged_toy_is_rebuilt_once(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    revision, path = open_model("toy:draft").revision(), tmp_path / "toy" / "layers-1" / name
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert open_model("toy:draft").revision() == revision and path.read_bytes() == whole
    written = path.stat().st_mtime_ns
    open_model("toy:draft")
    assert path.stat().st_mtime_ns == written


def test_an_adapter_without_a_base_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(SpecjaxError, match="base_model_name_or_path"):
        Checkpoint(tmp_path)
