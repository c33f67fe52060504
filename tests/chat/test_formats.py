import functools
import json
import random

import jsonschema
import pytest

from hicache import Chat, ConfigError, Engine, RequestError, SamplingParams
from hicache.chat.detection import choose_format
from hicache.chat.formats import Shipped
from hicache.chat.reading import ReplyParser, join_calls
from hicache.chat.template import ChatTemplate
from hicache.engine.byte_tokenizer import byte_tokenizer
from tests.scripted import MARKS, TOOLS, WEATHER, save_marked_checkpoint, script

ARGUMENTS = {"city": 'Łódź "}', "days": [1, 2]}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
BOTH = [("weather", ARGUMENTS), ("now", {})]
NOW = '{"name": "now", "arguments": {}}'

# What shows a format in a template, a reply in it, and that reply's reasoning, content and calls.
REPLIES = {
    "hermes": (
        "<think><tool_call>",
        f'<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        f"<tool_call>\n{NOW}\n</tool_call>",
        ("Hm.", "Sure.", BOTH),
    ),
    "llama": ('"parameters": ', f'{{"name": "weather", "parameters": {JSON}}}', ("", "", BOTH[:1])),
    "mistral list": (
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}, {NOW}]',
        ("", "", BOTH),
    ),
    "mistral": (
        "[THINK][TOOL_CALLS][ARGS]",
        f"[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        ("Hm.", "Sure.", BOTH),
    ),
    "qwen xml": (
        "<think><tool_call><function=",
        '<think>Hm.</think>Sure.\n\n<tool_call>\n<function=weather>\n<parameter=city>\nŁódź "}\n</parameter>\n'
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n"
        "</tool_call>",
        ("Hm.", "Sure.", BOTH),
    ),
    "gemma": (
        "<|channel><|tool_call>",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Łódź "}<|"|>,days:[1,2]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        ("Hm.", "", BOTH),
    ),
    "harmony": (
        "<|channel|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ("Hm.", "", BOTH[:1]),
    ),
}
PROMPT_END = "<|start|>assistant"
QUESTION = [{"role": "user", "content": "Weather?"}]


def template_with(signs):
    return f"{{# tools {signs} #}}{{{{ messages[0].content }}}}{PROMPT_END}"


@functools.cache
def format_of(name):
    return choose_format(ChatTemplate(byte_tokenizer(259), template_with(REPLIES[name][0])), None, "auto", "auto")


def parse(reply_format, text, generator=None, prompt_end=PROMPT_END):
    """In random pieces, or without a generator whole."""
    parser = ReplyParser(functools.partial(reply_format.read, prompt_end), Chat(QUESTION, TOOLS).functions())
    cuts = sorted(generator.choices(range(len(text) + 1), k=len(text) // 2)) if generator else []
    parts = [parser.push(text[start:end], end is None) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    calls = join_calls([call for _, _, calls in parts for call in calls])
    assert len({call.id for call in calls}) == len(calls) and [call.index for call in calls] == [*range(len(calls))]
    return (
        "".join(part[1] for part in parts),
        "".join(part[0] for part in parts),
        [(c.name, c.arguments) for c in calls],
    )


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_parses_the_same_however_it_is_cut(name):
    _, text, expected = REPLIES[name]
    for seed in range(30):
        reasoning, content, calls = parse(format_of(name), text, random.Random(seed))
        assert (reasoning, content, loaded(calls)) == expected


@pytest.mark.parametrize("name", REPLIES)
def test_a_damaged_reply_never_fails_and_streams_as_it_parses_whole(name):
    generator, scraps = random.Random(0), [*MARKS.split(), *'{}[]",:; \n\\<', "[" * 2000, "\\ud800"]
    for _ in range(300):
        text = REPLIES[name][1]
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice(scraps) + text[at + generator.choice([0, 1, 9, 500]) :]
        assert parse(format_of(name), text, generator) == parse(format_of(name), text), text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write  <tool_call> and {then} JSON. "),
        ("llama", ' {"name": "Ada", "age": 3}'),
        ("gemma", "a <|tool_call>b"),
    ],
)
def test_what_only_looks_like_a_call_is_content(name, text):
    assert parse(format_of(name), text, random.Random(0)) == ("", text, [])


def test_arguments_may_come_first_and_the_prompt_may_open_the_reasoning():
    text = f'Hm.</think><tool_call>{{"arguments": {JSON}, "name": "weather"}}</tool_call>'
    assert parse(format_of("hermes"), text, prompt_end="<think>\n") == ("Hm.", "", [("weather", JSON)])


def test_an_unknown_format_is_parsed_from_the_models_response_template():
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>", "content": "text"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
        "content": {"content": "text"},
    }
    template = ChatTemplate(byte_tokenizer(259), template_with(""))
    shipped = choose_format(template, {"start_anchor": PROMPT_END, "fields": fields}, "auto", "auto")
    assert isinstance(shipped, Shipped)
    text = f'<hm>Hm.</hm>Sure.<do>{{"function": {{"name": "weather", "arguments": {JSON}}}}}</do>'
    assert parse(shipped, text, random.Random(0)) == ("Hm.", "Sure.", [("weather", JSON)])
    with pytest.raises(ConfigError, match="--tool-call-parser is x, .*hermes"):
        choose_format(template, None, "x", "auto")


