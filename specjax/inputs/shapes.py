"""From a record, in a shape that benchmarks and data sets use, to a prompt or a document to train on."""

import json
import re
from string import ascii_uppercase
from typing import Any

from specjax.inputs.fields import ANSWER_KEYS, PROMPT_KEYS, SURE_KEYS, Fields, Reading, folded, is_turn
from specjax.inputs.messages import chat_of, checked_text, is_ids, messages_of, optional_text, parsed
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

# Text, token ids, a chat, or a chat under "messages" beside its "tools" and "chat_template_kwargs".
Content = str | list[int] | list[Json] | Json
_CHAT_KEYS = "messages", "conversations", "conversation"
# Beside any other prompt, a passage or choices may be what the model is to write.
_SOURCES_FOR = {"question": ("passage", "article"), "instruction": ("instance_input",)}
# How their names start, and the letters that must be there. Two columns A and B may be two models' answers.
_CHOICE_COLUMNS = {"": "abcd", "option_": "ab", "choice_": "ab", "op": "abcd"}


def as_prompt(record: object, reading: Reading) -> Json:
    """The arguments of a `FilePrompt`."""
    if not isinstance(record, dict):
        return {"prompt": _bare(record, keep_answers=False)}
    fields = _fields(record, reading)
    prompt, follow_ups = _asked(fields, reading, keep_answers=False)
    category = optional_text(fields.take("category"), "category").strip() or None
    prompt, answer = _with_context(prompt, fields), fields.take("answer")
    reading.leave_out(fields.unused.values())
    return {"prompt": prompt, "category": category, "follow_ups": follow_ups, "answer": answer}


def as_document(record: object, reading: Reading) -> Json:
    """Likewise, of a chat with its answers, or else of text or token ids that are trained whole."""
    if not isinstance(record, dict):
        return {"prompt": _bare(record, keep_answers=True)}
    fields = _fields(record, reading)
    is_named = reading.column or reading.answer_column
    if not is_named and fields.peek("text") is not None and not fields.first(*SURE_KEYS):
        document: Content = checked_text(fields.take("text"), "text", may_be_empty=True)
    else:
        document = _answered(_asked(fields, reading, keep_answers=True)[0], fields, reading)
    reading.leave_out(fields.unused.values())
    return {"prompt": document}


def _fields(record: Json, reading: Reading) -> Fields:
    fields = Fields(record)
    if isinstance(fields.peek("body"), dict) and "body" not in reading.wanted:  # a batch API's request
        fields.add(fields.take("body"))
    if "instruction" in fields and not reading.column and (instances := parsed(fields.take("instances"))):
        if not isinstance(instances, list) or not isinstance(instances[0], dict):
            raise SpecjaxError('instances is not a list of objects; write it as [{"input": "..."}]')
        fields.add({"instance_input" if folded(k) == "input" else k: x for k, x in instances[0].items()})
        reading.leave_out(["instances[1:]"] if instances[1:] else [])
    return fields


def _bare(value: object, keep_answers: bool, name: str = "the prompt") -> Content:
    if not isinstance(value, list):
        return checked_text(value, name)
    if value and isinstance(value[0], dict):
        return _asking(chat_of(value, keep_answers))
    if not value or not all(type(token) is int and 0 <= token < 2**31 for token in value):
        raise SpecjaxError("the list is neither a chat nor token ids; give messages or integers from 0 up")
    return value


def _asking(chat: list[Json]) -> list[Json]:
    if not any(message["role"] == "user" for message in chat):
        raise SpecjaxError("the chat has no user turn; add one or remove the record")
    return chat


def _asked(fields: Fields, reading: Reading, keep_answers: bool) -> tuple[Content, tuple[str, ...]]:
    """The prompt, and the user's later turns."""
    if reading.column:
        key, value = reading.column, fields.chosen(reading.column)
    else:
        # An input is no prompt where the prompt's own cell is empty.
        has_own = any(key in fields for key in PROMPT_KEYS[: PROMPT_KEYS.index("input")])
        keys = [key for key in PROMPT_KEYS if key in fields and not (has_own and key == "input")]
        if not keys:
            remedy = "call one 'prompt', or give its name as `column`"
            raise SpecjaxError(f"no prompt in the fields {list(fields)!r:.120}; {remedy}")
        value = fields.take(key := fields.first(*keys) or keys[0])
    cell = parsed(value)
    if key in ("turns", "input_ids", *_CHAT_KEYS) or (isinstance(cell, list) and cell and is_turn(cell[0])):
        value = cell if isinstance(cell, list) else value
    if key in _CHAT_KEYS and value is not None and not (key == "conversation" and isinstance(value, str)):
        if isinstance(value, list) and any(isinstance(turn, str) for turn in value):
            raise SpecjaxError(f'the messages of {key} have no roles; write {{"role": ..., "content": ...}}')
        return _asking(chat_of(value, keep_answers)), ()
    follow_ups: tuple[str, ...] = ()
    if isinstance(value, list) and value and (key == "turns" or isinstance(value[0], str)):
        if keep_answers and isinstance(value[0], dict):
            return _asking(chat_of(value, keep_answers)), ()
        value, follow_ups = _turns(value)
        reading.leave_out([f"{key}[1:]"] if keep_answers and follow_ups else [])
    else:
        value = _bare(value, keep_answers, repr(key)[:80])
    if isinstance(value, str) and not reading.column:
        value = "\n\n".join([value, *_material(value, key, fields, reading)])
    return value, follow_ups


