"""Keeps a node without the file in touch with its source."""

import logging
import time
from collections.abc import Callable

from expert_service.fetched_store import FetchedStore
from expert_service.loader import ExpertLoader
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.net.address import Address

log = logging.getLogger(__name__)

_INTERVAL_S = 0.5


def announce(
    store: FetchedStore,
    loader: ExpertLoader,
    address: Address,
    instance_id: str,
    on_another_model: Callable[[], None],
) -> None:
    """Until the node drains. One that nobody uses follows its source to another model."""
    refusal = ""
    while not loader.draining:
        try:
            if not loader.clients and store.serves_another_model():
                on_another_model()
                return
            store.source.join(address, instance_id, hops=0)
        except InvalidRequest as error:
            if str(error) != refusal:
                log.info("not joining by itself: %s", error)
            refusal = str(error)
        except MoesplitError:  # it is down, and will hear of this node when it is back
            pass
        time.sleep(_INTERVAL_S)
