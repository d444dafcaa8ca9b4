"""Clients, prompts and schemas that several test files use."""

import json
import uuid

import anthropic
import jsonschema
import openai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192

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
TIME = "What time is it in Rome?"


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


def user(content):
    return {"role": "user", "content": content}


def uncached(sentences):
    """Text that no earlier request began with, of about eight tokens a sentence."""
    return f"Entry {uuid.uuid4().hex[:8]}. " + "A boat drifts down the quiet canal. " * sentences
