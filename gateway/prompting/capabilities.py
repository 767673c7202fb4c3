"""What a template drops or refuses, found by trying it on small conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from gateway.conversation import Json, Tool
from gateway.prompting.sandbox import TemplateFailure
from gateway.tool_formats.calls import CallFormat


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    keeps_system: bool
    forgets_system: bool  # when the last message is not the user's
    keeps_late_system: bool  # where it stands
    keeps_system_after_results: bool  # in a turn of its own
    needs_user: bool
    must_alternate: bool
    keeps_tools: bool
    keeps_calls: bool
    keeps_text_beside_calls: bool
    misplaces_text: bool  # beside calls: after their results, or only in a turn of its own
    keeps_parallel_calls: bool
    keeps_results: bool
    embeds_results: bool  # in the message with their calls, as `tool_responses`
    wants_text_arguments: bool
    empty_content: str | None  # beside calls


def _turn(role: str, content: str | None, **rest: object) -> Json:
    return {"role": role, "content": content, **rest}


def _exchange(count: int, as_text: bool, content: str | None, embeds: bool = False) -> list[Json]:
    arguments = [
        f'{{"key": "Value{i}"}}' if as_text else {"key": f"Value{i}"} for i in range(count)
    ]
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "probe", "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    if embeds:
        responses = [{"name": "probe", "response": f"Result{i}"} for i in range(count)]
        return [
            _turn("user", "Ask0"),
            _turn("assistant", content, tool_calls=calls, tool_responses=responses),
        ]
    results = [_turn("tool", f"Result{i}", tool_call_id=call["id"]) for i, call in enumerate(calls)]
    return [_turn("user", "Ask0"), _turn("assistant", content, tool_calls=calls), *results]


def probe_capabilities(
    render: Callable[[list[Json], list[Json] | None], str], calls: CallFormat
) -> TemplateCapabilities:
    def shows(messages: list[Json], *words: str, tools: list[Json] | None = None) -> str:
        """The prompt, if it has these words in this order."""
        try:
            rest = prompt = render(messages, tools)
        except TemplateFailure:
            return ""
        for word in words:
            _, found, rest = rest.partition(word)
            if not found:
                return ""
        return prompt

    system = _turn("system", "Rule0")
    ask = _turn("user", "Ask0")
    said = _turn("assistant", "Said0")
    render([ask], None)  # if even that fails, nothing can be learnt

    # The best form shows a call's arguments as the model writes them. Of such, the shortest has
    # nothing doubled, escaped or spelled as None.
    written = calls.write_arguments({"key": "Value0"})
    forms = {
        form: shows(_exchange(1, *form), "Value0") for form in product((False, True), ("", None))
    }
    form = min(
        filter(forms.__getitem__, forms),
        key=lambda f: (written not in forms[f], len(forms[f])),
        default=(False, ""),
    )
    embeds = bool(shows(_exchange(1, *form, embeds=True), "Result0"))
    loop = _exchange(1, *form, embeds)
    keeps_results = bool(shows(loop, "Result0"))
    reminded = [system, *loop, _turn("system", "Rule1")]
    late = [system, ask, said, _turn("system", "Rule1"), _turn("user", "Ask1")]
    spoken = _exchange(1, form[0], "Said0", embeds)
    is_late = bool(shows(spoken, *calls.opens[:1], "Result0", "Said0"))
    needs_turn = not (shows(spoken, "Said0") or shows([ask, ask]))
    return TemplateCapabilities(
        keeps_system=bool(shows([system, ask], "Rule0")),
        forgets_system=keeps_results and not shows([system, *loop], "Rule0"),
        keeps_late_system=bool(shows(late, "Rule0", "Said0", "Rule1", "Ask1")),
        keeps_system_after_results=not embeds and bool(shows(reminded, "Result0", "Rule1")),
        needs_user=not shows([system, *loop[1:]]),
        must_alternate=not shows([ask, ask]),
        keeps_tools=bool(shows([ask], "probe0", tools=[Tool("probe0", "Does it").to_json()])),
        keeps_calls=bool(forms[form]),
        keeps_text_beside_calls=bool(shows(_exchange(1, form[0], "Said0"), "Said0")),
        misplaces_text=bool(calls.opens and forms[form]) and (is_late or needs_turn),
        keeps_parallel_calls=not forms[form]
        or bool(shows(_exchange(2, *form), "Value0", "Value1")),
        keeps_results=keeps_results,
        embeds_results=embeds,
        wants_text_arguments=form[0],
        empty_content=form[1],
    )
