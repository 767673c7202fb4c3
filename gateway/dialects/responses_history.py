"""What Responses keeps between requests: the history that one refers to, and GET and DELETE."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from gateway.conversation import Json
from gateway.dialects.common import MAX_MESSAGES
from gateway.dialects.responses_input import ResponsesRequest
from gateway.dialects.responses_items import Item
from gateway.errors import InvalidField
from gateway.offloading import compute, in_thread
from gateway.response_store import ResponseStore, StoredItem, StoredResponse
from gateway.upstream.balancer import Balancer
from moesplit.errors import InvalidRequest

MAX_HISTORY_BYTES = 32 << 20
_GONE = (
    "was not found. Responses are kept in this gateway's memory, for the key that made them, "
    "until it restarts or needs the room"
)


@dataclass(frozen=True, slots=True)
class Caller:
    store: ResponseStore
    owner: bytes
    query: Mapping[str, str]


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


def _earlier_items(request: ResponsesRequest, caller: Caller) -> tuple[StoredItem, ...]:
    if not request.previous_response_id:
        return ()
    previous = caller.store.response(caller.owner, request.previous_response_id)
    if previous is None:
        error = InvalidField(f"the previous response {request.previous_response_id!r:.80} {_GONE}")
        error.param = "previous_response_id"
        error.openai_code = "previous_response_not_found"
        raise error
    return *previous.history, *previous.output


def _referred(item: Item, caller: Caller) -> StoredItem:
    stored = caller.store.item(caller.owner, item.id)
    if stored is None:
        raise HTTPException(404, f"the item {item.id!r:.80} {_GONE}")
    return stored


def _parsed(items: list[Item | StoredItem]) -> list[Item]:
    return [
        each if isinstance(each, Item) else Item.model_validate_json(each.json) for each in items
    ]


def _stored(items: list[Item | StoredItem]) -> tuple[StoredItem, ...]:
    return tuple(
        each
        if isinstance(each, StoredItem)
        else StoredItem(each.id, each.model_dump_json(exclude_unset=True, by_alias=True).encode())
        for each in items
    )


class History:
    """A request's items, after those of the response that it continues."""

    def __init__(self, request: ResponsesRequest, caller: Caller) -> None:
        self._caller = caller
        self._items: list[Item | StoredItem] = [*_earlier_items(request, caller)]
        for item in request.items:
            self._items.append(_referred(item, caller) if item.type == "item_reference" else item)
        stored_bytes = sum(len(e.json) for e in self._items if isinstance(e, StoredItem))
        self.has_stored_items = stored_bytes > 0  # so it may be far larger than its request
        if len(self._items) > MAX_MESSAGES or stored_bytes > MAX_HISTORY_BYTES:
            raise InvalidRequest(
                f"with what it refers to, a request can have at most {MAX_MESSAGES} items, "
                f"and {MAX_HISTORY_BYTES >> 20} MiB of stored ones"
            )

    async def items(self) -> list[Item]:
        return await (in_thread if self.has_stored_items else compute)(_parsed, self._items)

    async def keep(self, response: Mapping[str, object], output: list[Json]) -> None:
        history = await compute(_stored, self._items)
        head = {key: value for key, value in response.items() if key not in ("tools", "output")}
        stored = StoredResponse(
            StoredItem(str(response["id"]), to_json(head)),
            StoredItem("", to_json(response["tools"])),
            tuple(StoredItem(item["id"], to_json(item)) for item in output),
            history,
        )
        self._caller.store.add(self._caller.owner, stored)


def _found(name: str, caller: Caller) -> StoredResponse:
    stored = caller.store.response(caller.owner, name)
    if stored is None:
        raise HTTPException(404, f"the response {name!r:.80} {_GONE}")
    return stored


async def retrieve(balancer: Balancer, name: str, caller: Caller) -> Json:
    if caller.query.get("stream") == "true":
        raise InvalidRequest("stream is not supported for a stored response")
    stored = _found(name, caller)
    response: Json = json.loads(stored.head.json)
    output = [json.loads(item.json) for item in stored.output]
    return response | {"tools": json.loads(stored.tools.json), "output": output}


async def delete(balancer: Balancer, name: str, caller: Caller) -> Deleted:
    _found(name, caller)
    caller.store.remove(caller.owner, name)
    return {"id": name, "object": "response", "deleted": True}
