"""Clients, requests, prompts and schemas that several test files use."""

import json
import uuid

import anthropic
import jsonschema
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192
END_TOKEN = 2

# The model prefers these greedy answers by a wide margin.
ECHO = "Repeat this sentence: The sky is blue."
ECHOED = "The sky is blue."
STORY = "Write a long story about a dragon."
OVERLONG = "many words " * 5000


def closed(**properties):
    """The schema of an object with exactly these properties."""
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


# These admit only short values, so that a tiny model has to finish.
CITY = closed(city={"type": "string", "enum": ["Rome", "Lima"]})
DOOR = closed(locked={"type": "boolean"})
FUNCTIONS = {
    "get_time": {"name": "get_time", "description": "The time in a city", "parameters": CITY},
    "set_door": {"name": "set_door", "description": "Locks the door", "parameters": DOOR},
}
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
TIME = "What time is it in Rome?"
RESULT = "The bells of the old tower have just struck a quarter past nine in the evening."


def openai_client(url, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct
    )


def anthropic_client(url, **credentials):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    credentials = credentials or {"api_key": "unused"}
    return anthropic.Anthropic(
        base_url=url, max_retries=0, timeout=120, http_client=direct, **credentials
    )


def post(url, **body):
    """For the routes that no client has."""
    with openai.DefaultHttpxClient(trust_env=False, timeout=120) as http:
        reply = http.post(url, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def validated(reply):
    """The clients build their types without checking them."""
    return type(reply).model_validate(reply.to_dict())


def assert_fits(text, schema):
    jsonschema.validate(json.loads(text), schema)


def assert_valid_call(name, arguments):
    assert_fits(arguments, FUNCTIONS[name]["parameters"])


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def turns(prompt):
    return [user(prompt)] if isinstance(prompt, str) else prompt


def tool_exchange(call_id="call12345", city="Rome", result=RESULT):
    """A chat of a question, a call and its result."""
    function = {"name": "get_time", "arguments": json.dumps({"city": city})}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        user(TIME),
        assistant(None) | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def uncached(sentences):
    """Text that no earlier request began with, of about eight tokens a sentence."""
    return f"Entry {uuid.uuid4().hex[:8]}. " + "A boat drifts down the quiet canal. " * sentences


def prompt_text(url, **body):
    """What the model would read, special tokens included."""
    body = {"model": MODEL, **body}
    tokens = post(f"{url}/tokenize", **body)["tokens"]
    return post(f"{url}/detokenize", model=body["model"], tokens=tokens)["prompt"]


def server_events(reply):
    """The JSON of a raw stream, with the events that the clients hide."""
    lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
    return (json.loads(line.removeprefix("data: ")) for line in lines)


def chat_request(prompt, **options):
    defaults = {"model": MODEL, "temperature": 0, "max_tokens": 64}
    return {**defaults, "messages": turns(prompt), **options}


def responses_request(prompt, **options):
    return {"model": MODEL, "temperature": 0, "max_output_tokens": 64, "input": prompt, **options}


def messages_request(prompt, **options):
    # The client has no argument for the temperature.
    defaults = {"model": MODEL, "max_tokens": 64, "extra_body": {"temperature": 0}}
    return {**defaults, "messages": turns(prompt), **options}


def chat(client, prompt, stream=False, **options):
    """A chat completion, sent whole or rebuilt from its chunks."""
    request = chat_request(prompt, **options)
    if not stream:
        return validated(client.chat.completions.create(**request))
    state, usage = ChatCompletionStreamState(), {"include_usage": True}
    for chunk in client.chat.completions.create(**request, stream=True, stream_options=usage):
        validated(chunk)
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def response_events(client, prompt, **options):
    request = responses_request(prompt, **options)
    events = [validated(event) for event in client.responses.create(**request, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def respond(client, prompt, stream=False, **options):
    """A response, sent whole or in the last event."""
    if stream:
        return response_events(client, prompt, **options)[-1].response
    return validated(client.responses.create(**responses_request(prompt, **options)))


def send(client, prompt, stream=False, **options):
    """An Anthropic message, sent whole or rebuilt from its events."""
    request = messages_request(prompt, **options)
    if not stream:
        return validated(client.messages.create(**request))
    with client.messages.stream(**request) as events:
        return anthropic.types.Message.model_validate(events.get_final_message().to_dict())


def text_of(message):
    return "".join(block.text for block in message.content if block.type == "text")


def input_tokens(message):
    """Anthropic's `input_tokens` leaves out what the cache read or wrote."""
    usage = message.usage
    counts = usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    return sum(filter(None, counts))
