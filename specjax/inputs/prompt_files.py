"""Read prompts from plain text, JSON and JSON Lines, in the shapes that prompt sets are published in."""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

MAX_FILE_BYTES = 2**30  # The whole ShareGPT dump is about two thirds of this.
MAX_NESTING = 64  # A wrapped batch-API request with text parts needs 8.

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".xls", ".xlsx", ".yaml", ".yml", ".toml", ".xml"}
PROMPT_KEYS = ("turns", "messages", "conversations", "prompt", "question", "instruction")  # By priority.
_WRAPPER_KEYS = {"data", "prompts", "questions", "items", "records", "rows", "examples"}
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_NON_BLANK = re.compile(r"\S")
_JSON_OPENING = re.compile(r'(\[\s*)*(\{\s*("|\'\w+\':|$)|\[\s*("|\d+,|$))')


@dataclass(frozen=True)
class FilePrompt:
    """Text, a chat or token ids, with its place in the file ("line 12", "item 3") for later errors."""

    prompt: str | list[dict[str, str]] | list[int]
    where: str
    category: str | None = None
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each of which waits for an answer
    answer: Any = None  # the right one, for a scoring function


def read_prompts(path: str | Path) -> list[FilePrompt]:
    """Every prompt in the file, in order. Whatever cannot be read for certain raises SpecjaxError."""

    def interpret(record: object, place: str) -> FilePrompt:
        fields = record if isinstance(record, dict) else {}
        category = _optional_text(fields.get("category"), "category").strip() or None
        follow_ups, answer = _follow_ups(fields.get("turns")), _as_written(fields.get("answer"))
        return FilePrompt(prompt_of(record), place, category, follow_ups, answer)

    return read_each(path, interpret)


