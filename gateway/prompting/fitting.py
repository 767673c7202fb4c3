"""Rewrites a conversation into messages that a template will show in full.

Changes are made in place, so that a longer conversation's prompt starts like the shorter one's.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from gateway.conversation import Call, Json, Message, Role, Tool, joined
from gateway.prompting.capabilities import TemplateCapabilities
from gateway.prompting.schema_losses import SchemaLosses
from gateway.prompting.tool_turns import as_user_text
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.values import parse_json


def arguments_of(call: Call) -> Json:
    try:
        arguments = parse_json(call.arguments.strip() or "{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def _instructions(tools: list[Tool], form: CallFormat) -> str:
    listed = "\n".join(tool.definition for tool in tools)
    example = form.write([("tool_name", {"parameter_name": "value"})])
    return f"# Tools\n\nYou can use these:\n{listed}\n\nTo call one, write this form:\n{example}"


def fit_tool(tool: Tool, losses: SchemaLosses) -> Json:
    if lost := losses.of(tool.parameters):
        note = f"More of its schema: {json.dumps(lost, ensure_ascii=False)}"
        tool = replace(tool, description=f"{tool.description} {note}".lstrip())
    return tool.to_json()


def _with_own_ids(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    unanswered: deque[Call] = deque()
    count = 0
    for message in messages:
        if message.role == "tool":
            yield replace(message, call_id=unanswered.popleft().id)
            continue
        unanswered = deque()
        is_ambiguous = len({call.id for call in message.calls}) < len(message.calls)
        for call in message.calls:
            nine = hashlib.sha256(f"{count}".encode()).hexdigest()[:9]
            ids = {
                "any": nine if is_ambiguous else call.id,
                "nine": nine,
                "numbered": f"functions.{call.name}:{count}",
            }
            unanswered.append(replace(call, id=ids[form.ids]))
            count += 1
        yield replace(message, calls=tuple(unanswered))


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, just before its result."""
    waiting: deque[Message] = deque()
    for message in messages:
        if message.role == "tool":
            yield waiting.popleft()
        else:
            yield from waiting
            waiting = deque(Message("assistant", calls=(call,)) for call in message.calls)
            if waiting:
                waiting[0] = replace(message, calls=message.calls[:1])
                continue
        yield message
    yield from waiting


def _in_known_roles(
    messages: list[Message], capabilities: TemplateCapabilities, form: CallFormat
) -> Iterator[Message]:
    is_opening = True
    count = 0
    for message in messages:
        is_opening &= message.role == "system"
        if message.role == "system" and not (
            capabilities.keeps_system and (is_opening or capabilities.keeps_late_system)
        ):
            yield Message("user", message.content)
        elif message.role == "tool" and not capabilities.keeps_results:
            yield as_user_text(message)
        elif message.calls and not capabilities.keeps_calls:
            written = form.write([(c.name, arguments_of(c)) for c in message.calls], count)
            yield replace(message, content=joined(message.content, written), calls=())
        elif message.calls and form.has_channels:  # it refuses both, and shows either as reasoning
            yield replace(message, content="", reasoning=joined(message.reasoning, message.content))
        elif message.calls and capabilities.misplaces_text:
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
    return [replace(run[0], content=joined(*(m.content for m in run))) for run in runs]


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


def _with_embedded_results(turns: list[Json]) -> list[Json]:
    kept: list[Json] = []
    for turn in turns:
        if turn["role"] == "tool":
            responses = kept[-1].setdefault("tool_responses", [])
            name = kept[-1]["tool_calls"][len(responses)]["function"]["name"]
            responses.append({"name": name, "response": turn["content"]})
        else:
            kept.append(turn)
    return kept


def _lacks_user(messages: list[Message]) -> bool:
    return all(m.role != "user" or m.content.startswith("<tool_response>") for m in messages)


def fit(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities, form: CallFormat
) -> list[Json]:
    """The messages are in the order of `in_call_order`."""
    at = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    if capabilities.needs_user and _lacks_user(messages):
        messages = [*messages[:at], Message("user"), *messages[at:]]
    if capabilities.forgets_system and messages and messages[-1].role != "user":
        capabilities = replace(capabilities, keeps_system=False)
    if tools and not capabilities.keeps_tools:
        messages = [*messages[:at], Message("system", _instructions(tools, form)), *messages[at:]]
    messages = list(_with_own_ids(messages, form))
    if not capabilities.keeps_parallel_calls:
        messages = list(_one_call_each(messages))
    known = _in_known_roles(messages, capabilities, form)
    turns = [_to_json(m, capabilities) for m in _merged(known, capabilities.must_alternate)]
    return _with_embedded_results(turns) if capabilities.embeds_results else turns


def with_text_before_calls(rendered: str, messages: list[Message], form: CallFormat) -> str:
    """Puts the text beside calls where the model wrote it.

    Gemma's template would put it after their results and end the turn there, with no new one open.
    """
    texts = []
    for message in messages:
        if message.calls:
            written = form.write([("name", {})] * len(message.calls))
            texts += [message.content] + [""] * (written.count(form.opens[0]) - 1)
    # From the end, since the tools' instructions may have an example of a call.
    start, *rests = rendered.rsplit(form.opens[0], len(texts))
    return start + "".join(
        f"{text}{form.opens[0]}{rest}" for text, rest in zip(texts, rests, strict=False)
    )
