"""The tools of a conversation whose messages load and remove some."""

from collections.abc import Iterable
from dataclasses import replace

from gateway.conversation import Tool


class Toolbox:
    """A tool that comes later is defined where it comes, so that the prompt's start stays."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._declared = list(tools)
        self._by_name = {tool.name: tool for tool in self._declared}
        self._loaded: dict[str, Tool] = {}
        self._removed: set[str] = set()

    @property
    def tools(self) -> list[Tool]:
        return [*self._declared, *self._loaded.values()]

    def allowed(self, chosen: frozenset[str] | None = None) -> frozenset[str] | None:
        if not self._removed:
            return chosen
        return (frozenset(self._by_name) if chosen is None else chosen) - self._removed

    def load(self, tool: Tool) -> str:
        """Returns what the model is to be told."""
        self._removed.discard(tool.name)
        known = self._by_name.get(tool.name)
        if known is None or known.definition != tool.definition:
            self._loaded[tool.name] = self._by_name[tool.name] = replace(tool, is_listed=False)
        elif known.is_listed:
            return f"You can call the tool {tool.name}."
        return f"You can now call this tool: {tool.definition}"

    def load_named(self, name: str) -> str:
        return self.load(self._by_name[name]) if name in self._by_name else name

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"You can no longer call the tool {name}."
