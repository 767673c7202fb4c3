"""What a tool's JSON Schema says of its arguments. Any part of it may be malformed."""

from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from gateway.conversation import Json, Tool
from moesplit.errors import UnenforceableConstraint

COMBINING = ("anyOf", "oneOf", "allOf")
# The keywords whose value holds further schemas: by name, in a list, or just one.
NAMED_SCHEMAS = (
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
)
LISTED_SCHEMAS = (*COMBINING, "prefixItems")
SINGLE_SCHEMAS = (
    *("items", "additionalProperties", "propertyNames", "contains"),
    *("if", "then", "else", "not"),
)
_MOST_CASES, _MOST_REFERENCES = 16, 4  # that are followed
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
    for part in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(part.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and part.isdecimal() and int(part[:9]) < len(target):
            target = target[int(part[:9])]
        else:
            return None
    return target


def resolved(schema: object, tool: Tool | None) -> Json:
    """With what its $ref names merged in, and what that one's does."""
    merged = last = schema if isinstance(schema, dict) else {}
    for _ in range(_MOST_REFERENCES):
        reference = last.get("$ref")
        if not (tool and isinstance(reference, str)):
            break
        target = target_of(reference, tool)
        last = target if isinstance(target, dict) else {}
        merged = last | merged
    return merged


def refuse_if_strict(tool: Tool, schema: Json, unheld: tuple[str, ...]) -> None:
    found = [key for key in unheld if schema.get(key, False) is not False]
    if found and tool.strict:
        raise UnenforceableConstraint(
            f"the schema of {tool.name} cannot be enforced: this model's calls cannot be held to "
            f"its {found[0]}; leave that out, or strict"
        )


def _cases_of(schema: Json) -> list[object]:
    lists = [schema[key] for key in COMBINING if isinstance(schema.get(key), list)]
    return [case for cases in lists for case in cases[:_MOST_CASES]]


def members_of(schema: Json) -> list[Any]:
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    return members if isinstance(members, list) else []


def properties_of(tool: Tool | None) -> Json:
    """Also those that only a case of its anyOf, oneOf or allOf has."""

    def listed(schema: object) -> Json:
        properties = resolved(schema, tool).get("properties")
        return properties if isinstance(properties, dict) else {}

    own = resolved(tool and tool.parameters, tool)
    others = defaultdict(list)
    for case in _cases_of(own):
        for key, schema in listed(case).items():
            others[key].append(schema)
    properties = listed(own)
    return properties | {
        key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        for key, schemas in others.items()
        if key not in properties
    }


def required_of(tool: Tool | None) -> set[str]:
    required = resolved(tool and tool.parameters, tool).get("required")
    return (
        {key for key in required if isinstance(key, str)} if isinstance(required, list) else set()
    )


def types_of(schema: object, tool: Tool | None, depth: int = 0) -> set[str]:
    """The JSON types that a schema names, or none if it does not say."""
    own = resolved(schema, tool) if depth < 3 else {}
    named = own["type"] if isinstance(own.get("type"), list) else [own.get("type")]
    types = {kind for kind in named if isinstance(kind, str)}
    types |= set(map(type_of, members_of(own)))
    return types.union(*(types_of(case, tool, depth + 1) for case in _cases_of(own)))
