"""Conversations and text that a user gives to train on, as examples."""

from pathlib import Path
from typing import Any

from specjax.api.decoder import requests_for
from specjax.distill.batches import Example
from specjax.inputs import prompt_files
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError

_ANSWER_KEYS = ("answer", "output", "response", "completion")
Document = str | list[int] | list[dict[str, str]]  # text, token ids or a whole chat


def read_documents(path: Path) -> list[tuple[str, Document]]:
    """Each with its place in the file."""
    return prompt_files.read_each(path, lambda record, place: (f"{str(path)!r}: {place}", _document(record)))


def _document(record: object) -> Document:
    fields = record if isinstance(record, dict) else {}
    fields = fields | fields["body"] if isinstance(fields.get("body"), dict) else fields
    if fields.get("text") is not None and not fields.keys() & prompt_files.PROMPT_KEYS:
        return prompt_files.checked_text(fields["text"], "text", may_be_empty=True)
    turns = fields.get("turns")
    is_whole_chat = isinstance(turns, list) and turns and isinstance(turns[0], dict)
    prompt = prompt_files.prompt_of(turns if is_whole_chat else record, keep_answers=True)
    fields = (fields.get("instances") or [{}])[0] | fields if "instruction" in fields else fields
    key = next((key for key in _ANSWER_KEYS if fields.get(key) is not None), None)
    if not fields or (isinstance(prompt, list) and isinstance(prompt[0], int)):
        if key:
            raise SpecjaxError(
                f"a prompt of token ids is trained whole, and takes no {key}; give both as text"
            )
        return prompt
    chat: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if key is None or chat[-1]["role"] == "assistant":
        return chat
    answer = str(fields[key]) if type(fields[key]) in (int, float) else fields[key]
    if not (isinstance(answer, list) and answer and isinstance(answer[0], dict)):
        answer = [{"role": "assistant", "content": prompt_files.checked_text(answer, key, may_be_empty=True)}]
    return prompt_files.prompt_of([*chat, *answer], keep_answers=True)


def examples_of(document: Any, target: Checkpoint, length: int, where: str) -> list[Example]:
    """Text is cut into pieces, and trained whole. A chat gives an example for each answer.

    Its prompt is tokenized as decoding would, so the template needs no generation markers.
    """
    if isinstance(document, str) or isinstance(document[0], int):
        tokens = _ids(document, target, where)
        return [Example(tokens[start : start + length + 1], 1) for start in range(0, len(tokens) - 1, length)]
    examples, asked = [], [message["role"] for message in document].index("user")
    for turn, message in enumerate(document):
        if turn > asked and message["role"] == "assistant" and message["content"].strip():
            answer = _ids(message["content"], target, where, add_special_tokens=False)
            has_template = bool(target.tokenizer.chat_template)
            before = (
                document[:turn] if has_template else "".join(f"{m['content']}\n" for m in document[:turn])
            )
            try:
                prompt = requests_for(target, [before], [where])[0].prompt
            except ContextError:
                break
            if len(prompt) <= length:
                tokens = prompt + answer + _end_of_turn(document[: turn + 1], target)
                examples.append(Example(tokens[: length + 1], len(prompt)))
    return examples


def _ids(text: str | list[int], target: Checkpoint, where: str, **options: object) -> list[int]:
    if isinstance(text, str) and target.tokenizer is None:
        raise SpecjaxError(f"{where}: {target.name!r} has no tokenizer; give token ids")
    ids = target.tokenizer.encode(text, verbose=False, **options) if isinstance(text, str) else text
    if max(ids, default=0) >= target.config.vocabulary:
        raise SpecjaxError(f"{where}: {max(ids)} is not a token id of {target.name!r}; mend that record")
    return ids


def _end_of_turn(chat: list[dict[str, str]], target: Checkpoint) -> list[int]:
    """Of several end tokens, the one that the template closes this chat with."""
    used = []
    if len(target.end_tokens) > 1 and target.tokenizer.chat_template:
        text = target.tokenizer.apply_chat_template(chat, tokenize=False)
        used = [token for token in target.tokenizer.encode(text[-200:]) if token in target.end_tokens]
    return used[-1:] or list(target.end_tokens[:1])