def _turns(turns: list[Any]) -> tuple[Content, tuple[str, ...]]:
    """The first question, after whatever leads up to it, and the later ones. The model answers each."""
    others = (str(turn) if type(turn) is int else turn for turn in turns[1:])
    filled = [turn for turn in others if not isinstance(turn, str | None) or (turn or "").strip()]
    chat = _asking(chat_of([turns[0], *filled], keep_answers=False))
    first = [message["role"] for message in chat].index("user")
    later = tuple(message["content"] for message in chat[first + 1 :] if message["role"] == "user")
    return chat[: first + 1] if first else chat[0]["content"], later


def _material(text: str, key: str, fields: Fields, reading: Reading) -> list[str]:
    """The passages and choices beside a question. Those that `text` was plainly made from are left out."""
    parts = {}
    for name in ("input", "context", *_SOURCES_FOR.get(key, ())):
        items = _items(fields.peek(name))
        may_join = not any(map(is_turn, items)) if key == "question" else all(map(_is_plain, items))
        if may_join and name != key:
            part = "\n\n".join(_written(item, name) for item in _items(fields.take(name)))
            is_source = key != "instruction" and part in text and (len(part) > 30 or "instruction" in fields)
            parts[name] = "" if is_source else part
    if key == "question":
        parts |= _choices(text, fields)
        reading.joined |= dict.fromkeys(name for name, part in parts.items() if part)
    return list(filter(None, parts.values()))


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (str, int, float)


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _written(value: object, name: str) -> str:
    text = value if _is_plain(value) else json.dumps(value, ensure_ascii=False, default=str)
    return optional_text(text, name)


def _choices(text: str, fields: Fields) -> dict[str, str]:
    """By their fields' names: each on a line after its label, unless the text already lists them so."""
    names, labels, choices = _labelled_choices(fields)
    if len(choices) < 2 or any(isinstance(x, list | dict) for x in choices):  # settings, or a log of answers
        return {}
    for name in names:
        fields.take(name)
    lines = [_written(choice, "a choice") for choice in choices]
    is_listed = "\n" in text and all(re.search(rf"[.):] ?{re.escape(x)}\s*$", text, re.M) for x in lines)
    if is_listed or not any(lines):
        return {}
    if len(labels) != len(lines) or None in labels:
        labels = [ascii_uppercase[n] if len(lines) <= 26 else n + 1 for n in range(len(lines))]
    pairs = list(zip(map(str, labels), lines, strict=True))
    has_labels = all(re.match(rf"\(?{re.escape(label)} ?[.):]", line, re.I) for label, line in pairs)
    return {", ".join(names): "\n".join(lines if has_labels else map(". ".join, pairs))}


def _labelled_choices(fields: Fields) -> tuple[list[str], list[Any], list[Any]]:
    """Their fields, their labels if any are given, and the choices: as in C-Eval, ARC, MedQA or MMLU."""
    if (key := fields.first("choices", "options")) is None:
        for start, needed in _CHOICE_COLUMNS.items():
            if all(start + letter in fields for letter in needed):
                labels = [x for x in ascii_uppercase[:10] if fields.peek(start + x.lower()) is not None]
                names = [start + x.lower() for x in labels]
                return names, labels, list(map(fields.peek, names))
        return [], [], []
    choices = parsed(fields.peek(key))
    if isinstance(choices, dict) and isinstance(choices.get("text"), list):
        return [key], _items(choices.get("label")), choices["text"]
    if isinstance(choices, dict) and all(len(label) == 1 for label in choices):
        return [key], list(choices), list(choices.values())
    return [key], [], _items(choices)


def _with_context(prompt: Content, fields: Fields) -> Content:
    """With the system message, earlier turns, tools and template variables that lie beside it."""
    if is_ids(prompt):
        return prompt
    system = optional_text(fields.take("system", "system_prompt"), "system")
    before: list[Json] = [{"role": "system", "content": system}] if system else []
    if isinstance(history := parsed(fields.peek("history")), list):
        if all(isinstance(pair, list) and len(pair) == 2 for pair in history):  # Alpaca's way
            turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
            history = [{"role": role, "content": content} for role, content in turns]
        if all(map(is_turn, history)):
            before += chat_of(history, keep_answers=True)
            fields.take("history")
    setting = {}
    for key, kind in ("tools", list), ("chat_template_kwargs", dict):
        if key == "tools" and _only_names(parsed(fields.peek(key))):
            continue
        if value := parsed(fields.take(key)):
            if not isinstance(value, kind):
                raise SpecjaxError(f"{key} is not a JSON {'list' if kind is list else 'object'}; mend it")
            setting[key] = value
    if not before and not setting:
        return prompt
    chat = [*before, *messages_of(prompt)]
    return {"messages": chat, **setting} if setting else chat


def _only_names(tools: object) -> bool:
    """A benchmark may note which tools a question calls for. No template can use that."""
    names = tools if isinstance(tools, list) else [tools]
    return all(isinstance(name, str) and not name.lstrip().startswith(("[", "{")) for name in names)


def _answered(prompt: Content, fields: Fields, reading: Reading) -> Content:
    key = reading.answer_column or fields.first(*ANSWER_KEYS)
    if is_ids(prompt) and key:
        raise SpecjaxError(f"a prompt of token ids is trained whole, and takes no {key}; give both as text")
    if is_ids(prompt) or (key is None and reading.column and isinstance(prompt, str)):
        return prompt
    chat = messages_of(prompt)
    if key and chat[-1]["role"] != "assistant":
        answer = fields.chosen(key)
        if isinstance(answer, list) and answer and isinstance(answer[0], dict):
            said = chat_of(answer, keep_answers=True)
            chat = said if said[: len(chat)] == chat else chat + said  # it may repeat the prompt
        else:
            chat = [*chat, {"role": "assistant", "content": optional_text(answer, key)}]
    return _with_context(chat, fields)
