import re

import pytest

from hicache.api import dashboard

DOCUMENT = {"role": "system", "content": "The manual says that the red lever opens the door. " * 4}
CHAT = {"messages": [DOCUMENT, {"role": "user", "content": "Which lever?"}], "max_tokens": 2, "logprobs": True}


def as_holder_of(key):
    return {"Authorization": f"Bearer {key}"}


def cached_tokens(http, key="unused"):
    reply = http.post("/v1/chat/completions", json=CHAT, headers=as_holder_of(key))
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_warm_lookup_purge_and_clear(serve, storage):
    with serve(storage=storage) as http:
        warmed = http.post("/v1/cache/warm", json={"messages": [DOCUMENT], "pin_seconds": 60}).json()
        assert (warmed["stored_tokens"], warmed["pinned_tokens"]) == (224, 224)
        found = http.post("/v1/cache/lookup", json=CHAT).json()
        assert found["cached_tokens"] == found["cached_tokens_by_tier"]["device"] == cached_tokens(http) == 215
        assert (found["miss"]["reason"], found["miss"]["text_after"]) == ("diverged", "user\nWhich lever")

        assert (
            http.post("/v1/cache/purge", json={"messages": [DOCUMENT]}).json()["removed_tokens_by_tier"]["storage"]
            > 224
        )
        assert cached_tokens(http) == 0
        http.post("/flush_cache")
        assert http.post("/hicache/storage-backend/clear").json()["removed_pages"] == 15
        assert cached_tokens(http) == 0
        assert http.post("/v1/cache/purge", json={"all": True}).json()["removed_tokens_by_tier"]["device"] > 0


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("warm", {}, "give prompt or messages"),
        ("lookup", CHAT | {"prompt": "a"}, "not both"),
        ("warm", {"prompt": "a" * 40, "pin_seconds": -1}, "pin_seconds"),
        ("purge", {}, "all: true"),
        ("purge", {"al": True}, "al: not a supported"),
    ],
)
def test_an_unclear_body_gets_a_400(serve, route, body, cause):
    with serve() as http:
        response = http.post(f"/v1/cache/{route}", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_tenant_keeps_its_cache_through_key_rotation_and_shares_it_with_nobody(serve, storage):
    with serve(storage=storage, api_key=["acme=old", "bare==", "acme"]) as http:
        assert [cached_tokens(http, key) > 0 for key in ("old", "old", "bare==", "acme")] == [False, True, False, False]
        http.post("/v1/cache/purge", json={"all": True}, headers=as_holder_of("bare=="))
    with serve(storage=storage, api_key=["acme=new", "bare==", "other=old"]) as http:
        assert [cached_tokens(http, key) > 0 for key in ("new", "bare==", "old")] == [True, False, False]


def test_with_keys_every_route_but_health_needs_one_and_admin_routes_need_theirs(serve):
    with serve(api_key="user", admin_key="admin") as http:
        for route in http.app.routes:
            method = "POST" if "POST" in route.methods else "GET"
            statuses = [
                http.request(method, route.path, headers=as_holder_of(key)).status_code
                for key in ("x", "user", "admin")
            ]
            if re.search("flush|clear|weights|lora", route.path):
                assert statuses[:2] == [401, 403] and statuses[2] in (200, 400, 404), route.path
            else:
                is_open = route.path in ("/health", *dashboard.FILE_PATHS)
                assert statuses[0] == (200 if is_open else 401) and statuses[1] in (200, 400, 404), route.path
        assert http.get("/v1/models", headers={"x-api-key": "user", "Host": "proxy.example"}).status_code == 200
    with serve(api_key="user") as http:
        assert http.post("/flush_cache", headers=as_holder_of("user")).status_code == 403
