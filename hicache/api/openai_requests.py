"""The bodies of OpenAI's requests. A field that would change the answer is honoured or refused."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator
from starlette.requests import Request

from hicache.api.http import engine_of
from hicache.engine.request import CacheOptions, Prompt
from hicache.errors import RequestError
from hicache.sampler.params import MAX_LOGPROBS, SamplingParams

# Clients send these as a matter of course. Each is accepted only at a value that does nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "typical_p": [1],
    "min_tokens": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_WITHOUT_EFFECT = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in cls.neutral_values.items():
            if body.get(name) not in (None, *neutral):
                raise ValueError(f"{name} is not supported, except as {json.dumps(neutral[0])}")
        ignored = cls.neutral_values.keys() | cls.without_effect
        return {name: value for name, value in body.items() if value is not None and name not in ignored}

    neutral_values: ClassVar[dict[str, list[Any]]] = {}
    without_effect: ClassVar[set[str]] = set()


class _StreamOptions(_Schema):
    without_effect = {"include_obfuscation", "continuous_usage_stats"}

    include_usage: bool = False


class _TextPart(_Schema):
    without_effect = {"cache_control"}

    type: str
    text: str

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind != "text":
            raise ValueError(f"{kind[:40]!r} content is not supported, only 'text'")
        return kind


class _Message(_Schema):
    neutral_values = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


def _unwrap_batch_of_one(prompt: Any) -> Any:
    if not isinstance(prompt, list) or not prompt or not isinstance(prompt[0], str | list):
        return prompt
    if len(prompt) > 1:
        raise ValueError("a batch of prompts is not supported; send a request for each")
    return prompt[0]


Messages = Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
TextOrTokens = Annotated[str | Annotated[list[StrictInt], Field(fail_fast=True)], BeforeValidator(_unwrap_batch_of_one)]


def conversation(messages: Messages) -> Prompt:
    return [message.for_template() for message in messages]


class Generation(_Schema):
    """What chat and completions have in common. `SamplingParams` checks the ranges."""

    neutral_values = _NEUTRAL_VALUES
    without_effect = _WITHOUT_EFFECT

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str | None = None
    cache_storage: bool = True
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    stop_token_ids: list[int] = Field([], fail_fast=True)
    ignore_eos: bool = False

    def cache_options(self, request: Request) -> CacheOptions:
        """Raises if the body names a model that is not served."""
        served = engine_of(request).core.model_name
        if self.model and self.model != served:
            message = f"the model {self.model[:200]!r} is not served here; {served!r} is"
            raise RequestError(message, "model", "model_not_found")
        return {"tenant": request.state.tenant, "cache_salt": self.cache_salt, "cache_storage": self.cache_storage}

    def _params(self, **overrides: Any) -> SamplingParams:
        shared = SamplingParams.model_fields.keys() & Generation.model_fields.keys()
        return SamplingParams(**(self.model_dump(include=shared) | overrides))


class ChatRequest(Generation):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def translate(self) -> tuple[Prompt, SamplingParams]:
        params = self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return conversation(self.messages), params


class CompletionRequest(Generation):
    prompt: TextOrTokens
    max_tokens: int | None = 16
    logprobs: int | None = None

    def translate(self) -> tuple[Prompt, SamplingParams]:
        return self.prompt, self._params(logprobs=self.logprobs)
