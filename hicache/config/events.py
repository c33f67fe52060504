"""Where KV events go. The fields are those of vLLM's --kv-events-config."""

from typing import Any, Literal

from pydantic import PositiveInt, model_validator
from pydantic_core import from_json

from hicache.config.fields import Group


class KvEventsConfig(Group):
    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool | None = None  # ours alone
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: PositiveInt = 10_000
    hwm: PositiveInt = 100_000

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return from_json(value) if isinstance(value, str) else value

    @property
    def is_on(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"

    @property
    def binds(self) -> bool:
        """Otherwise it connects to a subscriber that listens, as llm-d's does."""
        if self.bind is not None:
            return self.bind
        return "endpoint" not in self.model_fields_set or any(sign in self.endpoint for sign in ("*", "::", "ipc://"))