def read_each(path: str | Path, interpret: Callable[[Any, str], Any]) -> list[Any]:
    """`interpret` gets each line or JSON record, and its place in the file."""
    where, prompts = "", []
    try:
        text = _read_text(Path(path).expanduser())
        lines = [(f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines:
            raise SpecjaxError("the file is empty; write one prompt per line")
        is_json = _is_json(Path(path).suffix.lower(), [line for _, line in lines[:20]])
        for place, record in _json_records(text) if is_json else lines:
            where = f"{place}: "
            prompts.append(interpret(record, place))
    except SpecjaxError as error:
        raise SpecjaxError(f"{str(path)!r}: {where}{error}") from None
    return prompts


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise SpecjaxError(f"{path.suffix} files are not supported; export the prompts as JSON Lines")
    try:
        with path.open("rb") as file:  # A pipe reports no size, so the read is bounded too.
            if (
                path.stat().st_size > MAX_FILE_BYTES
                or len(raw := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES
            ):
                raise SpecjaxError(f"the file is over {MAX_FILE_BYTES:,} bytes; split it")
    except OSError as error:
        raise SpecjaxError(f"cannot be read ({error.strerror}); give the path of a prompt file") from None
    is_marked = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    encoding = json.detect_encoding(raw) if is_marked else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SpecjaxError(
            f"line {line}: not {encoding.upper()} text; save it as UTF-8 text or JSON"
        ) from None
    if "\0" in text:
        raise SpecjaxError("binary data, or UTF-16 with no byte-order mark; save it as UTF-8 text or JSON")
    # Joining files with cat leaves byte-order marks at the start of inner lines too.
    return re.sub("\r\n?", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def _is_json(suffix: str, lines: list[str]) -> bool:
    """Tell JSON under another name, even broken JSON, from prose such as "[1, 2] is sorted. Why?"."""
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    if suffix != ".txt" and all(re.fullmatch(r'"([^"\\]|\\.)*+"', line) for line in lines):
        return True
    if 2 * sum(line.startswith('{"') and line.endswith(("}", "},")) for line in lines) >= len(lines):
        return True
    try:
        value, end = json.JSONDecoder().raw_decode(lines[0])
    except (ValueError, RecursionError):
        return bool(_JSON_OPENING.match(lines[0][:200]))
    return isinstance(value, list | dict) and lines[0][end:] in ("", ",")


class _Folded(dict[str, Any]):
    """An object whose keys were spelt otherwise."""

    pairs: list[tuple[str, Any]]


def _as_written(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in getattr(value, "pairs", value.items())}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _fold_keys(pairs: list[tuple[str, Any]]) -> Json:
    record: Json = {}
    for spelling, value in pairs:
        key = spelling.strip().lower()
        if record.setdefault(key, value) is not value and key in (*PROMPT_KEYS, "role", "content", "input"):
            raise ValueError(f"{key!r} appears twice in one object")
    if all(spelling in record for spelling, _ in pairs):
        return record
    folded = _Folded(record)
    folded.pairs = pairs
    return folded


def _json_records(text: str) -> list[tuple[str, Any]]:
    """JSON and JSON Lines are both a run of values; only a lone value can hold many records."""
    decoder = json.JSONDecoder(object_pairs_hook=_fold_keys)
    values, line, start, end = [], 1, 0, 0
    while match := _NON_BLANK.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            _check_nesting(value)
        except RecursionError:
            raise SpecjaxError(f"line {line}: nested over {MAX_NESTING} deep; flatten the record") from None
        except ValueError as error:
            remedy = "fix it, or put plain prompts in a .txt file"
            raise SpecjaxError(f"line {line}: invalid JSON ({brief(error)}); {remedy}") from None
        values.append((f"line {line}", value))
    items = _listed_records(values[0][1]) if len(values) == 1 else None
    if items == []:
        raise SpecjaxError("the list of prompts is empty; add at least one")
    return [(f"item {n}", item) for n, item in enumerate(items, 1)] if items else values


def _check_nesting(value: object, depth: int = 1) -> None:
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_nesting(child, depth + 1)


def _listed_records(value: Any) -> list[Any] | None:
    """The records of an array or of an object that wraps one; None when the value is itself a record."""
    if isinstance(value, dict) and not value.keys() & PROMPT_KEYS:
        keys = [key for key in value if isinstance(value[key], list)]
        # Beside other fields, a list with any other name may be only a record's tags or choices.
        keys = [key for key in keys if key in _WRAPPER_KEYS or len(value) == 1]
        return value[keys[0]] if len(keys) == 1 else None
    is_one_prompt = not isinstance(value, list) or (value and (type(value[0]) is int or _is_turn(value[0])))
    return None if is_one_prompt else value


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and (
        {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    )


def prompt_of(record: object, keep_answers: bool = False) -> str | list[dict[str, str]] | list[int]:
    if isinstance(record, dict):
        record = record["body"] if isinstance(record.get("body"), dict) else record
        # Tables exported as JSON fill the columns that a row does not use with null.
        key = next((key for key in PROMPT_KEYS if record.get(key) is not None), None)
        if key is None:
            found = repr(list(record))[:100]
            raise SpecjaxError(f"no prompt in the fields {found}; use one of {', '.join(PROMPT_KEYS)}")
        value = record[key]
        if key == "instruction":
            return _instruction(record)
        if key == "turns" and isinstance(value, list) and value:
            return checked_text(value[0].get("content") if _is_turn(value[0]) else value[0], "the first turn")
        if key in ("messages", "conversations"):
            return _chat(value, keep_answers, _optional_text(record.get("system"), "system"))
        return checked_text(value, key) if isinstance(value, dict) else prompt_of(value, keep_answers)
    if not isinstance(record, list):
        return checked_text(record, "the prompt")
    if record and isinstance(record[0], dict):
        return _chat(record, keep_answers)
    if not record or not all(type(token) is int and 0 <= token < 2**31 for token in record):
        raise SpecjaxError("the list is neither a chat nor token ids; give messages or integers from 0 up")
    return record


def _follow_ups(turns: object) -> tuple[str, ...]:
    texts = []
    for number, turn in enumerate(turns[1:] if isinstance(turns, list) else [], 2):
        if _is_turn(turn):
            is_user = _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower()) == "user"
            turn = turn.get("content", turn.get("value")) if is_user else None
        texts.append(_optional_text(turn, f"turn {number}"))
    return tuple(filter(None, texts))


def _instruction(record: Json) -> str:
    instances = record.get("instances") or [{}]
    if not isinstance(instances, list) or not isinstance(instances[0], dict):
        raise SpecjaxError('instances is not a list of objects; write it as [{"input": "..."}]')
    inputs = (record.get("input"), record.get("context"), instances[0].get("input"))
    parts = [
        checked_text(record["instruction"], "instruction"),
        *(_optional_text(x, "the input") for x in inputs),
    ]
    return "\n\n".join(part for part in parts if part)


def _chat(turns: object, keep_answers: bool, system: str = "") -> list[dict[str, str]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise SpecjaxError('the chat is not a list of messages; write each as {"role": ..., "content": ...}')
    roles = [str(turn.get("role", turn.get("from"))).strip().lower() for turn in turns]
    if unknown := [role for role in roles if role not in _ROLES]:
        raise SpecjaxError(f"unknown role {unknown[0][:40]!r}; use system, user or assistant")
    roles = [_ROLES[role] for role in roles]
    if "user" not in roles:
        raise SpecjaxError("the chat has no user turn; add one or remove the record")
    while roles[-1] == "assistant" and not keep_answers:  # The recorded answer is what the model is to write.
        roles.pop()
    chat = [{"role": "system", "content": system}] if system else []
    for number, (role, turn) in enumerate(zip(roles, turns, strict=False), 1):
        content, name = turn.get("content", turn.get("value")), f"message {number}"
        if isinstance(content, list):
            texts = (part.get("text") if isinstance(part, dict) else part for part in content)
            content = "\n".join(checked_text(text, f"a part of {name}", may_be_empty=True) for text in texts)
        chat.append({"role": role, "content": checked_text(content, name, may_be_empty=role != "user")})
    return chat


def _optional_text(value: object, name: str) -> str:
    text = (
        ""
        if value is None
        else checked_text(str(value) if type(value) is int else value, name, may_be_empty=True)
    )
    return text if text.strip() else ""


def checked_text(value: object, name: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise SpecjaxError(f"{name} is not text; give a string or remove the record")
    if not may_be_empty and not value.strip():
        raise SpecjaxError(f"{name} is empty; fill it in or remove the record")
    if re.search("[\ud800-\udfff]", value):  # JSON can escape these, but tokenizers reject them.
        raise SpecjaxError(f"{name} holds a lone surrogate (half of a character); remove that \\u escape")
    return value
