"""From a prompt, in any of its forms, to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError, brief
from specjax.utils.values import is_integer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 256  # longer than any token, so that a huge text is refused without tokenizing it


def as_list(value: object) -> list[Any] | None:
    """The items of a list, tuple or array; None for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


def token_ids(ids: list[Any], vocabulary: int) -> list[int]:
    for token in ids:
        if not is_integer(token) or not 0 <= token < vocabulary:
            raise SpecjaxError(
                f"{token!r:.80} is not a token id; give whole numbers from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]


def _chat_text(messages: list[Any], model: Checkpoint) -> str:
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in ("role", "content")
        ):
            raise SpecjaxError(f"{message!r:.80} is not a chat message; give text under 'role' and 'content'")
    if not any(message["content"].strip() for message in messages):
        raise SpecjaxError("every message is empty; write something")
    if not model.tokenizer.chat_template:
        raise SpecjaxError(f"{model.name!r} has no chat template; give the prompt as plain text")
    try:
        return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template can raise anything
        raise SpecjaxError(f"the chat template refused it ({brief(error)}); change the messages") from None


def encode(prompt: Any, model: Checkpoint, raw: bool) -> list[int]:
    items, context = as_list(prompt), model.config.context
    if items is None and not isinstance(prompt, str):
        raise SpecjaxError(
            f"{prompt!r:.80} is not a prompt; give a list of strings, chats or lists of token ids"
        )
    if items == [] or (items is None and not (prompt if raw else prompt.strip())):
        raise SpecjaxError("it is empty; write something")
    if items is not None and not isinstance(items[0], Mapping):
        return token_ids(items, model.config.vocabulary)
    if model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer; give token ids, or add tokenizer.json")
    if items is None and model.tokenizer.chat_template and not raw:
        items = [{"role": "user", "content": prompt}]
    text = prompt if items is None else _chat_text(items, model)
    if len(text) > context * _CHARACTERS_PER_TOKEN:
        raise ContextError(
            f"its {len(text):,} characters are beyond the context of {context:,} tokens; shorten it"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecjaxError("it is not valid Unicode; give UTF-8 text") from None
    # A chat template writes its own special tokens.
    ids = model.tokenizer.encode(text, add_special_tokens=items is None, verbose=False)
    if not ids:
        raise SpecjaxError("the tokenizer finds no tokens in it; write something")
    return token_ids(ids, model.config.vocabulary)
