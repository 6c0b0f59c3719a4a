"""Chats become the tokens that the model's template says."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from specjax import SpecjaxError
from specjax.api import chats
from specjax.api.prompts import as_prompts, encode
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests.tiny import END

TURNS = (
    "{% for m in messages %}[{{ m.role }}]CONTENT"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}(brief){% endif %}{% endif %}"
)
PLAIN = "{{ tools | tojson if tools }}" + TURNS.replace("CONTENT", "{{ m.content }}")
WITH_PARTS = TURNS.replace(
    "CONTENT", "{{ m.content if m.content is string else m.content | join('+', attribute='text') }}"
)
USERS_ALONE = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
TOOLS = [{"name": "add"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def model(talker):
    return Checkpoint(talker)


def text(model, prompt, template=PLAIN, raw=False, **options):
    model.tokenizer.chat_template = template
    return model.tokenizer.decode(encode(prompt, model, raw, **options))


def test_tools_calls_and_results_reach_the_template(model):
    chat = [said("user", "1+1"), CALL, said("tool", "2")]
    expected = '[{"name": "add"}][user]1+1<end>[assistant]{"name": "add"}<end>[tool]2<end>[assistant]'
    assert text(model, chat, variables={"tools": TOOLS}) == expected
    assert text(model, {"messages": chat, "tools": TOOLS}, variables={"tools": [{}]}) == expected
    assert text(model, chat[:2]).endswith('"add"}<end>[assistant]')
    assert text(model, "a", variables={"enable_thinking": False}) == "[user]a<end>[assistant](brief)"


def test_system_is_for_a_chat_that_has_none(model):
    assert text(model, "a", system="s") == "[system]s<end>[user]a<end>[assistant]"
    assert text(model, [said("system", "own"), said("user", "a")], system="s").startswith(
        "[system]own<end>[u"
    )


def test_parts_go_whole_to_a_template_that_reads_them_and_as_lines_to_others(model):
    chat = [said("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]
    assert text(model, chat, WITH_PARTS) == "[user]a+b<end>[assistant]"
    assert text(model, chat) == "[user]a\nb<end>[assistant]"


@given(st.text("ab \n🙂", max_size=8))
def test_a_chat_that_ends_in_the_assistants_words_is_continued(model, words):
    chat = [said("user", "Where?"), said("assistant", words)]
    assert text(model, chat) == f"[user]Where?<end>[assistant]{words}"
    assert text(model, chat, variables={"add_generation_prompt": True}).endswith(f"{words}<end>[assistant]")


@pytest.mark.parametrize(
    ("typed", "ids"), [("<end>a", [END, 97]), ("a", [END, 97]), ("a<end>", [END, 97, END])]
)
def test_raw_text_begins_with_one_bos(talker, typed, ids):
    model = Checkpoint(talker)
    model.tokenizer.bos_token = "<end>"
    model.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", None, [("<end>", END)])
    assert encode(typed, model, raw=True) == ids


@pytest.mark.parametrize(
    ("asks", "shown"),
    [
        (
            "{% if strftime_now is defined %}{% set d = strftime_now('%d %b %Y') %}{% endif %}{{ d }}",
            "03 Feb 2001",
        ),
        ('{% set f = "%Y-%m-%d" %}{{ strftime_now(f) + "!" }}', "2001-02-03!"),
        ("{% macro day() %}{{ strftime_now('%Y') }}{% endmacro %}{{ day() }}", "2001"),
    ],
)
def test_a_fixed_date_is_the_templates_today(model, asks, shown):
    assert str(datetime.date.today().year) in text(model, "a", asks + PLAIN)
    fixed = chats.fixed_date(model, "2001-02-03")
    assert text(model, "a", asks + PLAIN, variables=fixed) == f"{shown}[user]a<end>[assistant]"
    model.tokenizer.chat_template = PLAIN
    assert chats.fixed_date(model, "2001-02-03") == {}


def test_what_the_template_does_not_read_is_named_once(model, caplog):
    for _ in range(2):
        text(
            model, [said("user", "a") | {"mood": "odd", "weight": 1}], variables={"efort": 1, "tools": TOOLS}
        )
    assert [record.args[1] for record in caplog.records] == ["efort", "mood"]


def test_a_lone_chat_is_one_prompt():
    chat = [said("system", "s"), said("user", "a")]
    assert as_prompts(chat) == [chat] == as_prompts([chat])
    assert as_prompts({"messages": chat}) == [{"messages": chat}] == as_prompts([{"messages": chat}])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([said("user", [{"type": "image_url", "image_url": {}}])], {}, "is not text"),
        ([said("user", None)], {}, "not a chat message"),
        ({"messages": [said("user", "a")], "model": "x"}, {}, "at most 'tools'"),
        ({"messages": []}, {}, "empty"),
        ("a", {"system": "s", "raw": True}, "system has nowhere to go"),
        ([1], {"variables": {"tools": TOOLS}}, "token ids, so chat_template_kwargs"),
        ("a", {"variables": {"tools": TOOLS}, "template": "No tools. " + WITH_PARTS}, "leaves out the tools"),
        ({"messages": [said("user", "a")], "tools": TOOLS}, {"template": WITH_PARTS}, "leaves out the tools"),
        ("a", {"variables": {"documents": [{"text": "b"}]}}, "leaves out the documents"),
        ([said("user", "a"), CALL], {"template": USERS_ALONE}, "leaves out the tool_calls"),
        ([said("user", "a"), said("tool", "2")], {"template": USERS_ALONE}, "leaves out the tool messages"),
        ("a", {"system": "Be brief.", "template": USERS_ALONE}, "leaves out the system messages"),
        ("a", {"system": 3}, "system is 3"),
        ("a", {"variables": "tools"}, "give a dict"),
        ("a", {"variables": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_mistakes(model, prompt, options, message):
    with pytest.raises(SpecjaxError, match=message):
        text(model, prompt, **options)
