"""The tables that are learned from a chat template render what transformers does, or refuse."""

import pytest

from glowbridge.bundle.generation import Chat
from glowbridge.text.chat import template as templates
from glowbridge.text.chat.probing import learn_tables
from glowbridge.text.chat.template import Template, UnsupportedTemplateError

LOOP = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
TURN = "[{{ m.role }}]{{ m.content }}{{ eos_token }}"
SYSTEM = [("system", " Be brief. ")]
TURNS = [("user", " One\n"), ("assistant", "Two "), ("user", "Three")]


def learned(source):
    template = Template(Chat(template=source, tokens={"eos_token": "</s>"}))
    return template, learn_tables(template)


def each_message(body):
    return LOOP.replace("BODY", body)


def test_a_default_system_prompt_and_any_order():
    default = "{% if messages[0].role != 'system' %}[system]Help.{% endif %}"
    _, tables = learned(default + each_message(TURN))
    assert tables.render(TURNS[:1]) == "[system]Help.[user] One\n</s>[assistant]"
    assert tables.render([*SYSTEM, *SYSTEM]) == "[system] Be brief. </s>" * 2 + "[assistant]"


@pytest.mark.parametrize("turn", ["first", "last"])
def test_a_merged_system_message_trimming_and_a_strict_order(turn):
    template, tables = learned(
        "{% set system = messages[0].content if messages[0].role == 'system' %}"
        "{% for m in messages[1 if system is defined else 0:] %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
        "<{{ system ~ '|' if system and loop." + turn + " }}{{ m.content | trim }}>{% endfor %}"
    )
    for messages in (TURNS, SYSTEM + TURNS, SYSTEM + (TURNS[:2] * 20) + TURNS[:1]):
        assert tables.render(messages) == template.render(messages) is not None
    assert tables.render([TURNS[0], TURNS[0]]) is None
    assert tables.never_blank == {"system"}


def test_phrases_that_the_template_looks_for():
    reply = "m.content.split('</think>')[-1] if m.role == 'assistant' else m.content"
    flag = "'!' if m.role == 'user' and '/now' in m.content"
    _, tables = learned(each_message("[{{ m.role }}]{{ " + reply + " }}{{ " + flag + " }}"))
    messages = [("user", "a</think>b"), ("assistant", "hm</think>c"), ("user", "d")]
    assert tables.render(messages) == "[user]a</think>b[assistant]c[user]d[assistant]"
    assert tables.refused_phrases == [("user", "/now")]
    assert tables.render([("user", "do it /now")]) is None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (each_message("{{ loop.index }}: {{ m.content }}"), "depends on their number"),
        (each_message("{{ m.content | upper }}"), "changes or moves"),
        (each_message("{{ m.content[:500] }}"), "number or length"),
        ("{% for m in messages[-9:] %}{{ m.content }}{% endfor %}", "their number"),
        ("{{ strftime_now('%Y') }}" + each_message(TURN), "strftime_now"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}", "fails on a user's message .*end of template"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "too long",
        ),
    ],
)
def test_what_tables_cannot_do_is_refused(source, cause, monkeypatch):
    monkeypatch.setattr(templates, "_MOST_LINES", 1_000_000)
    with pytest.raises(UnsupportedTemplateError, match=cause):
        learned(source)
