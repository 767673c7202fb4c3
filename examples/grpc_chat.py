"""A chat with a tool, over gRPC with TLS: grpc_chat.py ADDR CA.pem

The server needs --chat-port, --https-cert and --https-key.
"""

import json
import os
import sys
from pathlib import Path

import grpc

from moesplit.v1.chat_pb2 import ChatMessage, ChatRequest, Tool
from moesplit.v1.chat_pb2_grpc import ChatStub

address, authority = sys.argv[1:]
key = os.environ.get("MOESPLIT_API_KEY")
metadata = (("authorization", f"Bearer {key}"),) if key else ()
city = {"enum": ["Bergen", "Oslo"]}
schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
request = ChatRequest(
    messages=[ChatMessage(role="user", content="Is it raining in Bergen?")],
    tools=[Tool(name="weather", description="Today's weather", parameters=json.dumps(schema))],
    tool_choice="required",
    max_tokens=400,
)


def ask(stub: ChatStub) -> ChatMessage:
    answer = ChatMessage(role="assistant")
    for response in stub.Chat(request, metadata=metadata):
        print(response.text, end="", flush=True)
        answer.content += response.text
        answer.reasoning += response.reasoning
        answer.tool_calls.extend(response.tool_calls)
    return answer


with grpc.secure_channel(
    address, grpc.ssl_channel_credentials(Path(authority).read_bytes())
) as channel:
    stub = ChatStub(channel)
    answer = ask(stub)
    request.messages.append(answer)
    for call in answer.tool_calls:
        print(f"{call.name}({call.arguments})")
        request.messages.add(role="tool", tool_call_id=call.id, content="rain, 9 degrees")
    request.tool_choice = "none"
    ask(stub)
    print()
