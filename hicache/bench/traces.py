"""Reads JSON Lines files of traffic: Mooncake-format traces, and logs of real requests."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from hicache.errors import ConfigError, describe_invalid

_MOONCAKE_BLOCK_TOKENS = 512


class TracedRequest(BaseModel):
    """Equal ids after equal ids stand for equal blocks of tokens."""

    model_config = ConfigDict(allow_inf_nan=False)

    timestamp: float = 0  # milliseconds
    hash_ids: list[int] = Field(fail_fast=True)
    input_length: NonNegativeInt | None = None
    output_length: NonNegativeInt = 1
    block_size: PositiveInt | None = None
    reply_hash_ids: list[int] | None = Field(None, fail_fast=True)  # the blocks that the reply completed


class LoggedRequest(BaseModel):
    """The body of a chat or a completion, bare or under `body` as in OpenAI's batch files."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    timestamp: float = 0
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)] | None = None
    prompt: str | Annotated[list[NonNegativeInt], Field(fail_fast=True)] | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, line: dict[str, Any]) -> dict[str, Any]:
        body = line["body"] if isinstance(line.get("body"), dict) else line
        if not (body.get("messages") or body.get("prompt")):
            raise ValueError("it has no hash_ids, messages or prompt")
        return {"timestamp": line.get("timestamp", 0)} | body

    @property
    def body(self) -> dict[str, Any]:
        return self.model_dump(exclude={"timestamp"}, exclude_none=True)


def read_requests(path: Path) -> list[TracedRequest] | list[LoggedRequest]:
    """In order of time. The first line decides which kind of file it is."""
    requests: list[Any] = []
    try:
        # A stray byte becomes a bad line, which is named, or a harmless character in a prompt.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    requests.append(_parse(line, type(requests[0]) if requests else None, f"{path}, line {number}"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if not requests:
        raise ConfigError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)


def block_tokens_of(trace: list[TracedRequest]) -> int:
    """As the trace states it, or else the power of two that fits its lengths."""
    if len(stated := {request.block_size for request in trace}) > 1:
        raise ConfigError("the trace mixes several block sizes")
    longest = max(trace, key=lambda request: len(request.hash_ids))
    if not longest.hash_ids:
        raise ConfigError("the trace has no blocks")
    tokens_each = (longest.input_length or 0) / len(longest.hash_ids)
    return stated.pop() or (1 << max(math.ceil(math.log2(tokens_each)), 0) if tokens_each else _MOONCAKE_BLOCK_TOKENS)


def as_text(body: dict[str, Any]) -> str:
    """A request's prompt, such that two share a prefix where their tokens would. A token id is a character."""
    if not body.get("messages"):
        prompt = body["prompt"]
        return prompt if isinstance(prompt, str) else "".join(chr(token % 0x110000) for token in prompt)
    parts = [body["tools"]] if body.get("tools") else []
    parts += [message[field] for message in body["messages"] for field in sorted(message, key="role".__ne__)]
    return "".join(f"{part if isinstance(part, str) else json.dumps(part)}\0" for part in parts)


def _parse(line: str, kind: type[BaseModel] | None, place: str) -> BaseModel:
    try:
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise ConfigError(f"{place}: not a JSON object")
        return (kind or (TracedRequest if "hash_ids" in fields else LoggedRequest)).model_validate(fields)
    except ValidationError as error:
        raise ConfigError(f"{place}: {describe_invalid(error)[0]}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{place}: not JSON in UTF-8: {error.msg}, column {error.pos + 1}") from None
    except RecursionError:
        raise ConfigError(f"{place}: nested too deeply") from None
