"""The official OpenAI client against a real model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from common import ECHO, ECHOED, OVERLONG, assistant, user, validated

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
WEEK = "Monday, Tuesday, Wednesday, Thursday,"


@pytest.fixture
def chat(client, model):
    create = client.chat.completions.create
    return partial(create, model=model, messages=FRANCE, temperature=0, max_tokens=8)


@pytest.fixture
def complete(client, model):
    create = client.completions.create
    return partial(create, model=model, prompt=WEEK, temperature=0, max_tokens=4)


def test_the_model_is_listed_under_its_hub_id(client, model):
    listed, _ = client.models.list()
    assert validated(client.models.retrieve(model)).id == listed.id == model
    assert listed.max_model_len == 8192


def test_a_chat_is_answered_and_can_be_continued(chat):
    reply = validated(chat(max_tokens=200))
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    question = {"role": "user", "content": "And of Italy?"}
    later = chat(messages=[*FRANCE, choice.message, question], max_tokens=20)
    assert "Rome" in later.choices[0].message.content
    assert later.usage.prompt_tokens_details.cached_tokens > 0


def test_a_final_message_can_be_continued(chat):
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    reply = chat(messages=[user(ECHO), assistant("The sky")], extra_body=continuing)
    assert "The sky" + reply.choices[0].message.content == ECHOED


def test_a_streamed_chat_equals_the_whole_one(client, chat):
    options = {"n": 2, "temperature": 1, "seed": -3, "logprobs": True, "top_logprobs": 2}
    whole = validated(chat(**options))
    arguments = chat.keywords | options | {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**arguments) as stream:
        chunks = [validated(event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for got, expected in zip(streamed.choices, whole.choices, strict=True):
        assert got.message.content == expected.message.content
        assert got.logprobs.content == expected.logprobs.content
        assert got.finish_reason == expected.finish_reason


def test_completions_of_a_batch_and_with_a_stop_string(complete):
    batch = validated(complete(prompt=[WEEK, "one, two, three, four,"], max_tokens=1))
    assert [choice.text for choice in batch.choices] == [" Friday", " five"]
    chunks = [chunk.choices[0] for chunk in complete(stop="day,", stream=True)]
    assert "".join(chunk.text for chunk in chunks) == " Fri"
    assert chunks[-1].finish_reason == "stop"


def test_generated_tokens_score_the_same_as_an_uncached_prompt(complete):
    count = 300
    as_ids = {"return_tokens_as_token_ids": True, "ignore_eos": True}
    echo = partial(complete, echo=True, logprobs=1, extra_body=as_ids)
    generated = echo(max_tokens=count, temperature=1, seed=1).choices[0].logprobs
    ids = [int(token.removeprefix("token_id:")) for token in generated.tokens]
    scored = echo(prompt=ids, max_tokens=0)
    assert len(ids) > count
    assert scored.usage.prompt_tokens_details.cached_tokens == 0
    assert scored.choices[0].logprobs.token_logprobs == generated.token_logprobs


def test_concurrent_requests_get_the_answers_they_get_alone(complete):
    def sample(seed):
        return complete(temperature=1.5, seed=seed, logprobs=1).choices[0].to_dict()

    alone = [sample(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sample, range(8))) == alone
    assert len({choice["text"] for choice in alone}) > 1


@pytest.mark.parametrize(
    ("options", "kind", "param", "code"),
    [
        ({"model": "absent"}, openai.NotFoundError, "model", "model_not_found"),
        ({"seed": "lucky"}, openai.BadRequestError, "seed", None),
        (
            {"messages": [user(OVERLONG)], "stream": True},
            openai.BadRequestError,
            "messages",
            "context_length_exceeded",
        ),
        (
            {"extra_body": {"min_tokens": 4}},
            openai.BadRequestError,
            "min_tokens",
            "unsupported_parameter",
        ),
    ],
)
def test_refusals_become_the_clients_exceptions(chat, options, kind, param, code):
    with pytest.raises(kind) as refusal:
        chat(**options)
    assert (refusal.value.param, refusal.value.code) == (param, code)


def test_embeddings_come_as_base64_or_floats(client):
    texts = ["A dog runs along the beach.", "A puppy plays by the sea.", "Taxes are due in April."]
    create = partial(client.embeddings.create, model="embedder", input=texts)
    dog, puppy, taxes = (item.embedding for item in validated(create()).data)
    assert len(dog) == 384
    assert create(encoding_format="float").data[0].embedding == pytest.approx(dog, abs=1e-7)
    near, far = (sum(a * b for a, b in zip(dog, other, strict=True)) for other in (puppy, taxes))
    assert near > 0.4 > far
    with pytest.raises(openai.BadRequestError, match="truncation"):
        create(input="word " * 300)
