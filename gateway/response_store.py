"""The responses that a gateway keeps in memory, apart for each API key."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

MAX_STORE_BYTES = 256 << 20
_MAX_OWNERS = 1024
_ITEM_OVERHEAD_BYTES = 400
_REFERENCE_BYTES = 8


@dataclass(frozen=True, slots=True)
class StoredItem:
    id: str
    json: bytes


@dataclass(frozen=True, slots=True)
class StoredResponse:
    head: StoredItem  # its id, and its fields but for the next two
    tools: StoredItem
    output: tuple[StoredItem, ...]
    history: tuple[StoredItem, ...]  # all that came before its output

    @property
    def items(self) -> tuple[StoredItem, ...]:
        return self.head, self.tools, *self.history, *self.output


@dataclass(slots=True)
class _Shared:
    item: StoredItem
    users: int = 0


class _Responses:
    """One owner's. The turns of a conversation share their items, so it costs its length once."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.by_id: OrderedDict[str, StoredResponse] = OrderedDict()  # the last used comes last
        self.items_by_id: dict[str, dict[StoredItem, None]] = {}  # the newest last
        self._shared: dict[StoredItem, _Shared] = {}

    def add(self, response: StoredResponse) -> None:
        head, tools = self._hold([response.head, response.tools])
        output = self._hold(response.output)
        history = self._hold(response.history)
        self.by_id[head.id] = StoredResponse(head, tools, output, history)
        for item in (*history, *output):
            if item.id:
                self.items_by_id.setdefault(item.id, {})[item] = None

    def remove(self, response_id: str) -> None:
        for item in self.by_id.pop(response_id).items:
            shared = self._shared[item]
            shared.users -= 1
            self.size_bytes -= _REFERENCE_BYTES
            if not shared.users:
                del self._shared[item]
                self.size_bytes -= _size_of(item)
                namesakes = self.items_by_id.get(item.id, {})
                namesakes.pop(item, None)
                if not namesakes:
                    self.items_by_id.pop(item.id, None)

    def _hold(self, items: Iterable[StoredItem]) -> tuple[StoredItem, ...]:
        held = []
        for item in items:
            shared = self._shared.setdefault(item, _Shared(item))
            self.size_bytes += _REFERENCE_BYTES + (0 if shared.users else _size_of(item))
            shared.users += 1
            held.append(shared.item)
        return tuple(held)


def _size_of(item: StoredItem) -> int:
    return len(item.json) + len(item.id) + _ITEM_OVERHEAD_BYTES


class ResponseStore:
    """Only for the event loop's thread."""

    def __init__(self, limit_bytes: int = MAX_STORE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._owners: OrderedDict[bytes, _Responses] = OrderedDict()

    @property
    def size_bytes(self) -> int:
        return sum(responses.size_bytes for responses in self._owners.values())

    def add(self, owner: bytes, response: StoredResponse) -> None:
        """Room is taken from the owner who has the most, so that none can push out the others."""
        self._owners.setdefault(owner, _Responses()).add(response)
        self._owners.move_to_end(owner)
        if len(self._owners) > _MAX_OWNERS:
            self._owners.popitem(last=False)
        while self.size_bytes > self._limit_bytes:
            largest = max(self._owners.values(), key=lambda responses: responses.size_bytes)
            largest.remove(next(iter(largest.by_id)))

    def response(self, owner: bytes, response_id: str) -> StoredResponse | None:
        responses = self._owners.get(owner)
        if not responses or response_id not in responses.by_id:
            return None
        responses.by_id.move_to_end(response_id)
        return responses.by_id[response_id]

    def item(self, owner: bytes, item_id: str) -> StoredItem | None:
        responses = self._owners.get(owner)
        return next(reversed(responses.items_by_id.get(item_id, {})), None) if responses else None

    def remove(self, owner: bytes, response_id: str) -> None:
        self._owners[owner].remove(response_id)
