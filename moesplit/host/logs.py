"""The form of every log, and the line that a request leaves in it."""

import json
import logging
import re
from collections.abc import Mapping

from pythonjsonlogger.json import JsonFormatter

_PACKAGES = ("moesplit", "attention_service", "expert_service", "gateway")
_DATE = "%Y-%m-%dT%H:%M:%S%z"
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_MAX_CHARACTERS = 200


def configure_logs(service: str, level: str = "info", form: str = "text") -> None:
    """Libraries say no more than their warnings."""
    formatter = logging.Formatter(f"%(asctime)s %(levelname)s {service}: %(message)s", _DATE)
    if form == "json":
        formatter = JsonFormatter(
            "%(asctime)s %(levelname)s %(message)s",
            _DATE,
            rename_fields={"asctime": "time", "levelname": "level"},
            static_fields={"service": service},
        )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(number)


def log_request(log: logging.Logger, level: int, fields: Mapping[str, str | float | None]) -> None:
    """A value may be a client's own, so it can neither end the line nor pass for another field."""
    if not log.isEnabledFor(level):
        return
    kept = {
        name: value[:_MAX_CHARACTERS] if isinstance(value, str) else round(value, 3)
        for name, value in fields.items()
        if value is not None and value != ""
    }
    pairs = (
        f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}"
        for name, value in kept.items()
    )
    log.log(level, "request %s", " ".join(pairs), extra=kept)
