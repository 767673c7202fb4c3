"""Rewrites a conversation into messages that a template will show in full.

Changes are made in place, so that a longer conversation's prompt starts like the shorter one's.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace

from gateway.conversation import Call, Json, Message, Role, Tool
from gateway.prompting.capabilities import SCHEMA_KEYWORDS, TemplateCapabilities
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.values import parse_json


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def arguments_of(call: Call) -> Json:
    try:
        arguments = parse_json(call.arguments.strip() or "{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def _instructions(tools: list[Tool], form: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool.to_json()["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"parameter_name": "value"})])
    return f"# Tools\n\nYou can use these:\n{listed}\n\nTo call one, write this form:\n{example}"


def _loses_parameters(schema: object, capabilities: TemplateCapabilities) -> bool:
    if isinstance(schema, list):
        return any(_loses_parameters(item, capabilities) for item in schema)
    if not isinstance(schema, dict):
        return False
    names = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return (
        (not capabilities.keeps_definitions and "$ref" in schema)
        or (
            not capabilities.keeps_keyword_parameters
            and any(key in names for key in SCHEMA_KEYWORDS)
        )
        or _loses_parameters(list(schema.values()), capabilities)
    )


def fit_tool(tool: Tool, capabilities: TemplateCapabilities) -> Json:
    if _loses_parameters(tool.parameters, capabilities):
        schema = json.dumps(tool.parameters, ensure_ascii=False)
        tool = replace(tool, description=_joined(tool.description, f"All parameters: {schema}"))
    return tool.to_json()


def _with_own_ids(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    # By the id that the client gave. Calls that share one, or have none, are answered in order.
    renamed: dict[str, list[str]] = {}
    count = 0
    for message in messages:
        calls = []
        renamed |= {call.id: [] for call in message.calls}
        for call in message.calls:
            nine = hashlib.sha256(f"{count}".encode()).hexdigest()[:9]
            names = {"any": call.id, "nine": nine, "numbered": f"functions.{call.name}:{count}"}
            renamed[call.id].append(names[form.ids])
            calls.append(replace(call, id=names[form.ids]))
            count += 1
        ids = renamed.get(message.call_id) or ["0" * 9 if form.ids == "nine" else message.call_id]
        is_answered = message.role == "tool" and len(ids) > 1
        yield replace(message, calls=tuple(calls), call_id=ids.pop(0) if is_answered else ids[0])


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message.role == "tool" and waiting:
            yield waiting.pop(
                next((i for i, m in enumerate(waiting) if m.calls[0].id == message.call_id), 0)
            )
        elif message.role != "tool":
            yield from waiting
            waiting = [Message("assistant", calls=(call,)) for call in message.calls]
            if waiting:
                waiting[0] = replace(message, calls=message.calls[:1])
                continue
        yield message
    yield from waiting


def _in_known_roles(
    messages: list[Message], capabilities: TemplateCapabilities, form: CallFormat
) -> Iterator[Message]:
    is_opening = True
    is_called = False
    count = 0
    for message in messages:
        is_opening &= message.role == "system"
        is_called = bool(message.calls) or (is_called and message.role == "tool")
        if message.role == "system" and not (
            capabilities.keeps_system and (is_opening or capabilities.keeps_late_system)
        ):
            yield Message("user", message.content)
        elif message.role == "tool" and not (capabilities.keeps_results and is_called):
            yield Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        elif message.calls and not capabilities.keeps_calls:
            written = form.write([(c.name, arguments_of(c)) for c in message.calls], count)
            yield replace(message, content=_joined(message.content, written), calls=())
        elif message.calls and form.has_channels:  # it refuses both, and shows either as reasoning
            yield replace(
                message, content="", reasoning=_joined(message.reasoning, message.content)
            )
        elif message.calls and capabilities.puts_text_after_results:
            yield replace(message, content="")  # see with_text_before_calls
        elif message.calls and message.content and not capabilities.keeps_text_beside_calls:
            yield Message("assistant", message.content)
            yield replace(message, content="")
        else:
            yield message
        count += len(message.calls)


def _merged(messages: Iterator[Message], must_alternate: bool) -> list[Message]:
    runs: list[list[Message]] = []
    due: Role = "user"  # calls and their results do not count as turns
    for message in messages:
        last = runs[-1][-1] if runs else Message("system")
        is_plain = message.role == last.role != "tool" and not (message.calls or last.calls)
        if runs and is_plain and (must_alternate or (len(runs) == 1 and last.role == "system")):
            runs[-1].append(message)
            continue
        if must_alternate and message.role in ("user", "assistant") and not message.calls:
            runs += [[Message(due)]] * (message.role != due)
            due = "assistant" if message.role == "user" else "user"
        runs.append([message])
    return [replace(run[0], content=_joined(*(m.content for m in run))) for run in runs]


def _to_json(message: Message, capabilities: TemplateCapabilities) -> Json:
    turn: Json = {"role": message.role, "content": message.content}
    if message.name:
        turn["name"] = message.name
    if message.reasoning:
        turn["reasoning_content"] = turn["thinking"] = message.reasoning
    if message.role == "tool":
        turn["tool_call_id"] = message.call_id
    for call in message.calls:
        parsed = arguments_of(call)
        arguments = (
            json.dumps(parsed, ensure_ascii=False) if capabilities.wants_text_arguments else parsed
        )
        function = {"name": call.name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
        turn["content"] = message.content or capabilities.empty_content
    return turn


def fit(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities, form: CallFormat
) -> list[Json]:
    if capabilities.forgets_system and messages and messages[-1].role != "user":
        capabilities = replace(capabilities, keeps_system=False)
    if tools and not capabilities.keeps_tools:
        at = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        messages = [*messages[:at], Message("system", _instructions(tools, form)), *messages[at:]]
    messages = list(_with_own_ids(messages, form))
    if not capabilities.keeps_parallel_calls:
        messages = list(_one_call_each(messages))
    known = _in_known_roles(messages, capabilities, form)
    return [
        _to_json(message, capabilities) for message in _merged(known, capabilities.must_alternate)
    ]


def with_text_before_calls(rendered: str, messages: list[Message], form: CallFormat) -> str:
    """Puts the text beside calls where the model wrote it.

    Gemma's template would put it after their results and end the turn there, with no new one open.
    """
    texts = ["" if i else m.content for m in messages for i in range(len(m.calls))]
    # From the end, since the tools' instructions may have an example of a call.
    start, *rests = rendered.rsplit(form.opens[0], len(texts))
    return start + "".join(
        f"{text}{form.opens[0]}{rest}" for text, rest in zip(texts, rests, strict=False)
    )
