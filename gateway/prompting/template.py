"""Renders a conversation into prompt pieces, keeping users' text apart from the template's."""

import json
import logging
import re
import secrets
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from gateway.conversation import Call, Conversation, Json, Message, Tool, thinking_variables
from gateway.json_shape import check_arguments
from gateway.prompting import sandbox
from gateway.prompting.capabilities import TemplateCapabilities, probe_capabilities
from gateway.prompting.efforts import nearest_effort
from gateway.prompting.fitting import arguments_of, fit, fit_tool, with_text_before_calls
from gateway.prompting.images import ImageFile, with_image_words
from gateway.prompting.schema_losses import SchemaLosses, SchemaProbe
from gateway.prompting.tool_turns import in_call_order, with_reminders_in_results
from gateway.tool_formats import KIMI_K3, MINIMAX_M3, recognise
from gateway.tool_formats.calls import CHANNEL, MESSAGE, Stage
from moesplit.errors import InvalidRequest
from moesplit.text.special_tokens import any_of, split_at, unfinished
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

_MAX_SPELLINGS = 100_000
_MAX_EFFORT_CHARACTERS = 256


class _ControlTokenEscaper:
    """A control token that a user spells goes through the template as a word nobody can guess."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._secret = secrets.token_hex(16)
        self._count = 0
        self._numbers: dict[str | ImageFile, int] = {}

    def hide(self, value: Any) -> Any:
        match value:
            case str():
                parts = enumerate(split_at(self._pattern, value))
                return "".join(self.word_for(part) if index % 2 else part for index, part in parts)
            case list() | tuple():
                return type(value)(map(self.hide, value))
            case dict():
                return {self.hide(key): self.hide(item) for key, item in value.items()}
            case Call():  # parsed first, since JSON can spell any character as an escape
                arguments = json.dumps(self.hide(arguments_of(value)), ensure_ascii=False)
                return Call(self.hide(value.name), arguments, self.hide(value.id))
            case Message() | Tool():
                return replace(
                    value,
                    **{
                        name: self.hide(getattr(value, name))
                        for name in value.__slots__
                        if name != "role"
                    },
                )
        return value

    def pieces(self, rendered: str) -> list[pb.Piece]:
        hidden = [
            pb.Piece(text=each)
            if isinstance(each, str)
            else pb.Piece(image=each.data, is_optional=each.is_optional)
            for each in self._numbers
        ]
        return [
            hidden[int(part)] if index % 2 else pb.Piece(markup=part)
            for index, part in enumerate(re.split(f"{self._secret}([0-9]+)z", rendered))
            if part
        ]

    def word_for(self, spelling: str | ImageFile) -> str:
        if self._count == _MAX_SPELLINGS:
            raise InvalidRequest(f"the messages spell more than {_MAX_SPELLINGS} control tokens")
        self._count += 1
        return f"{self._secret}{self._numbers.setdefault(spelling, len(self._numbers))}z"


@dataclass(frozen=True, slots=True)
class Prompt:
    pieces: list[pb.Piece]
    stage: Stage


class ChatTemplate:
    """Its methods block."""

    def __init__(self, info: pb.GetModelInfoResponse, source: str | None = None) -> None:
        self._info = info
        self.source = source or info.chat_template
        self.form = recognise(self.source)
        self.can_think = (
            self.form.has_channels or bool(self.form.silent) or self.form.end_think in self.source
        )
        self.control_ids = {token.spelling.decode(): token.id for token in info.control_tokens}
        self._knows_effort = lru_cache(16)(self._try_effort)

    @cached_property
    def _suspects(self) -> re.Pattern[str]:
        """Also a control token's start, which the next text might complete, and its inside, which
        a template might put in brackets."""
        insides = any_of(text[1:-1].removeprefix("/") for text in self.control_ids).pattern
        whole = any_of(self.control_ids).pattern
        start = unfinished(self.control_ids)
        return re.compile(rf"{whole}|{start}(?=\s*+\Z)|\A/?{insides}(?=[>\]]|\Z)")

    @cached_property
    def _capabilities(self) -> TemplateCapabilities:
        return probe_capabilities(self._render, self.form)

    @cached_property
    def _schema_probe(self) -> SchemaProbe:
        return SchemaProbe(lambda schema: self._try([Tool("probe", "It", schema).to_json()], {}))

    def _try_effort(self, effort: str) -> bool:
        return bool(self._try(None, thinking_variables(True) | {"reasoning_effort": effort}))

    def _try(self, tools: list[Json] | None, variables: Json) -> str:
        try:
            return self._render([{"role": "user", "content": "Ask"}], tools, variables)
        except sandbox.TemplateFailure:
            return ""

    def _with_known_effort(self, variables: Json) -> Json:
        wanted = variables.get("reasoning_effort")
        if not isinstance(wanted, str):
            return variables
        effort = nearest_effort(wanted[:_MAX_EFFORT_CHARACTERS], self._knows_effort)
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        return others if effort is None else others | {"reasoning_effort": effort}

    def _with_own_names(self, variables: Json) -> Json:
        """Kimi K3 and MiniMax-M3 have those for the switches of reasoning."""
        own: Json = {}
        if self.form is KIMI_K3 and "reasoning_effort" in variables:
            own["thinking_effort"] = variables["reasoning_effort"]
        if self.form is MINIMAX_M3 and "enable_thinking" in variables:
            own["thinking_mode"] = "enabled" if variables["enable_thinking"] else "disabled"
        return own | variables

    def _render(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        variables: Json | None = None,
        opens_answer: bool = True,
    ) -> str:
        own = {"messages": messages, "add_generation_prompt": opens_answer} | (
            {"tools": tools} if tools else {}
        )
        tokens = {"bos_token": self._info.bos_token, "eos_token": self._info.eos_token}
        return sandbox.render(
            self.source,
            {"tools": None, "documents": None}
            | self._with_own_names(variables or {})
            | own
            | tokens,
        )

    def render(self, conversation: Conversation) -> Prompt:
        if not self.source:
            raise InvalidRequest(
                "this model has no chat template; use /v1/completions, or --chat-template"
            )
        check_arguments(call.arguments for each in conversation.messages for call in each.calls)
        escaper = _ControlTokenEscaper(self._suspects)
        messages = escaper.hide(with_image_words(conversation, self._info, escaper.word_for))
        tools = escaper.hide([tool for tool in conversation.tools if tool.is_listed])
        begun = messages.pop().content if conversation.continues else None
        variables = self._with_known_effort(escaper.hide(conversation.variables))
        capabilities = self._capabilities
        keeps_system = capabilities.keeps_system_after_results and capabilities.keeps_late_system
        messages = with_reminders_in_results(in_call_order(messages), keeps_system)
        opens_answer = conversation.opens_answer or conversation.continues

        def attempt(capabilities: TemplateCapabilities) -> str:
            listed = []
            if tools and capabilities.keeps_tools:
                losses = SchemaLosses(self._schema_probe)
                listed = [fit_tool(tool, losses) for tool in tools]
            return self._render(
                fit(messages, tools, capabilities, self.form), listed, variables, opens_answer
            )

        try:
            rendered = attempt(capabilities)
        except sandbox.TemplateFailure:
            if not (tools and capabilities.keeps_tools):
                raise
            rendered = attempt(replace(capabilities, keeps_tools=False))
            log.info("the chat template fails on a request's tools, so they are listed as JSON")
        if capabilities.misplaces_text:
            rendered = with_text_before_calls(rendered, messages, self.form)
        stage = self._stage(rendered.rstrip())
        if begun is not None:
            opening = f"{CHANNEL}final{MESSAGE}" * self.form.has_channels
            opening += (self.form.end_think + self.form.frame[0]) * (stage == "thinking")
            rendered = rendered + opening + begun
            stage = "answering"
        return Prompt(escaper.pieces(rendered), stage)

    def _stage(self, rendered: str) -> Stage:
        if rendered.endswith(self.form.think):
            return "thinking"
        has_thought = rendered.endswith((self.form.end_think, *self.form.silent))
        return "free" if self.can_think and not has_thought else "answering"
