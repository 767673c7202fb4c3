"""How each family writes tool calls, recognised from its chat template."""

from dataclasses import replace

from gateway.tool_formats.braces import Braces
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.elements import Elements
from gateway.tool_formats.tags import PARAMETER_TAGS, Tags
from moesplit.text.special_tokens import DSML


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}tool{space}{words.replace(' ', space)}{bar}>"


_JSON_HEAD = '{"name": "NAME", "arguments": '

QWEN = CallFormat(
    f"<tool_call>\n{_JSON_HEAD}",
    "}\n</tool_call>",
    opens=("<tool_call>",),
    close="</tool_call>",
    inner_opens=("<function=", "<function name="),
    inner_closes=("</function>",),
)
GRANITE = CallFormat(
    _JSON_HEAD,
    "}",
    opens=("<|tool_call|>", "<tool_call>"),  # the smallest model spells it out, without the bars
    close=None,
    inner_closes=("</tool_call>",),
    begin="<|tool_call|>[",
    separator=", ",
    end="]",
    answer_tags=("<response>", "</response>"),
)
MISTRAL = replace(
    GRANITE,
    opens=("[TOOL_CALLS]",),
    links=("[ARGS]",),
    inner_closes=(),
    begin="[TOOL_CALLS][",
    answer_tags=(),
    ids="nine",
)
QWEN_CODER = replace(
    QWEN,
    head="<tool_call>\n<function=NAME>\n",
    tail="</function>\n</tool_call>",
    notation=PARAMETER_TAGS,
)
GLM = replace(
    QWEN,
    head="<tool_call>NAME\n",
    tail="</tool_call>",
    notation=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n"),
)
GLM_4_7 = replace(
    GLM,
    head="<tool_call>NAME",
    separator="",
    notation=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", ""),
)
MINIMAX = CallFormat(
    '<invoke name="NAME">\n',
    "</invoke>\n",
    opens=("<invoke name=", "<minimax:tool_call>"),
    close="</invoke>",
    begin="<minimax:tool_call>\n",
    separator="",
    end="</minimax:tool_call>",
    notation=Tags('<parameter name="', '">', "</parameter>", "\n"),
)
DEEPSEEK = CallFormat(
    f"{_deepseek('call begin')}NAME{_deepseek('sep')}",
    _deepseek("call end"),
    opens=(_deepseek("call begin"), _deepseek("calls begin")),
    close=_deepseek("call end"),
    links=(_deepseek("sep"), "```json"),
    inner_closes=("```",),
    begin=_deepseek("calls begin"),
    separator="",
    end=_deepseek("calls end"),
)
DEEPSEEK_R1 = replace(
    DEEPSEEK,
    head=f"{_deepseek('call begin')}function{_deepseek('sep')}NAME\n```json\n",
    tail=f"\n```{_deepseek('call end')}",
    separator="\n",
)
DEEPSEEK_V3_2 = replace(
    MINIMAX,
    head=f'<{DSML}invoke name="NAME">\n',
    tail=f"</{DSML}invoke>\n",
    opens=(f"<{DSML}invoke name=", f"<{DSML}function_calls>"),
    close=f"</{DSML}invoke>",
    begin=f"<{DSML}function_calls>\n",
    end=f"</{DSML}function_calls>",
    notation=Tags(
        f'<{DSML}parameter name="',
        '" string="false">',
        f"</{DSML}parameter>",
        "\n",
        before_string='" string="true">',
    ),
    follows_blanks=True,
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V3_2,
    opens=(f"<{DSML}invoke name=", f"<{DSML}tool_calls>"),
    begin=f"<{DSML}tool_calls>\n",
    end=f"</{DSML}tool_calls>",
)
_M3 = "]<]minimax[>["
MINIMAX_M3 = CallFormat(
    f'{_M3}<invoke name="NAME">',
    f"{_M3}</invoke>\n",
    opens=(f"{_M3}<invoke name=", f"{_M3}<tool_call>"),
    close=f"{_M3}</invoke>",
    inner_opens=("<invoke name=", "<tool_call>"),
    inner_closes=("</invoke>", "</tool_call>"),
    begin=f"{_M3}<tool_call>\n",
    separator="",
    end=f"{_M3}</tool_call>",
    notation=Elements(_M3),
    thinks=("<mm:think>",),
    end_think="</mm:think>",
)
KIMI_K3 = CallFormat(
    '<|open|>call tool="NAME" index="INDEX"<|sep|>',
    "<|close|>call<|sep|>",
    opens=("<|open|>call tool=", "<|open|>tools<|sep|>"),
    close="<|close|>call<|sep|>",
    links=("<|sep|>", '<|open|>json type="object"<|sep|>'),
    inner_closes=("<|close|>json<|sep|>",),
    begin="<|open|>tools<|sep|>",
    separator="",
    end="<|close|>tools<|sep|>",
    notation=Tags(
        '<|open|>argument key="',
        '" type="TYPE"<|sep|>',
        "<|close|>argument<|sep|>",
        "",
        before_string='" type="string"<|sep|>',
    ),
    thinks=("<|open|>think<|sep|>",),
    end_think="<|close|>think<|sep|>",
    first_index=1,
    frame=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
GEMMA = CallFormat(
    "<|tool_call>call:NAME",
    "<tool_call|>",
    opens=("<|tool_call>",),
    close="<tool_call|>",
    separator="",
    notation=Braces(),
    name_pattern="call:(.*)",
    thinks=("<|channel>thought", "<|channel>"),
    end_think="<channel|>",
    interleaves=True,
)
KIMI = CallFormat(
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    opens=("<|tool_call_begin|>", "<|tool_calls_section_begin|>"),
    close="<|tool_call_end|>",
    links=("<|tool_call_argument_begin|>",),
    name_pattern=r"(?:functions\.)?(.*?)(?::\d+)?",
    begin="<|tool_calls_section_begin|>",
    separator="",
    end="<|tool_calls_section_end|>",
    ids="numbered",
)
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "",
    opens=(),
    close=None,
    separator=None,
    has_channels=True,
)

_SIGNS = (  # the first whose signs are all there
    (["<|channel|>", "<|message|>"], HARMONY),
    (["<|tool_call>call:"], GEMMA),
    ([DSML, "function_calls"], DEEPSEEK_V3_2),
    ([DSML], DEEPSEEK_V4),
    ([_M3], MINIMAX_M3),
    (["<|open|>", "<|sep|>"], KIMI_K3),
    (["<|tool_calls_section_begin|>"], KIMI),
    (["<minimax:tool_call>"], MINIMAX),
    (["</arg_key><arg_value>"], GLM_4_7),
    (["<arg_key>"], GLM),
    (["<function=", "<parameter="], QWEN_CODER),
    ([_deepseek("sep"), "```json"], DEEPSEEK_R1),
    ([_deepseek("sep")], DEEPSEEK),
    (["[TOOL_CALLS]"], MISTRAL),
    (["<|start_of_role|>", "<|tool_call|>"], GRANITE),
)


def recognise(template: str) -> CallFormat:
    """A template with no format of its own gets Qwen's, which most models have seen."""
    return next((form for signs, form in _SIGNS if all(sign in template for sign in signs)), QWEN)
