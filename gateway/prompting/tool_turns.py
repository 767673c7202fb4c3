"""Orders a tool loop, so that a template that goes by position shows each result for its call."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from gateway.conversation import Call, Message, joined

NO_RESULT = "[This call has no result.]"

# What agents add after results, in the user's name.
_REMINDER = re.compile(r"<(system[-_]reminder|environment_details)>.*?(?:</\1>|\Z)", re.DOTALL)


def _rounds(messages: list[Message]) -> Iterator[list[Message]]:
    """Each is the assistant's messages in a row, and all others up to its next."""
    current: list[Message] = []
    for message in messages:
        if current and message.role == "assistant" != current[-1].role:
            yield current
            current = []
        current.append(message)
    yield current


def _paired(calls: list[Call], others: list[Message]) -> dict[int, int]:
    """For the index of a call, that of its result. Without ids to tell, they go in order."""
    by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for at, call in enumerate(calls):
        by_id[call.id].append(at)
    pairs = {}
    unmatched = []
    for at, message in enumerate(others):
        if message.role == "tool" and by_id[message.call_id]:
            pairs[by_id[message.call_id].popleft()] = at
        elif message.role == "tool":
            unmatched.append(at)
    unanswered = [at for at in range(len(calls)) if at not in pairs]
    for call_at, result_at in zip(unanswered, unmatched, strict=False):
        if not (calls[call_at].id and others[result_at].call_id):
            pairs[call_at] = result_at
    return pairs


def _as_late_result(message: Message, call: Call | None) -> Message:
    label = f"This is the result of {call.name} with {call.arguments}:" if call else ""
    return as_user_text(replace(message, content=joined(label, message.content)))


def as_user_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def _with_text_moved_up(spoken: list[Message]) -> list[Message]:
    """Text after a call would stand between that and its result."""
    turns: list[Message] = []
    for message in spoken:
        if turns and turns[-1].calls and not message.calls:
            last = turns.pop()
            reasoning = joined(last.reasoning, message.reasoning)
            message = replace(
                last, content=joined(last.content, message.content), reasoning=reasoning
            )
        turns.append(message)
    return turns


def in_call_order(messages: list[Message]) -> Iterator[Message]:
    """Afterwards each tool message follows the message with its call, in the order of the calls."""
    earlier: dict[str, Call] = {}
    for messages_of_round in _rounds(messages):
        spoken = [m for m in messages_of_round if m.role == "assistant"]
        others = messages_of_round[len(spoken) :]
        calls = [call for message in spoken for call in message.calls]
        pairs = _paired(calls, others)
        answered = max(pairs, default=-1) + 1
        first = 0
        for message in _with_text_moved_up(spoken) if pairs else spoken:
            yield message
            for at in range(first, min(first + len(message.calls), answered)):
                result = others[pairs[at]] if at in pairs else Message("tool", NO_RESULT)
                yield replace(result, call_id=calls[at].id)
            first += len(message.calls)
        shown = set(pairs.values())
        for at, message in enumerate(others):
            if message.role != "tool":
                yield message
            elif at not in shown:
                yield _as_late_result(message, earlier.get(message.call_id))
        earlier |= {call.id: call for call in calls if call.id}


def _is_reminder(message: Message, keeps_system: bool) -> bool:
    if message.role == "system":
        return not keeps_system
    is_own_text = bool(_REMINDER.sub("", message.content).strip())
    return message.role == "user" and (message.has_media or not is_own_text)


def with_reminders_in_results(messages: Iterator[Message], keeps_system: bool) -> list[Message]:
    """A user turn would end the tool loop, and templates then drop its reasoning."""
    runs: list[list[Message]] = []
    for message in messages:
        if (runs and runs[-1][0].role == "tool" and _is_reminder(message, keeps_system)) or (
            runs and runs[-1][0].role == "system" and _follows_result(runs, message)
        ):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [replace(run[0], content=joined(*(m.content for m in run))) for run in runs]


def _follows_result(runs: list[list[Message]], message: Message) -> bool:
    """Whether it is a reminder that only a system message parts from a result."""
    return len(runs) > 1 and runs[-2][0].role == "tool" and _is_reminder(message, False)
