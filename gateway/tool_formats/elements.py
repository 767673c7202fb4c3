"""Arguments as elements that are named after their keys, and nest as objects and arrays do."""

import json
from dataclasses import dataclass

from gateway.conversation import Json

ITEM = "item"  # the name of an array's elements


@dataclass(frozen=True)
class Elements:
    prefix: str  # before every tag

    @property
    def markers(self) -> tuple[str, ...]:
        return (f"{self.prefix}<",)

    def opening(self, key: str) -> str:
        return f"{self.prefix}<{key}>"

    def closing(self, key: str) -> str:
        return f"{self.prefix}</{key}>"

    def write(self, arguments: Json) -> str:
        return "".join(
            self._element(key, value) for key, value in arguments.items() if value is not None
        )

    def _element(self, key: str, value: object) -> str:
        match value:
            case dict():
                inside = self.write(value)
            case list():
                inside = "".join(self._element(ITEM, item) for item in value)
            case str():
                inside = value
            case _:
                inside = json.dumps(value)
        return self.opening(key) + inside + self.closing(key)
