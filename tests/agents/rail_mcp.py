"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "book_seat",
    "description": "Books a seat on a train.",
    "inputSchema": {"type": "object", "properties": {"city": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def result_of(method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rail", "version": "1"}}
        return about | {"protocolVersion": parameters["protocolVersion"]}
    if method == "tools/call":
        text = f"Booked to {parameters['arguments']['city']}"
        return {"content": [{"type": "text", "text": text}]}
    return {"tools": [TOOL]} if method == "tools/list" else None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = result_of(request["method"], request.get("params"))
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "No"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
