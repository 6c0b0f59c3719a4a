"""A chat as data sets write it, in the form that chat templates take."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from specjax.inputs.fields import Fields
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "function_call": "assistant",
}
_NO_LITERAL = SyntaxError, ValueError, TypeError, MemoryError, RecursionError
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_text(value: object, name: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str) and (value is not None or may_be_empty):
        raise SpecjaxError(f"{name} is not text; give a string or remove the record")
    if not isinstance(value, str) or (not may_be_empty and (not value or value.isspace())):
        raise SpecjaxError(f"{name} is empty; fill it in or remove the record")
    if not value.isascii() and _SURROGATE.search(value):  # JSON can escape these, but tokenizers reject them
        raise SpecjaxError(f"{name} holds a lone surrogate (half of a character); remove that \\u escape")
    return value


def optional_text(value: object, name: str) -> str:
    value = "" if value is None else str(value) if type(value) in (int, float) else value
    text = checked_text(value, name, may_be_empty=True)
    return "" if text.isspace() else text


def parsed(value: object) -> Any:
    """A table's cell holds a list or an object as JSON text, or as Python prints it if pandas wrote it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
            # Python would also read NumPy's ['a' 'b'], as one string.
            if repr(literal := ast.literal_eval(value)) == value:
                return json.loads(json.dumps(literal))
    return value


def chat_of(turns: object, keep_answers: bool) -> list[Json]:
    """A turn with no role is the user's. Without `keep_answers`, the answers at the end are dropped."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict | str | None) for turn in turns):
        raise SpecjaxError('the chat is not a list of messages; write each as {"role": ..., "content": ...}')
    each = [Fields(turn if isinstance(turn, dict) else {"content": turn}) for turn in turns]
    roles = [fields.take("role", "from") for fields in each]
    roles = ["user" if role is None else str(role).strip().lower() for role in roles]
    if unknown := [role for role in roles if role not in _ROLES]:
        raise SpecjaxError(f"unknown role {unknown[0][:40]!r}; use system, user, assistant or tool")
    while roles and _ROLES[roles[-1]] == "assistant" and not keep_answers:
        roles.pop()
    return [_message(role, each[n], f"message {n + 1}", keep_answers) for n, role in enumerate(roles)]


def _message(given_role: str, fields: Fields, name: str, keep_answers: bool) -> Json:
    role, content = _ROLES[given_role], fields.take("content", "value", "text")
    calls = parsed(fields.take("tool_calls") or fields.take("function_call"))
    if given_role == "function_call":  # ShareGPT's way
        calls, content = parsed(content), None
    if role == "tool" and content is not None and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        texts = (Fields(part).get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(checked_text(text, f"a part of {name}", may_be_empty=True) for text in texts)
    content = checked_text("" if content is None and calls else content, name, may_be_empty=role != "user")
    message: Json = {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_call(x, name) for x in (calls if isinstance(calls, list) else [calls])]
    weight = fields.take("weight", "loss", "train")
    if keep_answers and weight not in (None, 1):
        if weight != 0:
            raise SpecjaxError(f"{name} has the weight {weight!r:.20}; give 0 or 1")
        message["weight"] = 0
    return message | {given: fields[key] for key, given in fields.unused.items() if given not in message}


def _is_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content)


def _call(call: object, name: str) -> Json:
    """OpenAI's files hold the arguments as JSON text, and templates want the object."""
    call = call if isinstance(call, dict) and "function" in call else {"type": "function", "function": call}
    if not isinstance(function := call["function"], dict) or "name" not in function:
        raise SpecjaxError(f'{name} has a tool call with no name; write {{"name": ..., "arguments": ...}}')
    return call | {"function": function | {"arguments": parsed(function.get("arguments", {}))}}


def messages_of(prompt: Any) -> list[Json]:
    """Of text, of a chat, or of a chat with its tools."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt["messages"] if isinstance(prompt, dict) else prompt


def with_messages(prompt: Any, messages: list[Json]) -> Json | list[Json]:
    return prompt | {"messages": messages} if isinstance(prompt, dict) else messages


def is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], int)


def essence(prompt: Any) -> Any:
    """What a prompt is known by in hashes. A message's other fields, such as its time or id, do not count."""
    if isinstance(prompt, str) or is_ids(prompt):
        return prompt
    kept = "role", "content", "tool_calls", "reasoning_content", "thinking", "weight"
    return with_messages(prompt, [{key: x[key] for key in kept if key in x} for x in messages_of(prompt)])
