"""Keeps a node without the file in touch with its source."""

import logging
import time
from collections.abc import Callable

from expert_service.fetched_store import FetchedStore
from expert_service.loader import ExpertLoader
from moesplit.errors import InvalidRequest, MoesplitError, Unavailable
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
    """Until the node drains, or its source has another model."""
    refusal = ""
    while not loader.draining:
        try:
            if store.serves_another_model():
                on_another_model()
                return
            store.source.join(address, instance_id, hops=0)
            refusal = ""
        except Unavailable:  # it will hear of this node when it is back
            pass
        except MoesplitError as error:
            if str(error) != refusal:
                level = logging.INFO if isinstance(error, InvalidRequest) else logging.WARNING
                log.log(level, "not joining %s: %s", store.source.address, error)
            refusal = str(error)
        time.sleep(_INTERVAL_S)