@pytest.fixture(scope="module")
def marked_model(tmp_path_factory):
    return save_marked_checkpoint(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module", params=[(name, marks) for name in REPLIES for marks in ("tokens", "text")], ids=str)
def served(request, marked_model, tiny_model):
    name, marks = request.param
    options = {"device": "cpu", "storage": "none", "device_cache_size": "16MB", "threads": 1}
    model = marked_model if marks == "tokens" else tiny_model
    with Engine(model, chat_template=template_with(REPLIES[name][0]), **options) as engine:
        yield name, engine


def test_the_grammar_lets_a_model_write_its_own_format(served, monkeypatch):
    name, engine = served
    script(monkeypatch, engine._core.tokenizer, REPLIES[name][1])
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}, TOOLS[1]]
    for tools in (TOOLS, strict):
        result = engine.chat(Chat(QUESTION, tools), SamplingParams(max_tokens=400))
        calls = loaded((call.name, call.arguments) for call in result.tool_calls)
        assert (result.reasoning, result.text, calls, result.finish_reason) == (*REPLIES[name][2], "tool_calls")


def test_even_a_random_model_makes_a_valid_call_when_it_must(served):
    properties = {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "place": {"type": "object", "properties": {"far": {"type": "boolean"}}, "additionalProperties": False},
    }
    schema = {"type": "object", "properties": properties, "required": ["code"]}
    tool = {"type": "function", "function": {"name": "pick", "parameters": schema}}
    params = SamplingParams(max_tokens=600, n=6, seed=0, temperature=2, max_reasoning_tokens=0)
    for result in served[1].generate([Chat(QUESTION, [*TOOLS, tool], tool_choice=tool)], params):
        [call] = result.tool_calls
        assert (call.name, result.text, result.finish_reason) == ("pick", "", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})


def test_a_choice_of_a_tool_that_is_not_there_is_refused():
    for tools, choice in [([], "required"), (TOOLS, {"function": {"name": "x"}}), (TOOLS, "any"), (TOOLS * 2, "auto")]:
        with pytest.raises(RequestError):
            Chat(QUESTION, tools, choice)


def test_a_schema_that_cannot_be_compiled_is_refused_only_for_a_strict_tool(served, monkeypatch):
    script(monkeypatch, served[1]._core.tokenizer, "")  # ends as soon as it may
    properties = {"a": {"type": "boolean"}, "b": {"type": "string", "pattern": "(?=x)"}, "c": {"type": "any"}}
    function = {"name": "pick", "parameters": {"type": "object", "properties": properties, "required": ["a"]}}
    closers = dict.fromkeys(served[1]._core.tokenizer.encode("}/", 9), 100)
    params = SamplingParams(max_tokens=200, temperature=0, max_reasoning_tokens=0, logit_bias=closers)
    result = served[1].chat(Chat(QUESTION, [{"function": function}], "required", parallel_tool_calls=False), params)
    assert [call.name for call in result.tool_calls] == ["pick"]
    with pytest.raises(RequestError, match="look-around|any"):
        served[1].chat(Chat(QUESTION, [{"function": function | {"strict": True}}], "required"), params)


@pytest.mark.parametrize(("raw", "nullable"), [('"quoted"', '"quoted"'), ("None", None), ("12", "12")])
def test_a_string_parameter_is_never_read_as_json(raw, nullable):
    properties = {"a": {"type": "string", "minLength": 1}, "b": {"type": ["string", "null"]}}
    read = functools.partial(format_of("qwen xml").read, "")
    pairs = "".join(f"<parameter={key}>\n{raw}\n</parameter>\n" for key in "ab")
    parser = ReplyParser(read, {"f": {"parameters": {"properties": properties}}})
    [call] = parser.push(f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>", True)[2]
    assert json.loads(call.arguments) == {"a": raw, "b": nullable}
