"""Parses Markdown for the status page, which builds elements from the tree and never from HTML."""

from typing import Annotated, Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field
from typing_extensions import TypedDict

from gateway.dialects.common import Body
from gateway.offloading import in_thread
from gateway.upstream.balancer import Balancer

_MAX_CHARACTERS = 1 << 17
_MAX_DEPTH = 40
_PARSER = MarkdownIt("js-default", {"maxNesting": 20})  # which takes HTML for text


class Source(Body):
    text: Annotated[str, Field(max_length=_MAX_CHARACTERS)]


class Tree(TypedDict):
    """A node is a text, or its `tag` and `children` with any `href` or `start`."""

    nodes: list[Any]


def _nodes(parent: SyntaxTreeNode, depth: int = 0) -> list[Any]:
    nodes: list[Any] = []
    for node in parent.children:
        if node.type in ("fence", "code_block"):
            nodes.append({"tag": "pre", "children": [node.content]})
        elif node.type == "code_inline":
            nodes.append({"tag": "code", "children": [node.content]})
        elif node.type == "image":  # a link, so that nothing is loaded
            nodes.append(
                {"tag": "a", "href": node.attrs["src"], "children": [node.content or "image"]}
            )
        elif node.type == "text" or depth > _MAX_DEPTH:
            nodes.append("".join(token.content for token in node.to_tokens()))
        elif node.type == "inline" or node.hidden:
            nodes += _nodes(node, depth + 1)
        else:
            nodes.append({**node.attrs, "tag": node.tag, "children": _nodes(node, depth + 1)})
    return nodes


def _parse(text: str) -> list[Any]:
    try:
        return _nodes(SyntaxTreeNode(_PARSER.parse(text)))
    except RecursionError:
        return [text]


async def parse(balancer: Balancer, source: Source) -> Tree:
    return {"nodes": await in_thread(_parse, source.text)}
