"""What a caller may ask of sampling."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from hicache.errors import RequestError, describe_invalid

MAX_LOGPROBS = 20


class SamplingParams(BaseModel):
    """Where temperature, top_k or top_p is unset, the model's generation_config.json decides."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)  # unset: until the context is full
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1: no limit
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to report

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(*describe_invalid(error)) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop or []
