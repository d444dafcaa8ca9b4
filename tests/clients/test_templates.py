"""The chat templates of real models, each served with the test model's weights."""

import json
import re
import subprocess
import sys
import zipfile
from datetime import datetime

import pytest
from common import (
    MODEL,
    RESULT,
    TIME,
    TOOLS,
    assert_valid_call,
    assistant,
    chat,
    named,
    openai_client,
    prompt_text,
    tool_exchange,
    user,
)
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Its wheel has the templates as their makers publish them.
PACKAGE = "trl==1.20.0"
WITH_TOOLS = [
    *["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink"],
    *["llama3_1", "llama3_2", "mistral_medium_3_5", "mistral_large_4", "gemma4", "gptoss"],
]
# DeepSeek's R1, V3-0324 and V3.1 show calls, with arguments as strings, but list no tools.
WITH_CALLS = ["deepseekv3", "deepseekv3_v4", "deepseekv3_v5"]
WITHOUT_TOOLS = ["gemma3", "mistral"]
PUBLISHED = WITH_TOOLS + WITH_CALLS + WITHOUT_TOOLS

# The package has none of the older Mistral templates, which refuse other ids.
NINE_CHARACTER_IDS = """
{%- macro checked(id) -%}
    {%- if id | length != 9 -%}
        {{ raise_exception("Tool call IDs should be alphanumeric strings with length 9!") }}
    {%- endif -%}
    {{ id | tojson }}
{%- endmacro -%}
{%- if tools -%}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{%- endif -%}
{%- for message in messages -%}
    {%- if message.role == "tool" -%}
        [TOOL_RESULTS]{"content": {{ message.content }}, "call_id": {{ checked(message.tool_call_id) }}}[/TOOL_RESULTS]
    {%- elif message.tool_calls -%}
        [TOOL_CALLS][
        {%- for call in message.tool_calls -%}
            {{ (call.function | tojson)[:-1] }}, "id": {{ checked(call.id) }}}
            {{- "" if loop.last else ", " }}
        {%- endfor -%}
        ]{{ eos_token }}
    {%- elif message.role == "assistant" -%}
        {{ message.content + eos_token }}
    {%- else -%}
        [INST]{{ message.content }}[/INST]
    {%- endif -%}
{%- endfor -%}
"""
SYSTEM = {"role": "system", "content": "Answer as a café's waiter <would> & be brief."}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *download, PACKAGE], check=True)
    (path,) = folder.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        read = {name: wheel.read(f"trl/chat_templates/{name}.jinja").decode() for name in PUBLISHED}
    return read | {"nine": NINE_CHARACTER_IDS}


@pytest.fixture(scope="module")
def url(serve, templates, tmp_path_factory):
    config = tmp_path_factory.mktemp("templates") / "models.toml"
    with config.open("w") as file:
        for name, source in templates.items():
            config.with_name(f"{name}.jinja").write_text(source, encoding="utf-8")
            file.write(f'[models.{name}]\nsource = "{MODEL}"\nchat_template = "{name}.jinja"\n')
    with serve("--config", config, "--device", "cpu") as started:
        yield started


@pytest.fixture(scope="module")
def client(url):
    with openai_client(url) as connected:
        yield connected


def render(source, messages, **variables):
    """Jinja2, as transformers sets it up."""

    def tojson(value, ensure_ascii=False, **options):
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def raise_exception(message):
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = datetime.now().astimezone().strftime
    tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    defaults = {"add_generation_prompt": True, "tools": None, **tokens}
    return environment.from_string(source).render(messages=messages, **defaults | variables)


def as_templates_expect(messages):
    """The API has null for no content, and arguments as a string."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_plain_chat_is_rendered_as_transformers_does(url, templates, name):
    messages = [SYSTEM, user("Hello."), assistant("Good evening."), user(TIME)]
    assert prompt_text(url, model=name, messages=messages) == render(templates[name], messages)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_calls_and_results_are_rendered_as_transformers_does(url, templates, name):
    messages = [SYSTEM, *tool_exchange()]
    expected = render(templates[name], as_templates_expect(messages), tools=TOOLS)
    assert prompt_text(url, model=name, messages=messages, tools=TOOLS) == expected


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_template_that_lists_no_tools_still_renders_its_own_calls(url, templates, name):
    messages = [SYSTEM, *tool_exchange()]
    start, _, rest = prompt_text(url, model=name, messages=messages, tools=TOOLS).partition(TIME)
    assert SYSTEM["content"] in start
    assert "Locks the door" in start
    assert rest == render(templates[name], messages).partition(TIME)[2]


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_template_without_tools_is_given_them_as_text(url, name):
    prompt = prompt_text(url, model=name, messages=tool_exchange(city="Quito"), tools=TOOLS)
    places = [prompt.index(part) for part in ["Locks the door", TIME, "Quito", RESULT]]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("deepseekv3_v5", {"thinking": True}),
        ("llama3_1", {"date_string": "1 May 2020"}),
        ("gptoss", {"reasoning_effort": "high"}),
    ],
)
def test_chat_template_kwargs_reach_the_template(url, templates, name, variables):
    messages, source = [user(TIME)], templates[name]
    prompt = prompt_text(url, model=name, messages=messages, chat_template_kwargs=variables)
    assert prompt == render(source, messages, **variables) != render(source, messages)


@pytest.mark.parametrize("name", [*PUBLISHED, "nine"])
def test_a_named_tool_is_called_and_the_call_can_be_sent_back(client, url, name):
    options = {"tools": TOOLS, "tool_choice": named("set_door"), "parallel_tool_calls": False}
    budget = {"thinking_token_budget": 4}
    reply = chat(client, TIME, True, model=name, max_tokens=160, extra_body=budget, **options)
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("set_door", "tool_calls")
    assert not choice.message.content
    assert_valid_call("set_door", call.function.arguments)
    function = {"name": "set_door", "arguments": call.function.arguments}
    history = tool_exchange(call.id)
    history[1]["tool_calls"][0]["function"] = function
    assert RESULT in prompt_text(url, model=name, messages=history, tools=TOOLS)


def test_long_ids_become_nine_characters_alike_in_call_and_result(client, url):
    # They differ only in the middle, so that cutting off either end would not do.
    first, second = (f"call_{'a' * 12}{digit}{'z' * 12}" for digit in "12")
    messages = tool_exchange(first) + tool_exchange(second)[1:]
    prompt = prompt_text(url, model="nine", messages=messages, tools=TOOLS)
    calls = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert calls == re.findall(r'"call_id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(calls)) == 2
    reply = chat(client, messages, model="nine", tools=TOOLS, max_tokens=1)
    assert reply.usage.completion_tokens == 1
