"""JSON as models and templates write it."""

import json
from typing import Any

from pydantic_core import from_json

PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as some templates write them


def parse_json(text: str) -> Any:
    """Raises ValueError, also for what is nested too deeply to be written again."""
    value = from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 parses, to infinity
    return value
