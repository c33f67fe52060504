"""/v1/completions."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from hicache.api.bodies import Prompts, TextOrTokens, as_batch
from hicache.api.http import Json, engine_of, read_body
from hicache.api.openai.choices import ChoicesBody, ChoicesWriter
from hicache.api.replies import respond
from hicache.engine.asynchronous import AsyncReply
from hicache.engine.core import Core
from hicache.engine.output import Result
from hicache.sampler.draw import Sample


class CompletionBody(ChoicesBody):
    prompt: Prompts
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = None
    echo: bool = False


class _Writer(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, core: Core, body: CompletionBody, prompts: Sequence[TextOrTokens], reply: AsyncReply) -> None:
        super().__init__(core, body)
        self._body, self._prompts, self._requests, self._tokenizer = body, prompts, reply.requests, core.tokenizer
        self._offsets_chars: Counter[int] = Counter()  # by choice

    def _content(self, result: Result, streamed: bool, is_first: bool) -> Json:
        text, samples = result.text, result.logprobs
        if self._body.echo and is_first:
            prompt, request = self._prompts[result.index // self._body.n], self._requests[result.index // self._body.n]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.excerpt(prompt)) + text
            samples = [Sample(request.tokens[0]), *result.prompt_logprobs, *samples]
        return {
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(result.index, samples),
        }

    def _logprobs(self, choice: int, samples: list[Sample]) -> Json:
        offsets = []
        for sample in samples:
            offsets.append(self._offsets_chars[choice])
            # Counts the bytes that start a character.
            self._offsets_chars[choice] += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(sample.token))
        return {
            "tokens": [self._token_text(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [None if sample.logprob is None else self._alternatives(sample) for sample in samples],
            "text_offset": offsets,
        }

    def _alternatives(self, sample: Sample) -> Json:
        """The chosen token is always among them."""
        pairs = [*sample.top_logprobs, (sample.token, sample.logprob)]
        return {self._token_text(token): logprob for token, logprob in pairs}


async def completions(request: Request) -> Response:
    body, engine = await read_body(request, CompletionBody), engine_of(request)
    prompts = as_batch(body.prompt, body.n)
    params = body.params(logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
    reply = await engine.submit(prompts, params, **body.cache_options(request))
    return await respond(request, reply, _Writer(engine.core, body, prompts, reply), body.stream)
