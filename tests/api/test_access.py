import time

import pytest

from hicache.api import replies
from hicache.engine.platforms.cpu import CpuRunner


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_other_origins_reach_nothing(serve, headers, status):
    with serve() as http:
        assert http.post("/flush_cache", headers=headers).status_code == status


def test_admin_routes_need_the_key_beyond_loopback(serve):
    with serve(host="0.0.0.0") as http:
        assert http.post("/flush_cache").status_code == 403
    with serve(host="0.0.0.0", admin_key="secret") as http:
        statuses = [
            http.post("/flush_cache", headers={"Authorization": f"Bearer {key}"}).status_code for key in ("x", "secret")
        ]
        assert statuses == [403, 200]


def test_health_turns_red_when_the_engine_fails(serve, monkeypatch):
    with serve() as http:
        assert http.get("/health").status_code == 200
        monkeypatch.setattr(CpuRunner, "launch", lambda *_: 1 / 0)
        assert http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["type"] == "server_error"
        assert http.get("/health").status_code == 503


def test_a_long_wait_sends_keep_alives(serve, monkeypatch):
    launch = CpuRunner.launch
    monkeypatch.setattr(replies, "KEEP_ALIVE_S", 0.02)
    monkeypatch.setattr(CpuRunner, "launch", lambda *arguments: time.sleep(0.3) or launch(*arguments))
    with serve() as http:
        events = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "stream": True}).text
    assert events.startswith(": keep-alive\n\n")
    assert '"finish_reason":"length"' in events
