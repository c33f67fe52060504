"""A tiny model that says what a test tells it to, as far as its grammar allows, and templates to go with it."""

from dataclasses import dataclass, replace

from hicache.engine import intake
from hicache.engine.byte_tokenizer import byte_tokenizer
from tests.checkpoints import VOCAB_SIZE, save_checkpoint

MARKS = "<tool_call> </tool_call> <think> </think> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|python_tag|>"
MARKS += (
    ' <|tool_call> <tool_call|> <|"|> <channel|> <|channel> <|start|> <|channel|> <|message|> <|constrain|> <|end|>'
)

THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"type": "string", "enum": ["C", "F"]},
            "days": {"$ref": "#/$defs/days"},
        },
        "required": ["city"],
        "$defs": {"days": {"type": "array", "items": {"type": "integer"}}},
    },
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "now"})]
TWO_CALLS = (
    '<think>Hm.</think>Sure.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Łódź"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)


def save_marked_checkpoint(folder):
    """Its tokenizer has a special token for each mark of each format."""
    tokenizer = byte_tokenizer(VOCAB_SIZE)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS.split()})
    save_checkpoint(folder, vocab_size=len(tokenizer) + 5)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class Script:
    tokens: list[int]

    def shape(self, draw):
        draw.force(self.tokens[0] if self.tokens else 2)

    def advance(self, token):
        self.tokens = self.tokens[1:]

    def fork(self):
        return replace(self)


def script(monkeypatch, tokenizer, text):
    tokens = tokenizer.encode(text, 10_000)
    monkeypatch.setattr(intake, "_penalties", lambda *_: [Script(tokens)])
