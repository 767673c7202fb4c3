"""Shows the OpenAPI document as a page, which needs no script and nothing from another host."""

import json
from html import escape

from gateway.conversation import Json

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>moesplit API</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 15px system-ui; max-width: 64em; margin: 2em auto; padding: 0 1em }
body { overflow-wrap: anywhere }
td { padding-right: 1em; vertical-align: top }
td:first-child { font-weight: 600 }
@media (min-width: 44em) { td:first-child { white-space: nowrap } }
@media (max-width: 44em) { table, tbody, tr, td { display: block } tr { margin: 0.7em 0 } }
</style><h1>moesplit API</h1><p><a href="openapi.json">openapi.json</a>"""


def _type_of(schema: Json) -> str:
    if name := escape(schema.get("$ref", "").rpartition("/")[2]):
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " | ".join(map(_type_of, schema["anyOf"]))
    if "items" in schema:
        return f"[{_type_of(schema['items'])}]"
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values:
        return escape(" | ".join(map(json.dumps, values)))
    bounds = f" {schema['minimum']}..{schema.get('maximum', '')}" if "minimum" in schema else ""
    return escape(f"{schema.get('type', 'any')}{bounds}")


def _table(rows: list[list[str]]) -> str:
    return f"<table>{''.join('<tr><td>' + '<td>'.join(row) for row in rows)}</table>"


def _route(path: str, method: str, operation: Json) -> list[str]:
    ends = operation.get("requestBody", {}), operation["responses"]["200"]
    bodies = [end.get("content", {}).get("application/json") for end in ends]
    types = [_type_of(body["schema"]) if body else "" for body in bodies]
    return [escape(f"{method.upper()} {path}"), escape(operation["summary"]), *types]


def _field(key: str, field: Json, schema: Json) -> list[str]:
    default = json.dumps(field["default"]) if field.get("default") else ""
    note = "required" if key in schema.get("required", ()) else default[:40]
    return [escape(key), _type_of(field), escape(note), escape(field.get("description", ""))]


def page(spec: Json) -> str:
    routes = [_route(path, *item) for path, each in spec["paths"].items() for item in each.items()]
    parts = [_HEAD, f"<p>{escape(spec['info']['description'])}", _table(routes)]
    for name, schema in spec["components"]["schemas"].items():
        fields = [_field(k, v, schema) for k, v in schema.get("properties", {}).items()]
        parts += [
            f'<h2 id="{escape(name)}">{escape(name)}</h2>',
            f"<p>{escape(schema.get('description', ''))}",
            _table(fields) if fields else _type_of(schema),
        ]
    return "\n".join(parts)
