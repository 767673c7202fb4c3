"""Sends one layer's work to the nodes. kernels/fleet/dispatcher.h does all but find new routes."""

from collections.abc import Callable

from attention_service.fleet.routes import Routes
from attention_service.scheduling.costs import ENOUGH_TOKENS
from moesplit import _kernels
from moesplit.host import memory_budget


class Dispatcher(_kernels.Dispatcher):
    """For the engine's thread. The arrays given to `send` must stay as they are until `receive`."""

    routes: Routes

    def __init__(self, routes: Routes, reroute: Callable[[], None]) -> None:
        """`reroute` replaces `routes`, leaving out links that are broken."""
        super().__init__(routes, memory_budget.PIECE_BYTES, ENOUGH_TOKENS)
        self.reroute = reroute
