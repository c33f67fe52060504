"""Shared-prefix workloads. Each returns every reply that it got."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from hicache.bench.client import Client, Messages, Reply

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
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda messages: client.chat(messages, tokens), prompts))


def rag(client: Client, documents: list[str], questions: int, clients: int, tokens: int, seed: int = 0) -> list[Reply]:
    prompts = [ask(document, question) for document in documents for question in QUESTIONS[:questions]]
    random.Random(seed).shuffle(prompts)
    return concurrently(client, prompts, clients, tokens)


def chat(client: Client, contexts: list[str], turns: int, clients: int, tokens: int) -> list[Reply]:
    """After each turn a conversation goes to the back of the line."""
    line: SimpleQueue[Messages] = SimpleQueue()
    for context in contexts:
        line.put([{"role": "system", "content": context}])

    def take_turn(_: int) -> Reply:
        history = line.get(timeout=client.timeout_s)
        history = [*history, {"role": "user", "content": QUESTIONS[len(history) // 2 % len(QUESTIONS)]}]
        reply = client.chat(history, tokens)
        if len(history) // 2 < turns:
            line.put([*history, {"role": "assistant", "content": reply.text}])
        return reply

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(take_turn, range(turns * len(contexts))))
