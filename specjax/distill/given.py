"""Conversations and text that a user gives to train on, as examples."""

import itertools
import operator
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.api import chats
from specjax.distill.batches import Example
from specjax.inputs.messages import is_ids, messages_of, with_messages
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

PIECE = 2**14  # characters that are tokenized at once, as a tokenizer takes some 170 bytes for each
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


def examples_of(document: Any, target: Checkpoint, length: int, variables: Json) -> Iterator[Example]:
    """Text is cut into pieces, and trained whole. A chat gives an example for each answer."""
    if isinstance(document, str) or is_ids(document):
        tokens = _tokens(document, target, add_special=True)
        piece = array("i", itertools.islice(tokens, 1))
        while len(piece := piece[-1:] + array("i", itertools.islice(tokens, length))) > 1:
            yield Example(piece, 1)
        return
    if isinstance(document, dict):
        variables = variables | chats.checked_variables(document.get("chat_template_kwargs"))
        variables |= {"tools": document["tools"]} if "tools" in document else {}
    messages = messages_of(document)
    for turn in _answers(messages):
        if (example := _answer(messages[: turn + 1], target, length, variables)) is None:
            return
        yield example


def answer_count(document: Any) -> int:
    is_text = isinstance(document, str) or is_ids(document)
    return 0 if is_text else len(list(_answers(messages_of(document))))


def first_question(chat: Any) -> Json | list[Json]:
    """All that comes before a chat's first answer."""
    messages = messages_of(chat)
    roles = [message["role"] for message in messages]
    end = max(at for at, role in enumerate(roles, 1) if role != "assistant")
    return with_messages(chat, messages[: next(_answers(messages), end)])


def _answers(messages: list[Json]) -> Iterator[int]:
    """The turns that are trained. A greeting before the first question is not."""
    asked = [message["role"] for message in messages].index("user")
    for turn, message in enumerate(messages[asked:], asked):
        is_trained = message["role"] == "assistant" and message.get("weight") != 0
        if is_trained and (message["content"].strip() or message.get("tool_calls")):
            yield turn


def _answer(chat: list[Json], target: Checkpoint, length: int, variables: Json) -> Example | None:
    """The chat is rendered up to this answer, as a template may write earlier ones otherwise than the last.

    None if the prompt alone is longer than `length`.
    """
    if has_template := bool(getattr(target.tokenizer, "chat_template", None)):
        whole = chats.render(chat, target, variables, opens_answer=False)
        before = chats.render(chat[:-1], target, variables | {"add_generation_prompt": True}, True)
        if not whole.startswith(before):  # so the answer starts where another answer would differ
            other = [*chat[:-1], {"role": "assistant", "content": "\ue000"}]
            before = whole[: _shared(whole, chats.render(other, target, variables, False))]
    elif any(message.get("tool_calls") for message in chat):
        raise SpecjaxError(f"{target.name!r} has no chat template to write tool calls with; give plain text")
    else:
        before = "".join(f"{message['content']}\n" for message in chat[:-1])
        whole = before + chat[-1]["content"]
    prompt, tokens = (
        list(itertools.islice(_tokens(text, target, not has_template), length + 1))
        for text in (before, whole)
    )
    start = max(1, _shared(prompt, tokens))
    if start > length:
        return None
    # Decoding stops at the end of the turn, so what the template writes after it is not trained.
    ends = [at for at in range(start, len(tokens)) if tokens[at] in target.chat_end_tokens]
    tokens = tokens[: ends[-1] + 1] if ends else [*tokens, *target.end_tokens[:1]][: length + 1]
    return Example(array("i", tokens), start)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """For how long they start alike."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _tokens(text: str | list[int], target: Checkpoint, add_special: bool) -> Iterator[int]:
    if isinstance(text, str) and target.tokenizer is None:
        raise SpecjaxError(f"{target.name!r} has no tokenizer; give token ids")
    for ids in _encoded(text, target, add_special) if isinstance(text, str) else [text]:
        if max(ids, default=0) >= target.config.vocabulary:
            raise SpecjaxError(f"{max(ids)} is not a token id of {target.name!r}; mend that record")
        yield from ids


def _encoded(text: str, target: Checkpoint, add_special: bool) -> Iterator[list[int]]:
    """Pieces end between words, and each is read after some of the last, so the tokens are the whole's."""

    def encode(part: str, special: bool = False) -> list[int]:
        return target.tokenizer.encode(part, add_special_tokens=special, verbose=False)

    if len(text) <= PIECE:
        yield encode(text, add_special)
        return
    marked, plain = encode("a", add_special), encode("a")
    opening, start = marked.index(plain[0]) if plain else len(marked), 0
    yield marked[:opening]
    while start < len(text):
        gap = _BETWEEN_WORDS.search(text, start + PIECE, start + 4 * PIECE)
        end, lead = gap.start() if gap else start + 4 * PIECE, max(0, start - 64)
        known, ids = encode(text[lead:start]), encode(text[lead:end])
        yield ids[len(known) :] if ids[: len(known)] == known else encode(text[start:end])
        start = end
    yield marked[opening + len(plain) :]
