"""Chooses a reply's format from the chat template, which GGUF files carry too."""

from typing import Any, TypeVar

from hicache.chat.formats import Harmony, Marked, Reasoning, ReplyFormat, Shipped
from hicache.chat.json_calls import CallSyntax, Hermes, Llama, MistralList, MistralNamed
from hicache.chat.pair_calls import Gemma, QwenXml
from hicache.chat.template import ChatTemplate
from hicache.errors import ConfigError

Choice = TypeVar("Choice")

# A model ends its turn with these after a call, whether or not its files list them as ends.
CALL_ENDS = ("<|call|>", "<|return|>", "<|tool_response>", "<|eom_id|>")

_HARMONY_NAMES = ("harmony", "gpt-oss", "openai", "openai_gptoss")

# Each has the names that select it, ours first, and what its templates hold. The first that matches wins.
_CALLS: list[tuple[CallSyntax, tuple[str, ...], str]] = [
    (QwenXml(), ("qwen3_xml", "qwen3_coder"), "<function="),
    (Gemma(), ("gemma4",), "<|tool_call>"),
    (MistralNamed(), ("mistral",), "[ARGS]"),
    (MistralList(), ("mistral_list",), "[TOOL_CALLS]"),
    (Hermes(), ("hermes", "qwen", "qwen25"), "<tool_call>"),
    (Llama(), ("llama3_json", "llama3"), '"parameters": '),
]
_REASONING: list[tuple[Reasoning | None, tuple[str, ...], str]] = [
    (Reasoning("<think>", "</think>"), ("think", "qwen3", "deepseek_r1", "deepseek-r1"), "think>"),
    (Reasoning("[THINK]", "[/THINK]"), ("mistral",), "[THINK]"),
    (Reasoning("<|channel>thought", "<channel|>"), ("gemma4",), "<|channel>"),
    (None, ("none",), ""),
]


def choose_format(
    template: ChatTemplate, response_template: dict[str, Any] | None, calls_name: str, reasoning_name: str
) -> ReplyFormat:
    names = {calls_name, reasoning_name}
    if names & set(_HARMONY_NAMES) or (names == {"auto"} and "<|channel|>" in template.source):
        return Harmony()
    calls = _choose(_CALLS, calls_name, template.source if template.knows_tools else "", "--tool-call-parser")
    reasoning = _choose(_REASONING, reasoning_name, template.source, "--reasoning-parser")
    if response_template and names == {"auto"} and not calls and (template.knows_tools or not reasoning):
        return Shipped(response_template)
    return Marked(reasoning, calls or Hermes())  # as a template without tools is told to write them


def _choose(table: list[tuple[Choice, tuple[str, ...], str]], name: str, source: str, flag: str) -> Choice | None:
    for choice, names, sign in table:
        if name in names or (name == "auto" and sign in source):
            return choice
    if name != "auto":
        known = ", ".join(["auto", *(names[0] for _, names, _ in table), _HARMONY_NAMES[0]])
        raise ConfigError(f"{flag} is {name}, which is none of {known}")
    return None
