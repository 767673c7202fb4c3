"""The output items of OpenAI's Responses, and the events that build them up."""

import itertools
import json
from collections.abc import Iterator

from gateway.conversation import Arguments, Call, CallStart, Json, Part, Text, Thought, new_id
from gateway.dialects.custom_tools import InputStream
from gateway.dialects.openai import TokenLogprob
from gateway.dialects.responses_items import ARGUMENT_FIELDS, sealed
from gateway.dialects.responses_tools import Declared

_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_ID_PREFIXES = {"shell": "sh_", "local_shell": "lsh_", "apply_patch": "apc_", "tool_search": "tsc_"}


class Output:
    def __init__(self, tools: list[Declared], seals_reasoning: bool) -> None:
        self.items: list[Json] = []
        self.logprobs: list[TokenLogprob] = []  # of tokens whose text has not been sent yet
        self._tools = {each.tool.name: each for each in tools}
        self._seals_reasoning = seals_reasoning
        self._numbers = itertools.count()
        self._open_type = ""  # of the last item, until that is done
        self._input: InputStream | None = None

    @property
    def is_reasoning(self) -> bool:
        return self._open_type == "reasoning"

    def event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def add(self, part: Part) -> Iterator[Json]:
        if isinstance(part, Text | Thought):
            yield from self._write(part)
        elif isinstance(part, CallStart):
            yield from self._start_call(part)
        elif isinstance(part, Arguments):
            yield from self._extend_call(self._input.feed(part.text) if self._input else part.text)
        elif isinstance(part, Call):
            yield from self._finish_call(part)
        elif self._open_type in _CALL_FIELDS:
            if self._input:  # nothing shows that this is unfinished, so a client might run it
                self.items[-1]["input"] = ""
            yield self._done("incomplete")
        self.logprobs = []

    def close(self, status: str) -> Iterator[Json]:
        if self._open_type not in ("message", "reasoning"):
            return
        item = self.items[-1]
        content = item["content"][0]
        logprobs = content.get("logprobs", [])
        kind = f"{content['type']}.done"
        yield self._item_event(kind, content_index=0, text=content["text"], logprobs=logprobs)
        yield self._item_event("content_part.done", content_index=0, part=content)
        if self.is_reasoning and self._seals_reasoning:
            item["encrypted_content"] = sealed(content["text"])
        yield self._done(status)

    def _write(self, part: Text | Thought) -> Iterator[Json]:
        is_text = isinstance(part, Text)
        if self._open_type != ("message" if is_text else "reasoning"):
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            content: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            if not is_text:
                item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
                content = {"type": "reasoning_text", "text": ""}
            yield from self._open(item | {"content": []})
            self.items[-1]["content"].append(content)
            yield self._item_event("content_part.added", content_index=0, part=content)
        content = self.items[-1]["content"][0]
        content["text"] += part.text
        logprobs = self.logprobs if is_text else []
        content.get("logprobs", []).extend(logprobs)
        kind = f"{content['type']}.delta"
        yield self._item_event(kind, content_index=0, delta=part.text, logprobs=logprobs)

    def _start_call(self, call: CallStart) -> Iterator[Json]:
        known = self._tools.get(call.name)
        tool_type = known.own.type if known else "function"
        self._input = InputStream() if tool_type == "custom" else None
        yield from self.close("completed")
        if tool_type in ARGUMENT_FIELDS:  # its arguments are an object, so it is sent whole
            return
        kind = "custom_tool_call" if self._input else "function_call"
        item = {"id": new_id("ctc_" if self._input else "fc_"), "type": kind, "call_id": call.id}
        item["name"] = (known and known.own.name) or call.name
        if known and known.namespace:
            item["namespace"] = known.namespace
        yield from self._open(item | {_CALL_FIELDS[kind]: ""})

    def _extend_call(self, text: str) -> Iterator[Json]:
        if text and self._open_type:
            key = _CALL_FIELDS[self._open_type]
            self.items[-1][key] += text
            yield self._item_event(f"{self._open_type}_{key}.delta", delta=text)

    def _finish_call(self, call: Call) -> Iterator[Json]:
        if self._open_type:
            yield from self._extend_call(self._input.rest(call.arguments) if self._input else "")
            item = self.items[-1]
            key = _CALL_FIELDS[self._open_type]
            kind = f"{self._open_type}_{key}.done"
            yield self._item_event(kind, name=item["name"], **{key: item[key]})
        else:
            yield from self._open(_typed_call(call))
        yield self._done("completed")

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self.close("completed")
        self.items.append(item | {"status": "in_progress"})
        self._open_type = item["type"]
        yield self.event("output_item.added", output_index=len(self.items) - 1, item=self.items[-1])

    def _done(self, status: str) -> Json:
        self._open_type = ""
        self.items[-1]["status"] = status
        return self.event("output_item.done", output_index=len(self.items) - 1, item=self.items[-1])

    def _item_event(self, kind: str, **fields: object) -> Json:
        index = len(self.items) - 1
        return self.event(kind, item_id=self.items[index]["id"], output_index=index, **fields)


def _typed_call(call: Call) -> Json:
    """Of a tool that is named by its type."""
    arguments = json.loads(call.arguments)
    if call.name == "local_shell":
        arguments = {"type": "exec", "env": {}} | arguments
    item = {"id": new_id(_ID_PREFIXES[call.name]), "type": f"{call.name}_call", "call_id": call.id}
    execution = {"execution": "client"} if call.name == "tool_search" else {}
    return item | execution | {ARGUMENT_FIELDS[call.name]: arguments}
