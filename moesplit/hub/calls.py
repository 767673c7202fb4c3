"""Calls to Hugging Face: their deadlines, their retries, and what their failures mean."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from moesplit.errors import MoesplitError, Unavailable

log = logging.getLogger(__name__)

TIMEOUT_S = 30.0  # of silence
FIRST_PAUSE_S = 1.0  # it doubles
MAX_PAUSE_S = 330.0  # the hub counts requests in windows of five minutes
ATTEMPTS = 5
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")


def _give_deadline(request: Any) -> None:
    """The hub's client gives some of its requests none."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {kind: limit or TIMEOUT_S for kind, limit in limits.items()}


def _response_of(error: BaseException | None) -> Any:
    """The hub's client wraps some errors in others."""
    while error and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error.response if isinstance(error, errors.HfHubHTTPError) else None


def _asked_pause_s(response: Any) -> float:
    asked = "" if response is None else response.headers.get("retry-after", "")
    if asked.isdecimal():
        return float(asked)
    with suppress(ValueError):
        return parsedate_to_datetime(asked).timestamp() - time.time()
    return 0


def _explained(error: Exception, name: str) -> MoesplitError:
    """Unavailable stands for what may pass."""
    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated; accept its terms on Hugging Face, and run `hf auth login`"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "there is no such file, folder or public repository"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = "it has no such branch, tag or commit"
    else:
        is_wrapper = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        words = str(error.__cause__ if is_wrapper else error).split()
        return Unavailable(f"cannot download {name}: {' '.join(words)[:300]}")
    return MoesplitError(f"cannot download {name}: {cause}")


def call_hub(name: str, call: Callable[[], T], attempts: int = ATTEMPTS) -> T:
    """`name` is what it downloads. Raises MoesplitError."""
    for attempt in range(attempts):
        hooks = huggingface_hub.get_session().event_hooks["request"]
        if _give_deadline not in hooks:
            hooks.append(_give_deadline)
        try:
            return call()
        except MoesplitError:
            raise
        except Exception as error:  # the hub's client raises those of several HTTP libraries
            failure = _explained(error, name)
            response = _response_of(error)
            may_pass = response is None or response.status_code in _PASSING_STATUSES
            pause_s = max(_asked_pause_s(response), FIRST_PAUSE_S * 2**attempt)
        if pause_s > MAX_PAUSE_S:
            raise Unavailable(f"{failure}. The server asks for a pause of {pause_s:.0f} s")
        if not may_pass or constants.HF_HUB_OFFLINE or attempt == attempts - 1:
            break
        log.warning("%s; trying again in %.0f s", failure, pause_s)
        time.sleep(pause_s)
    raise failure
