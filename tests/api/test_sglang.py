import json

import httpx
import pytest

PARAMS = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def http(thinker_url):
    with httpx.Client(base_url=thinker_url, timeout=60) as http:
        yield http


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def test_generate_reports_hits_and_logprobs_and_streams_the_same(http):
    body = {"text": "A prompt of 27 bytes, here.", "sampling_params": PARAMS, "rid": "r", "extra_key": "generate"}
    assert http.post("/generate", json=body).json()["meta_info"]["cached_tokens"] == 0
    body |= {"return_logprob": True, "logprob_start_len": 20, "top_logprobs_num": 2}
    plain = http.post("/generate", json=body).json()
    *earlier, last = events(http.post("/generate", json=body | {"stream": True}).text.splitlines())
    assert [len(event["output_ids"]) for event in earlier] == [1, 2, 3, 4, 5]
    assert plain["meta_info"].pop("e2e_latency") > 0 < last["meta_info"].pop("e2e_latency") and plain == last
    meta, tokens = plain["meta_info"], http.post("/tokenize", json={"prompt": body["text"]}).json()["tokens"]
    assert (meta["id"], meta["finish_reason"]) == ("r", {"type": "length", "length": 6})
    assert (meta["prompt_tokens"], meta["completion_tokens"], meta["cached_tokens"]) == (27, 6, 20)
    assert [entry[1] for entry in meta["input_token_logprobs"]] == tokens[20:] and meta["input_token_logprobs"][0][
        0
    ] is None
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert http.post("/detokenize", json={"tokens": [tokens, plain["output_ids"]]}).json()["text"] == [
        body["text"],
        plain["text"],
    ]


def test_a_batch_with_a_schema(http):
    params = {"json_schema": '{"enum": [7]}', "n": 2}
    replies = http.post("/generate", json={"input_ids": [[5], [6, 7]], "sampling_params": params}).json()
    assert [(reply["text"], reply["meta_info"]["prompt_tokens"]) for reply in replies] == [("7", 1)] * 2 + [
        ("7", 2)
    ] * 2
    assert replies[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}
    assert http.get("/model_info").json()["model_path"] == "tiny"


def test_an_abort_ends_the_reply_and_its_work(http, eventually):
    body = {"text": "a", "sampling_params": PARAMS | {"max_new_tokens": 2000, "n": 32}, "stream": True, "rid": "long"}
    with http.stream("POST", "/generate", json=body) as response:
        stream = events(response.iter_lines())
        next(stream)
        assert http.post("/abort_request", json={"rid": "long"}).status_code == 200
        *_, last = stream
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    eventually(lambda: http.get("/v1/cache/stats").json()["tiers"]["device"]["pages_in_use"] == 0)
