"""What a tool's JSON Schema says of its arguments. Any part of it may be malformed."""

from typing import Any

from gateway.conversation import Json, Tool

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "string")


def target_of(reference: str, tool: Tool) -> object:
    target: object = tool.parameters
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def resolved(schema: object, tool: Tool | None) -> Json:
    """With what its $ref names merged in."""
    own = schema if isinstance(schema, dict) else {}
    if not (tool and isinstance(reference := own.get("$ref"), str)):
        return own
    target = target_of(reference, tool)
    return (target if isinstance(target, dict) else {}) | own


def members_of(schema: Json) -> list[Any]:
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    return members if isinstance(members, list) else []


def properties_of(tool: Tool | None) -> Json:
    properties = resolved(tool and tool.parameters, tool).get("properties")
    return properties if isinstance(properties, dict) else {}


def types_of(schema: object, tool: Tool | None, depth: int = 0) -> set[str]:
    """The JSON types that a schema names, or none if it does not say."""
    own = resolved(schema, tool) if depth < 3 else {}
    named = own["type"] if isinstance(own.get("type"), list) else [own.get("type")]
    types = {kind for kind in named if isinstance(kind, str)}
    types |= set(map(type_of, members_of(own)))
    lists = [own[key][:16] for key in ("anyOf", "oneOf", "allOf") if isinstance(own.get(key), list)]
    return types.union(*(types_of(case, tool, depth + 1) for cases in lists for case in cases))
