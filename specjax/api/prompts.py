"""From a prompt, in any of its forms, to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.api import chats
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.files import Json
from specjax.utils.values import is_integer

Prompt = str | Sequence[int] | Sequence[Json] | Json

_USUAL_CHARACTERS = 6  # to a token
_SLACK = 1024  # more tokens than cutting a text can add


def as_list(value: object) -> list[Any] | None:
    """The items of a list, tuple or array; None for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


def count_of(value: Any) -> int:
    """The length of what `as_list` takes, without copying it. 0 for anything else."""
    is_listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return len(value) if is_listed or (hasattr(value, "tolist") and np.ndim(value)) else 0


def require_readable(text: str, model: Checkpoint) -> None:
    """Refuses a text far beyond the context by its start, as tokenizing all of it could take minutes."""
    context = model.config.context
    size = context * _USUAL_CHARACTERS + _SLACK
    while size < len(text):
        if len(model.tokenizer.encode(text[:size], verbose=False)) > context + _SLACK:
            raise ContextError(
                f"its {len(text):,} characters are beyond the context of {context:,} tokens; shorten it"
            )
        size *= 2


def token_ids(ids: list[Any], vocabulary: int) -> list[int]:
    for token in ids:
        if not is_integer(token) or not 0 <= token < vocabulary:
            raise SpecjaxError(
                f"{token!r:.80} is not a token id; give whole numbers from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]


def as_prompts(prompts: object) -> list[Any]:
    """A lone string or chat is one prompt."""
    if isinstance(prompts, np.ndarray) and prompts.ndim == 2:  # its rows may be too long to copy
        return list(prompts)
    items = [prompts] if isinstance(prompts, str | Mapping) else as_list(prompts)
    if items is None:
        raise SpecjaxError(f"prompts is {prompts!r:.80}; give a string, a chat, or a list of prompts")
    return [items] if items and isinstance(items[0], Mapping) and "role" in items[0] else items


def is_chat(prompt: Any, model: Checkpoint, raw: bool) -> bool:
    """Does it go through the chat template?"""
    if isinstance(prompt, str):
        return not raw and bool(getattr(model.tokenizer, "chat_template", None))
    return isinstance(prompt, Mapping) or (count_of(prompt) > 0 and isinstance(next(iter(prompt)), Mapping))


def _messages_and_variables(prompt: object) -> tuple[list[Any], Json]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], {}
    if not isinstance(prompt, Mapping):
        return as_list(prompt) or [], {}
    messages = as_list(prompt.get("messages"))
    if messages is None or prompt.keys() - {"messages", "tools", "chat_template_kwargs"}:
        remedy = "give a list under 'messages', and at most 'tools' and 'chat_template_kwargs' beside it"
        raise SpecjaxError(f"{prompt!r:.80} is not a prompt; {remedy}")
    tools = {"tools": prompt["tools"]} if prompt.get("tools") else {}
    return messages, chats.checked_variables(prompt.get("chat_template_kwargs")) | tools


def awaits_assistant(chat: object) -> bool:
    return bool(_messages_and_variables(chat)[0][-1]["role"] != "assistant")


def _chat_text(prompt: object, model: Checkpoint, system: str | None, variables: Json) -> str:
    messages, own_variables = _messages_and_variables(prompt)
    if not messages:
        raise SpecjaxError("it is empty; write something")
    has_own = isinstance(messages[0], Mapping) and messages[0].get("role") in ("system", "developer")
    if system is not None and not has_own:
        messages = [{"role": "system", "content": system}, *messages]
    return chats.render(messages, model, variables | own_variables, opens_answer=True)


def encode(
    prompt: Any, model: Checkpoint, raw: bool, system: str | None = None, variables: object = None
) -> list[int]:
    """`system` and the template's `variables` are for a chat that does not bring its own."""
    items, variables = as_list(prompt), chats.checked_variables(variables)
    if items is None and not isinstance(prompt, str | Mapping):
        raise SpecjaxError(
            f"{prompt!r:.80} is not a prompt; give a list of strings, chats or lists of token ids"
        )
    if not isinstance(system, str | None):
        raise SpecjaxError(f"system is {system!r:.80}; give text")
    if items == [] or (isinstance(prompt, str) and not (prompt if raw else prompt.strip())):
        raise SpecjaxError("it is empty; write something")
    templated = is_chat(prompt, model, raw)
    if not templated and (system is not None or variables.keys() - {chats.DATE}):
        unused = "system" if system is not None else "chat_template_kwargs"
        cause = "it is token ids" if items else "it is raw" if raw else f"{model.name!r} has no chat template"
        raise SpecjaxError(f"{cause}, so {unused} has nowhere to go; leave that out")
    if items and not templated:
        return token_ids(items, model.config.vocabulary)
    if model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer; give token ids, or add tokenizer.json")
    text = _chat_text(prompt, model, system, variables) if templated else prompt
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecjaxError("it is not valid Unicode; give UTF-8 text") from None
    require_readable(text, model)
    # A chat template writes its own special tokens, also where the user has applied it.
    first = model.tokenizer.bos_token
    is_rendered = templated or bool(first and text.startswith(first))
    ids = model.tokenizer.encode(text, add_special_tokens=not is_rendered, verbose=False)
    if not ids:
        raise SpecjaxError("the tokenizer finds no tokens in it; write something")
    return token_ids(ids, model.config.vocabulary)
