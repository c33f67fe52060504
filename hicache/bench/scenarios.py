"""The seeded workloads of `hicache bench`. Each turns its settings into calls that fit a server."""

import functools
import itertools
import random
from dataclasses import dataclass, replace
from typing import Any

from hicache.bench.client import Client, ServerError, exactly
from hicache.bench.load import Call
from hicache.bench.traces import LoggedRequest, TracedRequest, block_tokens_of
from hicache.bench.workloads import ask, conversations
from hicache.errors import ConfigError

# Each is one token to most tokenizers.
_PROSE = (
    "air back book car child city day door end face field fire food game ground hand head home house land letter life "
    "light line money month morning music name night number paper part people place plan point power river road room "
    "school sea ship side song sound stone story street table thing time town tree voice wall water way week wind word"
)
_WORDS = _PROSE.split()
_TOKEN_IDS = range(10, 250)  # in every vocabulary
_UNSTATED_CONTEXT_TOKENS = 8192
_TEMPLATE_TOKENS = 64  # left for what a chat template adds around a message or two
_QUESTION_TOKENS = 24
_PAGE_TOKENS = 16


@dataclass(frozen=True)
class Target:
    """What a workload has to know of the server."""

    context_tokens: int
    tokens_per_word: float
    refused_fields: frozenset[str]

    @staticmethod
    def probe(client: Client, context_tokens: int | None) -> "Target":
        """Its two requests also warm the server up."""
        body, refused = exactly(2), frozenset[str]()
        try:
            short = client.send({"messages": ask("Warm up.", "Go")} | body)
        except ServerError:  # it is no part of OpenAI's own API
            del body["ignore_eos"]
            short, refused = client.send({"messages": ask("Warm up.", "Go")} | body), frozenset({"ignore_eos"})
        longer = client.send({"messages": ask("Warm up.", " ".join(["Go", *_WORDS]))} | body)
        tokens_per_word = (longer.prompt_tokens - short.prompt_tokens) / len(_WORDS)
        return Target(context_tokens or _UNSTATED_CONTEXT_TOKENS, tokens_per_word or 1, refused)

    def text(self, generator: random.Random, tokens: int) -> str:
        return " ".join(generator.choices(_WORDS, k=max(int(tokens / self.tokens_per_word), 1)))

    def fit(self, wanted: int | None, default: int, others: int, count: int = 1) -> int:
        """The length for each of `count` texts beside `others` tokens. Only a default shrinks to fit."""
        room = int(0.97 * (self.context_tokens - others - _TEMPLATE_TOKENS) / count)  # lengths are estimates
        if (wanted or _PAGE_TOKENS) > room:
            raise ConfigError(f"these prompts and replies do not fit in the context of {self.context_tokens} tokens")
        return wanted or min(default, room)


@dataclass(frozen=True)
class Workload:
    calls: list[Call]
    settings: dict[str, Any]  # as they came out, for the report


def rag(
    target: Target,
    generator: random.Random,
    *,
    requests: int,
    documents: int,
    document_tokens: int | None,
    documents_per_request: int,
    skew: float,
    output_tokens: int,
) -> Workload:
    if documents_per_request > documents:
        raise ConfigError("--documents-per-request is more than --documents")
    tokens = target.fit(document_tokens, 1024, _QUESTION_TOKENS + output_tokens, documents_per_request)
    text = functools.cache(lambda _: target.text(generator, tokens))
    calls = []
    for _ in range(requests):
        # The first few of these are a draw by Zipf's law, without replacement.
        ranks = sorted(range(1, documents + 1), key=lambda rank: generator.expovariate(1) * rank**skew)
        prompt = ask("\n\n".join(map(text, ranks[:documents_per_request])), target.text(generator, _QUESTION_TOKENS))
        calls.append(Call({"messages": prompt} | exactly(output_tokens)))
    return Workload(calls, {"document_tokens": tokens})


def chat(
    target: Target, generator: random.Random, *, chats: int, turns: int, context_tokens: int | None, output_tokens: int
) -> Workload:
    tokens = target.fit(context_tokens, 1024, turns * (_QUESTION_TOKENS + output_tokens + _TEMPLATE_TOKENS // 2))
    contexts = [target.text(generator, tokens) for _ in range(chats)]
    order = generator.sample(list(range(chats)) * turns, chats * turns)
    calls = conversations(contexts, order, lambda _: target.text(generator, _QUESTION_TOKENS), output_tokens)
    return Workload(calls, {"context_tokens": tokens})


def long(
    target: Target,
    generator: random.Random,
    *,
    documents: int,
    questions: int,
    document_tokens: int | None,
    output_tokens: int,
) -> Workload:
    """Each round asks about every document once, in a new order."""
    tokens = target.fit(document_tokens, 16384, _QUESTION_TOKENS + output_tokens)
    texts = [target.text(generator, tokens) for _ in range(documents)]
    order = [text for _ in range(questions) for text in generator.sample(texts, documents)]
    prompts = [ask(text, target.text(generator, _QUESTION_TOKENS)) for text in order]
    return Workload(
        [Call({"messages": prompt} | exactly(output_tokens)) for prompt in prompts], {"document_tokens": tokens}
    )


def replay_trace(
    target: Target,
    generator: random.Random,
    trace: list[TracedRequest],
    block_tokens: int | None,
    output_tokens: int | None,
) -> Workload:
    """Each hash id becomes a block of token ids, as long as lets the longest request fit. Replies shrink alike."""
    own_tokens, context = block_tokens_of(trace), target.context_tokens
    most_blocks = max(len(request.hash_ids) + request.output_length / own_tokens for request in trace)
    fitting_tokens = int(context / most_blocks) // _PAGE_TOKENS * _PAGE_TOKENS
    tokens = block_tokens or min(own_tokens, max(fitting_tokens, _PAGE_TOKENS))
    block = functools.cache(lambda _: generator.choices(_TOKEN_IDS, k=tokens))
    calls, cut = [], 0
    for request in filter(lambda request: request.hash_ids, trace):
        reply_tokens = min(output_tokens or max(round(request.output_length * tokens / own_tokens), 1), context // 2)
        prompt = list(
            itertools.islice(itertools.chain.from_iterable(map(block, request.hash_ids)), context - reply_tokens)
        )
        cut += len(prompt) < len(request.hash_ids) * tokens
        calls.append(Call({"prompt": prompt} | exactly(reply_tokens), (request.timestamp - trace[0].timestamp) / 1e3))
    return Workload(calls, {"block_tokens": tokens, "prompts_cut_to_fit": cut})


def replay_log(log: list[LoggedRequest], output_tokens: int | None) -> Workload:
    calls = []
    for request in log:
        body = request.body
        if output_tokens:
            body = {name: body[name] for name in body.keys() - {"max_completion_tokens"}} | exactly(output_tokens)
        calls.append(Call(body, (request.timestamp - log[0].timestamp) / 1e3))
    return Workload(calls, {})


def paced(
    calls: list[Call], target: Target, generator: random.Random, rate: float | None, speed: float | None
) -> list[Call]:
    """Poisson arrivals at `rate`, or the calls' own times at `speed`, or else all at once."""
    if rate:
        times_s = list(itertools.accumulate((generator.expovariate(rate) for _ in calls[1:]), initial=0.0))
    else:
        times_s = [call.at_s / speed if speed else 0.0 for call in calls]
    return [
        replace(
            call,
            at_s=at_s,
            body={name: value for name, value in call.body.items() if name not in target.refused_fields},
        )
        for call, at_s in zip(calls, times_s, strict=True)
    ]
