"""From chat messages to text. The model's template alone says what that is."""

import datetime
import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence

import jinja2
from transformers import PreTrainedTokenizerBase

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import SpecjaxError, explained
from specjax.utils.files import Json

log = logging.getLogger(__name__)

DATE = "strftime_now"  # a template's clock, which a variable of that name stops at an ISO date
# The arguments of `apply_chat_template` that bear on the text. Its others are about tokenizing.
_ARGUMENTS = {"tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message"}
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - _ARGUMENTS
_CONTROLS = {"chat_template", "add_generation_prompt", "continue_final_message", DATE}
_BOOKKEEPING = {"role", "content", "weight", "id", "tool_call_id"}  # fields that say nothing to the model
_MATERIAL = "tools", "documents"
_REASONING = {"reasoning_content", "thinking", "reasoning"}  # transformers passes each as the others


def fixed_date(model: Checkpoint, date: str) -> dict[str, str]:
    """The variables that make `date` the template's today. There are none if it never asks."""
    return {DATE: date} if DATE in str(getattr(model.tokenizer, "chat_template", "")) else {}


def checked_variables(variables: object, name: str = "chat_template_kwargs") -> Json:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise SpecjaxError(f"{name} is {variables!r:.80}; give a dict such as {{'enable_thinking': False}}")
    if reserved := variables.keys() & (_RESERVED | {"messages"}):
        raise SpecjaxError(f"{name} cannot set {min(reserved)!r}; give the template's own variables")
    return dict(variables)


def text_of(message: Json) -> str:
    """A message's words, with a line for each part."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _check(message: object) -> None:
    fields = message if isinstance(message, Mapping) else {}
    content = "" if fields.get("content") is None and fields.get("tool_calls") else fields.get("content")
    if not isinstance(fields.get("role"), str) or not isinstance(content, str | list | tuple):
        raise SpecjaxError(f"{message!r:.80} is not a chat message; give text under 'role' and 'content'")
    for part in () if isinstance(content, str) else content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            remedy = "give parts like {'type': 'text', 'text': ...}, as only text models are loaded"
            raise SpecjaxError(f"the content part {part!r:.80} is not text; {remedy}")


@functools.lru_cache(16)
def _takes_parts(tokenizer: PreTrainedTokenizerBase, template: str, role: str) -> bool:
    """Many templates would write a list of parts as Python prints it."""

    def rendered(content: object) -> object:
        chat: list[Json] = [{"role": role, "content": content}, {"role": "user", "content": "?"}]
        chat = {"system": chat, "user": chat[:1]}.get(role, chat[::-1])
        return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)

    try:
        return rendered([{"type": "text", "text": "Hello"}]) == rendered("Hello")
    except Exception:  # a template can raise anything
        return False


@functools.lru_cache(16)
def _at_date(template: str, date: str) -> str:
    """transformers passes no function to a template, so a macro looks up each format that it spells."""
    moment = datetime.datetime.fromisoformat(date)
    strings = {text[1:-1] for _, kind, text in jinja2.Environment().lex(template) if kind == "string"}
    dates = {text: moment.strftime(text) for text in sorted(strings) if "%" in text}
    return f"{{% macro {DATE}(format) %}}{{{{ {dates!r}[format] }}}}{{% endmacro %}}\n{template}"


@functools.lru_cache(256)  # so that it warns once
def _warn_if_unread(name: str, template: str, model: str) -> None:
    names = "|".join(_REASONING) if name in _REASONING else re.escape(name)
    if not re.search(rf"\b({names})\b", template):
        log.warning("The chat template of %r does not read %r, so the model will not see it", model, name)


def _left_out(text: str, messages: list[Json], variables: Json, rendered: Callable[..., str]) -> str | None:
    """The tools, documents or messages that the template ignores: its text is the same without them."""

    def is_same(messages: list[Json], variables: Json) -> bool:
        try:
            return rendered(messages, variables) == text
        except Exception:  # so it is read
            return False

    for name in _MATERIAL:
        if variables.get(name) and is_same(messages, variables | {name: None}):
            return name
    without_calls = [{key: value for key, value in x.items() if key != "tool_calls"} for x in messages]
    if any(x.get("tool_calls") for x in messages) and is_same(without_calls, variables):
        return "tool_calls"
    for role in "system", "developer", "tool":
        missing = [x for x in messages if x["role"] == role and text_of(x).strip() not in text]
        changed = [{**x, "content": f"{text_of(x)}?"} if x in missing else x for x in messages]
        if missing and is_same(changed, variables):
            return f"{role} messages"
    return None


def render(messages: Sequence[Json], model: Checkpoint, variables: Json, opens_answer: bool) -> str:
    """With `opens_answer`, the text ends where the assistant goes on: in its last message, or a new one."""
    for message in messages:
        _check(message)
    if not any(text_of(message).strip() or message.get("tool_calls") for message in messages):
        raise SpecjaxError("every message is empty; write something")
    tokenizer, variables = model.tokenizer, dict(variables)
    if not (variables.get("chat_template") or tokenizer.chat_template):
        raise SpecjaxError(f"{model.name!r} has no chat template; give the prompt as plain text")
    if opens_answer:
        is_unfinished = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        continues = is_unfinished and not variables.get("add_generation_prompt")
        variables.setdefault("continue_final_message", continues)
        variables.setdefault("add_generation_prompt", not variables["continue_final_message"])
    else:
        variables |= {"continue_final_message": False, "add_generation_prompt": False}

    with explained("the chat template refused it", "change the messages"):
        template = tokenizer.get_chat_template(variables.pop("chat_template", None), variables.get("tools"))
        whole = [dict(message) for message in messages]
        for message in whole:
            has_parts = isinstance(message.get("content"), list | tuple)
            if not (has_parts and _takes_parts(tokenizer, template, message["role"])):
                message["content"] = text_of(message)
        dated = _at_date(template, str(date)) if (date := variables.pop(DATE, None)) else template

        def rendered(chat: list[Json], given: Json) -> str:
            return str(tokenizer.apply_chat_template(chat, chat_template=dated, tokenize=False, **given))

        text = rendered(whole, variables)
    if unread := _left_out(text, whole, variables, rendered):
        remedy = "remove them, or give a model or a chat_template that reads them"
        raise SpecjaxError(f"the chat template of {model.name!r} leaves out the {unread}; {remedy}")
    fields = {key for message in messages for key, value in message.items() if value} - _BOOKKEEPING
    for name in sorted(fields | {key for key, value in variables.items() if value is not None} - _CONTROLS):
        _warn_if_unread(name, template, model.name)
    return text
