"""Small chat templates in the form of families whose checkpoints come without one."""

from moesplit.text.special_tokens import DSML

_DEEPSEEK = """{{ tools | tojson }}
{% for m in messages %}
[{{ m.role }}]{{ m.content }}
{% if m.tool_calls %}
<@function_calls>
{% for call in m.tool_calls %}
<@invoke name="{{ call.function.name }}">
{% for key, value in call.function.arguments | items %}
<@parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
{{- value if value is string else value | tojson }}</@parameter>
{% endfor %}
</@invoke>
{% endfor %}
</@function_calls>
{% endif %}
{% endfor %}
[assistant]<think>{{ '' if thinking else '</think>' }}""".replace("@", DSML)

_MINIMAX = """{% macro element(key, value) %}
@<{{ key }}>{% if value is mapping %}
{% for inner, each in value | items %}{{ element(inner, each) }}{% endfor %}
{% elif value is string %}{{ value }}{% elif value is sequence %}
{% for each in value %}{{ element('item', each) }}{% endfor %}
{% else %}{{ value | tojson }}{% endif %}@</{{ key }}>{% endmacro %}
{{ tools | tojson }}
{% for m in messages %}
[{{ m.role }}]{% if m.reasoning_content %}<mm:think>{{ m.reasoning_content }}</mm:think>{% endif %}
{{ m.content }}{% if m.tool_calls %}@<tool_call>
{% for call in m.tool_calls %}
@<invoke name="{{ call.function.name }}">
{%- for key, value in call.function.arguments | items %}{{ element(key, value) }}{% endfor %}
@</invoke>
{% endfor %}
@</tool_call>{% endif +%}
{% endfor %}
[assistant]{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}
""".replace("@", "]<]minimax[>[")

_KIMI = """{% if (thinking_effort or 'max') not in ['low', 'high', 'max'] %}
{{ raise_exception('no such effort') }}
{% endif %}
{{ tools | tojson }} at effort {{ thinking_effort }}
{% for m in messages %}
@message role="{{ m.role }}"$
{%- if m.role == 'assistant' %}@think${{ m.reasoning_content }}^think$@response${% endif %}
{{ m.content }}{% if m.role == 'assistant' %}^response${% endif %}
{% if m.tool_calls %}@tools${% for call in m.tool_calls %}
@call tool="{{ call.function.name }}" index="{{ loop.index }}"$
{%- for key, value in call.function.arguments | items %}
{% set kinds = {'"': 'string', '{': 'object', '[': 'array', 't': 'boolean', 'f': 'boolean'} %}
{% set kind = 'null' if value is none else kinds.get((value | tojson)[0], 'number') %}
@argument key="{{ key }}" type="{{ kind }}"$
{{- value if value is string else value | tojson }}^argument$
{%- endfor %}^call${% endfor %}^tools${% endif %}^message$
{% endfor %}
@message role="assistant"$@{{ 'response' if thinking is false else 'think' }}$"""

LOOK_ALIKES = {
    "DSML": _DEEPSEEK,
    "DeepSeek-V4": _DEEPSEEK.replace("function_calls", "tool_calls"),
    "MiniMax-M3": _MINIMAX,
    "Kimi-K3": _KIMI.replace("@", "<|open|>").replace("^", "<|close|>").replace("$", "<|sep|>"),
}
