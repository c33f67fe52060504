"""What a caller may ask of sampling."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hicache.errors import RequestError, describe_invalid

MAX_LOGPROBS = 20
MAX_CHOICES = 128
MAX_BEAMS = 32

Word = Annotated[str, Field(min_length=1, max_length=128, pattern=r"\S")]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
]

_GRAMMARS = ("json_schema", "regex", "choice", "grammar")
_NEUTRAL_FOR_BEAMS: dict[str, list[Any]] = {
    "temperature": [0],
    "top_k": [0, -1],
    "top_p": [1],
    "min_p": [0],
    "typical_p": [1],
    "stop": [[]],
    "required_words": [[]],
    "max_reasoning_tokens": [],
}


class SharedParams(BaseModel):
    """The fields that the OpenAI routes take under the same names.

    Where a filter or the repetition penalty is unset, the model's generation_config.json decides.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=0)  # unset: until the context is full
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1: no limit
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    beam_width: int | None = Field(None, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(1, ge=-10, le=10)  # a beam's score is its logprob over its length to this power
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=65536)
    grammar: str | None = None  # Lark or GBNF
    banned_words: list[Word] = Field([], max_length=1024)
    required_words: list[Word] = Field([], max_length=64)
    max_reasoning_tokens: int | None = Field(None, ge=0)


class SamplingParams(SharedParams):
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to report
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs_start: int = Field(1, ge=1)  # the first token to score; the cache serves those before it

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(*describe_invalid(error)) from None

    @property
    def has_grammar(self) -> bool:
        return any(getattr(self, name) is not None for name in _GRAMMARS)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if sum(getattr(self, name) is not None for name in _GRAMMARS) > 1:
            raise ValueError(f"give only one of {', '.join(_GRAMMARS)}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        if not self.beam_width:
            if self.length_penalty != 1:
                raise ValueError("length_penalty applies only to beam search; give beam_width")
            return self
        if self.n > self.beam_width or self.max_tokens == 0:
            raise ValueError("beam search needs n to be at most beam_width, and max_tokens to be above 0")
        for name, neutral in _NEUTRAL_FOR_BEAMS.items():
            if getattr(self, name) not in (None, *neutral):
                raise ValueError(f"{name} does not apply to beam search")
        return self
