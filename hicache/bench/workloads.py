"""Fixed shared-prefix workloads on a given text, for comparing engines. Each returns every reply that it got."""

import random
from collections.abc import Callable, Sequence

from hicache.bench import load
from hicache.bench.client import Client, Messages, Reply, exactly
from hicache.bench.load import Call

QUESTIONS = [
    "Who are the people in this passage, and how are they related?",
    "Summarise what happens here in a few sentences.",
    "Which places does the text mention?",
    "Describe the mood of the conversation.",
    "What does the main character want?",
    "Quote the most important sentence, and explain it.",
    "How might the story go on from here?",
    "List any disagreements between the speakers.",
    "Is anyone in this text being unfair? Why?",
    "Suggest a title for this chapter.",
    "Explain the passage to a child of ten.",
    "Name one thing that a modern reader would find strange.",
]


class Passages:
    """Cuts a text into passages that never overlap, so that each is cold."""

    def __init__(self, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> None:
        self._tokens = tokens
        self._decode = decode
        self._start = 0

    def take(self, token_count: int) -> str:
        start, self._start = self._start, self._start + token_count
        if self._start > len(self._tokens):
            raise ValueError(f"the text has only {len(self._tokens)} tokens, and the workloads need more")
        return self._decode(self._tokens[start : self._start])


def ask(document: str, question: str) -> Messages:
    return [{"role": "system", "content": document}, {"role": "user", "content": question}]


def concurrently(client: Client, prompts: list[Messages], clients: int, tokens: int) -> list[Reply]:
    calls = [Call({"messages": messages} | exactly(tokens)) for messages in prompts]
    return load.replies(load.run(client, calls, clients))


def rag(client: Client, documents: list[str], questions: int, clients: int, tokens: int, seed: int = 0) -> list[Reply]:
    prompts = [ask(document, question) for document in documents for question in QUESTIONS[:questions]]
    random.Random(seed).shuffle(prompts)
    return concurrently(client, prompts, clients, tokens)


def chat(client: Client, contexts: list[str], turns: int, clients: int, tokens: int) -> list[Reply]:
    """The conversations take their turns in rotation."""
    calls = conversations(
        contexts, list(range(len(contexts))) * turns, lambda turn: QUESTIONS[turn % len(QUESTIONS)], tokens
    )
    return load.replies(load.run(client, calls, clients))


def conversations(contexts: list[str], order: list[int], question: Callable[[int], str], tokens: int) -> list[Call]:
    """`order` says which conversation has each turn. `question` gets the number of the turn within that one."""
    calls, places = [], [list[int]() for _ in contexts]
    for place, owner in enumerate(order):
        earlier = places[owner]
        messages = ask(contexts[owner], question(len(earlier)))
        calls.append(
            Call({"messages": messages[bool(earlier) :]} | exactly(tokens), follows=max(earlier, default=None))
        )
        earlier.append(place)
    return calls
