"""One call as each family writes it, and the means to try a format's reader and grammar."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from gateway import tool_formats
from gateway.conversation import (
    Arguments,
    Call,
    CallAborted,
    CallProgress,
    CallStart,
    Conversation,
    Message,
    Text,
    Thought,
    Tool,
)
from gateway.reading import reader_for
from gateway.reading.names import ToolNames
from gateway.reading.reader import ReaderSettings
from gateway.tool_formats.grammars import grammar_for
from moesplit.text.special_tokens import any_of
from tests.support.gateway.look_alikes import LOOK_ALIKES

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/n"},
    "flags": {"type": "array"},
}
SCHEMA = {
    "properties": PROPERTIES,
    "required": ["text", "count"],
    "$defs": {"n": {"type": "integer"}},
}
TOOLS = [Tool("say", "", SCHEMA), Tool("wait")]
ARGS = '{"text": "12", "count": 3, "flags": [true]}'
CALL = Call("say", ARGS)
OBJECT = f'{{"name": "say", "arguments": {ARGS}}}'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def k3(text):
    return text.replace("|", "<|sep|>").replace("[", "<|open|>").replace("/", "<|close|>")


M3 = "]<]minimax[>["
DSML = deepseek("|DSML|")
GEMMA_CONTROLS = [
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>", "<|turn>", "<turn|>"),
]

# As the models write them.
WRITTEN = {
    "QWEN": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "GRANITE": f"<|tool_call|>[{OBJECT}]",
    "MISTRAL": f"[TOOL_CALLS][{OBJECT}]",
    "QWEN_CODER": "<tool_call>\n<function=say>\n<parameter=text>\n12\n</parameter>\n"
    "<parameter=count>\n3\n</parameter>\n"
    "<parameter=flags>\n[true]\n</parameter>\n</function>\n</tool_call>",
    "GLM": "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n"
    "<arg_key>count</arg_key>\n"
    "<arg_value>3</arg_value>\n<arg_key>flags</arg_key>\n<arg_value>[true]</arg_value>\n</tool_call>",
    "MINIMAX": '<minimax:tool_call>\n<invoke name="say">\n<parameter name="text">12</parameter>\n'
    '<parameter name="count">3</parameter>\n<parameter name="flags">[true]</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "DEEPSEEK": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>say<|tool_sep|>{ARGS}<|tool_call_end|><|tool_calls_end|>"
    ),
    "DEEPSEEK_R1": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>say\n```json\n{ARGS}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    ),
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.say:0"
    f"<|tool_call_argument_begin|>{ARGS}<|tool_call_end|><|tool_calls_section_end|>",
    "HARMONY": f"<|channel|>commentary to=functions.say <|constrain|>json<|message|>{ARGS}",
}
WRITTEN["GEMMA"] = '<|tool_call>call:say{count:3,flags:[true],text:<|"|>12<|"|>}<tool_call|>'
WRITTEN["DEEPSEEK_V3_2"] = (
    '<@function_calls>\n<@invoke name="say">\n'
    '<@parameter name="text" string="true">12</@parameter>\n'
    '<@parameter name="count" string="false">3</@parameter>\n'
    '<@parameter name="flags" string="false">[true]</@parameter>\n</@invoke>\n</@function_calls>'
).replace("@", DSML)
WRITTEN["DEEPSEEK_V4"] = WRITTEN["DEEPSEEK_V3_2"].replace("function_calls", "tool_calls")
WRITTEN["MINIMAX_M3"] = (
    '<tool_call>\n<invoke name="say"><text>12</text><count>3</count>'
    "<flags><item>true</item></flags></invoke>\n</tool_call>"
).replace("<", f"{M3}<")
WRITTEN["KIMI_K3"] = k3(
    '[tools|[call tool="say" index="1"|[argument key="text" type="string"|12/argument|'
    '[argument key="count" type="number"|3/argument|'
    '[argument key="flags" type="array"|VALUE/argument|/call|/tools|'
).replace("VALUE", "[true]")
WRITTEN["GLM_4_7"] = WRITTEN["GLM"].replace("\n", "")
THOUGHTS = dict.fromkeys(WRITTEN, "<think>\nhm\n</think>\n\n")
THOUGHTS["MINIMAX_M3"] = "<mm:think>hm</mm:think>"
THOUGHTS["KIMI_K3"] = k3("[think|hm/think|[response|/response|")
THOUGHTS["GEMMA"] = "<|channel>thought\nhm\n<channel|>"
THOUGHTS["HARMONY"] = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def source_of(template, shared):
    path = shared / "templates" / f"{template}.jinja"
    return LOOK_ALIKES.get(template) or path.read_text()


def reader_of(name, stage="free", tools=TOOLS, allowed=None, **options):
    names = ToolNames(tools, allowed) if tools else None
    return reader_for(ReaderSettings(getattr(tool_formats, name), stage, names, **options))


def stream(name, pieces, stage="free", tools=TOOLS, is_cut=False, **options):
    """All parts, with neighbouring pieces joined."""
    reader = reader_of(name, stage, tools, **options)
    parts = [part for piece in pieces for part in reader.feed(piece)]
    merged = []
    for kind, group in groupby(parts + reader.feed("", True, is_cut), type):
        run = list(group)
        is_piece = kind in (Text, Thought, Arguments)
        merged += [kind("".join(part.text for part in run))] if is_piece else run
    return merged


def read(name, pieces, stage="free", tools=TOOLS, **options):
    """As a whole reply has it. Each call must have been streamed, and no other may be valid."""
    parts = stream(name, pieces, stage, tools, **options)
    whole = []
    for at, part in enumerate(parts):
        if isinstance(part, Call):
            assert parts[at - 2 : at] == [CallStart(part.name), Arguments(part.arguments)]
        if isinstance(part, CallStart):
            assert isinstance(parts[at + 2], Call | CallAborted)
        if isinstance(part, CallAborted):
            with pytest.raises(ValueError):
                json.loads(parts[at - 1].text)
        if isinstance(part, Text | Thought) and whole and type(whole[-1]) is type(part):
            whole[-1] = type(part)(whole[-1].text + part.text)
        elif not isinstance(part, CallProgress):
            whole.append(part)
    return whole


CONTROLS = [
    *(
        "<|tool_call|>",
        "[TOOL_CALLS]",
        "</arg_value>",
        "<|end|>",
        "<|start|>",
        "<|channel|>",
        "<|message|>",
        "<|constrain|>",
    ),
    *("<|tool_call_begin|>", "<|tool_call_end|>", deepseek("<|tool_sep|>"), "<eos>"),
    *GEMMA_CONTROLS,
    *(DSML, "<arg_key>", "</arg_key>", "<arg_value>"),
    *(M3, "<|open|>", "<|sep|>", "<|close|>"),
]


def allows(name, text, stage="free", loose=False, **options):
    ids = {control: 256 + index for index, control in enumerate(CONTROLS)}

    class Vocabulary(SimpleNamespace):
        def __call__(self, text):
            return list(text)

    tokens = [bytes([byte]) for byte in range(256)] + [control.encode() for control in CONTROLS]
    outline = Vocabulary(
        tokens=tokens,
        special_token_ids=[*ids.values()],
        eos_token_id=ids["<eos>"],
        bos_token_id=None,
    )
    conversation = Conversation(
        [Message("user")], **{"tools": TOOLS, "tool_choice": "required"} | options
    )
    grammar = grammar_for(conversation, getattr(tool_formats, name), ids, stage, loose)
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(outline)), grammar, log_level=0)
    assert not matcher.get_error()
    parts = any_of(CONTROLS).split(text + "<eos>")
    for token in (
        t for i, part in enumerate(parts) for t in ([ids[part]] if i % 2 else part.encode())
    ):
        if not (
            matcher.compute_bitmask()[token // 8] >> token % 8 & 1 and matcher.consume_token(token)
        ):
            return False
    return True
