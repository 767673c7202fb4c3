"""The life of an expert node, as one attention service sees it."""

from enum import Enum, auto


class NodeState(Enum):
    NEW = auto()  # the first attempt to reach it has not ended
    CONNECTED = auto()  # it has a link, so it can be given work
    RECONNECTING = auto()  # its link broke, but it may still answer, so it keeps its share
    DOWN = auto()  # it does not answer
    REFUSED = auto()  # it answers, but with other weights, as another service, or wants a token
    RELEASED = auto()  # it was leaving, and others have taken over its experts
    CLOSED = auto()  # it is no longer listed, or this service is stopping


_NEW, _CONNECTED, _RECONNECTING, _DOWN, _REFUSED, _RELEASED, _CLOSED = NodeState

TRANSITIONS = {
    _NEW: {_CONNECTED, _DOWN, _REFUSED, _CLOSED},
    _CONNECTED: {_RECONNECTING, _DOWN, _REFUSED, _RELEASED, _CLOSED},
    _RECONNECTING: {_CONNECTED, _DOWN, _REFUSED, _RELEASED, _CLOSED},
    _DOWN: {_CONNECTED, _DOWN, _REFUSED, _CLOSED},
    _REFUSED: {_CONNECTED, _DOWN, _REFUSED, _CLOSED},
    # It is still watched, since it may be listed again, or a new process may take its address.
    _RELEASED: {_CONNECTED, _DOWN, _REFUSED, _CLOSED},
    _CLOSED: set(),
}
