"""No body gets a 500, or disturbs another request."""

import copy
import json
import random

import httpx
import pytest

from tests.scripted import TOOLS, WEATHER

SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "seed": 1, "stop": ["a"]}
SAMPLING |= {"repetition_penalty": 1.1, "logit_bias": {"5": 1}, "min_tokens": 1, "stop_token_ids": [9], "n": 1}
PART = [{"type": "text", "text": "a"}]
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": PART},
    {"role": "assistant", "content": "a", "tool_calls": [CALL], "reasoning_content": "a"},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
]
BODIES = {
    "/v1/chat/completions": SAMPLING
    | {
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": "required",
        "max_tokens": 2,
        "chat_template_kwargs": {"a": 1},
    }
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}, "stream": False},
    "/v1/completions": SAMPLING
    | {
        "prompt": [[5, 6]],
        "max_tokens": 9,
        "echo": True,
        "logprobs": 1,
        "banned_words": ["b"],
        "required_words": ["c"],
    },
    "/v1/completions?beams": {
        "prompt": "a",
        "max_tokens": 2,
        "beam_width": 2,
        "length_penalty": 2,
        "grammar": 'start: "ab"',
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": PART},
            {"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"},
        ],
        "tools": [{"type": "function", **WEATHER, "strict": True}],
        "max_output_tokens": 2,
        "reasoning": {"effort": "low"},
        "stream": True,
    },
    "/v1/messages": {
        "system": PART,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": PART}]},
        ],
        "tools": [{"name": "a", "input_schema": WEATHER["parameters"]}],
        "tool_choice": {"type": "tool", "name": "a"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 2,
    },
    "/v1/embeddings": {"input": ["a", "b"], "pooling": "mean", "encoding_format": "base64", "cache_salt": "a"},
    "/generate": {"text": ["a"], "rid": ["r"], "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    | {"sampling_params": SAMPLING | {"max_new_tokens": 2, "json_schema": "{}"}},
    "/tokenize": {"prompt": ["a"], "add_special_tokens": True},
    "/detokenize": {"tokens": [[5]]},
    "/v1/cache/lookup": {"messages": MESSAGES, "tools": TOOLS},
}
VALUES = [None, True, 0, -1, 3, 1e308, 1e-320, 10**30, float("nan"), "", "\0", "<|im_end|>", "é" * 300]
VALUES += [[], [[]], [None], [-1], ["a"], {}, {"a": 1}, {"type": "text"}, {"$ref": "#"}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if not str(key).startswith("max_"):  # without a limit a reply would take long
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", BODIES)
def test_changing_any_part_of_a_body_never_gets_a_500(thinker_url, route):
    generator, statuses = random.Random(0), set()
    with httpx.Client(base_url=thinker_url, timeout=60) as http:
        steady = {"prompt": "a", "max_tokens": 500, "temperature": 0, "ignore_eos": True, "cache_salt": route}
        assert http.post(route, json=BODIES[route]).status_code == 200
        with http.stream("POST", "/v1/completions", json=steady | {"stream": True}) as beside:
            for _ in range(150):
                body = copy.deepcopy(BODIES[route])
                container, key = generator.choice(list(places(body)))
                container[key] = generator.choice(VALUES)
                response = http.post(route, content=json.dumps(body))
                assert response.status_code in (200, 400), (body, response.text)
                statuses.add(response.status_code)
            chunks = [json.loads(line[6:]) for line in beside.iter_lines() if line.startswith("data: {")]
        text = http.post("/v1/completions", json=steady).json()["choices"][0]["text"]
    assert statuses == {200, 400} and "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
