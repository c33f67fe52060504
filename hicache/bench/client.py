"""A light streaming client for any OpenAI-compatible server."""

import json
import time
import urllib.request
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Reply:
    text: str
    first_token_s: float
    total_s: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def each_token_s(self) -> float:
        return (self.total_s - self.first_token_s) / (self.completion_tokens - 1)


@dataclass(frozen=True)
class Client:
    url: str
    model: str
    api_key: str = "none"
    timeout_s: float = 900

    def chat(self, messages: Messages, tokens: int) -> Reply:
        """Greedy, and exactly `tokens` long."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        request = urllib.request.Request(
            f"{self.url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json", "Authorization": f"Bearer {self.api_key}"},
        )
        text, first_token_s = "", 0.0
        usage: dict[str, Any] = {}
        start_s = time.perf_counter()
        with urllib.request.urlopen(request, timeout=self.timeout_s) as response:
            for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise RuntimeError(f"the server failed: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    text += choice["delta"].get("content") or ""
                    if not first_token_s and (text or choice["finish_reason"]):
                        first_token_s = time.perf_counter() - start_s
        total_s = time.perf_counter() - start_s
        cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Reply(text, first_token_s, total_s, usage["prompt_tokens"], cached_tokens, usage["completion_tokens"])
