"""What tokens stand for, whatever the kind of tokenizer."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_LONE_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> dict[int, bytes]:
    """The bytes that each token adds in the middle of a text, by rising id. Special tokens are left out."""
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    found = {}
    for name, index in sorted(tokenizer.get_vocab().items(), key=lambda each: each[1]):
        text = tokenizer.convert_tokens_to_string(["a", name])[1:]  # a text's first token may lose a space
        if index in special or not text:
            continue
        if "\ufffd" not in text or "\ufffd" in name:
            found[index] = text.encode()
        elif lone := _LONE_BYTE.fullmatch(name):
            found[index] = bytes.fromhex(lone[1])
        elif _BYTE_OF.keys() >= set(name):
            found[index] = bytes(map(_BYTE_OF.__getitem__, name))
    return found


def have_same_ids(one: PreTrainedTokenizerBase | None, other: PreTrainedTokenizerBase | None) -> bool:
    """Either may have more tokens, or names of its own for added ones. With no tokenizer, ids are trusted."""
    if one is None or other is None:
        return True
    ids, other_ids = one.get_vocab(), other.get_vocab()
    names = {index: name for name, index in other_ids.items()}
    added = one.added_tokens_decoder.keys() & other.added_tokens_decoder.keys()
    return all(
        other_ids[name] == index if name in other_ids else index in added or index not in names
        for name, index in ids.items()
    )


def end_of_turn_token(tokenizer: Any) -> int | None:
    """What follows an answer, if it is an added token: a word or a line break would end answers too soon."""
    answer = "That is all."
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
    try:
        _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(answer)
    except Exception:  # a template can raise anything, and will say so when it renders a prompt
        return None
    added = tokenizer.get_added_vocab()
    if "<|channel|>" in added and after.startswith("<|end|>"):  # in harmony, that ends a thought too
        return None
    matches = [text for text in added if found and text.strip() and after.lstrip().startswith(text)]
    return added[max(matches, key=len)] if matches else None
