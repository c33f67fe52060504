"""The official client against a real server and model."""

import json
import socket

import openai
import pydantic
import pytest

from hicache.bench import workloads
from hicache.bench.client import Client
from tests.checkpoints import SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 20}


def test_chat(client):
    reply = client.chat.completions.create(**CHAT)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (37, 8, 45)
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == (SMOLLM, 8192)


def test_a_replys_own_message_goes_back_as_history_and_hits(client):
    first = client.chat.completions.create(**CHAT)
    history = [
        *QUESTION,
        first.choices[0].message.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
    ]
    second = client.chat.completions.create(**CHAT | {"messages": history, "max_completion_tokens": 3})
    assert (second.usage.prompt_tokens_details.cached_tokens, second.usage.completion_tokens) == (44, 3)


@pytest.mark.parametrize(
    "options", [{}, {"stop": "France is P"}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}], ids=str
)
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_chat_stream_joins_to_the_plain_reply(client, options, include_usage):
    request = CHAT | {"logprobs": True, "top_logprobs": 3} | options
    client.chat.completions.create(**request)
    plain = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(**request, stream=True, stream_options={"include_usage": include_usage})
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == plain.choices[0].message.content
    assert [entry for choice in choices for entry in choice.logprobs.content] == plain.choices[0].logprobs.content
    assert (choices[-1].finish_reason, chunks[-1].usage) == (plain.choices[0].finish_reason, plain.usage)
    if "stop" in options:
        assert plain.choices[0].message.content == "The capital of "


@pytest.mark.parametrize("prompt", ["Once upon a time", ["Once upon a time"], [6403, 1980, 253, 655]], ids=str)
def test_completions(client, prompt):
    request = {"model": SMOLLM, "prompt": prompt, "temperature": 0, "logprobs": 2}
    [choice] = client.completions.create(**request).choices
    assert choice.text.startswith(", I was a young man") and choice.finish_reason == "length"
    logprobs = choice.logprobs
    assert len(logprobs.tokens) == 16
    for token, offset, logprob, top in zip(
        logprobs.tokens, logprobs.text_offset, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        assert choice.text[offset:].startswith(token)
        assert len(top) == 2 and top[token] == logprob == max(top.values())
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == choice.text


def test_usage_names_the_tier(client, http):
    def hits():
        usage = client.chat.completions.create(**CHAT, extra_body={"cache_salt": "tiers"}).usage
        return usage.prompt_tokens_details.cached_tokens_by_tier

    assert hits() == {"device": 0, "host": 0, "storage": 0}
    assert hits() == {"device": 36, "host": 0, "storage": 0}
    assert http.post("/flush_cache").status_code == 200
    assert http.get("/v1/cache/stats").json()["tiers"]["device"]["cached_pages"] == 0
    assert hits() == {"device": 0, "host": 0, "storage": 32}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"reasoning_effort": "high"}, "does not reason"),
        ({"response_format": {"json_schema": {"schema": {"const": 1}}}}, "json_schema"),
        ({"regex": "a", "continue_final_message": True}, "has been started"),
        ({"audio": {}}, "audio"),
        ({"temprature": 1}, "temprature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "content is required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_gets_a_400_that_names_the_cause(client, change, cause, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**CHAT, stream=stream, extra_body=change)
    assert cause in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_an_overlong_prompt_and_an_unknown_model_have_their_codes(client):
    with pytest.raises(openai.BadRequestError, match="8192.*9000") as caught:
        client.completions.create(model=SMOLLM, prompt=[5] * 9000)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt="x")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 9999]
)
def test_a_malformed_body_gets_a_400(http, body):
    response = http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_huge_body_gets_a_413(http):
    assert http.post("/v1/completions", content=b" " * (33 << 20)).status_code == 413


def test_a_batch_of_prompts_with_choices_streams_as_it_is_returned(client):
    request = {"model": SMOLLM, "prompt": ["One day", "In Rome, the"], "n": 2, "seed": 1, "max_tokens": 5, "echo": True}
    plain, texts = client.completions.create(**request), [""] * 4
    chunks = list(client.completions.create(**request, stream=True))
    for [choice] in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
    assert texts == [choice.text for choice in plain.choices] and len(set(texts)) == 4
    assert [text[:7] for text in texts] == ["One day", "One day", "In Rome", "In Rome"]
    for usage in (plain.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (6, 20)


def test_echo_scores_a_prompt_as_generating_it_would(client):
    request = {"model": SMOLLM, "temperature": 0, "logprobs": 1}
    [made] = client.completions.create(**request, prompt="Once upon a time", max_tokens=4).choices
    [scored] = client.completions.create(
        **request, prompt=f"Once upon a time{made.text}", max_tokens=0, echo=True
    ).choices
    assert "".join(scored.logprobs.tokens) == scored.text == f"Once upon a time{made.text}"
    assert scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.token_logprobs[4:] == made.logprobs.token_logprobs


def test_structured_output_and_a_forced_call_from_a_model_without_tools(client):
    class Capital(pydantic.BaseModel):
        city: str

    request = CHAT | {"max_tokens": 60, "prompt_cache_key": "a"}
    assert client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed.city == "Paris"
    tools = [openai.pydantic_function_tool(Capital)]
    [choice] = client.chat.completions.parse(
        **request, tools=tools, tool_choice="required", parallel_tool_calls=False
    ).choices
    assert choice.finish_reason == "tool_calls" and isinstance(
        choice.message.tool_calls[0].function.parsed_arguments, Capital
    )


def test_embeddings(client):
    texts = ["A cat sat on the mat.", "Interest rates rose."]
    packed = client.embeddings.create(model=SMOLLM, input=texts)
    [plain] = client.embeddings.create(model=SMOLLM, input=texts[1], encoding_format="float").data
    assert packed.data[0].embedding != packed.data[1].embedding == plain.embedding and len(plain.embedding) == 576
    assert packed.usage.prompt_tokens == 11
    with pytest.raises(openai.BadRequestError, match="576"):
        client.embeddings.create(model=SMOLLM, input="a", dimensions=8)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [5, 8000], ids=["decoding", "prefilling"])
def test_work_stops_when_the_client_leaves(http, eventually, stream, prompt_tokens):
    def stats():
        return http.get("/v1/cache/stats").json()

    before = stats()["computed_tokens"]
    body = json.dumps({"prompt": [9] * prompt_tokens, "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: secret\r\n"
            + f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: stats()["running_requests"] == 1)
    eventually(lambda: stats()["running_requests"] == stats()["tiers"]["device"]["pages_in_use"] == 0)
    assert stats()["computed_tokens"] - before < 3000


def test_the_benchmark_workloads_hit(url):
    client, documents = Client(url, SMOLLM, "secret"), ["Red. " * 40, "Blue. " * 40]
    for replies in (
        workloads.rag(client, documents, 3, 2, 4),
        workloads.chat(client, [d[1:] for d in documents], 3, 2, 4),
    ):
        assert [reply.completion_tokens for reply in replies] == [4] * 6
        assert sum(reply.cached_tokens >= 80 for reply in replies) == 4
