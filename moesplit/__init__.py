"""Clients for moesplit's gRPC services.

The names in `__all__` and the generated stubs in `moesplit.v1` are public. Every other module is
internal to the services.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from moesplit.errors import (
    ContextOverflow,
    InvalidRequest,
    MoesplitError,
    Overloaded,
    Unauthenticated,
    Unavailable,
    UnenforceableConstraint,
)

if TYPE_CHECKING:
    from moesplit.client import ExpertClient, InferenceClient
    from moesplit.net.security import Security

__all__ = [
    "ContextOverflow",
    "ExpertClient",
    "InferenceClient",
    "InvalidRequest",
    "MoesplitError",
    "Overloaded",
    "Security",
    "Unauthenticated",
    "Unavailable",
    "UnenforceableConstraint",
]


def __getattr__(name: str) -> object:
    """Loads the clients on first use, so that the supervisor carries neither gRPC nor numpy."""
    if name in __all__:
        return getattr(import_module("moesplit.client"), name)
    raise AttributeError(f"module 'moesplit' has no attribute {name!r}")
